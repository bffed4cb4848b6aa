"""Turns a table's columns into readings: chooses which columns to use, and infers their units and signs.

Each choice is made once for the whole log. Where one stays in doubt and the events depend on it, the log is refused.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ace_tiny.errors import BadInput
from composer.drive.bridge import yaw_rate_from_steering
from composer.drive.columns import cells, checks, comparison
from composer.drive.columns.checks import ColumnCandidate
from composer.drive.columns.headers import CHUNK_ROWS, COORDINATE, QUANTITIES, ColumnData, Values
from composer.drive.columns.timestamps import infer_times
from composer.drive.curves import SPARSEST_S
from composer.drive.event_feeds import detect_events
from composer.drive.schema import MAX_SPEED_MPS, MAX_YAW_RATE_RPS, DriveEvent, Reading

SAME_EVENT_S = 2.0
MAX_DEG = {"latitude": 90, "longitude": 360}
NAVIGATION = {"remaining_time": "remaining_s", "remaining_distance": "remaining_m", "maneuver_distance": "maneuver_m"}
SIDES = ("signal", "lane_change", "maneuver")
CONVERTERS: dict[str, Callable[[float], Any]] = {
  **dict.fromkeys(("left_blinker", "right_blinker", "parked", "alert"), bool),
  "lane_change": lambda code: {1: "left", -1: "right"}.get(round(code), "none"),
  "maneuver": lambda code: {1: "left", -1: "right"}.get(round(code), "straight"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadingTable:
  """Columns in the units of `Reading`. Iterating gives a reading for each row."""

  t: Values
  fields: dict[str, Values]  # by the name of a reading's field

  def __iter__(self) -> Iterator[Reading]:
    for start in range(0, len(self.t), CHUNK_ROWS):
      columns = [_field_values(name, values[start : start + CHUNK_ROWS]) for name, values in self.fields.items()]
      for t, *row in zip(self.t[start : start + CHUNK_ROWS].tolist(), *columns, strict=True):
        yield Reading(t=t, **dict(zip(self.fields, row, strict=True)))


def _field_values(name: str, values: Values) -> list[Any]:
  """A column as the Python values of a reading's field, with None for a blank."""
  convert = CONVERTERS.get(name, float)
  return [convert(value) if math.isfinite(value) else None for value in values.tolist()]


def infer_readings(columns: list[ColumnData]) -> ReadingTable:
  """Returns the readings that these columns hold. Raises BadInput if they hold no motion, or are ambiguous."""
  by_quantity = {name: [series for series in columns if series.column.quantity == name] for name in QUANTITIES}
  times = by_quantity.pop("time")
  by_quantity = {name: [series for series in candidates if _is_readable(series)] for name, candidates in by_quantity.items()}

  notation = next(filter(None, (_coordinate_notation(series) for name in MAX_DEG for series in by_quantity[name][:1])), "deg")
  for name, hemisphere in (("latitude", "north_south"), ("longitude", "east_west")):
    by_quantity[name] = [
      _in_degrees(series, by_quantity[hemisphere], "deg" if at else notation) for at, series in enumerate(by_quantity[name])
    ]

  rows, t = infer_times(
    times, *(by_quantity[name][0].values if by_quantity[name] else None for name in ("latitude", "longitude"))
  )
  timed = {
    name: [replace(series, values=_clean(name, series.values[rows])) for series in each] for name, each in by_quantity.items()
  }
  usable = {name: [series for series in each if np.isfinite(series.values).any()] for name, each in timed.items()}
  return _ColumnSelector(t, usable).run()


def _is_readable(series: ColumnData) -> bool:
  """Whether most cells that are not blank can be read. It warns if they cannot."""
  readable = int(np.isfinite(series.values).sum())
  if series.unreadable > readable:
    log.warning("Ignored %r, whose cells cannot be read, such as %r.", series.column.header, series.example)
  return readable >= max(1, series.unreadable)


def _coordinate_notation(series: ColumnData) -> str | None:
  """The notation that a coordinate's size reveals. Near the equator or Greenwich, only the other coordinate reveals it."""
  middle = np.median(np.r_[np.abs(series.values[np.abs(series.values) > 0]), 0])
  return "e7" if middle > 1e6 else "ddmm" if middle > MAX_DEG[series.column.quantity] else None


def _in_degrees(series: ColumnData, hemispheres: list[ColumnData], usual_notation: str) -> ColumnData:
  column, values = series.column, series.values
  notation = column.unit if column.unit not in (None, "deg") else _coordinate_notation(series) or usual_notation
  degrees = np.trunc(values / 100) + np.fmod(values, 100) / 60 if notation == "ddmm" else values * COORDINATE[str(notation)]
  if hemispheres:  # Without one, the map would be mirrored, and each left turn a right.
    degrees = hemispheres[0].values * np.abs(degrees)
  return replace(series, values=_blank_beyond(degrees, MAX_DEG[column.quantity]))


