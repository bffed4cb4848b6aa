"""Maneuvers, the approach to a destination, and changes of route."""

import math

from composer.drive.events import DriveEvent, Kind
from composer.drive.reading import Reading, Side

APPROACH_S = 90.0  # A worker near real time needs most of it to get an outro heard.
AHEAD_S, CALL_S = 60.0, 8.0  # before a maneuver
LEAST_MPS = 8.0  # for turning metres into seconds, so that a stop does not put everything at infinity
THERE_M, THERE_S = 30.0, 5.0
DETOUR_M, DETOUR_S = 150.0, 45.0  # a rise in what remains that noise does not explain
NEXT_MANEUVER_M = 25.0


class Navigation:
  def __init__(self, out: list[DriveEvent]):
    self._out = out
    self.there = False
    self._route: int | None = None
    self._least_m = self._least_s = self._maneuver_m = math.inf
    self._approaching = False
    self._side: Side | None = None
    self._told: DriveEvent | None = None  # of the next maneuver

  def take(self, reading: Reading, speed_mps: float) -> None:
    t, speed_mps = reading.t, max(speed_mps, LEAST_MPS)
    if self._changes_route(reading):
      if not (self.there and reading.route == 0):  # A navigator drops its route on reaching the end of it.
        self._out.append(DriveEvent(t, "reroute"))
        self.there = False
      self._forget()
    self._route = self._route if reading.route is None else reading.route
    if reading.remaining_m is not None:
      self._least_m, self.there = min(self._least_m, reading.remaining_m), reading.remaining_m <= THERE_M
    if reading.remaining_s is not None:
      self._least_s = min(self._least_s, reading.remaining_s)
      self.there = reading.remaining_s <= THERE_S if reading.remaining_m is None else self.there
    in_s = reading.remaining_m and reading.remaining_m / speed_mps if reading.remaining_s is None else reading.remaining_s
    if in_s is not None and in_s <= APPROACH_S and not self._approaching:
      self._approaching = True
      self._out.append(DriveEvent(t, "approach", in_s=round(max(in_s, 0.0), 1)))
    if reading.maneuver:
      self._side = None if reading.maneuver == "straight" else reading.maneuver
    if reading.maneuver_m is not None:
      self._near(t, reading.maneuver_m, self._side, speed_mps)

  def depart(self) -> None:
    """A new trip has a new destination."""
    self.there = False
    self._forget()

  def _forget(self) -> None:
    self._least_m = self._least_s = self._maneuver_m = math.inf
    self._approaching, self._told = False, None

  def _changes_route(self, reading: Reading) -> bool:
    if min(self._least_m, self._least_s, self._maneuver_m) == math.inf:
      return False
    if reading.route is not None and (reading.route == 0 or self._route not in (None, reading.route)):
      return True
    longer_m = reading.remaining_m is not None and reading.remaining_m > self._least_m + DETOUR_M
    longer_s = reading.remaining_s is not None and reading.remaining_s > max(self._least_s, APPROACH_S) + DETOUR_S
    return longer_m or (longer_s and self._approaching)

  def _near(self, t: float, metres: float, side: Side | None, speed_mps: float) -> None:
    other_side = self._told and self._told.direction != side
    if metres > self._maneuver_m + (0 if other_side else NEXT_MANEUVER_M) or metres <= 0 < self._maneuver_m:
      if self._told:
        self._out.append(DriveEvent(t, "maneuver_end", self._told.direction))
      self._told = None
    self._maneuver_m, in_s = metres, metres / speed_mps
    kind: Kind = "maneuver" if in_s <= CALL_S else "maneuver_ahead"
    if 0 < in_s <= AHEAD_S and not (self._told and self._told.kind in (kind, "maneuver")):
      self._told = DriveEvent(t, kind, side, in_s=round(in_s, 1))
      self._out.append(self._told)
