"""Detects maneuvers, the approach to a destination, and changes of route, from a navigator's readings."""

import math

from composer.drive.schema import DriveEvent, EventKind, Reading, Side

APPROACH_S = 90.0  # A worker near real time needs most of it to get an outro heard.
AHEAD_S, CALL_S = 60.0, 8.0  # before a maneuver
MIN_MPS = 8.0  # for turning metres into seconds, so that a stop does not put everything at infinity
ARRIVED_M, ARRIVED_S = 30.0, 5.0
DETOUR_M, DETOUR_S = 150.0, 45.0  # a rise in what remains that noise does not explain
NEXT_MANEUVER_M = 25.0


class NavigationDetector:
  """Appends the `maneuver` events, `approach` and `reroute` to `events`."""

  def __init__(self, events: list[DriveEvent]):
    self._events = events
    self.at_destination = False
    self._route: int | None = None
    self._min_remaining_m = self._min_remaining_s = self._maneuver_m = math.inf
    self._approaching = False
    self._side: Side | None = None
    self._announced: DriveEvent | None = None  # the last event about the next maneuver

  def update(self, reading: Reading, speed_mps: float) -> None:
    t, speed_mps = reading.t, max(speed_mps, MIN_MPS)
    if self._changes_route(reading):
      if not (self.at_destination and reading.route == 0):  # A navigator drops its route on reaching the end of it.
        self._events.append(DriveEvent(t, "reroute"))
        self.at_destination = False
      self._reset()
    self._route = self._route if reading.route is None else reading.route

    if reading.remaining_m is not None:
      self._min_remaining_m = min(self._min_remaining_m, reading.remaining_m)
      self.at_destination = reading.remaining_m <= ARRIVED_M
    if reading.remaining_s is not None:
      self._min_remaining_s = min(self._min_remaining_s, reading.remaining_s)
      self.at_destination = reading.remaining_s <= ARRIVED_S if reading.remaining_m is None else self.at_destination

    in_s = reading.remaining_s
    if in_s is None and reading.remaining_m is not None:
      in_s = reading.remaining_m and reading.remaining_m / speed_mps
    if in_s is not None and in_s <= APPROACH_S and not self._approaching:
      self._approaching = True
      self._events.append(DriveEvent(t, "approach", in_s=round(max(in_s, 0.0), 1)))

    if reading.maneuver:
      self._side = None if reading.maneuver == "straight" else reading.maneuver
    if reading.maneuver_m is not None:
      self._update_maneuver(t, reading.maneuver_m, self._side, speed_mps)

  def depart(self) -> None:
    """Starts a new trip, which has a new destination."""
    self.at_destination = False
    self._reset()

  def _reset(self) -> None:
    self._min_remaining_m = self._min_remaining_s = self._maneuver_m = math.inf
    self._approaching, self._announced = False, None

  def _changes_route(self, reading: Reading) -> bool:
    if min(self._min_remaining_m, self._min_remaining_s, self._maneuver_m) == math.inf:
      return False
    if reading.route is not None and (reading.route == 0 or self._route not in (None, reading.route)):
      return True
    longer_m = reading.remaining_m is not None and reading.remaining_m > self._min_remaining_m + DETOUR_M
    longer_s = reading.remaining_s is not None and reading.remaining_s > max(self._min_remaining_s, APPROACH_S) + DETOUR_S
    return longer_m or (longer_s and self._approaching)

  def _update_maneuver(self, t: float, metres: float, side: Side | None, speed_mps: float) -> None:
    """Announces the next maneuver as it nears, and ends it once it is passed."""
    other_side = self._announced and self._announced.direction != side
    if metres > self._maneuver_m + (0 if other_side else NEXT_MANEUVER_M) or metres <= 0 < self._maneuver_m:
      if self._announced:
        self._events.append(DriveEvent(t, "maneuver_end", self._announced.direction))
      self._announced = None

    self._maneuver_m = metres
    in_s = metres / speed_mps
    kind: EventKind = "maneuver" if in_s <= CALL_S else "maneuver_ahead"
    if 0 < in_s <= AHEAD_S and not (self._announced and self._announced.kind in (kind, "maneuver")):
      self._announced = DriveEvent(t, kind, side, in_s=round(in_s, 1))
      self._events.append(self._announced)
