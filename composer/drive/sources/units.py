"""From columns to readings. Which to believe, and their units and signs, are settled once. A doubt that matters is refused."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ace_tiny.errors import BadInput
from composer.drive.bridge import steered_rps
from composer.drive.curves import SPARSEST_S
from composer.drive.feeds import watch
from composer.drive.reading import MOST_SPEED_MPS, MOST_YAW_RATE_RPS, Reading
from composer.drive.sources import cells, column_checks, column_fit
from composer.drive.sources.column_checks import Candidate
from composer.drive.sources.columns import COORDINATE, QUANTITIES
from composer.drive.sources.csv_table import CHUNK_ROWS, ColumnData, Values
from composer.drive.sources.timestamps import infer_times

SAME_EVENT_S = 2.0
MOST_DEG = {"latitude": 90, "longitude": 360}
NAVIGATION = {"remaining_time": "remaining_s", "remaining_distance": "remaining_m", "maneuver_distance": "maneuver_m"}
SIDES = ("signal", "lane_change", "maneuver")
WORDS: dict[str, Callable[[float], Any]] = {
  **dict.fromkeys(("left_blinker", "right_blinker", "parked", "alert"), bool),
  "lane_change": lambda code: {1: "left", -1: "right"}.get(round(code), "none"),
  "maneuver": lambda code: {1: "left", -1: "right"}.get(round(code), "straight"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
  t: Values
  fields: dict[str, Values] = field(default_factory=dict)  # of a reading

  def __iter__(self) -> Iterator[Reading]:
    names = list(self.fields)
    for start in range(0, len(self.t), CHUNK_ROWS):
      columns = [_listed(name, values[start : start + CHUNK_ROWS]) for name, values in self.fields.items()]
      for t, *row in zip(self.t[start : start + CHUNK_ROWS].tolist(), *columns, strict=True):
        yield Reading(t=t, **dict(zip(names, row, strict=True)))


def _listed(name: str, values: Values) -> list[Any]:
  convert = WORDS.get(name, float)
  return [convert(value) if math.isfinite(value) else None for value in values.tolist()]


def infer_units(columns: list[ColumnData]) -> Table:
  found = {name: [series for series in columns if series.column.quantity == name] for name in QUANTITIES}
  times = found.pop("time")
  found = {name: [series for series in candidates if _readable(series)] for name, candidates in found.items()}
  form = next(filter(None, (_form(series) for name in MOST_DEG for series in found[name][:1])), "deg")
  for name, hemisphere in (("latitude", "north_south"), ("longitude", "east_west")):
    found[name] = [_in_degrees(series, found[hemisphere], "deg" if at else form) for at, series in enumerate(found[name])]
  rows, t = infer_times(times, *(found[name][0].values if found[name] else None for name in ("latitude", "longitude")))
  timed = {name: [replace(series, values=_known(name, series.values[rows])) for series in each] for name, each in found.items()}
  return _Settler(
    t, {name: [series for series in each if np.isfinite(series.values).any()] for name, each in timed.items()}
  ).run()


def _readable(series: ColumnData) -> bool:
  readable = int(np.isfinite(series.values).sum())
  if series.unreadable > readable:
    log.warning("Ignored %r, whose cells cannot be read, such as %r.", series.column.header, series.example)
  return readable >= max(1, series.unreadable)


def _form(series: ColumnData) -> str | None:
  """What a coordinate's size shows it to be in. Near the equator or Greenwich, only the other one shows that."""
  middle = np.median(np.r_[np.abs(series.values[np.abs(series.values) > 0]), 0])
  return "e7" if middle > 1e6 else "ddmm" if middle > MOST_DEG[series.column.quantity] else None


def _in_degrees(series: ColumnData, hemispheres: list[ColumnData], usual_form: str) -> ColumnData:
  column, values = series.column, series.values
  form = column.unit if column.unit not in (None, "deg") else _form(series) or usual_form
  degrees = np.trunc(values / 100) + np.fmod(values, 100) / 60 if form == "ddmm" else values * COORDINATE[str(form)]
  if hemispheres:  # Without one, the map would be mirrored, and each left turn a right.
    degrees = hemispheres[0].values * np.abs(degrees)
  return replace(series, values=_within(degrees, MOST_DEG[column.quantity]))


