"""Speed, stops, and the ends of a trip.

Speed and heading from past positions.
"""

import math
from collections import deque
from typing import NamedTuple

from composer.drive.events import DriveEvent

METRES_PER_DEGREE = 111_195.0
CHORD_S = 1.9  # long enough to average out a fix's noise, and just under two fixes at 1 Hz
LEAST_STEP_S = 0.15
LEAST_CHORD_M = 6.0  # for a heading
STILL_MPS = 0.7
WANDER_M = 15.0  # how far a parked receiver's position strays
JUMP_MPS = 120.0
STALE_S = 10.0  # A moving logger may repeat its last fix for this long.


class Fix(NamedTuple):
  t: float
  latitude: float
  longitude: float

  def metres_from(self, other: "Fix") -> tuple[float, float]:
    """East and north."""
    east_deg = math.remainder(self.longitude - other.longitude, 360) * math.cos(math.radians(self.latitude))
    return east_deg * METRES_PER_DEGREE, (self.latitude - other.latitude) * METRES_PER_DEGREE


class PositionTracker:
  def __init__(self) -> None:
    self._fixes: deque[Fix] = deque()
    self._speed_mps = 0.0
    self._stood_at: Fix | None = None

  def take(self, t: float, latitude: float, longitude: float) -> tuple[float | None, float | None]:
    """The speed and the heading, if this fix tells them."""
    fixes = self._fixes
    if (fixes and t - fixes[-1].t < LEAST_STEP_S) or latitude == longitude == 0:  # Receivers write 0, 0 for no fix.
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
    return self._speed_mps, math.degrees(math.atan2(east, north)) if chord_m >= LEAST_CHORD_M else None


STOP_MPS, GO_MPS = 0.4, 1.5
UNDER_WAY_MPS = 3.0  # A parked receiver's speed does not stray this far.
STOP_AFTER_S = 1.0
PARKED_AFTER_S = 240.0  # longer than any red light
HARDEST_BRAKING_MPS2 = 12.0  # A faster fall is a dropout.
REPORT_EVERY_S = 1.0


class Motion:
  def __init__(self, out: list[DriveEvent]):
    self._out = out
    self.speed_mps: float | None = None
    self.standing = False
    self._measured_t = self._reported_t = -math.inf
    self._slow_since: float | None = None
    self._has_driven = self._resting = False

  def measure(self, t: float, speed_mps: float) -> None:
    first, step_s = self.speed_mps is None, t - self._measured_t
    if self.speed_mps is not None and self.speed_mps - speed_mps > GO_MPS + HARDEST_BRAKING_MPS2 * step_s:
      return
    self.speed_mps, self._measured_t = speed_mps, t
    if t - self._reported_t >= REPORT_EVERY_S:
      self._reported_t = t
      self._out.append(DriveEvent(t, "speed", speed_mps=round(speed_mps, 2)))
    if speed_mps < STOP_MPS:
      if self._slow_since is None:  # A sparse reading stands for the time before it.
        self._slow_since = t if step_s < STOP_AFTER_S else t - STOP_AFTER_S
      self.standing |= first
    elif not self.standing or speed_mps > GO_MPS:
      self._slow_since = None
      if self.standing:
        self.standing = False
        self._out.append(DriveEvent(t, "go"))
      if speed_mps > UNDER_WAY_MPS:
        self._has_driven = True
        self._depart(t)

  def pass_time(self, t: float, at_destination: bool) -> None:
    if self._slow_since is None:
      return
    if not self.standing and t - self._slow_since >= STOP_AFTER_S - 1e-6:
      self.standing = True
      self._out.append(DriveEvent(t, "stop"))
    if self.standing and ((at_destination and self._has_driven) or t - self._slow_since >= PARKED_AFTER_S):
      self._rest(t, arrived=self._has_driven)

  def stood_s(self, t: float) -> float:
    return t - self._slow_since if self.standing and self._slow_since is not None else 0.0

  def close(self, t: float) -> None:
    """The readings stop. If the car had all but stopped too, it was switched off."""
    self._rest(t, arrived=self._has_driven and (self.speed_mps or 0.0) < UNDER_WAY_MPS)

  def reopen(self, t: float) -> None:
    """With no speed to go by, any reading is a new trip."""
    if self.speed_mps is None:
      self._depart(t)

  def _rest(self, t: float, arrived: bool) -> None:
    if not self._resting:
      self._resting, self._has_driven = True, False
      self._out.append(DriveEvent(t, "arrival" if arrived else "pause"))

  def _depart(self, t: float) -> None:
    if self._resting:
      self._resting = False
      self._out.append(DriveEvent(t, "departure"))
