"""`/models`: what `ace-tiny models` and `quantize` do, for the server's own model."""

import asyncio
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web

from ace_tiny import storage
from ace_tiny.checkpoint import quantizer
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput, Failure
from ace_tiny.server.client_input import parse_body


class Named(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """The body of a POST."""

  names: Annotated[tuple[Annotated[str, msgspec.Meta(max_length=300)], ...], msgspec.Meta(max_length=32)] = ()


class ModelRoutes:
  """One change runs at a time. A download goes on if its client leaves, and does not delay the server's end."""

  def __init__(self, choice: ModelChoice, copies: Path):
    """Quantized copies go in the folder `copies`: a client names no path."""
    self._choice, self._copies = choice, copies
    self._changing = threading.Lock()
    self._actions: dict[str, tuple[str, Callable[..., Any]]] = {
      "download": ("paths", functools.partial(storage.download_models, model=choice.model)),
      "remove": ("freed_bytes", storage.remove_models),
      "clear": ("freed_bytes", storage.clear_caches),
      "quantize": ("folders", self._quantize),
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

  def _quantize(self, *types: str) -> dict[str, dict[str, Any]]:
    """The report of each type, by the folder that holds it."""
    known = {each.lower(): each for each in quantizer.TYPES}
    if not types or not all(each.lower() in known for each in types):
      raise BadInput(f"`names` must hold the types to write. Use any of {', '.join(quantizer.TYPES)}.")
    model, dit = self._choice.model, self._choice.dit
    folders = {known[each.lower()]: self._copies / f"{Path(model).name}-{Path(dit).name}-{known[each.lower()]}" for each in types}
    try:
      self._copies.parent.mkdir(0o700, parents=True, exist_ok=True)
      self._copies.mkdir(exist_ok=True)
    except OSError as error:
      raise Failure(
        f"Cannot write {self._copies}: {error.strerror}. Make room, or start the server with another library."
      ) from error
    return {str(out): quantizer.quantize(out, type=each, model=model, dit=dit) for each, out in folders.items()}

  def _run(self, work: Callable[[], Any], result: Future[Any]) -> None:
    try:
      try:
        value = work()
      finally:
        self._changing.release()
      result.set_result(value)
    except Exception as error:  # The handler raises it.
      result.set_exception(error)
