"""The HTTP routes, and the two loops that feed them."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from ace_tiny.errors import BadInput
from ace_tiny.units import SAMPLE_RATE
from ace_tiny.web.address import ListenAddress
from ace_tiny.web.guard import guarded_app
from ace_tiny.web.page import add_page
from composer.live.broadcast import Broadcast, Streams
from composer.live.daemon_client import DaemonClient
from composer.live.page_state import PageState
from composer.music.score import Score
from composer.protocol.control import Steer, Steered, Stop, Stopping
from composer.protocol.sockets import Server

RELAY_EVERY_S = 0.1
STATUS_EVERY_S = 0.25
MOST_BODY_BYTES = 64 << 10
MOST_WAITING = 32  # commands
MOST_BEHIND = 100  # events

Order = TypeVar("Order", Steer, Stop)


class LiveRoutes:
  def __init__(self, score: Score, line: DaemonClient, tap: Server):
    self._score, self._line, self._tap = score, line, tap
    self.board, self._streams, self._watchers = PageState(), Streams(), Broadcast[str](MOST_BEHIND)
    self._turns = asyncio.Semaphore(MOST_WAITING)

  def app(self, listen: ListenAddress) -> web.Application:
    app = guarded_app(listen, MOST_BODY_BYTES)
    add_page(app, "live", Path(__file__).with_name("static"))
    app.add_routes(
      [
        web.get("/stream.mp3", self._streams.mp3),
        web.get("/stream.wav", self._streams.wav),
        web.get("/now", self._get_now),
        web.get("/score", self._get_score),
        web.get("/events", self._events),
        web.post("/steer", self._steer),
        web.post("/stop", self._stop),
      ]
    )
    return app

  async def relay(self) -> None:
    while True:
      await asyncio.sleep(RELAY_EVERY_S)
      self._pass_on_sound()

  async def watch(self) -> None:
    while True:
      self._pass_on_status()
      await asyncio.sleep(STATUS_EVERY_S)

  def end(self) -> None:
    self._pass_on_sound()
    self._pass_on_status()
    self._streams.end()
    self._watchers.end()

  def _pass_on_sound(self) -> None:
    if not (sounds := [sound for _, sound in self._tap.receive()]):
      return
    pcm = np.concatenate([sound.pcm for sound in sounds])
    self._streams.write(pcm)
    since_samples = len(pcm)
    for sound in sounds:
      since_samples -= len(sound.pcm)
      for beat in self.board.hear(sound):
        self._watchers.send(_json(msgspec.structs.replace(beat, in_s=round(beat.in_s - since_samples / SAMPLE_RATE, 3))))

  def _pass_on_status(self) -> None:
    if len(self._watchers):
      self._watchers.send(_json({"type": "now", **self._now()}))

  def _now(self) -> dict[str, Any]:
    return self.board.now() | {"listeners": self._streams.listeners, "dropped_listeners": self._streams.dropped}

  async def _get_now(self, request: web.Request) -> web.Response:
    return web.json_response(self._now(), dumps=_json)

  async def _get_score(self, request: web.Request) -> web.Response:
    score = self._score
    return web.json_response({"states": list(score.states), "roles": list(score.roles), "events": score.event_names})

  async def _events(self, request: web.Request) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(max_msg_size=1024, compress=False, timeout=1.0)
    if not socket.can_prepare(request):
      raise BadInput("/events is a WebSocket. Open it as one, or ask /now.")

    async def tell() -> None:
      with contextlib.suppress(ConnectionError):
        async for text in texts:
          await socket.send_str(text)
        await socket.close()

    with self._watchers.seat(request) as texts:
      await socket.prepare(request)
      teller = asyncio.create_task(tell())
      try:
        async for _ in socket:  # Reading answers pings, and notices a close.
          pass
      finally:
        teller.cancel()
    return socket

  async def _steer(self, request: web.Request) -> web.Response:
    if (steer := await _order(request, Steer)) == Steer(at=steer.at):
      raise BadInput('There is nothing to change. Send a JSON object such as {"caption": "dark techno"}.')
    async with self._turn():
      return web.json_response(msgspec.structs.asdict(await self._line.call(steer, Steered)))

  async def _stop(self, request: web.Request) -> web.Response:
    stop = await _order(request, Stop)
    async with self._turn():
      return web.json_response(msgspec.structs.asdict(await self._line.call(stop, Stopping)))

  def _turn(self) -> asyncio.Semaphore:
    if self._turns.locked():
      raise web.HTTPTooManyRequests(text=f"{MOST_WAITING} commands are already waiting. Send fewer.")
    return self._turns


async def _order(request: web.Request, kind: type[Order]) -> Order:
  try:
    return msgspec.json.decode((await request.read()).decode("utf-8-sig").strip() or "{}", type=kind)
  except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
    raise BadInput(f"The command is not valid: {str(error)[:300]}. Send a JSON object, as in docs/live.md.") from error


def _json(value: object) -> str:
  return msgspec.json.encode(value).decode()
