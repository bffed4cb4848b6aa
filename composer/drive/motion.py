"""Detects speed, stops, and the start and end of a trip, and derives speed and heading from GPS positions."""

import math
from collections import deque
from typing import NamedTuple

from composer.drive.schema import DriveEvent

METRES_PER_DEGREE = 111_195.0
CHORD_S = 1.9  # long enough to average out a fix's noise, and just under two fixes at 1 Hz
MIN_STEP_S = 0.15
MIN_CHORD_M = 6.0  # for a heading
STILL_MPS = 0.7
WANDER_M = 15.0  # how far a parked receiver's position strays
JUMP_MPS = 120.0
STALE_S = 10.0  # A moving logger may repeat its last fix for this long.

STOP_MPS, GO_MPS = 0.4, 1.5
UNDER_WAY_MPS = 3.0  # A parked receiver's speed does not stray this far.
STOP_AFTER_S = 1.0
PARKED_AFTER_S = 240.0  # longer than any red light
HARDEST_BRAKING_MPS2 = 12.0  # A faster fall is a dropout.
REPORT_EVERY_S = 1.0


class Fix(NamedTuple):
  """A GPS position at a time."""

  t: float
  latitude: float
  longitude: float

  def metres_from(self, other: "Fix") -> tuple[float, float]:
    """Returns the offset from `other`, east and north."""
    east_deg = math.remainder(self.longitude - other.longitude, 360) * math.cos(math.radians(self.latitude))
    return east_deg * METRES_PER_DEGREE, (self.latitude - other.latitude) * METRES_PER_DEGREE


class PositionTracker:
  """Derives speed and heading from the last two seconds of GPS fixes, and ignores the wander of a parked receiver."""

  def __init__(self) -> None:
    self._fixes: deque[Fix] = deque()
    self._speed_mps = 0.0
    self._stood_at: Fix | None = None

  def update(self, t: float, latitude: float, longitude: float) -> tuple[float | None, float | None]:
    """Returns the speed in m/s and the heading in degrees, each None if this fix does not give it."""
    fixes = self._fixes
    if (fixes and t - fixes[-1].t < MIN_STEP_S) or latitude == longitude == 0:  # Receivers write 0, 0 for no fix.
      return None, None

    fix = Fix(t, latitude, longitude)
    if fixes:
      step_m, step_s = math.hypot(*fix.metres_from(fixes[-1])), t - fixes[-1].t
      if not step_m and step_s < (STALE_S if self._speed_mps > 5 else CHORD_S):
        return None, None
      if step_m > JUMP_MPS * max(step_s, 1.0):
        fixes.clear()

    fixes.append(fix)
    while len(fixes) > 1 and t - fixes[1].t >= CHORD_S:
      fixes.popleft()
    if t - fixes[0].t < CHORD_S:
      return None, None

    east, north = fix.metres_from(fixes[0])
    chord_m = math.hypot(east, north)
    self._speed_mps = chord_m / (t - fixes[0].t)
    if self._stood_at and math.hypot(*fix.metres_from(self._stood_at)) < WANDER_M:
      return 0.0, None
    self._stood_at = fix if self._speed_mps < STILL_MPS else None
    if self._stood_at:
      return 0.0, None
    return self._speed_mps, math.degrees(math.atan2(east, north)) if chord_m >= MIN_CHORD_M else None


class MotionDetector:
  """Appends `speed`, `stop`, `go`, `arrival`, `pause` and `departure` events to `events`."""

  def __init__(self, events: list[DriveEvent]):
    self._events = events
    self.speed_mps: float | None = None
    self.standing = False
    self._measured_t = self._reported_t = -math.inf
    self._slow_since: float | None = None
    self._has_driven = self._between_trips = False

  def update_speed(self, t: float, speed_mps: float) -> None:
    """Takes a measured speed, unless it has fallen faster than a car can brake."""
    first, step_s = self.speed_mps is None, t - self._measured_t
    if self.speed_mps is not None and self.speed_mps - speed_mps > GO_MPS + HARDEST_BRAKING_MPS2 * step_s:
      return

    self.speed_mps, self._measured_t = speed_mps, t
    if t - self._reported_t >= REPORT_EVERY_S:
      self._reported_t = t
      self._events.append(DriveEvent(t, "speed", speed_mps=round(speed_mps, 2)))

    if speed_mps < STOP_MPS:
      if self._slow_since is None:  # A sparse reading stands for the time before it.
        self._slow_since = t if step_s < STOP_AFTER_S else t - STOP_AFTER_S
      self.standing |= first
    elif not self.standing or speed_mps > GO_MPS:
      self._slow_since = None
      if self.standing:
        self.standing = False
        self._events.append(DriveEvent(t, "go"))
      if speed_mps > UNDER_WAY_MPS:
        self._has_driven = True
        self._begin_trip(t)

  def advance(self, t: float, at_destination: bool) -> None:
    """Reports a stop that has lasted, and ends the trip at the destination or after a long stop."""
    if self._slow_since is None:
      return
    if not self.standing and t - self._slow_since >= STOP_AFTER_S - 1e-6:
      self.standing = True
      self._events.append(DriveEvent(t, "stop"))
    if self.standing and ((at_destination and self._has_driven) or t - self._slow_since >= PARKED_AFTER_S):
      self._end_trip(t, arrived=self._has_driven)

  def stood_s(self, t: float) -> float:
    """How long the car has been standing."""
    return t - self._slow_since if self.standing and self._slow_since is not None else 0.0

  def close(self, t: float) -> None:
    """Ends the trip, as the readings have stopped. If the car had all but stopped too, it was switched off."""
    self._end_trip(t, arrived=self._has_driven and (self.speed_mps or 0.0) < UNDER_WAY_MPS)

  def reopen(self, t: float) -> None:
    """Takes the first reading after `close`. With no speed to go by, any reading is a new trip."""
    if self.speed_mps is None:
      self._begin_trip(t)

  def _end_trip(self, t: float, arrived: bool) -> None:
    if not self._between_trips:
      self._between_trips, self._has_driven = True, False
      self._events.append(DriveEvent(t, "arrival" if arrived else "pause"))

  def _begin_trip(self, t: float) -> None:
    if self._between_trips:
      self._between_trips = False
      self._events.append(DriveEvent(t, "departure"))
