"""Checks whether a column behaves like the quantity that its header names, and narrows down its unit and sign.

Each `check_` function returns a `ColumnCandidate`. A *variant* is one way to read a column, a unit and perhaps a side, spelt as
--column spells it: `deg/s:left`. The checks drop the variants that are impossible, and reject a column that has none left.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ace_tiny.errors import BadInput
from composer.drive.columns import cells, comparison
from composer.drive.columns.headers import QUANTITIES, ColumnData, Values
from composer.drive.motion import HARDEST_BRAKING_MPS2, JUMP_MPS, STOP_MPS
from composer.drive.schema import MAX_SPEED_MPS

SPEED_GUESSES = ("km/h", "m/s", "mph", "kn")
FASTEST_CAR_MPS = 75.0
MAX_SPEED_MISMATCH, MAX_TURN_MISMATCH = 0.17, 0.4  # the most: a gain of 1.4, which parts km/h from mph; and of 2.3
WRONG_SCALE = 5.0  # No unit of speed explains it, so the positions or the times may be at fault.
NEARLY_BEST = 0.06  # in mismatch
OUTLIERS = 0.2  # the share of a column that may be impossible
STEADY_MPS = 3.0
MAX_YAW_DPS, STANDING_YAW_DPS = 150.0, 4.0
MAX_HEADING_DPS = 60.0  # for seconds on end
FULL_LOCK_RAD, FULL_LOCK_DEG = 12.0, 1080.0  # More than the first is in degrees, for a wheel or a compass.
CORNER_DEG = 75.0  # the least turning that can disprove a column, since a stray fix looks like less
LAGS_S = (0, 2, -2, 4, -4, 6, -6)  # of one sensor behind another
LONGEST_ON_S = 120.0  # for a signal or an alert
MAX_STATES = 4  # off, left, right and both
PACE_WITHIN = 3.0
COVER_S = 5.0


@dataclass(frozen=True)
class ColumnCandidate:
  """A column that may hold its quantity, with the variants that are still possible."""

  series: ColumnData
  scales: dict[str, float] = field(default_factory=dict)  # for each variant, the factor to a reading's unit and sign
  courses: dict[str, comparison.Course] = field(default_factory=dict)  # for each variant, if the column shows turning
  mismatch: float = math.nan  # to another column, once one has confirmed it
  rejection: str = ""  # why it is not used; empty while it may be

  @property
  def is_user_specified(self) -> bool:
    """Whether --column has named the column and left no variant open. Then no check rejects it."""
    return self.series.column.chosen and len(self.scales) <= 1

  @property
  def course(self) -> comparison.Course:
    """The course under the first variant."""
    return self.courses[next(iter(self.scales))]

  @property
  def turns(self) -> comparison.Turns:
    return comparison.Turns.of(self.course)

  @property
  def turning_deg(self) -> float:
    """The total turning, under the variant that shows least."""
    return min(comparison.turning_deg(comparison.Turns.of(self.courses[variant]).left_deg) for variant in self.scales)

  def reject_if(self, wrong: bool | np.bool_, rejection: str) -> "ColumnCandidate":
    """Rejects the column if `wrong`, unless it is rejected already or the user has specified it."""
    return replace(self, rejection=rejection) if wrong and not (self.rejection or self.is_user_specified) else self

  def keep_variants(self, possible: Callable[[str], bool | np.bool_], rejection: str) -> "ColumnCandidate":
    """Keeps only the variants that are possible, or rejects the column if none is."""
    scales = {variant: scale for variant, scale in self.scales.items() if possible(variant)}
    return replace(self, scales=scales) if scales else self.reject_if(True, rejection)

  def keep_within(self, size: float, limit: float, rejection: str) -> "ColumnCandidate":
    """Keeps only the variants under which a value of this size is at most `limit`."""
    return self.keep_variants(lambda variant: size * abs(self.scales[variant]) <= limit, rejection)

  def confirmed(self, variant: str, mismatch: float) -> "ColumnCandidate":
    """Keeps the one variant that another column has confirmed."""
    return replace(self, scales={variant: self.scales[variant]}, mismatch=mismatch)


def best_candidate(t: Values, candidates: Sequence[ColumnCandidate]) -> ColumnCandidate | None:
  """Returns the first of the candidates that fit best, or None if all are rejected.

  A sensor that is absent logs blanks, zeros or one value, or gives out halfway, so such columns come last.
  """
  kept = [each for each in candidates if not each.rejection]
  if mismatches := [each.mismatch for each in kept if not math.isnan(each.mismatch)]:
    kept = [each for each in kept if each.mismatch <= min(mismatches) + NEARLY_BEST]
  kept = [each for each in kept if _varies(each.series.values)] or kept
  covered = [len(np.unique(t[np.nan_to_num(each.series.values) != 0] // COVER_S)) for each in kept]
  kept = [each for each, count in zip(kept, covered, strict=True) if 2 * count >= max(covered)]
  return min(kept, key=lambda each: not each.series.column.unit, default=None)


def check_coordinate(t: Values, series: ColumnData) -> ColumnCandidate:
  """Checks a latitude or a longitude, in degrees, for impossible jumps."""
  t, degrees = comparison.each_second(t, np.where(series.values == 0, np.nan, series.values))
  zeros = np.zeros(len(t))
  steps_m = comparison.steps_m(degrees, zeros) if series.column.quantity == "latitude" else comparison.steps_m(zeros, degrees) / 3
  jumps = (steps_m > JUMP_MPS * np.diff(t).clip(1))[steps_m > 0]
  return ColumnCandidate(series).reject_if(
    jumps.sum() > max(2, len(jumps) / 2), "jumps farther than a car can drive between two rows"
  )


def check_speed(t: Values, series: ColumnData, travel: comparison.Travel | None) -> ColumnCandidate:
  """Checks a speed against the positions, if there are any, and against what a car can do."""
  units = QUANTITIES["speed"].units
  candidate = ColumnCandidate(
    series, {unit: units[unit] for unit in ([series.column.unit] if series.column.unit else SPEED_GUESSES)}
  )
  top = np.nanpercentile(series.values, 99)
  if travel and not candidate.is_user_specified:
    candidate = _speed_by_positions(t, candidate, travel)

  if top * min(candidate.scales.values()) > MAX_SPEED_MPS:
    return replace(candidate, rejection=f"reaches {top:g}, which is too fast for a car")
  if top * min(candidate.scales.values()) <= FASTEST_CAR_MPS:
    candidate = candidate.keep_within(top, FASTEST_CAR_MPS, "")
  if math.isnan(candidate.mismatch):
    when, values = comparison.each_second(t, series.values)
    changes = np.abs(np.diff(values)) / np.diff(when).clip(1)
    candidate = candidate.keep_variants(
      lambda unit: _seldom(changes * units[unit] > HARDEST_BRAKING_MPS2), "changes faster than a car can"
    )
  return candidate


def _speed_by_positions(t: Values, candidate: ColumnCandidate, travel: comparison.Travel) -> ColumnCandidate:
  """Lets the positions choose the unit, and overrule a header that has it wrong."""
  units, column, true_mps = QUANTITIES["speed"].units, candidate.series.column, travel.speed_mps
  measured = comparison.leg_means(t, candidate.series.values, travel.turns.edges)
  mismatches = {unit: comparison.speed_mismatch(measured * units[unit], true_mps) for unit in (*candidate.scales, *SPEED_GUESSES)}
  unit = min(mismatches, key=mismatches.__getitem__)
  if math.isnan(mismatches[unit]):
    return candidate

  noise_mps = math.radians(travel.turns.noise_deg) / 2 * np.nanmedian(true_mps)
  if not _varies(candidate.series.values) and np.ptp(np.nanpercentile(true_mps, [5, 95])) > STEADY_MPS + noise_mps:
    return candidate.reject_if(True, "never changes")

  if column.unit and mismatches[column.unit] <= MAX_SPEED_MISMATCH:
    return candidate.confirmed(column.unit, mismatches[column.unit])
  sparse = travel.step_s > comparison.GAP_S  # Then the positions cut the corners, and disprove nothing.
  if mismatches[unit] <= MAX_SPEED_MISMATCH and not (sparse and column.unit):
    return replace(candidate, scales={unit: units[unit]}, mismatch=mismatches[unit])

  least_mps = measured * min(candidate.scales.values())
  usual_mps = np.nanmedian(least_mps)
  if comparison.MOVING_MPS < usual_mps < FASTEST_CAR_MPS:
    gain = usual_mps / np.nanmedian(true_mps)
    if gain > WRONG_SCALE and comparison.speed_mismatch(least_mps / gain, true_mps) <= MAX_SPEED_MISMATCH:
      raise BadInput(
        f"{column.header!r} is {gain:.0f} times the speed that the positions and times give. Correct the unit of the wrong one."
      )
  return candidate.reject_if(not sparse and math.isfinite(noise_mps), "does not follow the positions")


def check_heading(t: Values, series: ColumnData, speed_mps: Values | None) -> ColumnCandidate:
  """Checks that a heading swings no faster than a car can turn."""
  clockwise = -(series.column.leftward or -1)
  scales = {unit: clockwise * scale for unit, scale in _angle_units(series).items()}
  moving_mps = np.array(np.inf) if speed_mps is None else speed_mps
  courses = {unit: comparison.course_from_heading(t, scale * series.values, moving_mps) for unit, scale in scales.items()}

  def smooth(unit: str) -> bool:
    return _seldom(np.abs(np.diff(courses[unit].left_deg)) > MAX_HEADING_DPS * np.diff(courses[unit].t).clip(1))

  return ColumnCandidate(series, scales, courses).keep_variants(smooth, "swings faster than a car can turn")


def check_yaw_rate(t: Values, series: ColumnData, speed_mps: Values | None) -> ColumnCandidate:
  """Checks a yaw rate's size, and that it is near 0 at a standstill. A gyro has no usual sign, so both remain."""
  units = {unit: scale for unit, scale in QUANTITIES["yaw_rate"].units.items() if series.column.unit in (None, unit)}
  known = np.isfinite(series.values)
  top = float(np.percentile(np.degrees(np.abs(series.values[known])), 98))
  candidate = _rate_candidate(t, series, series.values, units).keep_within(top, MAX_YAW_DPS, "is faster than a car can turn")
  if speed_mps is None:
    return candidate

  standing = known & (speed_mps < STOP_MPS)
  if len(np.unique(t[standing] // 1)) <= COVER_S:
    return candidate
  bias = np.degrees(abs(np.median(series.values[standing])))
  return candidate.keep_within(bias, STANDING_YAW_DPS, "turns while the car stands")


def check_steering(t: Values, series: ColumnData, rate_rps: Values) -> ColumnCandidate:
  """Checks a steering angle's size. `rate_rps` is the yaw rate that it gives, if it is in degrees and left is positive."""
  top = float(np.nanpercentile(np.abs(series.values), 98))
  candidate = _rate_candidate(t, series, rate_rps, _angle_units(series))
  return candidate.keep_within(top, FULL_LOCK_DEG, "turns farther than a steering wheel")


def compare_turns(candidate: ColumnCandidate, reference: comparison.Turns, rejection: str = "") -> ColumnCandidate:
  """Confirms the variant that agrees with the `reference` turns; or else, given a `rejection`, drops those that they disprove."""
  if candidate.rejection or candidate.is_user_specified or not math.isnan(candidate.mismatch):
    return candidate
  fits = {
    variant: comparison.turn_mismatch(candidate.courses[variant].turns_deg(reference.edges), reference.left_deg)
    for variant in candidate.scales
  }
  if close := {variant: mismatch for variant, (mismatch, _) in fits.items() if mismatch <= MAX_TURN_MISMATCH}:
    return candidate.confirmed(*min(close.items(), key=lambda pair: pair[1]))
  return (
    candidate.keep_variants(lambda variant: not _disproves(reference, candidate.courses[variant]), rejection)
    if rejection
    else candidate
  )


def _disproves(reference: comparison.Turns, course: comparison.Course) -> bool:
  """Whether the two disagree by more than noise or a lag explains."""
  fits = (
    comparison.turn_mismatch(course.turns_deg(reference.edges - lag_s), reference.left_deg, reference.noise_deg)
    for lag_s in LAGS_S
  )
  return all(mismatch > MAX_TURN_MISMATCH and evidence_deg >= CORNER_DEG for mismatch, evidence_deg in fits)


def compare_columns(candidate: ColumnCandidate, other: ColumnCandidate) -> ColumnCandidate:
  """Compares two columns of turning, either of which may be wrong.

  A sensor on the wrong axis shows too little turning, so that one gives way.
  """
  if candidate.rejection:
    return candidate
  outweighed = other.turning_deg > candidate.turning_deg * (2 if candidate.series.column.leftward else 0.5)
  return compare_turns(candidate, other.turns, f"does not follow {other.series.column.header!r}" if outweighed else "")


def check_switch(t: Values, series: ColumnData, speed_mps: Values | None) -> ColumnCandidate:
  """Checks that a lamp, a side, an alert or the gear has few states, and is off when it should be."""
  name, known = series.column.quantity, np.isfinite(series.values)
  on = known & (series.values != 0)
  states = np.unique(series.values[known])
  codes = np.where(states > cells.BOTH_SIDES, states - cells.CODED, states)
  strange = len(states) > MAX_STATES or (codes % 1).any() or codes.min() < -1
  candidate = ColumnCandidate(series).reject_if(strange and on[known].mean() > 0.5, "has values that no switch has")

  if name in ("parked", "gear"):
    moving = speed_mps is not None and not _seldom(speed_mps[on] > comparison.MOVING_MPS)
    return candidate.reject_if(moving, "says that the car is parked while it moves")
  lit_s = np.diff(t[known])[on[known][:-1]].sum()
  return candidate.reject_if(name != "maneuver" and lit_s > max(LONGEST_ON_S, 0.9 * np.ptp(t[known])), "is hardly ever off")


def check_remaining(t: Values, series: ColumnData, speed_mps: Values | None) -> ColumnCandidate:
  """Checks that a time or a distance to go falls as fast as that passes."""
  name, units = series.column.quantity, QUANTITIES[series.column.quantity].units
  guesses = [series.column.unit] if series.column.unit else ["s", "min"] if name == "remaining_time" else ["m", "km", "mi"]
  candidate = ColumnCandidate(series, {unit: units[unit] for unit in guesses})

  passed = t if name == "remaining_time" or speed_mps is None else np.cumsum(speed_mps * np.diff(t, prepend=t[0]))
  _, values, passed = comparison.each_second(t, series.values, passed)
  changed = np.flatnonzero(np.diff(values)) + 1
  falls, spent = -np.diff(values[changed]), np.diff(passed[changed])
  if (spent > 0).sum() < comparison.MIN_LEGS:
    return candidate

  pace = np.median(falls[spent > 0] / spent[spent > 0])
  candidate = candidate.reject_if(pace <= 0, "does not count down")
  if name == "remaining_time" or speed_mps is not None:
    candidate = candidate.keep_variants(
      lambda unit: 1 / PACE_WITHIN < pace * units[unit] < PACE_WITHIN, "does not fall as the drive goes on"
    )
  return candidate


def _rate_candidate(t: Values, series: ColumnData, rate_rps: Values, units: dict[str, float]) -> ColumnCandidate:
  """A candidate with a variant for each unit and each sign that the header leaves open."""
  sides = {side: sign for side, sign in (("left", 1), ("right", -1)) if series.column.leftward in (None, sign)}
  scales = {f"{unit}:{side}": sign * scale for unit, scale in units.items() for side, sign in sides.items()}
  when, left_deg = comparison.course_from_yaw_rate(t, rate_rps)
  return ColumnCandidate(
    series, scales, {variant: comparison.Course(when, scale * left_deg) for variant, scale in scales.items()}
  )


def _angle_units(series: ColumnData) -> dict[str, float]:
  unit = series.column.unit or ("deg" if np.nanmax(np.abs(series.values)) > FULL_LOCK_RAD else None)
  return {name: scale for name, scale in QUANTITIES["heading"].units.items() if unit in (None, name)}


def _varies(values: Values) -> bool:
  return bool(np.nanmax(values) > np.nanmin(values))


def _seldom(wrong: np.ndarray) -> bool:
  return bool(wrong.sum() <= max(2, OUTLIERS * len(wrong)))
