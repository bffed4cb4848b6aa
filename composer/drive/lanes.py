"""Lane changes: as the car reports them, or else from a signal followed by a small turn out and back.

Turn signals. Some cars report the stalk and some the flashing lamp, and both sides at once are the hazard lights.
"""

import math
from dataclasses import dataclass

from composer.drive.events import DriveEvent
from composer.drive.reading import Side

DARK_S = 1.0  # The slowest legal lamp flashes once a second.
SKEW_S = 0.06  # The two hazard lamps may be reported this far apart.


class Signals:
  def __init__(self, out: list[DriveEvent]):
    self._out = out
    self.side: Side | None = None
    self._left = self._right = False
    self._read_t = self._dark_since = -math.inf

  def take(self, t: float, left: bool | None, right: bool | None) -> None:
    before = self._left, self._right
    self._left, self._right = self._left if left is None else left, self._right if right is None else right
    settled = before == (self._left, self._right) or t - self._read_t > SKEW_S
    self._read_t = t
    if self._left and self._right:
      self._become(t, None)
    elif not (self._left or self._right) and any(before):
      self._dark_since = t
    elif settled and (self._left or self._right):
      self._become(t, "left" if self._left else "right")

  def pass_time(self, t: float) -> None:
    if self.side and not (self._left or self._right) and t - self._dark_since >= DARK_S:
      self._become(t, None)

  def close(self, t: float) -> None:
    self._left = self._right = False
    self._become(t, None)

  def _become(self, t: float, side: Side | None) -> None:
    if side != self.side:
      if self.side:
        self._out.append(DriveEvent(t, "signal_end", self.side))
      if side:
        self._out.append(DriveEvent(t, "signal", side))
      self.side = side


LEAST_MPS = 11.0
WITHIN_S = 10.0  # of the signal
SIDEWAYS_M = 1.2
SWING_DEG = (1.0, 12.0)  # More is a corner.
TURNING_BACK, STRAIGHT = 0.9, 0.25  # of the swing


@dataclass
class Swerve:
  side: Side
  began_t: float
  last_t: float
  road_dps: float  # how the road itself was curving
  angle_deg: float = 0.0
  swing_deg: float = 0.0
  sideways_m: float = 0.0
  announced: bool = False


class Lanes:
  def __init__(self, out: list[DriveEvent]):
    self._out = out
    self._side: Side | None = None
    self._reported: Side | None = None
    self._signal: Side | None = None
    self._swerve: Swerve | None = None

  def report(self, t: float, side: Side | None) -> None:
    if side != self._reported:
      self._reported, self._swerve = side, None
      self._become(t, side)

  def take_rate(self, t: float, rate_dps: float, speed_mps: float, signal: Side | None) -> None:
    if signal != self._signal:
      self._signal = signal
      if signal and speed_mps >= LEAST_MPS and not self._reported:
        self._become(t, None)
        self._swerve = Swerve(signal, t, t, rate_dps)
    if not (swerve := self._swerve):
      return
    step_s, swerve.last_t = t - swerve.last_t, t
    swerve.angle_deg += (rate_dps - swerve.road_dps) * step_s * (1 if swerve.side == "left" else -1)
    swerve.swing_deg = max(swerve.swing_deg, swerve.angle_deg)
    swerve.sideways_m += speed_mps * step_s * math.sin(math.radians(swerve.angle_deg))
    done = swerve.announced and swerve.angle_deg < STRAIGHT * swerve.swing_deg
    if done or t - swerve.began_t > WITHIN_S or swerve.swing_deg > SWING_DEG[1]:
      self._swerve = None
      self._become(t, None)
    elif swerve.sideways_m >= SIDEWAYS_M and SWING_DEG[0] <= swerve.angle_deg <= TURNING_BACK * swerve.swing_deg:
      swerve.announced = True
      self._become(t, swerve.side)

  def _become(self, t: float, side: Side | None) -> None:
    if side != self._side:
      if self._side:
        self._out.append(DriveEvent(t, "lane_change_end", self._side))
      if side:
        self._out.append(DriveEvent(t, "lane_change", side))
      self._side = side
