"""Runs the HTTP and OSC servers on one thread of the daemon. It only reads the renderer's tap, so it cannot hold up the sound."""

import asyncio
import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, Self

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.web.address import LOOPBACK, ListenAddress
from ace_tiny.web.app import start
from composer import events
from composer.client import AsyncClient
from composer.daemon.session import SessionSetup
from composer.live.osc import OscProtocol
from composer.live.routes import LiveRoutes
from composer.music.score import Score
from composer.protocol.control import Status
from composer.protocol.renderer import Sound
from composer.protocol.sockets import IPC, Server, runtime_folder
from composer.protocol.worker import Section

log = logging.getLogger(__name__)


class LiveServer:
  """Keeps the HTTP and OSC ports open for the length of a `with` block."""

  def __init__(self, score: Score, http: ListenAddress | None, osc_port: int | None):
    self._score, self._http, self._osc_port = score, http, osc_port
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

    def listener(event: events.Event, section: Section | None) -> None:
      if self._routes:
        self._loop.call_soon_threadsafe(self._routes.page_state.on_event, event)

    def on_status(status: Status) -> None:
      if self._routes:
        self._loop.call_soon_threadsafe(self._routes.page_state.on_status, status)

    destination = msgspec.structs.replace(setup.destination, tap=self._routes and self._routes.tap.address)
    return replace(
      setup, destination=destination, on_control=on_control, on_status=on_status, listeners=(*setup.listeners, listener)
    )

  async def _open(self) -> None:
    if self._osc_port is not None:
      await self._open_osc(self._osc_port)
    if self._http:
      folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="live-", dir=runtime_folder()))
      tap = self._resources.enter_context(Server(f"{IPC}{folder}/tap", Sound))
      routes = self._routes = LiveRoutes(self._score, self._daemon, tap)
      runner, url = await start(routes.app(self._http), self._http)
      self._resources.push_async_callback(runner.cleanup)
      self._resources.callback(routes.end)
      self._run_until_closed(routes.relay_audio())
      self._run_until_closed(routes.relay_status())
      query = "?token=TOKEN" if self._http.token else ""
      log.info("Listen and steer at %s%s or give a player %sstream.mp3%s", url, query, url, query)

  async def _open_osc(self, port: int) -> None:
    try:
      transport, osc = await self._loop.create_datagram_endpoint(lambda: OscProtocol(self._daemon), local_addr=(LOOPBACK, port))
    except OSError as error:
      raise BadInput(f"Cannot take OSC on port {port}: {os.strerror(error.errno or 0)}. Name another port.") from error
    self._resources.callback(transport.close)
    self._run_until_closed(osc.forward_commands())
    log.info("Taking OSC at %s, UDP port %d.", *transport.get_extra_info("sockname"))

  def _run_until_closed(self, work: Coroutine[Any, Any, None]) -> None:
    """Runs a task until the server closes."""
    task = asyncio.create_task(work)

    async def end() -> None:
      task.cancel()
      with contextlib.suppress(asyncio.CancelledError):
        await task

    self._resources.push_async_callback(end)
