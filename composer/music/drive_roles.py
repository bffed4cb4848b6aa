"""The slow horizon: which roles the next sections take, from speed and navigation."""

import math

from composer.drive.events import DriveEvent
from composer.music.roles import CLOSING, INTRO

# From a speed in m/s, the roles that take turns.
PACES = (
  (0.0, ("bridge", "verse")),
  (3.0, ("verse", "verse", "bridge")),
  (14.0, ("prechorus", "verse", "prechorus", "chorus")),
  (22.0, ("chorus", "chorus", "bridge")),
)
BEFORE_A_MANEUVER = ("prechorus", "chorus")
SMOOTHING_S = 10.0
HYSTERESIS_MPS = 1.0
HOLD_S = 20.0  # Each change may cost a section.


class DriveRoles:
  def __init__(self) -> None:
    self._speed: tuple[float, float] | None = None  # when, and smoothed
    self._pace: int | None = None
    self._changed_t = -math.inf
    self._maneuver = self._approaching = self._resting = False

  @property
  def arrangement(self) -> tuple[str, ...] | None:
    """None until the drive has told its speed."""
    if self._resting:
      return (INTRO,)
    if self._approaching:
      return CLOSING
    return BEFORE_A_MANEUVER if self._maneuver else None if self._pace is None else PACES[self._pace][1]

  def take(self, event: DriveEvent) -> None:
    match event.kind:
      case "speed":
        self._measure(event.t, event.speed_mps or 0.0)
      case "maneuver_ahead" | "maneuver_end":
        self._maneuver = event.kind == "maneuver_ahead"
      case "approach" | "reroute":
        self._approaching, self._maneuver = event.kind == "approach", False
      case "arrival" | "pause" | "departure":
        self._resting, self._approaching, self._maneuver = event.kind != "departure", False, False

  def _measure(self, t: float, speed_mps: float) -> None:
    if self._speed:
      then, before_mps = self._speed
      speed_mps += (before_mps - speed_mps) * math.exp((then - t) / SMOOTHING_S)
    self._speed = t, speed_mps
    lowest, highest = (sum(speed_mps + by >= least for least, _ in PACES[1:]) for by in (-HYSTERESIS_MPS, HYSTERESIS_MPS))
    if self._pace is None or (not lowest <= self._pace <= highest and t - self._changed_t >= HOLD_S):
      self._pace, self._changed_t = sum(speed_mps >= least for least, _ in PACES[1:]), t
