"""The HTTP routes of `play --http`, and the two loops that feed its streams and its WebSocket."""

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
from ace_tiny.web.app import add_page, guarded_app
from composer.client import AsyncClient
from composer.live.broadcast import AudioStreams, Broadcast
from composer.live.page_state import PageState
from composer.music.score import Score
from composer.protocol.control import Answer, Command, Steer, Steered, Stop, Stopping
from composer.protocol.sockets import Server

RELAY_EVERY_S = 0.1
STATUS_EVERY_S = 0.25
MAX_BODY_BYTES = 64 << 10
MAX_WAITING = 32  # commands
MAX_EVENTS_BEHIND = 100  # events

PostedCommand = TypeVar("PostedCommand", Steer, Stop)


class LiveRoutes:
  """Serves the page, the audio streams, the status and steering. `tap` receives the renderer's output."""

  def __init__(self, score: Score, daemon: AsyncClient, tap: Server):
    self._score, self._daemon, self.tap = score, daemon, tap
    self.page_state = PageState()
    self._streams = AudioStreams()
    self._event_listeners = Broadcast[str](MAX_EVENTS_BEHIND)
    self._command_slots = asyncio.Semaphore(MAX_WAITING)

  def app(self, listen: ListenAddress) -> web.Application:
    app = guarded_app(listen, MAX_BODY_BYTES)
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

  async def relay_audio(self) -> None:
    """Sends the renderer's output to the streams, and its beats to /events, for ever."""
    while True:
      await asyncio.sleep(RELAY_EVERY_S)
      self._send_audio()

  async def relay_status(self) -> None:
    """Sends the status to /events, for ever."""
    while True:
      self._send_status()
      await asyncio.sleep(STATUS_EVERY_S)

  def end(self) -> None:
    """Sends what is left, and ends every stream."""
    self._send_audio()
    self._send_status()
    self._streams.end()
    self._event_listeners.end()

  def _send_audio(self) -> None:
    if not (sounds := [sound for _, sound in self.tap.receive()]):
      return
    pcm = np.concatenate([sound.pcm for sound in sounds])
    self._streams.write(pcm)

    since_samples = len(pcm)
    for sound in sounds:
      since_samples -= len(sound.pcm)
      for beat in self.page_state.on_sound(sound):
        self._event_listeners.send(_json(msgspec.structs.replace(beat, in_s=round(beat.in_s - since_samples / SAMPLE_RATE, 3))))

  def _send_status(self) -> None:
    if len(self._event_listeners):
      self._event_listeners.send(_json({"type": "now", **self._now()}))

  def _now(self) -> dict[str, Any]:
    return self.page_state.snapshot() | {"listeners": self._streams.listeners, "dropped_listeners": self._streams.dropped}

  async def _get_now(self, request: web.Request) -> web.Response:
    return web.json_response(self._now(), dumps=_json)

  async def _get_score(self, request: web.Request) -> web.Response:
    return web.json_response(
      {"states": list(self._score.states), "roles": list(self._score.roles), "events": self._score.event_names}
    )

  async def _events(self, request: web.Request) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(max_msg_size=1024, compress=False, timeout=1.0)
    if not socket.can_prepare(request):
      raise BadInput("/events is a WebSocket. Open it as one, or ask /now.")

    async def send_events() -> None:
      with contextlib.suppress(ConnectionError):
        async for text in texts:
          await socket.send_str(text)
        await socket.close()

    with self._event_listeners.subscribe(request) as texts:
      await socket.prepare(request)
      sender = asyncio.create_task(send_events())
      try:
        async for _ in socket:  # Reading answers pings, and notices a close.
          pass
      finally:
        sender.cancel()
    return socket

  async def _steer(self, request: web.Request) -> web.Response:
    steer = await _parse_command(request, Steer)
    if steer == Steer(at=steer.at):
      raise BadInput('There is nothing to change. Send a JSON object such as {"caption": "dark techno"}.')
    return await self._forward(steer, Steered)

  async def _stop(self, request: web.Request) -> web.Response:
    return await self._forward(await _parse_command(request, Stop), Stopping)

  async def _forward(self, command: Command, kind: type[Answer]) -> web.Response:
    if self._command_slots.locked():
      raise web.HTTPTooManyRequests(text=f"{MAX_WAITING} commands are already waiting. Send fewer.")
    async with self._command_slots:
      reply = await self._daemon.call(command, kind)
    return web.json_response(msgspec.structs.asdict(reply))


async def _parse_command(request: web.Request, kind: type[PostedCommand]) -> PostedCommand:
  try:
    return msgspec.json.decode((await request.read()).decode("utf-8-sig").strip() or "{}", type=kind)
  except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
    raise BadInput(f"The command is not valid: {str(error)[:300]}. Send a JSON object, as in docs/reference/live.md.") from error


def _json(value: object) -> str:
  return msgspec.json.encode(value).decode()
