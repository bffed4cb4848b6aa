"""`/models`: what `ace-tiny models` does, for the server's own model."""

import asyncio
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated, Any

import msgspec
from aiohttp import web

from ace_tiny import storage
from ace_tiny.errors import BadInput
from ace_tiny.server.client_input import parse_body


class Named(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """The body of a POST."""

  names: Annotated[tuple[Annotated[str, msgspec.Meta(max_length=300)], ...], msgspec.Meta(max_length=32)] = ()


class ModelRoutes:
  """One change runs at a time. A download goes on if its client leaves, and does not delay the server's end."""

  def __init__(self, model: str):
    self._changing = threading.Lock()
    self._actions: dict[str, tuple[str, Callable[..., Any]]] = {
      "download": ("paths", functools.partial(storage.download_models, model=model)),
      "remove": ("freed_bytes", storage.remove_models),
      "clear": ("freed_bytes", storage.clear_caches),
    }

  def routes(self) -> list[web.RouteDef]:
    posts = [web.post(f"/models/{action}", functools.partial(self._change, action)) for action in self._actions]
    return [web.get("/models", self._list), *posts]

  async def _list(self, request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(storage.list_models))

  async def _change(self, action: str, request: web.Request) -> web.Response:
    names = (await parse_body(request, Named)).names
    if action == "clear" and "prepared" in map(str.lower, names):
      raise BadInput("Prepared music is not cleared over HTTP. On the server, run `ace-tiny models clear prepared`.")
    if not self._changing.acquire(blocking=False):
      raise web.HTTPConflict(text="The models are being changed already. Wait for that to end.")

    key, function = self._actions[action]
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()
    threading.Thread(target=self._run, args=(lambda: function(*names), result), daemon=True).start()
    return web.json_response({key: await asyncio.wrap_future(result)})

  def _run(self, work: Callable[[], Any], result: Future[Any]) -> None:
    try:
      try:
        value = work()
      finally:
        self._changing.release()
      result.set_result(value)
    except Exception as error:  # The handler raises it.
      result.set_exception(error)
