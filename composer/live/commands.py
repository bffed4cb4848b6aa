"""Passes the commands of controllers, by OSC or MIDI, to the daemon."""

import asyncio
from collections.abc import Callable, Hashable

from ace_tiny.errors import BadInput, Failure
from composer.live.async_client import AsyncClient
from composer.protocol.control import Ask, Status, Steer, Steered, Stop, Stopping

MAX_WAITING = 32

Outcome = Steered | Stopping | Status | Failure


class CommandQueue:
  """Sends commands one at a time. A fader sends far more than is needed, so a waiting one gives way to the next of its kind."""

  def __init__(self, daemon: AsyncClient):
    self._daemon = daemon
    self._waiting: dict[Hashable, tuple[Steer | Stop | Ask, Callable[[Outcome], None]]] = {}
    self._arrival = asyncio.Event()

  def put(self, command: Steer | Stop | Ask, on_outcome: Callable[[Outcome], None]) -> None:
    kind = _kind(command)
    self._waiting.pop(kind, None)
    if len(self._waiting) >= MAX_WAITING:
      on_outcome(BadInput(f"{MAX_WAITING} commands are already waiting. Send fewer."))
      return
    self._waiting[kind] = command, on_outcome
    self._arrival.set()

  async def forward(self) -> None:
    """Sends the waiting commands to the daemon, for ever."""
    while await self._arrival.wait():
      self._arrival.clear()
      while self._waiting:
        command, on_outcome = self._waiting.pop(next(iter(self._waiting)))
        on_outcome(await self._outcome(command))

  async def _outcome(self, command: Steer | Stop | Ask) -> Outcome:
    try:
      if isinstance(command, Steer):
        return await self._daemon.call(command, Steered)
      return await self._daemon.call(command, Stopping) if isinstance(command, Stop) else await self._daemon.call(command, Status)
    except Failure as error:
      return error


def _kind(command: Steer | Stop | Ask) -> Hashable:
  """Commands of one kind set the same fields. Each stinger is a kind of its own, and so is each request."""
  if not isinstance(command, Steer):
    return type(command)
  if command.queue:
    return object()
  return command.event, *(name for name in command.__struct_fields__ if getattr(command, name) is not None)
