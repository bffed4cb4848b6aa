"""Finds a table's time column, infers its unit, and puts the rows in order of time."""

import logging
import math

import numpy as np
from numpy.typing import NDArray

from ace_tiny.errors import BadInput
from composer.drive.columns.cells import DAY_S
from composer.drive.columns.comparison import steps_m
from composer.drive.columns.headers import SECONDS, ColumnData, Values
from composer.drive.motion import METRES_PER_DEGREE

YEAR_1990_S, YEAR_2100_S = 6.3e8, 4.1e9
SPREADSHEET_DAYS = (20_000, 80_000)
SURELY_SECONDS, SURELY_MILLISECONDS = 8, 100  # for the step between rows
STEADY = 0.8  # the least share of a clock's steps that go one way
CRAWL_MPS, SOME_WAY_M = 0.2, 200.0
DISORDER_S = 5.0  # A clock that falls by more was reset.
WRAP_PERIODS_S = (60, 3600, DAY_S)  # Or it shows only seconds, minutes or the time of day, and has come round.

Rows = NDArray[np.intp]

log = logging.getLogger(__name__)


def infer_times(candidates: list[ColumnData], latitude: Values | None, longitude: Values | None) -> tuple[Rows, Values]:
  """Returns the rows that have a time, in order, and their seconds from the first."""
  distinct = [len(np.unique(series.values[np.isfinite(series.values)])) for series in candidates]
  if max(distinct, default=0) < 2:
    example = next((f", such as {series.example!r}" if series.example else "" for series in candidates), "")
    raise BadInput(f"It has fewer than two times that can be read{example}. Use seconds or ISO 8601, in a log of some length.")

  clocks = [(series, count) for series, count in zip(candidates, distinct, strict=True) if count > 1]
  clocks = [(series, count) for series, count in clocks if abs(_trend(series)) >= STEADY] or clocks  # or the rows are shuffled
  fine = [series for series, count in clocks if 2 * count > max(count for _, count in clocks)]
  likeliest = min(fine, key=lambda series: (_trend(series) < 0, not (series.stamped or series.column.unit)))
  series = _choose_date_order(likeliest, candidates)

  rows = np.flatnonzero(np.isfinite(series.values))
  if series.unreadable > len(rows) / 4:
    raise BadInput(
      f"{series.unreadable} times in {series.column.header!r}, such as {series.example!r}, cannot be read. Use ISO 8601."
    )
  if series.unreadable:
    log.warning("Skipped %d rows whose %r cannot be read, such as %r.", series.unreadable, series.column.header, series.example)

  t = series.values[rows]
  if not series.stamped:
    t = _to_seconds(series, t, None if latitude is None or longitude is None else (latitude[rows], longitude[rows]))
  rows, t = _sort_rows(rows, t, series.grouped)
  steps = np.diff(t)
  if series.stamped and (steps == 0).mean() > 0.3 and not (t % 60).any():
    raise BadInput(f"The times in {series.column.header!r} have lost their seconds. Export them as hh:mm:ss, or as ISO 8601.")
  if not t[-1] - t[0] < YEAR_2100_S:
    raise BadInput(f"The times in {series.column.header!r} span centuries. Give their unit, with --column time=HEADER:UNIT.")
  return rows, np.round(t - t[0], 6)


def _trend(series: ColumnData) -> float:
  """The share of its changes that go the usual way, negative if that is down."""
  steps = np.diff(series.values[np.isfinite(series.values)])
  rising = float((steps[steps != 0] > 0).mean())
  return rising if rising >= 0.5 else rising - 1


def _choose_date_order(series: ColumnData, candidates: list[ColumnData]) -> ColumnData:
  """Chooses the way to read 01/02/2024 that reads every row, and does not jump by a month at midnight."""
  both = [other for other in candidates if other.column.index == series.column.index]
  both = [other for other in both if other.unreadable == min(each.unreadable for each in both)]
  steps = [np.diff(other.values[np.isfinite(other.values)]) for other in both]
  if len(both) == 1 or (steps[0].shape == steps[1].shape and np.allclose(steps[0], steps[1], atol=1e-3)):
    return both[0]
  for other, its_steps in zip(both, steps, strict=True):
    if np.abs(its_steps).max() < 2 * DAY_S:
      return other
  header = series.column.header
  raise BadInput(f"The dates in {header!r} may have the day or the month first. Give --column 'time={header}:dmy', or :mdy.")