def _known(name: str, values: Values) -> Values:
  """-1 is a phone's "unknown". A speed in reverse is a speed."""
  values = np.where(values == -1, np.nan, values) if name in ("speed", "heading") else values
  return np.abs(values) if name == "speed" else values


class _Settler:
  """Each quantity is checked against those before it: position, speed, turning, and the rest."""

  def __init__(self, t: Values, found: dict[str, list[ColumnData]]):
    self._t, self._found = t, found
    self._fields: dict[str, Values] = {}
    self._travel: column_fit.Travel | None = None
    self._faults: list[Candidate] = []

  def run(self) -> Table:
    self._position()
    self._speed()
    speed_mps = self._speed_mps()
    self._turning(speed_mps)
    if not {"speed_mps", "latitude", "yaw_rate_rps", "heading_deg"} & set(self._fields):
      faults = "".join(f": {each.series.column.header!r} {each.fault}" for each in self._faults[:1])
      raise BadInput(f"No column holds a speed, a position or a yaw rate{faults}. Name one, as in --column speed=HEADER:km/h.")
    for name, field_name in NAVIGATION.items():
      if found := self._best([column_checks.remaining(self._t, series, speed_mps) for series in self._found[name]]):
        self._choose(field_name, found, found.series.values, 1e12)
    for name in ("left_blinker", "right_blinker", *SIDES, "gear", "parked", "alert"):
      if found := self._best([column_checks.switch(self._t, series, speed_mps) for series in self._found[name]]):
        if name in SIDES:
          self._sides(found.series)
        else:
          self._fields["parked" if name == "gear" else name] = found.series.values
    for each in self._faults:
      log.warning("Ignored %r, which %s.", each.series.column.header, each.fault)
    return Table(self._t, self._fields)

  def _best(self, candidates: list[Candidate]) -> Candidate | None:
    if not (found := column_checks.best(self._t, candidates)):
      self._faults += candidates
    elif (series := found.series).unreadable:
      what = series.unreadable, series.column.header, series.example
      log.warning("%d cells in %r cannot be read, such as %r. Took them as blank.", *what)
    return found

  def _position(self) -> None:
    north, east = (
      self._best([column_checks.coordinate(self._t, each) for each in self._found[name]]) for name in ("latitude", "longitude")
    )
    if north and east:
      latitude, longitude = _paired(north.series.values, east.series.values)
      self._fields.update(latitude=latitude, longitude=longitude)
      self._travel = column_fit.travel(self._t, latitude, longitude)

  def _speed(self) -> None:
    if found := self._best([column_checks.speed(self._t, series, self._travel) for series in self._found["speed"]]):
      self._choose("speed_mps", found, found.series.values, MOST_SPEED_MPS)
      column, unit = found.series.column, next(iter(found.scales))
      if len(found.scales) > 1:
        log.warning("Took %r as %s, which changes no event but may change the music's energy.", column.header, unit)
      elif column.unit not in (None, unit):
        log.warning("Took %r as %s, since the positions show that it is not in %s.", column.header, unit, column.unit)

  def _speed_mps(self) -> Values | None:
    """At every row, as last known."""
    if "speed_mps" in self._fields:
      t, speed = self._t, self._fields["speed_mps"]
    elif self._travel:
      t, speed = column_fit.tracked_speed(self._t, self._fields["latitude"], self._fields["longitude"])
    else:
      return None
    known = np.isfinite(speed)
    return speed[known][(np.searchsorted(t[known], self._t, "right") - 1).clip(0)] if known.any() else None

  def _turning(self, speed_mps: Values | None) -> None:
    """The positions are believed before a heading, that before the wheel, and that before a gyro, which has no usual sign."""
    t, steered = self._t, [] if speed_mps is None else self._found["steering"]
    gyros = [column_checks.yaw_rate(t, series, speed_mps) for series in self._found["yaw_rate"]]
    wheels = [column_checks.steering(t, series, steered_rps(series.values, speed_mps)) for series in steered]
    heading = self._heading(speed_mps, [rate for rate in gyros + wheels if not rate.fault])
    gyros, wheels = ([self._by_course(rate, heading) for rate in rates] for rates in (gyros, wheels))
    if wheel := column_checks.best(t, wheels):
      gyros = [column_checks.against_column(gyro, wheel) for gyro in gyros]
    if not (found := self._best(gyros) or self._best(wheels)):
      return
    if len(found.scales) > 1 and self._course_shows_turns(heading, found):
      return
    column, rate_rps = found.series.column, found.series.values
    if column.quantity == "steering":
      rate_rps = steered_rps(rate_rps, speed_mps)
      if math.isnan(found.misfit) and not column.leftward:
        found = found.where(lambda how: how.endswith("left"), "")
        log.warning("Took %r as positive to the left. If it is not, give --column 'steering=%s:right'.", *[column.header] * 2)
    self._choose("yaw_rate_rps", found, rate_rps, MOST_YAW_RATE_RPS)

  def _heading(self, speed_mps: Values | None, rates: list[Candidate]) -> Candidate | None:
    headings = [self._by_course(column_checks.heading(self._t, series, speed_mps), None) for series in self._found["heading"]]
    for turns in (column_fit.Turns.of(rate.courses[how]) for rate in rates for how in rate.scales if len(headings) > 1):
      headings = [column_checks.against(each, turns) if len(each.scales) == 1 else each for each in headings]
    found = self._best(headings)
    if not found or (self._travel and len(found.scales) > 1):  # The positions are in no doubt.
      return None
    self._choose("heading_deg", found, found.series.values, 1e12)
    return found

  def _course_shows_turns(self, heading: Candidate | None, rate: Candidate) -> bool:
    """Then a rate that nothing settles is not needed."""
    if self._travel and self._travel.step_s <= SPARSEST_S:
      return True
    if not heading or column_fit.usual_step_s(heading.course.t) > SPARSEST_S:
      return False
    return rate.turning_deg < max(column_checks.CORNER_DEG, 2 * heading.turning_deg)

  def _by_course(self, found: Candidate, heading: Candidate | None) -> Candidate:
    """A receiver's heading is steadier than its positions, so it has the first word."""
    found = column_checks.against(found, heading.turns) if heading else found
    found = column_checks.against(found, self._travel.turns, "does not follow the positions") if self._travel else found
    return column_checks.against_column(found, heading) if heading else found

  def _sides(self, series: ColumnData) -> None:
    """Words need no settling. In numbers, 1 is one side, -1 or 2 the other, and 3 both."""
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

  def _choose(self, name: str, found: Candidate, values: Values, most: float) -> None:
    """The first way to read a column, if every way gives the same events."""
    first, *others = (_within(values * scale, most) for scale in found.scales.values())
    events = self._events(name, first) if others else None
    if events and not all(events.like(self._events(name, other)) for other in others):
      quantity, header = found.series.column.quantity, found.series.column.header
      ways = " or ".join(f"--column '{quantity}={header}:{how}'" for how in found.scales)
      raise BadInput(f"Nothing settles how to read {header!r}, and the events depend on it. Give {ways}.")
    self._fields[name] = first

  def _events(self, name: str, values: Values) -> "_Events":
    events = [event for event in watch(Table(self._t, self._fields | {name: values})).events if event.kind != "speed"]
    return _Events([(event.kind, event.direction) for event in events], np.array([event.t for event in events]))


@dataclass(frozen=True)
class _Events:
  kinds: list[tuple[str, str | None]]
  t: Values

  def like(self, other: "_Events") -> bool:
    return self.kinds == other.kinds and bool((np.abs(self.t - other.t) <= SAME_EVENT_S).all())


def _paired(latitude: Values, longitude: Values) -> tuple[Values, Values]:
  """A log with one reading a row has the two halves of a fix in rows of their own."""
  north, east = (np.flatnonzero(np.isfinite(values)) for values in (latitude, longitude))
  if len(np.intersect1d(north, east)):
    return latitude, longitude
  if east[0] < north[0]:
    return _paired(longitude, latitude)[::-1]
  paired = np.full(len(latitude), np.nan)
  paired[east] = latitude[north[np.searchsorted(north, east) - 1]]
  return paired, longitude


def _within(values: Values, most: float) -> Values:
  return np.where(np.abs(values) <= most, values, np.nan)
