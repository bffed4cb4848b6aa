"""The MIDI ports of `play`: steering comes in, and beat clock goes out. They need the `midi` extra."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from typing import TypeVar

import msgspec
from supriya_midi import MidiIn, MidiOut, RtMidiAPI, RtMidiError, get_compiled_apis

from ace_tiny.audio.levels import LATENCY_SAMPLES
from ace_tiny.errors import BadInput, Failure, as_flag
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.live.commands import CommandQueue, Outcome
from composer.live.midi_clock import MidiClock
from composer.music.midi_map import MidiMap
from composer.protocol.control import Status, Steer
from composer.protocol.worker import Section
from composer.renderer.mixer import BLOCK_SAMPLES
from composer.status import printable

CLIENT_NAME = "ace-tiny"
VIRTUAL = "virtual"
POLL_EVERY_S = 0.005
WARN_EVERY_S = 1.0
MIXED_AHEAD_S = (BLOCK_SAMPLES + LATENCY_SAMPLES) / SAMPLE_RATE  # A position counts the block on its way out, and the limiter.

Port = TypeVar("Port", MidiIn, MidiOut)

log = logging.getLogger(__name__)


def open_input(name: str) -> MidiIn:
  return _open_port(MidiIn, "--midi-in", name, "steering")


def open_output(name: str) -> MidiOut:
  return _open_port(MidiOut, "--midi-out", name, "clock")


def _open_port(kind: type[Port], flag: str, name: str, own_name: str) -> Port:
  """The port whose name holds `name`. For VIRTUAL it is a new one, to which other programs connect."""
  for api in get_compiled_apis():  # On Linux, ALSA and then JACK.
    with contextlib.suppress(RuntimeError, RtMidiError):
      if api != RtMidiAPI.RTMIDI_DUMMY:
        port = kind(api, CLIENT_NAME)
        if name.lower() == VIRTUAL:
          return port.open_virtual_port(own_name)
        return port.open_port(find_port(flag, name, port.get_ports()), own_name)
  raise BadInput(f"Cannot open {flag} {name[:80]!r}: it is in use, or there is no MIDI system. On Linux, run: modprobe snd-seq")


def find_port(flag: str, name: str, names: list[str]) -> int:
  exact = [number for number, each in enumerate(names) if each.casefold() == name.casefold()]
  found = exact or [number for number, each in enumerate(names) if name.casefold() in each.casefold()]
  if len(found) != 1:
    choices = ", ".join(repr(names[number]) for number in found or range(len(names)))
    cure = f"Use {VIRTUAL}, or one of: {choices}." if choices else f"There are none: connect one, or use {VIRTUAL}."
    raise BadInput(f"{flag} {name[:80]!r} matches {len(found) or 'no'} MIDI ports. {cure}")
  return found[0]


async def take_steering(port: MidiIn, midi_map: MidiMap, commands: CommandQueue) -> None:
  """Steers by what arrives at a port, for ever."""
  warned_s = -WARN_EVERY_S

  def warn(outcome: Outcome) -> None:
    nonlocal warned_s
    if isinstance(outcome, Failure) and time.monotonic() - warned_s >= WARN_EVERY_S:
      warned_s = time.monotonic()
      log.warning("Refused a MIDI message. %s", printable(outcome.worded(as_flag)))

  while True:
    await asyncio.sleep(POLL_EVERY_S)
    while received := port.get_message():
      if fields := midi_map.fields(bytes(received[0])):
        commands.put(msgspec.convert(fields, Steer), warn)


class ClockSender:
  """Sends beat clock to a port from a thread of its own, which alone touches the port and the clock."""

  def __init__(self, port: MidiOut):
    self._port = port
    self._clock = MidiClock(latency_s=MIXED_AHEAD_S)
    self._news: queue.SimpleQueue[tuple[Status | events.Event | None, float]] = queue.SimpleQueue()
    self._thread = threading.Thread(target=self._run, name="midi clock", daemon=True)
    self._thread.start()

  def on_status(self, status: Status) -> None:
    self._news.put((status, time.monotonic()))

  def on_event(self, event: events.Event, section: Section | None) -> None:
    self._news.put((event, time.monotonic()))

  def close(self) -> None:
    self._news.put((None, 0.0))
    self._thread.join()

  def _run(self) -> None:
    wait_s = 0.0
    while True:
      with contextlib.suppress(queue.Empty):
        match self._news.get(timeout=min(wait_s, 1.0)):
          case None, _:
            self._send(self._clock.stop())
            return
          case Status() as status, now_s:
            self._clock.on_status(status, now_s)
          case events.Heard(position), _:
            self._clock.latency_s = MIXED_AHEAD_S + position.latency_s
          case events.Spliced(grid=grid), _ if grid.sure:
            self._clock.beats_per_bar = grid.beats_per_bar
      messages, wait_s = self._clock.poll(time.monotonic())
      self._send(messages)

  def _send(self, messages: list[bytes]) -> None:
    with contextlib.suppress(RtMidiError):  # A device that was unplugged must not stop the music, nor fill its log.
      for message in messages:
        self._port.send_message(message)
