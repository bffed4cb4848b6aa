"""Delivers a drive's events to the daemon: from a recording as the music's clock passes them, or live."""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import msgspec

from ace_tiny.system.clock import awake_s
from composer.drive.detector import EventDetector
from composer.drive.motion import PARKED_AFTER_S
from composer.drive.schema import RESTS, DriveEvent, Reading

MISSED_WITHIN_S = 10.0
REST_S = 10.0  # what is left of the time between two trips: an ending, and a short silence

DELAY_S = 0.01  # longer than the limiter looks ahead, so that an event cannot touch a sample before its own time
MAX_QUEUED = 4096  # readings
CLOCK_RESET_S = 1.0  # A source whose time goes back by more has restarted. Less is two of its sensors out of step.


@dataclass(frozen=True)
class RecordedDrive:
  """A recorded drive, as the events that a live one would have given."""

  events: list[DriveEvent]  # on the log's own clock, up to an `end`
  duration_s: float

  @property
  def notable(self) -> list[DriveEvent]:
    """The events to show a user: all but the speed, and the log's end only if that is an arrival."""
    return [
      msgspec.structs.replace(event, t=round(min(event.t, self.duration_s), 3))
      for event in self.events
      if event.kind not in ("speed", "end") and not (event.kind == "pause" and event.t >= self.duration_s)
    ]

  @property
  def top_speed_mps(self) -> float:
    return max(event.speed_mps or 0.0 for event in self.events)

  @property
  def skipped_s(self) -> float:
    """The parked time that a replay leaves out."""
    *_, end = without_rests(self.events)
    return round(self.events[-1].t - end.t, 3)


def detect_events(readings: Iterable[Reading]) -> RecordedDrive:
  """Detects the events of a whole log.

  A long gap is the logger switched off. That shows, as the log's end does, only when the next reading fails to come.
  """
  detector, last_t, missed_t = EventDetector(), 0.0, 0.0
  events: list[DriveEvent] = []
  for reading in readings:
    if (step_s := reading.t - last_t) > PARKED_AFTER_S:
      events += detector.close(missed_t)
      step_s = 0.0
    events += detector.update(reading)
    last_t, missed_t = reading.t, max(missed_t, reading.t + min(1.5 * step_s, MISSED_WITHIN_S))
  return RecordedDrive([*events, *detector.close(missed_t), DriveEvent(missed_t, "end")], last_t)


def without_rests(events: Iterable[DriveEvent]) -> Iterator[DriveEvent]:
  """Moves events to the music's clock, from which the time parked between trips is cut."""
  skipped_s, resume_t = 0.0, None
  for event in events:
    if resume_t is not None and event.t - skipped_s > resume_t:
      skipped_s = event.t - resume_t
      if event.kind == "speed":
        continue
    event = msgspec.structs.replace(event, t=event.t - skipped_s)
    yield event
    if event.kind in RESTS:
      resume_t = event.t + REST_S
    elif event.kind == "departure":
      resume_t = None


class RecordedFeed:
  """Releases recorded events as the music's clock reaches them."""

  def __init__(self, events: Iterable[DriveEvent]):
    self._events = deque(events)
    self.clock_error_s: float | None = None  # the most that an event was late, on the audio's clock

  @property
  def next_s(self) -> float:
    """When the next event is due."""
    return self._events[0].t + DELAY_S if self._events else math.inf

  def due(self, now_s: float) -> list[DriveEvent]:
    """Removes and returns the events that are due."""
    due = []
    while self.next_s <= now_s:
      self.clock_error_s = max(self.clock_error_s or 0.0, now_s - self.next_s)
      due.append(self._events.popleft())
    return due


@dataclass
class ClockComparison:
  """Measures how far a live drive's clock and the audio's have moved against each other. Neither knows the other's zero."""

  error_s: float | None = None
  _drive_s: float = math.inf
  _least_s: float = 0.0  # of the audio's time less the drive's
  _most_s: float = 0.0

  def add(self, drive_s: float, audio_s: float) -> None:
    offset_s = audio_s - drive_s
    if drive_s < self._drive_s - CLOCK_RESET_S:
      self._least_s = self._most_s = offset_s
    self._drive_s = drive_s
    self._least_s, self._most_s = min(self._least_s, offset_s), max(self._most_s, offset_s)
    self.error_s = max(self.error_s or 0.0, self._most_s - self._least_s)


class LiveFeed:
  """Detects events in live readings, which a thread takes from `readings` or a client sends.

  A reading is stamped as it comes, so sources with clocks of their own can be mixed. The drive's clock is the time that
  `readings` carry, or else that stamp.
  """

  next_s = math.inf

  def __init__(self, readings: Iterable[Reading] | None = None, clock: Callable[[], float] = awake_s):
    self._clock = clock
    self._detector = EventDetector()
    self._now_t = -math.inf
    self._queue: queue.Queue[tuple[Reading, float] | None] = queue.Queue(MAX_QUEUED)  # each with the time that it came
    self._clocks = ClockComparison()
    self._drive_s: float | None = None  # of the newest reading since the last call of `due`
    self._has_source = readings is not None
    self._is_stamped = False  # whether the source gives times
    self._pending: list[DriveEvent] = []
    self._ended = False
    if readings is not None:
      threading.Thread(target=self._enqueue, args=(readings,), daemon=True).start()

  @property
  def clock_error_s(self) -> float | None:
    return self._clocks.error_s

  def put(self, reading: Reading) -> None:
    """Takes a reading that a client has sent."""
    came_s = self._clock()
    self._drive_s = self._drive_s if self._has_source else came_s
    self._detect(reading, came_s)

  def due(self, now_s: float) -> list[DriveEvent]:
    """Returns the events since the last call, stamped with `now_s` on the music's clock."""
    for _ in range(self._queue.qsize()):
      if item := self._queue.get():
        reading, came_s = item
        if reading.t and not self._is_stamped:
          self._is_stamped, self._clocks = True, ClockComparison()
        self._drive_s = (reading.t or self._drive_s) if self._is_stamped else came_s
        self._detect(reading, came_s)
      else:
        self._pending += [*self._detector.close(self._now_t), DriveEvent(self._now_t, "end")]
        self._ended = True
    if self._drive_s is not None and now_s > 0:  # The audio's clock stands still until the first sound.
      self._clocks.add(self._drive_s, now_s)
    self._drive_s = None
    self._detect(Reading(), self._clock())
    events, self._pending = self._pending, []
    return [msgspec.structs.replace(event, t=now_s) for event in events]

  def _detect(self, reading: Reading, came_s: float) -> None:
    self._now_t = max(came_s, self._now_t)
    if not self._ended:
      self._pending += self._detector.update(msgspec.structs.replace(reading, t=self._now_t))

  def _enqueue(self, readings: Iterable[Reading]) -> None:
    try:
      for reading in readings:
        self._queue.put((reading, self._clock()))
    finally:
      self._queue.put(None)


Feed = RecordedFeed | LiveFeed
