"""Detects turn signals and lane changes."""

import math
from dataclasses import dataclass

from composer.drive.schema import DriveEvent, Side, change_of_side

DARK_S = 1.0  # The slowest legal lamp flashes once a second.
SKEW_S = 0.06  # The two hazard lamps may be reported this far apart.

MIN_MPS = 11.0
WITHIN_S = 10.0  # of the signal
SIDEWAYS_M = 1.2
SWING_DEG = (1.0, 12.0)  # More is a corner.
TURNING_BACK, STRAIGHT = 0.9, 0.25  # of the swing


class SignalDetector:
  """Appends `signal` and `signal_end` events to `events`.

  Some cars report the stalk and some the flashing lamp, and both sides at once are the hazard lights.
  """

  def __init__(self, events: list[DriveEvent]):
    self._events = events
    self.side: Side | None = None
    self._left = self._right = False
    self._read_t = self._dark_since = -math.inf

  def update(self, t: float, left: bool | None, right: bool | None) -> None:
    """Takes the state of the lamps. None leaves a lamp as it was."""
    before = self._left, self._right
    self._left = self._left if left is None else left
    self._right = self._right if right is None else right
    is_stable = before == (self._left, self._right) or t - self._read_t > SKEW_S
    self._read_t = t

    if self._left and self._right:
      self._set_side(t, None)
    elif not (self._left or self._right) and any(before):
      self._dark_since = t
    elif is_stable and (self._left or self._right):
      self._set_side(t, "left" if self._left else "right")

  def advance(self, t: float) -> None:
    """Ends a signal whose lamp has stayed dark for longer than a flash."""
    if self.side and not (self._left or self._right) and t - self._dark_since >= DARK_S:
      self._set_side(t, None)

  def close(self, t: float) -> None:
    self._left = self._right = False
    self._set_side(t, None)

  def _set_side(self, t: float, side: Side | None) -> None:
    self._events += change_of_side(t, "signal", "signal_end", self.side, side)
    self.side = side


@dataclass
class Swerve:
  """The car's sideways motion since a signal began."""

  side: Side
  began_t: float
  last_t: float
  road_dps: float  # how the road itself was curving
  angle_deg: float = 0.0
  swing_deg: float = 0.0
  sideways_m: float = 0.0
  announced: bool = False


class LaneChangeDetector:
  """Appends `lane_change` and `lane_change_end` events to `events`.

  It takes them as the car reports them, or else infers them from a signal followed by a small turn out and back.
  """

  def __init__(self, events: list[DriveEvent]):
    self._events = events
    self._side: Side | None = None
    self._reported: Side | None = None
    self._signal: Side | None = None
    self._swerve: Swerve | None = None

  def report(self, t: float, side: Side | None) -> None:
    """Takes the car's own report of a lane change, which overrides the inference."""
    if side != self._reported:
      self._reported, self._swerve = side, None
      self._set_side(t, side)

  def update_yaw_rate(self, t: float, rate_dps: float, speed_mps: float, signal: Side | None) -> None:
    """Integrates the yaw rate after a signal, to see whether the car moves over by a lane."""
    if signal != self._signal:
      self._signal = signal
      if signal and speed_mps >= MIN_MPS and not self._reported:
        self._set_side(t, None)
        self._swerve = Swerve(signal, t, t, rate_dps)
    if not (swerve := self._swerve):
      return

    step_s = t - swerve.last_t
    swerve.last_t = t
    swerve.angle_deg += (rate_dps - swerve.road_dps) * step_s * (1 if swerve.side == "left" else -1)
    swerve.swing_deg = max(swerve.swing_deg, swerve.angle_deg)
    swerve.sideways_m += speed_mps * step_s * math.sin(math.radians(swerve.angle_deg))

    done = swerve.announced and swerve.angle_deg < STRAIGHT * swerve.swing_deg
    if done or t - swerve.began_t > WITHIN_S or swerve.swing_deg > SWING_DEG[1]:
      self._swerve = None
      self._set_side(t, None)
    elif swerve.sideways_m >= SIDEWAYS_M and SWING_DEG[0] <= swerve.angle_deg <= TURNING_BACK * swerve.swing_deg:
      swerve.announced = True
      self._set_side(t, swerve.side)

  def _set_side(self, t: float, side: Side | None) -> None:
    self._events += change_of_side(t, "lane_change", "lane_change_end", self._side, side)
    self._side = side