def _clean(name: str, values: Values) -> Values:
  """Blanks the -1 that a phone writes for an unknown speed or heading, and makes a speed in reverse positive."""
  values = np.where(values == -1, np.nan, values) if name in ("speed", "heading") else values
  return np.abs(values) if name == "speed" else values


class _ColumnSelector:
  """Chooses a column for each quantity, checked against those before it: position, speed, turning, and the rest."""

  def __init__(self, t: Values, by_quantity: dict[str, list[ColumnData]]):
    self._t, self._columns = t, by_quantity
    self._fields: dict[str, Values] = {}
    self._travel: comparison.Travel | None = None
    self._rejected: list[ColumnCandidate] = []

  def run(self) -> ReadingTable:
    self._select_position()
    self._select_speed()
    speed_mps = self._speed_mps()
    self._select_turning(speed_mps)
    if not {"speed_mps", "latitude", "yaw_rate_rps", "heading_deg"} & set(self._fields):
      reason = "".join(f": {each.series.column.header!r} {each.rejection}" for each in self._rejected[:1])
      raise BadInput(f"No column holds a speed, a position or a yaw rate{reason}. Name one, as in --column speed=HEADER:km/h.")

    for name, field_name in NAVIGATION.items():
      if candidate := self._best([checks.check_remaining(self._t, series, speed_mps) for series in self._columns[name]]):
        self._set_field(field_name, candidate, candidate.series.values, 1e12)
    for name in ("left_blinker", "right_blinker", *SIDES, "gear", "parked", "alert"):
      if candidate := self._best([checks.check_switch(self._t, series, speed_mps) for series in self._columns[name]]):
        if name in SIDES:
          self._set_sides(candidate.series)
        else:
          self._fields["parked" if name == "gear" else name] = candidate.series.values

    for each in self._rejected:
      log.warning("Ignored %r, which %s.", each.series.column.header, each.rejection)
    return ReadingTable(self._t, self._fields)

  def _best(self, candidates: list[ColumnCandidate]) -> ColumnCandidate | None:
    """Returns the best candidate, or notes why each was rejected."""
    if not (candidate := checks.best_candidate(self._t, candidates)):
      self._rejected += candidates
    elif (series := candidate.series).unreadable:
      log.warning(
        "%d cells in %r cannot be read, such as %r. Took them as blank.", series.unreadable, series.column.header, series.example
      )
    return candidate

  def _select_position(self) -> None:
    north, east = (
      self._best([checks.check_coordinate(self._t, each) for each in self._columns[name]]) for name in ("latitude", "longitude")
    )
    if north and east:
      latitude, longitude = _pair_coordinates(north.series.values, east.series.values)
      self._fields.update(latitude=latitude, longitude=longitude)
      self._travel = comparison.travel_from_positions(self._t, latitude, longitude)

  def _select_speed(self) -> None:
    if candidate := self._best([checks.check_speed(self._t, series, self._travel) for series in self._columns["speed"]]):
      self._set_field("speed_mps", candidate, candidate.series.values, MAX_SPEED_MPS)
      column, unit = candidate.series.column, next(iter(candidate.scales))
      if len(candidate.scales) > 1:
        log.warning("Took %r as %s, which changes no event but may change the music's energy.", column.header, unit)
      elif column.unit not in (None, unit):
        log.warning("Took %r as %s, since the positions show that it is not in %s.", column.header, unit, column.unit)

  def _speed_mps(self) -> Values | None:
    """The last known speed at every row."""
    if "speed_mps" in self._fields:
      t, speed = self._t, self._fields["speed_mps"]
    elif self._travel:
      t, speed = comparison.tracked_speed(self._t, self._fields["latitude"], self._fields["longitude"])
    else:
      return None
    known = np.isfinite(speed)
    return speed[known][(np.searchsorted(t[known], self._t, "right") - 1).clip(0)] if known.any() else None

  def _select_turning(self, speed_mps: Values | None) -> None:
    """Chooses the heading and the yaw rate.

    The positions are trusted before a heading, that before the wheel, and that before a gyro, which has no usual sign.
    """
    steered = [] if speed_mps is None else self._columns["steering"]
    gyros = [checks.check_yaw_rate(self._t, series, speed_mps) for series in self._columns["yaw_rate"]]
    wheels = [checks.check_steering(self._t, series, yaw_rate_from_steering(series.values, speed_mps)) for series in steered]
    heading = self._select_heading(speed_mps, [rate for rate in gyros + wheels if not rate.rejection])
    gyros, wheels = ([self._compare_with_course(rate, heading) for rate in rates] for rates in (gyros, wheels))
    if wheel := checks.best_candidate(self._t, wheels):
      gyros = [checks.compare_columns(gyro, wheel) for gyro in gyros]

    if not (candidate := self._best(gyros) or self._best(wheels)):
      return
    if len(candidate.scales) > 1 and self._course_shows_turns(heading, candidate):
      return

    column, rate_rps = candidate.series.column, candidate.series.values
    if column.quantity == "steering":
      rate_rps = yaw_rate_from_steering(rate_rps, speed_mps)
      if math.isnan(candidate.mismatch) and not column.leftward:
        candidate = candidate.keep_variants(lambda variant: variant.endswith("left"), "")
        log.warning("Took %r as positive to the left. If it is not, give --column 'steering=%s:right'.", *[column.header] * 2)
    self._set_field("yaw_rate_rps", candidate, rate_rps, MAX_YAW_RATE_RPS)

  def _select_heading(self, speed_mps: Values | None, rates: list[ColumnCandidate]) -> ColumnCandidate | None:
    headings = [
      self._compare_with_course(checks.check_heading(self._t, series, speed_mps), None) for series in self._columns["heading"]
    ]
    for turns in (comparison.Turns.of(rate.courses[variant]) for rate in rates for variant in rate.scales if len(headings) > 1):
      headings = [checks.compare_turns(each, turns) if len(each.scales) == 1 else each for each in headings]
    candidate = self._best(headings)
    if not candidate or (self._travel and len(candidate.scales) > 1):  # The positions are in no doubt.
      return None
    self._set_field("heading_deg", candidate, candidate.series.values, 1e12)
    return candidate

  def _course_shows_turns(self, heading: ColumnCandidate | None, rate: ColumnCandidate) -> bool:
    """Whether the positions or the heading show the turns, so that an ambiguous yaw rate is not needed."""
    if self._travel and self._travel.step_s <= SPARSEST_S:
      return True
    if not heading or comparison.usual_step_s(heading.course.t) > SPARSEST_S:
      return False
    return rate.turning_deg < max(checks.CORNER_DEG, 2 * heading.turning_deg)

  def _compare_with_course(self, candidate: ColumnCandidate, heading: ColumnCandidate | None) -> ColumnCandidate:
    """Compares with the heading and the positions. A receiver's heading is the steadier, so it comes first."""
    candidate = checks.compare_turns(candidate, heading.turns) if heading else candidate
    candidate = (
      checks.compare_turns(candidate, self._travel.turns, "does not follow the positions") if self._travel else candidate
    )
    return checks.compare_columns(candidate, heading) if heading else candidate

  def _set_sides(self, series: ColumnData) -> None:
    """Sets a field of sides. Words are unambiguous. In numbers, 1 is one side, -1 or 2 the other, and 3 both."""
    coded, column = series.values > cells.BOTH_SIDES, series.column
    if coded.any() and not column.leftward:
      choice = f"{column.quantity}={column.header}"
      raise BadInput(f"{column.header!r} gives sides as numbers. Give --column '{choice}:left' if 1 is left, or :right.")

    code = series.values - cells.CODED
    side = np.where(
      coded, np.where(code == 3, cells.BOTH_SIDES, np.where(code == 1, 1, -1) * (column.leftward or 1)), series.values
    )
    if column.quantity == "signal":
      lit = {"left_blinker": side > 0, "right_blinker": (side < 0) | (side == cells.BOTH_SIDES)}
      self._fields |= {name: np.where(np.isnan(side), np.nan, on) for name, on in lit.items()}
    else:
      self._fields[column.quantity] = side

  def _set_field(self, name: str, candidate: ColumnCandidate, values: Values, limit: float) -> None:
    """Sets a field from a column's first variant, provided that every variant gives the same events."""
    first, *others = (_blank_beyond(values * scale, limit) for scale in candidate.scales.values())
    events = self._events(name, first) if others else []
    if not all(_same_events(events, self._events(name, other)) for other in others):
      column = candidate.series.column
      ways = " or ".join(f"--column '{column.quantity}={column.header}:{variant}'" for variant in candidate.scales)
      raise BadInput(f"Nothing settles how to read {column.header!r}, and the events depend on it. Give {ways}.")
    self._fields[name] = first

  def _events(self, name: str, values: Values) -> list[DriveEvent]:
    """The events of the drive if a field had these values."""
    drive = detect_events(ReadingTable(self._t, self._fields | {name: values}))
    return [event for event in drive.events if event.kind != "speed"]


def _same_events(events: list[DriveEvent], others: list[DriveEvent]) -> bool:
  return len(events) == len(others) and all(
    (event.kind, event.direction) == (other.kind, other.direction) and abs(event.t - other.t) <= SAME_EVENT_S
    for event, other in zip(events, others, strict=True)
  )


def _pair_coordinates(latitude: Values, longitude: Values) -> tuple[Values, Values]:
  """Joins the two halves of each fix, which a log with one reading a row has in rows of their own."""
  north, east = (np.flatnonzero(np.isfinite(values)) for values in (latitude, longitude))
  if len(np.intersect1d(north, east)):
    return latitude, longitude
  if east[0] < north[0]:
    return _pair_coordinates(longitude, latitude)[::-1]
  paired = np.full(len(latitude), np.nan)
  paired[east] = latitude[north[np.searchsorted(north, east) - 1]]
  return paired, longitude


def _blank_beyond(values: Values, limit: float) -> Values:
  return np.where(np.abs(values) <= limit, values, np.nan)
