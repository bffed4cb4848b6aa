"""From the parts of a body to an order. What can be told to be wrong without the weights is refused here, not queued.

A body, JSON or form, streamed into one file for each of its parts.
"""

import asyncio
import difflib
import threading
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import BodyPartReader, web
from msgspec.structs import replace

from ace_tiny.audio.files import MAX_SECONDS, AudioReader
from ace_tiny.audio.latent_files import read_latents
from ace_tiny.checkpoint.locate import is_here
from ace_tiny.errors import BadInput
from ace_tiny.pipeline.pipeline import Pipeline, choose
from ace_tiny.pipeline.resolve import resolve_without_model
from ace_tiny.pipeline.source_audio import require_sound
from ace_tiny.request import FIELDS, Request
from ace_tiny.request_files import MAX_BYTES, SYNONYMS, fields_of, is_field, no_such_field, request_objects
from ace_tiny.server.messages import INPUTS, JobSpec, Kind, holds_latents
from ace_tiny.server.model_registry import MOST_BATCH, PEAK_CLIP, ModelRegistry
from ace_tiny.server.responses import requests_in
from ace_tiny.units import CHANNELS, Floats

MOST_BODY_BYTES = 256 << 20
CHUNK_BYTES = 64 << 10
IDLE_S = 60.0  # An upload holds a place in the queue.
REQUEST = "request"
PARTS = (REQUEST, "audio", "src_latents", "ref_audio", "ref_latents")


async def receive(request: web.Request, folder: Path) -> None:
  """A body that is no form is the part `request`, whatever type it claims."""
  room = MOST_BODY_BYTES

  async def save(name: str, read: Callable[[int], Awaitable[bytes]]) -> None:
    nonlocal room
    with (folder / name).open("wb") as file:
      while chunk := await read(CHUNK_BYTES):
        if (room := room - len(chunk)) < 0:
          message = f"The body is over the limit of {MOST_BODY_BYTES:,} bytes. Send less."
          raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, MOST_BODY_BYTES - room, text=message)
        file.write(chunk)
        idle.reschedule(asyncio.get_running_loop().time() + IDLE_S)

  try:
    async with asyncio.timeout(IDLE_S) as idle:
      if request.content_type != "multipart/form-data":
        return await save(REQUEST, request.content.read)
      async for part in await request.multipart():
        if not isinstance(part, BodyPartReader) or part.name not in PARTS:
          raise BadInput(f"The form has a part named {getattr(part, 'name', None)!r:.40}. Its parts may be {', '.join(PARTS)}.")
        if (folder / part.name).exists():
          raise BadInput(f"The form has the part `{part.name}` twice. Send one.")
        await save(part.name, part.read_chunk)
  except TimeoutError as error:
    raise web.HTTPRequestTimeout(text=f"The upload stood still for {IDLE_S:g} s. Send it again.") from error
  except (ValueError, AssertionError, RuntimeError) as error:
    raise BadInput(f"The form is malformed or cut short ({error!s:.100}). Send JSON, or a whole multipart form.") from error


MOST_UNKNOWN_FIELDS = 64
LEAST_LIKENESS = 0.82  # of a misspelling. `location` has 0.8 to `caption`.
# The tasks' messages give cures for the command line.
CURES = {
  "with --src-audio": "as the form part `audio`",
  "Add --dit base": "Name one in `synth_model`",
  " --dit overrides the request.": "",
  "--dit ": "The DiT ",
}


