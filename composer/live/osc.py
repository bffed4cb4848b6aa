"""Steering by Open Sound Control (OSC) over UDP."""

import asyncio
import contextlib
import logging
import struct
import time
from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from pythonosc import osc_message, osc_message_builder

from ace_tiny.errors import BadInput, Failure
from composer.client import AsyncClient
from composer.protocol.control import Steer, Steered, SteerTiming, Stop, Stopping
from composer.status import printable

BUNDLE, BUNDLE_HEADER_BYTES = b"#bundle\0", 16
FIELDS = {"gain": "gain_db", "lowpass": "lowpass_hz", "duck": "duck_s", "pause": "paused"} | {
  name: name for name in ("caption", "role", "bpm", "key", "state", "event")
}
BUTTONS = ("state", "event", "role")  # which may have their name in the address
MAX_WAITING = 32
MAX_BYTES = 8192
WARN_EVERY_S = 1.0

log = logging.getLogger(__name__)


def parse_packet(packet: bytes) -> Iterator[osc_message.OscMessage]:
  """Yields a packet's messages. python-osc's own reading of a bundle never returns if an element's size is negative."""
  if len(packet) > MAX_BYTES:
    raise BadInput(f"The packet is over {MAX_BYTES} bytes. Send less.")
  parts = [packet]
  try:
    while parts:
      if not (part := parts.pop()).startswith(BUNDLE):
        yield osc_message.OscMessage(part)
        continue
      elements, at = [], BUNDLE_HEADER_BYTES
      while at < len(part):
        (size,) = struct.unpack_from(">I", part, at)
        elements.append(part[at + 4 : at + 4 + size])
        at += 4 + size
      parts += reversed(elements)
  except (osc_message.ParseError, struct.error, ValueError) as error:
    raise BadInput("The packet is not OSC. Send OSC 1.0 over UDP, with text in UTF-8.") from error


def command(message: osc_message.OscMessage) -> Steer | Stop | None:
  """Returns the command that a message stands for, or None for the release of a button."""
  word, _, name = message.address.strip("/").partition("/")
  word, values = word.lower(), message.params
  timing = {"at": values.pop()} if len(values) == 2 and values[1] in get_args(SteerTiming) else {}

  if word == "stop" or (name and word in BUTTONS):
    if values and not values[0]:
      return None
    if word == "stop":
      return Stop()
    values = [name]
  elif name or word not in FIELDS:
    raise BadInput(f"There is no address {message.address[:80]!r}. Use one of: /{', /'.join(FIELDS)}, /stop.")

  if len(values) != 1 or values[0] is None:
    raise BadInput(f"/{word} takes one value, and got {len(values)}.")
  value = values[0]
  if isinstance(value, float) and word in ("bpm", "pause") and abs(value) < 1e6:  # Many senders have only floats.
    value = round(value)
  try:
    return msgspec.convert({FIELDS[word]: value} | timing, Steer, strict=False)
  except msgspec.ValidationError as error:
    raise BadInput(f"/{word} cannot be {str(value)[:80]}: {error}.") from error


class OscProtocol(asyncio.DatagramProtocol):
  """Receives OSC, forwards it to the daemon, and replies to the sender.

  A fader sends far more than is needed, so a waiting command gives way to the next one for the same address.
  """

  def __init__(self, daemon: AsyncClient):
    self._daemon = daemon
    self._warned_s = -WARN_EVERY_S
    self._waiting: dict[str, tuple[Steer | Stop, Any]] = {}
    self._arrival = asyncio.Event()

  def connection_made(self, transport: Any) -> None:
    self._transport: asyncio.DatagramTransport = transport

  def datagram_received(self, data: bytes, addr: Any) -> None:
    with self._refuse_on_failure(addr):
      for message in list(parse_packet(data)):
        with self._refuse_on_failure(addr):
          if request := command(message):
            self._enqueue(f"{message.address.lower()} {request.event if isinstance(request, Steer) else ''}", request, addr)

  async def forward_commands(self) -> None:
    """Sends the waiting commands to the daemon, for ever."""
    while await self._arrival.wait():
      self._arrival.clear()
      while self._waiting:
        request, sender = self._waiting.pop(next(iter(self._waiting)))
        with self._refuse_on_failure(sender):
          if isinstance(request, Stop):
            self._reply(sender, "/stopping", (await self._daemon.call(request, Stopping)).ends_in_s)
          else:
            self._reply(sender, "/steered", (await self._daemon.call(request, Steered)).heard_in_s)

  def _enqueue(self, kind: str, request: Steer | Stop, sender: Any) -> None:
    self._waiting.pop(kind, None)
    if len(self._waiting) >= MAX_WAITING:
      raise BadInput(f"{MAX_WAITING} commands are already waiting. Send fewer.")
    self._waiting[kind] = request, sender
    self._arrival.set()

  @contextlib.contextmanager
  def _refuse_on_failure(self, sender: Any) -> Iterator[None]:
    """Turns a failure into a /refused reply, and a warning at most once a second."""
    try:
      yield
    except Failure as error:
      self._reply(sender, "/refused", printable(str(error)))
      if time.monotonic() - self._warned_s >= WARN_EVERY_S:  # Few senders read replies.
        self._warned_s = time.monotonic()
        log.warning("Refused an OSC message. %s", printable(str(error)))

  def _reply(self, sender: Any, address: str, value: str | float | None) -> None:
    builder = osc_message_builder.OscMessageBuilder(address)
    if value is not None:
      builder.add_arg(value)
    self._transport.sendto(builder.build().dgram, sender)
