"""Whether a column behaves like the quantity that its header names, and which ways to read it are left."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ace_tiny.errors import BadInput
from composer.drive.motion import HARDEST_BRAKING_MPS2, JUMP_MPS, STOP_MPS
from composer.drive.reading import MOST_SPEED_MPS
from composer.drive.sources import cells, column_fit
from composer.drive.sources.columns import QUANTITIES
from composer.drive.sources.csv_table import ColumnData, Values

SPEED_GUESSES = ("km/h", "m/s", "mph", "kn")
FASTEST_CAR_MPS = 75.0
SPEED_MISFIT, TURN_MISFIT = 0.17, 0.4  # the most: a gain of 1.4, which parts km/h from mph; and of 2.3
WRONG_SCALE = 5.0  # No unit of speed explains it, so the positions or the times may be at fault.
NEARLY_BEST = 0.06  # in misfit
OUTLIERS = 0.2  # the share of a column that may be impossible
STEADY_MPS = 3.0
MOST_YAW_DPS, STANDING_YAW_DPS = 150.0, 4.0
MOST_HEADING_DPS = 60.0  # for seconds on end
FULL_LOCK_RAD, FULL_LOCK_DEG = 12.0, 1080.0  # More than the first is in degrees, for a wheel or a compass.
CORNER_DEG = 75.0  # the least turning that can disprove a column, since a stray fix looks like less
LAGS_S = (0, 2, -2, 4, -4, 6, -6)  # of one sensor behind another
LONGEST_ON_S = 120.0  # for a signal or an alert
MOST_STATES = 4  # off, left, right and both
PACE_WITHIN = 3.0
COVER_S = 5.0


@dataclass(frozen=True)
class Candidate:
  series: ColumnData
  scales: dict[str, float] = field(default_factory=dict)  # for each way to read it, as --column spells that
  courses: dict[str, column_fit.Course] = field(default_factory=dict)  # likewise, if it shows turning
  misfit: float = math.nan  # to another column, once one has confirmed it
  fault: str = ""  # why it is not believed

  @property
  def dictated(self) -> bool:
    return self.series.column.chosen and len(self.scales) <= 1

  @property
  def course(self) -> column_fit.Course:
    return self.courses[next(iter(self.scales))]

  @property
  def turns(self) -> column_fit.Turns:
    return column_fit.Turns.of(self.course)

  @property
  def turning_deg(self) -> float:
    return min(column_fit.turning_deg(column_fit.Turns.of(self.courses[how]).left_deg) for how in self.scales)

  def unless(self, wrong: bool | np.bool_, fault: str) -> "Candidate":
    return replace(self, fault=fault) if wrong and not (self.fault or self.dictated) else self

  def where(self, possible: Callable[[str], bool | np.bool_], fault: str) -> "Candidate":
    """With only the ways to read it that are possible."""
    scales = {how: scale for how, scale in self.scales.items() if possible(how)}
    return replace(self, scales=scales) if scales else self.unless(True, fault)

  def confirmed(self, how: str, misfit: float) -> "Candidate":
    return replace(self, scales={how: self.scales[how]}, misfit=misfit)


def best(t: Values, candidates: Sequence[Candidate]) -> Candidate | None:
  """The first of those that fit best. A sensor that is absent logs blanks, zeros or one value, or gives out halfway."""
  kept = [each for each in candidates if not each.fault]
  if misfits := [each.misfit for each in kept if not math.isnan(each.misfit)]:
    kept = [each for each in kept if each.misfit <= min(misfits) + NEARLY_BEST]
  kept = [each for each in kept if _varies(each.series.values)] or kept
  covered = [len(np.unique(t[np.nan_to_num(each.series.values) != 0] // COVER_S)) for each in kept]
  kept = [each for each, count in zip(kept, covered, strict=True) if 2 * count >= max(covered)]
  return min(kept, key=lambda each: not each.series.column.unit, default=None)


def coordinate(t: Values, series: ColumnData) -> Candidate:
  """A latitude or a longitude, in degrees."""
  t, degrees = column_fit.each_second(t, np.where(series.values == 0, np.nan, series.values))
  zeros = np.zeros(len(t))
  steps_m = column_fit.steps_m(degrees, zeros) if series.column.quantity == "latitude" else column_fit.steps_m(zeros, degrees) / 3
  jumps = (steps_m > JUMP_MPS * np.diff(t).clip(1))[steps_m > 0]
  return Candidate(series).unless(jumps.sum() > max(2, len(jumps) / 2), "jumps farther than a car can drive between two rows")


def speed(t: Values, series: ColumnData, travel: column_fit.Travel | None) -> Candidate:
  units, stated = QUANTITIES["speed"].units, series.column.unit
  found = Candidate(series, {unit: units[unit] for unit in ([stated] if stated else SPEED_GUESSES)})
  top = np.nanpercentile(series.values, 99)
  if travel and not found.dictated:
    found = _speed_by_positions(t, found, travel)
  if top * min(found.scales.values()) > MOST_SPEED_MPS:
    return replace(found, fault=f"reaches {top:g}, which is too fast for a car")
  if top * min(found.scales.values()) <= FASTEST_CAR_MPS:
    found = found.where(lambda unit: top * units[unit] <= FASTEST_CAR_MPS, "")
  if math.isnan(found.misfit):
    when, values = column_fit.each_second(t, series.values)
    changes = np.abs(np.diff(values)) / np.diff(when).clip(1)
    found = found.where(lambda unit: _seldom(changes * units[unit] > HARDEST_BRAKING_MPS2), "changes faster than a car can")
  return found


def _speed_by_positions(t: Values, found: Candidate, travel: column_fit.Travel) -> Candidate:
  """They choose the unit, and overrule a header that has it wrong."""
  units, column, true_mps = QUANTITIES["speed"].units, found.series.column, travel.speed_mps
  measured = column_fit.means(t, found.series.values, travel.turns.edges)
  misfits = {unit: column_fit.speed_misfit(measured * units[unit], true_mps) for unit in (*found.scales, *SPEED_GUESSES)}
  if math.isnan(misfits[unit := min(misfits, key=misfits.__getitem__)]):
    return found
  noise_mps = math.radians(travel.turns.noise_deg) / 2 * np.nanmedian(true_mps)
  if not _varies(found.series.values) and np.ptp(np.nanpercentile(true_mps, [5, 95])) > STEADY_MPS + noise_mps:
    return found.unless(True, "never changes")
  if column.unit and misfits[column.unit] <= SPEED_MISFIT:
    return found.confirmed(column.unit, misfits[column.unit])
  sparse = travel.step_s > column_fit.GAP_S  # Then the positions cut the corners, and disprove nothing.
  if misfits[unit] <= SPEED_MISFIT and not (sparse and column.unit):
    return replace(found, scales={unit: units[unit]}, misfit=misfits[unit])
  least_mps = measured * min(found.scales.values())
  if column_fit.MOVING_MPS < (usual_mps := np.nanmedian(least_mps)) < FASTEST_CAR_MPS:
    gain = usual_mps / np.nanmedian(true_mps)
    if gain > WRONG_SCALE and column_fit.speed_misfit(least_mps / gain, true_mps) <= SPEED_MISFIT:
      raise BadInput(
        f"{column.header!r} is {gain:.0f} times the speed that the positions and times give. Correct the unit of the wrong one."
      )
  return found.unless(not sparse and math.isfinite(noise_mps), "does not follow the positions")


def heading(t: Values, series: ColumnData, speed_mps: Values | None) -> Candidate:
  clockwise = -(series.column.leftward or -1)
  scales = {unit: clockwise * scale for unit, scale in _angle_units(series).items()}
  moving_mps = np.array(np.inf) if speed_mps is None else speed_mps
  courses = {unit: column_fit.course(t, scale * series.values, moving_mps) for unit, scale in scales.items()}

  def smooth(unit: str) -> bool:
    return _seldom(np.abs(np.diff(courses[unit].left_deg)) > MOST_HEADING_DPS * np.diff(courses[unit].t).clip(1))

  return Candidate(series, scales, courses).where(smooth, "swings faster than a car can turn")


def yaw_rate(t: Values, series: ColumnData, speed_mps: Values | None) -> Candidate:
  """A gyro has no usual sign."""
  units = {unit: scale for unit, scale in QUANTITIES["yaw_rate"].units.items() if series.column.unit in (None, unit)}
  found, known = _rate(t, series, series.values, units), np.isfinite(series.values)
  sizes = np.degrees(np.abs(series.values[known]))
  top = np.percentile(sizes, 98)
  found = found.where(lambda how: top * abs(found.scales[how]) <= MOST_YAW_DPS, "is faster than a car can turn")
  if speed_mps is not None and len(np.unique(t[standing := known & (speed_mps < STOP_MPS)] // 1)) > COVER_S:
    bias = np.degrees(abs(np.median(series.values[standing])))
    found = found.where(lambda how: bias * abs(found.scales[how]) <= STANDING_YAW_DPS, "turns while the car stands")
  return found


def steering(t: Values, series: ColumnData, rate_rps: Values) -> Candidate:
  """`rate_rps` is the yaw rate that the wheel gives, if it is in degrees and positive to the left."""
  found, top = _rate(t, series, rate_rps, _angle_units(series)), np.nanpercentile(np.abs(series.values), 98)
  return found.where(lambda how: top * abs(found.scales[how]) <= FULL_LOCK_DEG, "turns farther than a steering wheel")


def against(found: Candidate, true: column_fit.Turns, fault: str = "") -> Candidate:
  """Confirmed by other turning; or else, given a `fault`, without the ways to read it that this disproves."""
  if found.fault or found.dictated or not math.isnan(found.misfit):
    return found
  fits = {how: column_fit.turn_misfit(found.courses[how].turns_deg(true.edges), true.left_deg) for how in found.scales}
  if close := {how: misfit for how, (misfit, _) in fits.items() if misfit <= TURN_MISFIT}:
    return found.confirmed(*min(close.items(), key=lambda pair: pair[1]))
  return found.where(lambda how: not _disproves(true, found.courses[how]), fault) if fault else found


def _disproves(true: column_fit.Turns, course: column_fit.Course) -> bool:
  """They disagree by more than noise or a lag explains."""
  fits = (column_fit.turn_misfit(course.turns_deg(true.edges - lag_s), true.left_deg, true.noise_deg) for lag_s in LAGS_S)
  return all(misfit > TURN_MISFIT and evidence_deg >= CORNER_DEG for misfit, evidence_deg in fits)


def against_column(found: Candidate, other: Candidate) -> Candidate:
  """Either may be wrong. A sensor on the wrong axis shows too little turning, so that one gives way."""
  if found.fault:
    return found
  outweighed = other.turning_deg > found.turning_deg * (2 if found.series.column.leftward else 0.5)
  return against(found, other.turns, f"does not follow {other.series.column.header!r}" if outweighed else "")


def switch(t: Values, series: ColumnData, speed_mps: Values | None) -> Candidate:
  """A lamp, a side, an alert or the gear."""
  name, known = series.column.quantity, np.isfinite(series.values)
  on = known & (series.values != 0)
  states = np.unique(series.values[known])
  codes = np.where(states > cells.BOTH_SIDES, states - cells.CODED, states)
  strange = len(states) > MOST_STATES or (codes % 1).any() or codes.min() < -1
  found = Candidate(series).unless(strange and on[known].mean() > 0.5, "has values that no switch has")
  if name in ("parked", "gear"):
    moving = speed_mps is not None and not _seldom(speed_mps[on] > column_fit.MOVING_MPS)
    return found.unless(moving, "says that the car is parked while it moves")
  lit_s = np.diff(t[known])[on[known][:-1]].sum()
  return found.unless(name != "maneuver" and lit_s > max(LONGEST_ON_S, 0.9 * np.ptp(t[known])), "is hardly ever off")


def remaining(t: Values, series: ColumnData, speed_mps: Values | None) -> Candidate:
  """A time or a distance to go, which falls as fast as that passes."""
  name, units = series.column.quantity, QUANTITIES[series.column.quantity].units
  guesses = [series.column.unit] if series.column.unit else ["s", "min"] if name == "remaining_time" else ["m", "km", "mi"]
  found = Candidate(series, {unit: units[unit] for unit in guesses})
  passed = t if name == "remaining_time" or speed_mps is None else np.cumsum(speed_mps * np.diff(t, prepend=t[0]))
  _, values, passed = column_fit.each_second(t, series.values, passed)
  changed = np.flatnonzero(np.diff(values)) + 1
  falls, spent = -np.diff(values[changed]), np.diff(passed[changed])
  if (spent > 0).sum() < column_fit.LEAST_LEGS:
    return found
  pace = np.median(falls[spent > 0] / spent[spent > 0])
  found = found.unless(pace <= 0, "does not count down")
  if name == "remaining_time" or speed_mps is not None:
    found = found.where(lambda unit: 1 / PACE_WITHIN < pace * units[unit] < PACE_WITHIN, "does not fall as the drive goes on")
  return found


def _rate(t: Values, series: ColumnData, rate_rps: Values, units: dict[str, float]) -> Candidate:
  sides = {side: sign for side, sign in (("left", 1), ("right", -1)) if series.column.leftward in (None, sign)}
  scales = {f"{unit}:{side}": sign * scale for unit, scale in units.items() for side, sign in sides.items()}
  when, left_deg = column_fit.turned(t, rate_rps)
  return Candidate(series, scales, {how: column_fit.Course(when, scale * left_deg) for how, scale in scales.items()})


def _angle_units(series: ColumnData) -> dict[str, float]:
  unit = series.column.unit or ("deg" if np.nanmax(np.abs(series.values)) > FULL_LOCK_RAD else None)
  return {name: scale for name, scale in QUANTITIES["heading"].units.items() if unit in (None, name)}


def _varies(values: Values) -> bool:
  return bool(np.nanmax(values) > np.nanmin(values))


def _seldom(wrong: np.ndarray) -> bool:
  return bool(wrong.sum() <= max(2, OUTLIERS * len(wrong)))
