"""MIDI beat clock that follows the music's beat grid. It has no port, thread or clock of its own."""

import math
from collections import deque

from composer.protocol.control import Status

CLOCK, START, CONTINUE, STOP, SONG_POSITION = 0xF8, 0xFA, 0xFB, 0xFC, 0xF2
TICKS_PER_BEAT = 24
SIXTEENTHS_PER_BEAT, MAX_SIXTEENTHS = 4, 1 << 14  # the unit of a song position, and its range
OFFSET_WINDOW_S = 3.0
ROUNDING_S = 0.002  # of the times in a status
NOTICE_S = 0.02  # by which Start comes before its clock
MAX_LATE_S = 1.0


class MidiClock:
  """Turns statuses into timed MIDI messages: 24 clocks to each beat, and a transport whose bars are the music's.

  Each clock aims at the next beat as it is known then, so a change of tempo or a join is caught up within a beat. Where the
  beat is unsure the last tempo goes on. Times without `now` in their name are on the output's clock.
  """

  def __init__(self, latency_s: float):
    self.beats_per_bar = 4
    self.latency_s = latency_s  # from a position to the listener
    self._offsets: deque[tuple[float, float]] = deque()  # when a status came, and the output's clock less that time
    self._beats_s: list[float] = []
    self._downbeats_s: list[float] = []
    self._beat_s = 0.5
    self._sounding = False
    self._last_s: float | None = None  # of the last clock, or None while the transport stands
    self._ticks = 0  # the song position of the next clock

  def on_status(self, status: Status, now_s: float) -> None:
    self._offsets.append((now_s, status.seconds - now_s))
    while self._offsets[0][0] < now_s - OFFSET_WINDOW_S:
      self._offsets.popleft()
    self._sounding = status.phase in ("playing", "ending")
    self._beat_s = 60 / status.bpm if status.bpm else self._beat_s

    def merged(known_s: list[float], coming_s: tuple[float, ...]) -> list[float]:
      """A status lists only the beats that have yet to be mixed, and the speaker is behind that."""
      return [*(t_s for t_s in known_s if status.seconds - OFFSET_WINDOW_S < t_s < status.seconds + ROUNDING_S), *coming_s]

    self._beats_s, self._downbeats_s = merged(self._beats_s, status.beats_s), merged(self._downbeats_s, status.downbeats_s)

  def poll(self, now_s: float) -> tuple[list[bytes], float]:
    """The messages that are due, and how long it is until the next."""
    if not self._sounding:
      return self.stop(), math.inf
    heard_s = now_s + max(offset_s for _, offset_s in self._offsets) - self.latency_s  # The freshest position says the most.
    if self._last_s is None:
      return self._start(heard_s)
    if heard_s - self._last_s > MAX_LATE_S:
      return self.stop(), 0.0

    messages = []
    while (due_s := self._next_tick_s(self._last_s)) <= heard_s:
      messages.append(bytes([CLOCK]))
      self._last_s = due_s
      self._ticks += 1
      if self._ticks % TICKS_PER_BEAT == 0 and self._ticks % self._bar_ticks and self._is_downbeat(self._next_tick_s(due_s)):
        messages += [bytes([STOP]), *self._go_on_from_a_bar()]
    return messages, due_s - heard_s

  def stop(self) -> list[bytes]:
    running, self._last_s = self._last_s is not None, None
    return [bytes([STOP])] if running else []

  @property
  def _bar_ticks(self) -> int:
    return TICKS_PER_BEAT * self.beats_per_bar

  def _start(self, heard_s: float) -> tuple[list[bytes], float]:
    """The transport runs from the first clock after Start or Continue, which is to be a downbeat."""
    wait_s = min((t_s - heard_s for t_s in self._downbeats_s if t_s >= heard_s), default=math.inf)
    if wait_s > NOTICE_S + ROUNDING_S:
      return [], wait_s - NOTICE_S
    self._last_s = heard_s + wait_s - self._beat_s / TICKS_PER_BEAT
    return self._go_on_from_a_bar() if self._ticks else [bytes([START])], wait_s

  def _go_on_from_a_bar(self) -> list[bytes]:
    """Move the song position up to the next bar line."""
    max_bars = MAX_SIXTEENTHS // (SIXTEENTHS_PER_BEAT * self.beats_per_bar)
    self._ticks = math.ceil(self._ticks / self._bar_ticks) % max_bars * self._bar_ticks
    high, low = divmod(self._ticks * SIXTEENTHS_PER_BEAT // TICKS_PER_BEAT, 128)
    return [bytes([SONG_POSITION, low, high]), bytes([CONTINUE])]

  def _next_tick_s(self, last_s: float) -> float:
    ticks_left = -self._ticks % TICKS_PER_BEAT + 1  # up to the next beat's own
    expected_s = last_s + ticks_left * self._beat_s / TICKS_PER_BEAT
    beats_s = [t_s for t_s in self._beats_s if (last_s + expected_s) / 2 < t_s < expected_s + self._beat_s]
    return last_s + (min(beats_s, key=lambda t_s: abs(t_s - expected_s), default=expected_s) - last_s) / ticks_left

  def _is_downbeat(self, t_s: float) -> bool:
    return any(abs(t_s - downbeat_s) <= ROUNDING_S for downbeat_s in self._downbeats_s)
