"""The HTTP routes of `play --http`, and the thread of the daemon that serves them, OSC and MIDI.

It only reads the renderer's tap, so it cannot hold up the sound.
"""

import asyncio
import contextlib
import importlib.util
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from ace_tiny.errors import BadInput
from ace_tiny.system.packages import install_command
from ace_tiny.units import SAMPLE_RATE
from ace_tiny.web.address import LOOPBACK, ListenAddress
from ace_tiny.web.app import add_page, guarded_app, start
from composer import events
from composer.daemon.session import SessionSetup
from composer.live.async_client import AsyncClient
from composer.live.broadcast import AudioStreams, Broadcast
from composer.live.commands import CommandQueue
from composer.live.osc import OscProtocol
from composer.live.page_state import PageState
from composer.music.score import Score
from composer.protocol.control import Answer, Command, Status, Steer, Steered, Stop, Stopping
from composer.protocol.renderer import Sound
from composer.protocol.sockets import IPC, Server, runtime_folder

RELAY_EVERY_S = 0.1
STATUS_EVERY_S = 0.25
MAX_BODY_BYTES = 64 << 10
MAX_WAITING = 32  # commands
MAX_EVENTS_BEHIND = 100  # events

PostedCommand = TypeVar("PostedCommand", Steer, Stop)

log = logging.getLogger(__name__)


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
        web.get("/stream.mp3", self._get_mp3),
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
    self._streams.title = self._title
    self._streams.write(pcm)

    since_samples = len(pcm)
    for sound in sounds:
      since_samples -= len(sound.pcm)
      for beat in self.page_state.on_sound(sound):
        self._event_listeners.send(_json(msgspec.structs.replace(beat, in_s=round(beat.in_s - since_samples / SAMPLE_RATE, 3))))

  def _send_status(self) -> None:
    if len(self._event_listeners):
      self._event_listeners.send(_json({"type": "now", **self._now()}))

  @property
  def _title(self) -> str:
    """In the form that players split into an artist and a song."""
    return " - ".join(filter(None, [self._score.title, self.page_state.playing]))

  def _now(self) -> dict[str, Any]:
    listeners = {"listeners": self._streams.listeners, "dropped_listeners": self._streams.dropped}
    return self.page_state.snapshot() | listeners | {"title": self._title, "scheduled": self._scheduled()}

  def _scheduled(self) -> dict[str, Any] | None:
    """The schedule's next state."""
    if not (schedule := self._score.schedule):
      return None
    now_s = time.time()
    slot = schedule.at(schedule.at(now_s).end_s)
    return {"state": slot.state, "in_s": round(slot.start_s - now_s, 1)}

  async def _get_mp3(self, request: web.Request) -> web.StreamResponse:
    self._streams.station = self._score.title
    return await self._streams.mp3(request)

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


class LiveServer:
  """Keeps the HTTP, OSC and MIDI ports open for the length of a `with` block."""

  def __init__(
    self, score: Score, http: ListenAddress | None, osc_port: int | None, midi_in: str | None = None, midi_out: str | None = None
  ):
    self._score, self._http, self._osc_port = score, http, osc_port
    self._midi_in, self._midi_out = midi_in, midi_out
    self._listeners: list[events.Listener] = []
    self._status_listeners: list[Callable[[Status], None]] = []
    self._daemon = AsyncClient()
    self._resources = contextlib.AsyncExitStack()
    self._routes: LiveRoutes | None = None

  def __enter__(self) -> Self:
    self._loop = asyncio.new_event_loop()
    self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
    self._thread.start()
    with contextlib.ExitStack() as undo:
      undo.callback(self.__exit__)
      asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()
      undo.pop_all()
    return self

  def __exit__(self, *raised: object) -> None:
    asyncio.run_coroutine_threadsafe(self._resources.aclose(), self._loop).result()
    self._loop.call_soon_threadsafe(self._loop.stop)
    self._thread.join()
    self._loop.close()

  def attach(self, setup: SessionSetup) -> SessionSetup:
    """Returns `setup` with the hooks that feed this server: the audio tap, the events, the status and the control address."""

    def on_control(address: str) -> None:
      self._daemon.address = address
      setup.on_control(address)

    def on_status(status: Status) -> None:
      for listener in self._status_listeners:
        listener(status)

    destination = msgspec.structs.replace(setup.destination, tap=self._routes and self._routes.tap.address)
    return replace(
      setup, destination=destination, on_control=on_control, on_status=on_status, listeners=(*setup.listeners, *self._listeners)
    )

  async def _open(self) -> None:
    commands = CommandQueue(self._daemon)
    self._run_until_closed(commands.forward())
    if self._osc_port is not None:
      await self._open_osc(self._osc_port, commands)
    if self._http:
      folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="live-", dir=runtime_folder()))
      tap = self._resources.enter_context(Server(f"{IPC}{folder}/tap", Sound))
      routes = self._routes = LiveRoutes(self._score, self._daemon, tap)
      self._listeners.append(lambda event, _: self._soon(routes.page_state.on_event, event))
      self._status_listeners.append(lambda status: self._soon(routes.page_state.on_status, status))
      runner, url = await start(routes.app(self._http), self._http)
      self._resources.push_async_callback(runner.cleanup)
      self._resources.callback(routes.end)
      self._run_until_closed(routes.relay_audio())
      self._run_until_closed(routes.relay_status())
      query = "?token=TOKEN" if self._http.token else ""
      log.info("Listen and steer at %s%s or give a player %sstream.mp3%s", url, query, url, query)
    if self._midi_in is not None or self._midi_out is not None:
      self._open_midi(commands)

  def _soon(self, call: Callable[[Any], None], argument: object) -> None:
    """Hands a call from the daemon's thread to the server's."""
    self._loop.call_soon_threadsafe(call, argument)

  def _open_midi(self, commands: CommandQueue) -> None:
    if not importlib.util.find_spec("supriya_midi"):
      raise BadInput(f"MIDI needs an extra. Run: {install_command('midi')}")
    from composer.live import midi  # Late, since it is an extra.

    if self._midi_in is not None:
      port = self._resources.enter_context(midi.open_input(self._midi_in))
      self._run_until_closed(midi.take_steering(port, self._score.midi, commands))
    if self._midi_out is not None:
      sender = midi.ClockSender(self._resources.enter_context(midi.open_output(self._midi_out)))
      self._resources.callback(sender.close)
      self._listeners.append(sender.on_event)
      self._status_listeners.append(sender.on_status)

  async def _open_osc(self, port: int, commands: CommandQueue) -> None:
    try:
      transport, _ = await self._loop.create_datagram_endpoint(lambda: OscProtocol(commands), local_addr=(LOOPBACK, port))
    except OSError as error:
      raise BadInput(f"Cannot take OSC on port {port}: {os.strerror(error.errno or 0)}. Name another port.") from error
    self._resources.callback(transport.close)
    log.info("Taking OSC at %s, UDP port %d.", *transport.get_extra_info("sockname"))

  def _run_until_closed(self, work: Coroutine[Any, Any, None]) -> None:
    """Runs a task until the server closes."""
    task = asyncio.create_task(work)

    async def end() -> None:
      task.cancel()
      with contextlib.suppress(asyncio.CancelledError):
        await task

    self._resources.push_async_callback(end)
