"""Reads the small JSON bodies and the queries of the routes into typed structs."""

from typing import TypeVar

import msgspec
from aiohttp import web

from ace_tiny.errors import BadInput

MAX_JSON_BYTES = 64 << 10

Parsed = TypeVar("Parsed")


def parse_query(request: web.Request, kind: type[Parsed]) -> Parsed:
  try:
    return msgspec.convert(dict(request.query), kind, strict=False)
  except msgspec.ValidationError as error:
    raise BadInput(f"The query is not valid: {error!s:.200}. See docs/reference/server.md.") from error


def parse_json(content: bytes, kind: type[Parsed], name: str) -> Parsed:
  try:
    return msgspec.json.decode(content, type=kind)
  except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
    raise BadInput(f"{name} is not valid: {error!s:.200}. Send a JSON object, as in docs/reference/server.md.") from error


async def parse_body(request: web.Request, kind: type[Parsed], max_bytes: int = MAX_JSON_BYTES) -> Parsed:
  """An empty body counts as an empty object."""
  return parse_json(await request.clone(client_max_size=max_bytes).read() or b"{}", kind, "The body")
