"""Steering by Open Sound Control (OSC) over UDP."""

import asyncio
import contextlib
import functools
import logging
import struct
import time
from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from pythonosc import osc_message, osc_message_builder

from ace_tiny.errors import BadInput, Failure
from composer.live.commands import CommandQueue, Outcome
from composer.live.page_state import MAX_CHARACTERS
from composer.protocol.control import Ask, Status, Steer, Steered, SteerTiming, Stop, Stopping
from composer.status import printable

BUNDLE, BUNDLE_HEADER_BYTES = b"#bundle\0", 16
FIELDS = {"gain": "gain_db", "lowpass": "lowpass_hz", "duck": "duck_s", "pause": "paused"} | {
  name: name
  for name in ("caption", "role", "bpm", "key", "state", "event", "weight", "intensity", "adapter", "adapter_scale", "queue")
}
OPTIONS = FIELDS | {"at": "at", "over": "over_s", "hold": "hold_s"}
BUTTONS = ("state", "event", "role", "adapter", "queue")  # which may have their name in the address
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


def command(message: osc_message.OscMessage) -> Steer | Stop | Ask | None:
  """Returns the command that a message stands for, or None for the release of a button.

  Names and values may follow its own value in pairs, as in: /caption "dub" weight 0.3 over 8
  """
  word, _, name = message.address.strip("/").partition("/")
  word, values = word.lower(), message.params
  options: dict[str, object] = {"at": values.pop()} if len(values) == 2 and values[1] in get_args(SteerTiming) else {}
  own_values = 0 if name else 1  # A button needs none.
  while len(values) >= own_values + 2 and isinstance(values[-2], str) and values[-2].lower() in OPTIONS:
    options[OPTIONS[values[-2].lower()]] = values[-1]
    del values[-2:]

  if word in ("stop", "coming") or (name and word in BUTTONS):
    if values and not values[0]:
      return None
    if word in ("stop", "coming"):
      return Stop() if word == "stop" else Ask()
    word, values, options = ("state", [name], options | {"queue": True}) if word == "queue" else (word, [name], options)
  elif name or word not in FIELDS:
    raise BadInput(f"There is no address {message.address[:80]!r}. Use one of: /{', /'.join(FIELDS)}, /coming, /stop.")

  if len(values) != 1 or values[0] is None:
    raise BadInput(f"/{word} takes one value, and got {len(values)}. Any more come in pairs, such as: over 8")
  fields = {FIELDS[word]: values[0]} | options
  for field in ("bpm", "paused", "queue"):
    if isinstance(value := fields.get(field), float) and abs(value) < 1e6:  # Many senders have only floats.
      fields[field] = round(value)
  try:
    return msgspec.convert(fields, Steer, strict=False)
  except msgspec.ValidationError as error:
    raise BadInput(f"/{word} cannot be {' '.join(map(str, fields.values()))[:80]}: {error}.") from error


class OscProtocol(asyncio.DatagramProtocol):
  """Receives OSC, passes it on to the daemon, and replies to the sender."""

  def __init__(self, commands: CommandQueue):
    self._commands = commands
    self._warned_s = -WARN_EVERY_S

  def connection_made(self, transport: Any) -> None:
    self._transport: asyncio.DatagramTransport = transport

  def datagram_received(self, data: bytes, addr: Any) -> None:
    with self._refuse_on_failure(addr):
      for message in list(parse_packet(data)):
        with self._refuse_on_failure(addr):
          if request := command(message):
            self._commands.put(request, functools.partial(self._answer, addr))

  @contextlib.contextmanager
  def _refuse_on_failure(self, sender: Any) -> Iterator[None]:
    try:
      yield
    except Failure as error:
      self._answer(sender, error)

  def _answer(self, sender: Any, outcome: Outcome) -> None:
    """A failure becomes a /refused reply, and a warning at most once a second."""
    match outcome:
      case Steered(heard_in_s):
        self._reply(sender, "/steered", heard_in_s)
      case Stopping(ends_in_s):
        self._reply(sender, "/stopping", ends_in_s)
      case Status(coming=coming):
        self._reply(sender, "/coming", *((printable(coming.text[:MAX_CHARACTERS]), coming.in_s) if coming else ()))
      case Failure():
        self._reply(sender, "/refused", printable(str(outcome)))
        if time.monotonic() - self._warned_s >= WARN_EVERY_S:  # Few senders read replies.
          self._warned_s = time.monotonic()
          log.warning("Refused an OSC message. %s", printable(str(outcome)))

  def _reply(self, sender: Any, address: str, *values: str | float | None) -> None:
    builder = osc_message_builder.OscMessageBuilder(address)
    for value in values:
      if value is not None:
        builder.add_arg(value)
    self._transport.sendto(builder.build().dgram, sender)
