"""Continues a take as an endless piece: runs `ace-tiny play --http` as a child process, one at a time.

That is the composer's command, which this package may not import. The two meet only in its arguments and its log.
"""

import asyncio
import json
import logging
import re
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput, Failure
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.request import Request
from ace_tiny.request_files import fields_of
from ace_tiny.server.client_input import parse_body
from ace_tiny.server.library import Library, TakeId
from ace_tiny.server.messages import CommandSpec
from ace_tiny.server.parsing import ModelRegistry
from ace_tiny.system.child_process import GRACE_S, ChildProcess
from ace_tiny.web.address import TOKEN_VARIABLE, ListenAddress

COMMAND_RUNNER = "ace_tiny.cli.child"
LISTENING = re.compile(r"Listen and steer at http://\S+?:(\d+)/")
ERROR_PREFIX = "ace-tiny: error: "
START_S = 120.0  # until its page is served, which is before any model loads
STOP_S = 2 * GRACE_S  # It fades, and then ends children of its own.
MIN_LOOPED_S = 4.0  # A shorter take is not looped while the model loads.
CARRIED_FIELDS = (
  "caption",
  "lyrics",
  "vocal_language",
  "bpm",
  "keyscale",
  "timesignature",
  "synth_model",
  "adapter",
  "adapter_scale",
)

log = logging.getLogger(__name__)


class LiveOrder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """The body of `POST /live`."""

  take: TakeId
  caption: str = ""  # in place of the take's own. An upload has none.


class LivePiece:
  """A running `play`, whose log a thread passes on and reads."""

  def __init__(self, arguments_file: Path, token: str | None, take: str, title: str):
    self.take, self.title = take, title
    self.port: int | None = None
    self.error: str | None = None
    self.settled = threading.Event()  # It listens, or has ended.
    spec = CommandSpec(str(arguments_file))
    self._child = ChildProcess(COMMAND_RUNNER, spec, piped=True, env={TOKEN_VARIABLE: token} if token else {})
    self._reader = threading.Thread(target=self._read_log, daemon=True)
    self._reader.start()

  def describe(self) -> dict[str, Any]:
    named = {"take": self.take, "title": self.title}
    if self._reader.is_alive():
      return {"status": "playing", "port": self.port, **named} if self.port else {"status": "starting", **named}
    return {"status": "failed", "error": self.error, **named} if self.error else {"status": "none"}

  def end(self) -> None:
    self._child.end(STOP_S)
    self._reader.join(GRACE_S)

  def _read_log(self) -> None:
    assert self._child.stdout and self._child.stderr
    error = None
    with self._child.stdout, self._child.stderr as stderr:
      for line in (raw.decode(errors="replace").rstrip() for raw in stderr):
        log.info("Live: %s", line)
        if line.startswith(ERROR_PREFIX):
          error = line.removeprefix(ERROR_PREFIX)
        elif not self.port and (listening := LISTENING.match(line)):
          self.port = int(listening[1])
          self.settled.set()
    if (code := self._child.wait()) not in (0, 130):  # 130 is a stop before the first sound.
      self.error = error or f"`play` ended with code {code}. See the server's log."
    self.settled.set()


@dataclass
class PieceRoutes:
  """Starts, describes and stops the piece. Its page has the Studio's host and token."""

  library: Library
  registry: ModelRegistry
  listen: ListenAddress  # of the piece
  scratch: Path
  without_training: Callable[[], AbstractAsyncContextManager[None]] = nullcontext  # pauses a run, which frees its memory
  _piece: LivePiece | None = field(default=None, init=False)
  _turn: threading.Lock = field(default_factory=threading.Lock, init=False)

  def routes(self) -> list[web.RouteDef]:
    return [web.get("/live", self._describe), web.post("/live", self._start), web.delete("/live", self._stop)]

  def end(self) -> None:
    with self._turn:
      self._end_piece()

  def is_playing(self) -> bool:
    return self._turn.locked() or bool(self._piece and self._piece.describe()["status"] in ("starting", "playing"))

  async def _describe(self, request: web.Request) -> web.Response:
    return web.json_response(self._piece.describe() if self._piece else {"status": "none"})

  async def _start(self, request: web.Request) -> web.Response:
    order = await parse_body(request, LiveOrder)
    if self._turn.locked():
      raise web.HTTPConflict(text="Another piece is starting or stopping. Try again in a moment.")
    async with self.without_training():
      return web.json_response(await asyncio.to_thread(self._replace_piece, order))

  async def _stop(self, request: web.Request) -> web.Response:
    await asyncio.to_thread(self.end)
    return await self._describe(request)

  def _replace_piece(self, order: LiveOrder) -> dict[str, Any]:
    """A bad order is refused before the piece that plays is stopped."""
    take = self.library.find(order.take)
    fields = {name: take.fields.get(name) for name in CARRIED_FIELDS} | ({"caption": order.caption} if order.caption else {})
    request = Request(**fields_of(fields.items()))
    if not request.caption.strip():
      raise BadInput("The take has no `caption` to go on with. Describe its music.")
    self.registry.require_names(request)  # An upload may bring any request.
    settings = self.registry.settings
    choice = Pipeline(settings.choice, Path(settings.adapters)).choose_model(request)

    options = {"src-audio": take.audio_path, "http": self.listen.port, "host": self.listen.host}
    if take.record.seconds >= MIN_LOOPED_S:  # A slow machine takes minutes to fill its buffer.
      options["fallback"] = take.audio_path
    if take.record.reference and (self.library.folder / take.record.reference).exists():
      options["ref-audio"] = self.library.find(take.record.reference).audio_path
    with self._turn:
      self._end_piece()
      try:
        (arguments_file := self.scratch / "live.json").write_text(json.dumps(play_arguments(request, choice, options)), "ascii")
        piece = self._piece = LivePiece(arguments_file, self.listen.token, take.id, take.title)
      except OSError as error:
        raise Failure(f"Cannot start `play`: {error.strerror}. Free some memory, and room in TMPDIR.") from error
      piece.settled.wait(START_S)
      if not piece.port:
        self._end_piece()
        raise Failure(f"The piece did not start. {piece.error or 'See the log.'}")
      return piece.describe()

  def _end_piece(self) -> None:
    if self._piece:
      self._piece.end()
    self._piece = None


def play_arguments(request: Request, choice: ModelChoice, options: dict[str, Any]) -> list[str]:
  """Each value is joined to its flag, and the caption follows `--`, so that no text can pass for an option."""
  music = {
    "lyrics": request.lyrics,
    "language": request.vocal_language,
    "bpm": request.bpm,
    "key": request.keyscale,
    "time-signature": request.timesignature,
  }
  model = {"model": choice.model, "dit": choice.dit, "precision": choice.precision, "kernels": choice.kernels}
  adapter = {"adapter": choice.adapter, "adapter-scale": choice.adapter_scale} if choice.adapter else {}
  given = {name: value for name, value in music.items() if value} | model | adapter | options
  graphs = "--graphs" if choice.graphs else "--no-graphs"
  return ["play", *(f"--{name}={value}" for name, value in given.items()), graphs, "--", request.caption]