class RequestParser:
  def __init__(self, shelf: ModelRegistry):
    self._shelf, self._base, self._adapters = shelf, shelf.settings.choice, Path(shelf.settings.adapters)
    self._studio, self._studio_turn = Pipeline(self._base, self._adapters), threading.Lock()

  def write_order(self, kind: Kind, folder: Path, query: Mapping[str, str]) -> list[str]:
    """Returns warnings: what was ignored or cut down, as ace-server does in silence. It may take seconds, so use a thread."""
    inputs, warnings = folder / INPUTS, list[str]()
    try:
      requests = _capped(self._requests(kind, inputs / REQUEST, query, warnings), kind, warnings)
      parts = _first(inputs, "src_latents", "audio"), _first(inputs, "ref_latents", "ref_audio")
      _require_parts(kind, inputs, requests)
      source, reference = (_sound(inputs / part) if part else None for part in parts)
      JobSpec(kind, [self._checked(kind, request, source, reference) for request in requests], *parts).save(folder)
    except BadInput as error:
      message = str(error)
      for flag, words in CURES.items():
        message = message.replace(flag, words)
      raise type(error)(message) from error
    return list(dict.fromkeys(warnings))

  def _requests(self, kind: Kind, path: Path, query: Mapping[str, str], warnings: list[str]) -> list[Request]:
    if not path.exists() and kind in ("lm", "synth"):
      raise BadInput('The form has no part `request`. Add one, holding JSON such as {"caption": "warm synthwave"}.')
    data = b"{}"
    if path.exists():
      with path.open("rb") as file:
        data = requests_in(file.read(MAX_BYTES + 1))
    defaults: dict[str, Any] = {"lm_mode": query.get("mode", "generate")} if kind == "lm" else {"peak_clip": PEAK_CLIP}
    defaults |= {"output_format": "wav16"} if query.get("wav") == "1" else {}
    requests, foreign = [], dict[str, None]()
    for fields in request_objects(data, warnings.append):
      unknown = [name for name in fields if not is_field(name)]
      foreign |= dict.fromkeys(unknown)
      requests.append(Request(**defaults | fields_of([pair for pair in fields.items() if is_field(pair[0])], kind == "lm")))
      self._shelf.require_names(requests[-1])
    warnings += _ignored(list(foreign))
    return requests

  def _checked(self, kind: Kind, request: Request, source: Floats | None, reference: Floats | None) -> Request:
    if kind == "lm":
      request.prompt()
      return request
    if kind == "synth":
      request = resolve_without_model(request, source)
    with self._studio_turn:
      try:
        here = is_here(choice := choose(request, self._base, self._adapters))
      except BadInput as error:
        raise BadInput(f"The request's model cannot be used. {error}") from error
      if here and kind == "synth":  # What has yet to be downloaded is checked when the job runs.
        self._studio.checked([request], source, reference)
      elif here:
        self._studio.checkpoint(choice)
    return request


def _ignored(unknown: list[str]) -> list[str]:
  """A client may send fields of its own, as to ace-server. A synonym or a misspelling of one of ours is refused."""
  if len(unknown) > MOST_UNKNOWN_FIELDS:
    raise BadInput(f"The request has {len(unknown):,} unknown fields, such as `{unknown[0]:.40}`. Leave them out.")
  for name in unknown:
    if name in SYNONYMS or _is_misspelt(name[:100]):
      raise BadInput(no_such_field(name))
  return [f"`{name:.40}` is not a field of a request. It is ignored." for name in unknown]


def _is_misspelt(name: str) -> bool:
  """Swapped letters leave a short name, such as `bmp`, with little likeness."""
  return sorted(name) in map(sorted, FIELDS) or bool(difflib.get_close_matches(name, FIELDS, cutoff=LEAST_LIKENESS))


def _capped(requests: list[Request], kind: Kind, warnings: list[str]) -> list[Request]:
  if kind not in ("lm", "synth"):
    return requests
  field, room, kept = f"{kind}_batch_size", MOST_BATCH, []
  for request in requests:
    if count := min(getattr(request, field), room):
      kept.append(replace(request, **{field: count}))
      room -= count
  if (asked := sum(getattr(request, field) for request in requests)) > MOST_BATCH:
    warnings.append(f"A job makes {MOST_BATCH} results at most, so the last {asked - MOST_BATCH} are left out.")
  return kept


def _first(inputs: Path, *parts: str) -> str | None:
  """An empty reference counts as none, as a form's unused file field is sent so."""
  return next((part for part in parts if (path := inputs / part).exists() and (path.stat().st_size or part != "ref_audio")), None)


def _require_parts(kind: Kind, inputs: Path, requests: list[Request]) -> None:
  sources = sum((inputs / part).exists() for part in ("audio", "src_latents"))
  if kind in ("understand", "vae") and len(requests) > 1:
    raise BadInput(f"/{kind} takes one request, and got {len(requests)}. Send each in a job of its own.")
  if kind == "vae" and sources != 1:
    raise BadInput("/vae takes a form with exactly one of the parts `audio`, to encode, and `src_latents`, to decode.")
  if kind == "understand" and not (sources or requests[0].codes()):
    raise BadInput("There is nothing to understand. Send a form with `audio` or `src_latents`, or a request with `audio_codes`.")


def _sound(path: Path) -> Floats:
  """Audio is decoded to find its faults and its length, and then stands as silence that takes no memory."""
  name = f"the part `{path.name}`"
  if holds_latents(path.name):
    return read_latents(path, name=name)
  with AudioReader(path, name) as reader:
    sound = np.broadcast_to(np.float32(0), (sum(map(len, reader.blocks(max_s=MAX_SECONDS))), CHANNELS))
  require_sound(f"part `{path.name}`", sound)
  return sound
