"""Steering by Open Sound Control. A fader sends far more than is needed, so a waiting message gives way to its successor."""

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
from composer.cli.terminal import printable
from composer.live.daemon_client import DaemonClient
from composer.protocol.control import Steer, Steered, Stop, Stopping, Timed

BUNDLE, BUNDLE_HEADER_BYTES = b"#bundle\0", 16
FIELDS = {"gain": "gain_db", "lowpass": "lowpass_hz", "duck": "duck_s", "pause": "paused"} | {
  name: name for name in ("caption", "role", "bpm", "key", "state", "event")
}
BUTTONS = ("state", "event", "role")  # which may have their name in the address
MOST_WAITING = 32
MOST_BYTES = 8192
WARN_EVERY_S = 1.0

log = logging.getLogger(__name__)


def messages(packet: bytes) -> Iterator[osc_message.OscMessage]:
  """python-osc's own reading of a bundle never returns if an element's size is negative."""
  if len(packet) > MOST_BYTES:
    raise BadInput(f"The packet is over {MOST_BYTES} bytes. Send less.")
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
  """None for a button that is let go."""
  word, _, name = message.address.strip("/").partition("/")
  word, values, timing = word.lower(), message.params, {}
  if len(values) == 2 and values[1] in get_args(Timed):
    timing = {"at": values.pop()}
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


class Osc(asyncio.DatagramProtocol):
  def __init__(self, line: DaemonClient):
    self._line, self._warned_s = line, -WARN_EVERY_S
    self._waiting: dict[str, tuple[Steer | Stop, Any]] = {}
    self._arrival = asyncio.Event()

  def connection_made(self, transport: Any) -> None:
    self._transport: asyncio.DatagramTransport = transport

  def datagram_received(self, data: bytes, addr: Any) -> None:
    with self._refusing(addr):
      for message in list(messages(data)):
        with self._refusing(addr):
          if wish := command(message):
            self._add(f"{message.address.lower()} {wish.event if isinstance(wish, Steer) else ''}", wish, addr)

  async def obey(self) -> None:
    while await self._arrival.wait():
      self._arrival.clear()
      while self._waiting:
        wish, sender = self._waiting.pop(next(iter(self._waiting)))
        with self._refusing(sender):
          if isinstance(wish, Stop):
            self._reply(sender, "/stopping", (await self._line.call(wish, Stopping)).ends_in_s)
          else:
            self._reply(sender, "/steered", (await self._line.call(wish, Steered)).heard_in_s)

  def _add(self, kind: str, wish: Steer | Stop, sender: Any) -> None:
    self._waiting.pop(kind, None)
    if len(self._waiting) >= MOST_WAITING:
      raise BadInput(f"{MOST_WAITING} commands are already waiting. Send fewer.")
    self._waiting[kind] = wish, sender
    self._arrival.set()

  @contextlib.contextmanager
  def _refusing(self, sender: Any) -> Iterator[None]:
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
