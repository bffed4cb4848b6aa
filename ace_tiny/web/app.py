"""The aiohttp application under both servers: access control (CSRF, DNS rebinding, a token), errors as JSON, and the page.

A browser sends any page's requests to loopback. Origin and Sec-Fetch-Site say which page that was. A page can also point its own
name at loopback and so pass for ours, but then Host gives it away, or it lacks the token.
"""

import functools
import logging
import os
import re
import secrets
import socket
from pathlib import Path
from typing import Literal, get_args

import jinja2
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ace_tiny.errors import BadInput, Failure, Wording, as_flag
from ace_tiny.web.address import LOOPBACK, ListenAddress, is_loopback

Tab = Literal["live", "studio", "training"]  # The page is a frame of tabs, of which each server fills its own.
HERE = Path(__file__).parent

PUBLIC = "public"  # A route whose name starts so needs no token.
SHUTDOWN_S = 1.0
MALFORMED = HttpProcessingError, web.RequestPayloadError
HEADERS = {
  "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
  "Referrer-Policy": "same-origin",
  "X-Content-Type-Options": "nosniff",
  "Cache-Control": "no-store",
}

log = logging.getLogger(__name__)
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], MALFORMED)))  # answered with 400


def error_response(status: int, message: str) -> web.Response:
  return web.json_response({"error": message}, status=status)


def guarded_app(listen: ListenAddress, max_body_bytes: int, wording: Wording = as_flag) -> web.Application:
  """An application with no routes yet. A handler may raise BadInput (400), Failure (503) or any of aiohttp's HTTP errors."""

  @web.middleware
  async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    if (denied := _access_error(request, listen.token)) is not None:
      return denied
    if (request.content_length or 0) > max_body_bytes:
      return error_response(413, f"The body is over the limit of {max_body_bytes:,} bytes. Send less.")

    try:
      return await handler(request)
    except Failure as error:
      return error_response(400 if isinstance(error, BadInput) else 503, error.worded(wording))
    except web.HTTPError as error:
      response = error_response(error.status, error.text or error.reason)
      response.headers.extend((name, value) for name, value in error.headers.items() if name != "Content-Type")
      return response
    except MALFORMED:
      return error_response(400, "The body is cut short, or is not encoded as its headers say. Send it again.")
    except Exception:
      if request.writer.output_size or request.transport is None:  # No answer can be sent now.
        raise
      log.exception("%s %r failed.", request.method, request.path)
      return error_response(500, "The server met a fault of its own. Its log has the details.")

  async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)

  app = web.Application(middlewares=[guard], client_max_size=max_body_bytes)
  app.on_response_prepare.append(add_headers)
  return app


async def start(app: web.Application, listen: ListenAddress) -> tuple[web.AppRunner, str]:
  """Listen, and return the runner to `cleanup` at the end, and the page's URL. A handler is cancelled if its client leaves."""
  runner = web.AppRunner(app, access_log=None, logger=log, shutdown_timeout=SHUTDOWN_S, handler_cancellation=True)
  await runner.setup()
  try:
    await web.TCPSite(runner, listen.host.strip("[]"), listen.port).start()
  except (OSError, UnicodeError) as error:
    await runner.cleanup()
    known = isinstance(error, OSError) and not isinstance(error, socket.gaierror) and error.errno
    cause = os.strerror(known) if known else "there is no such address"
    raise BadInput(f"Cannot listen on {listen.host}, port {listen.port}: {cause}. Name another port or --host.") from error

  host, port = runner.addresses[0][:2]
  host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
  return runner, f"http://{f'[{host}]' if ':' in host else host}:{port}/"


def _access_error(request: web.Request, token: str | None) -> web.Response | None:
  """The answer to a request that may not be served, or else None."""
  headers = request.headers
  public = (request.match_info.route.name or "").startswith(PUBLIC)
  host = headers.get("Host", LOOPBACK).lower()
  if token is None and not is_loopback(re.sub(r":\d+$", "", host)):
    return error_response(403, "With no token, this server answers only to localhost. Use that name, or start it with --token.")

  own_origins = (f"http://{host}", f"https://{host}")
  from_elsewhere = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not public  # A link to the page is fine.
  if from_elsewhere or headers.get("Origin", own_origins[0]).lower() not in own_origins:
    return error_response(403, "Pages of other sites may not use this server. Open its own page.")

  if token is not None and not public:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    given = bearer.strip() if scheme.lower() == "bearer" else request.query.get("token", "")
    if not (given.isascii() and secrets.compare_digest(given, token)):
      response = error_response(401, "The token is missing or wrong. Add ?token=TOKEN to the URL, or send it as a Bearer.")
      response.headers["WWW-Authenticate"] = "Bearer"
      return response
  return None


def add_page(app: web.Application, tab: Tab, folder: Path, training: Path | None = None) -> None:
  """Add the routes of the page and its files, which hold no secret and so need no token.

  `folder` holds tab.html, tab.css, tab.js and whatever they import. With `training`, which holds training.html and its like,
  the page has that tab too.
  """
  folders = {"shell": HERE / "static", "tab": folder} | ({"training-tab": training} if training else {})
  templates = jinja2.Environment(loader=jinja2.FileSystemLoader([HERE, *folders.values()]), autoescape=True)
  html = templates.get_template("page.html").render(
    own=tab, tabs=[each for each in get_args(Tab) if training or each != "training"]
  )

  async def page(request: web.Request) -> web.Response:
    return web.Response(text=html, content_type="text/html")

  app.router.add_get("/", page, name=PUBLIC)
  for name, files in folders.items():
    for number, path in enumerate(sorted(files.iterdir())):
      app.router.add_get(f"/{name}/{path.name}", functools.partial(_send_file, path), name=f"{PUBLIC}-{name}{number}")


async def _send_file(path: Path, request: web.Request) -> web.FileResponse:
  return web.FileResponse(path)