def _to_seconds(series: ColumnData, values: Values, position: tuple[Values, Values] | None) -> Values:
  """Converts numeric times to seconds, by the header's unit, or else by their size, their step and the car's speed."""
  if unit := series.column.unit:
    return values * SECONDS[unit]

  steps = np.abs(np.diff(values))
  middle, step = float(np.median(values)), float(np.median(steps[steps > 0]))
  for unit in ("s", "ms", "us", "ns"):
    if YEAR_1990_S < middle * SECONDS[unit] < YEAR_2100_S and step * SECONDS[unit] < 100:
      return values * SECONDS[unit]
  if SPREADSHEET_DAYS[0] < middle < SPREADSHEET_DAYS[1] and step < 9e-4:
    return np.round(values * DAY_S, 3)
  fits_hhmmss = (values % 100 < 60).all() and (values % 10_000 < 6000).all()  # as in NMEA
  if fits_hhmmss and ((steps > 40) & (steps < 50)).any() and step <= 10:
    return np.asarray(values // 10_000 * 3600 + values // 100 % 100 * 60 + values % 100)

  metres, pace = _travelled(values, *position) if position else (0.0, math.nan)
  if step < SURELY_SECONDS and not pace < CRAWL_MPS:
    return values
  if metres > SOME_WAY_M:
    for unit in ("ns", "us", "ms", "s"):  # The units are so far apart that one alone gives a car's speed.
      if metres / (step * SECONDS[unit] * np.count_nonzero(steps)) < 100:
        return values * SECONDS[unit]
  if SURELY_MILLISECONDS <= step <= 10_000:
    return values * SECONDS["ms"]
  header = series.column.header
  raise BadInput(
    f"The unit of {header!r}, which rises by {step:g} a row, is not given. Give --column 'time={header}:ms', or :s, :us, :ns."
  )


def _travelled(t: Values, latitude: Values, longitude: Values) -> tuple[float, float]:
  """The metres, and the metres in a unit of time on their fastest tenth, or NaN if the car never leaves its place."""
  fixed = np.flatnonzero((np.abs(latitude) <= 90) & np.isfinite(longitude) & (latitude != 0))
  t, latitude, longitude = t[fixed], latitude[fixed], longitude[fixed]
  metres = np.cumsum(np.r_[0, steps_m(latitude, longitude)])
  if len(fixed) < 2 or METRES_PER_DEGREE * max(np.ptp(latitude), np.ptp(longitude)) < SOME_WAY_M:
    return float(metres[-1]), math.nan
  tenths = np.interp(np.linspace(0, metres[-1], 11), metres, t)
  return float(metres[-1]), float(metres[-1] / 10 / max(np.abs(np.diff(tenths)).min(), 1e-9))


def _sort_rows(rows: Rows, t: Values, grouped: bool) -> tuple[Rows, Values]:
  """Sorts the rows, after undoing a clock's wrap-arounds, restarts and the end of summer time."""
  if dated := np.median(t) > YEAR_1990_S:  # Until its first fix, a receiver's clock is in 1970 or 1980.
    rows, t = rows[t > YEAR_1990_S], t[t > YEAR_1990_S]
  if (np.diff(t) < 0).sum() > (np.diff(t) > 0).sum():  # the newest first
    rows, t = rows[::-1], t[::-1]

  falls = (np.flatnonzero(np.diff(t) < -DISORDER_S) + 1).tolist()
  added = np.zeros(len(t))
  wrap_s = next((wrap_s for wrap_s in WRAP_PERIODS_S if t.max() <= wrap_s), math.inf)
  for at in falls if len(falls) <= max(3, len(t) / 10) and not grouped else ():  # More, and the rows are shuffled.
    fall_s = t[at - 1] - t[at]
    if dated:
      added[at] = 3600 * (3540 < fall_s <= 3600)  # the end of summer time
    elif fall_s > (DAY_S / 2 if wrap_s == DAY_S else wrap_s - 2 * DISORDER_S):
      added[at] = wrap_s
    elif t[min(at + 1, len(t) - 1)] < t[at - 1] and t[at] < t[max(at - 2, 0)]:  # or else one row is out of place
      log.warning("The clock falls back by %g s at data row %d. Took that as the logger starting again.", fall_s, rows[at] + 1)
      added[at] = fall_s + 1

  t = t + np.cumsum(added)
  order = np.argsort(t, kind="stable")
  return rows[order], t[order]
