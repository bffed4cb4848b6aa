"""Measures how well one column agrees with another, as speed along the road or as turning.

A drive is cut into *legs* of a few seconds, and two columns are compared leg by leg. A *mismatch* is 0 for the same values, and
1 for opposite or unrelated ones.
"""

import math
from typing import NamedTuple

import numpy as np

from composer.drive.columns.headers import Values
from composer.drive.curves import SPARSEST_S
from composer.drive.detector import NORTH_MPS
from composer.drive.motion import JUMP_MPS, METRES_PER_DEGREE, Fix, PositionTracker

MOVING_MPS = 3.0
LEG_S, LEG_M = 4.0, 50.0  # the least, so that neither a receiver's lag nor its noise matters
GAP_S = 15.0  # Whatever happens in a longer gap, or leg, is unknown.
MIN_LEGS = 4
TURNING_DEG = 20.0  # in two legs
CURVE_DEG = 35.0
LOOP_DEG = (135.0, 450.0)  # In one leg, such a turn may look on the map like one to the other side.
NOISE_QUARTILES = 8.5  # Noise seldom looks like a turn of more than this many times the lower quartile of the jitter.
COARSE_DECIMALS = 3  # Positions that are rounded to these move in steps longer than a leg.


class Course(NamedTuple):
  """How far the car has turned to the left, at times when that is known."""

  t: Values
  left_deg: Values

  def turns_deg(self, edges: Values) -> Values:
    """The turn from each leg to the next but one, for the legs between `edges`."""
    steps_deg = np.diff(leg_means(*self, edges))
    return _sum_of_pairs(np.where((LOOP_DEG[0] < abs(steps_deg)) & (abs(steps_deg) < LOOP_DEG[1]), np.nan, steps_deg))


class Turns(NamedTuple):
  """A drive cut into legs, and the turn from each leg to the next but one, or NaN."""

  edges: Values
  left_deg: Values
  noise_deg: float = 0.0  # A smaller turn may be noise.

  @classmethod
  def of(cls, course: Course) -> "Turns":
    edges = course.t[np.unique(course.t // LEG_S, return_index=True)[1]]
    return cls(edges, course.turns_deg(edges))


class Travel(NamedTuple):
  """The turns and speeds that the GPS positions show."""

  turns: Turns
  speed_mps: Values  # on each leg
  step_s: float  # the usual time between fixes


def each_second(t: Values, *values: Values) -> list[Values]:
  """Returns the times and the columns at the first complete row of each second."""
  known = np.flatnonzero(np.isfinite(values).all(axis=0))
  rows = known[np.unique(np.floor(t[known]), return_index=True)[1]]
  return [column[rows] for column in (t, *values)]


def usual_step_s(t: Values) -> float:
  """The median time between rows."""
  steps = np.diff(t)
  return float(np.median(steps[steps > 0])) if steps.any() else math.inf


def leg_means(t: Values, values: Values, edges: Values) -> Values:
  """The mean of `values` between each two edges, or NaN where there are too few."""
  known, lengths = np.isfinite(values), np.diff(edges)
  t, values = t[known], values[known]
  if len(t) < 2:
    return np.full(len(lengths), np.nan)
  steps = np.diff(t)
  steps[steps > max(GAP_S, 3 * usual_step_s(t))] = 0
  areas = steps * (values[1:] + values[:-1]) / 2
  total, covered = (np.diff(np.interp(edges, t, np.cumsum(np.r_[0, x]))) for x in (areas, steps))
  return np.asarray(total / np.where(covered > 0.9 * lengths, covered, np.nan))


def _distinct_fixes(t: Values, latitude: Values, longitude: Values) -> list[Values]:
  """The GPS fixes: one a second at most, without repeats, and without the 0, 0 that receivers write for none."""
  t, latitude, longitude = each_second(t, np.where((latitude == 0) & (longitude == 0), np.nan, latitude), longitude)
  moved = (np.diff(latitude, prepend=np.nan) != 0) | (np.diff(longitude, prepend=np.nan) != 0)
  return [t[moved], latitude[moved], longitude[moved]]


def steps_m(latitude: Values, longitude: Values) -> Values:
  """The distance from each position to the next."""
  east_deg = ((np.diff(longitude) + 180) % 360 - 180) * np.cos(np.radians(latitude[1:]))
  return np.asarray(METRES_PER_DEGREE * np.hypot(np.diff(latitude), east_deg))


def travel_from_positions(t: Values, latitude: Values, longitude: Values) -> Travel:
  """Cuts a GPS track into legs, and measures the speed on each and the turns between them."""
  t, latitude, longitude = _distinct_fixes(t, latitude, longitude)
  ends: list[Fix] = []
  legs_m = []
  for fix in map(Fix, t.tolist(), latitude.tolist(), longitude.tolist()):
    if not ends:
      ends.append(fix)
    elif fix.t - ends[-1].t >= LEG_S and math.hypot(*(leg_m := fix.metres_from(ends[-1]))) >= LEG_M:
      ends.append(fix)
      legs_m.append(leg_m)

  edges = np.array([fix.t for fix in ends])
  east, north = np.reshape(legs_m, (-1, 2)).T
  speed_mps = np.hypot(east, north) / np.diff(edges)
  speed_mps[speed_mps > JUMP_MPS] = np.nan
  left_deg = np.where(np.isnan(speed_mps) | (np.diff(edges) > GAP_S), np.nan, np.degrees(np.unwrap(np.arctan2(north, east))))

  is_coarse = np.allclose(latitude, latitude.round(COARSE_DECIMALS), rtol=0, atol=1e-9)
  noise_deg = _noise_deg(left_deg, speed_mps)
  if is_coarse or noise_deg > LOOP_DEG[0]:  # Then legs may point backwards, which looks like a turn of any size.
    noise_deg = math.inf
  return Travel(Turns(edges, _sum_of_pairs(np.diff(left_deg)), noise_deg), speed_mps, usual_step_s(t))


def _noise_deg(left_deg: Values, speed_mps: Values) -> float:
  """Estimates the largest turn that GPS noise can fake.

  Noise jitters the legs both across and along the road. A winding road does only the first, and traffic only the second.
  """
  jitters_deg = np.abs(np.diff([left_deg, np.degrees(np.log(speed_mps))], 2))
  known = np.isfinite(jitters_deg).all(axis=0)
  return NOISE_QUARTILES * float(np.percentile(jitters_deg[:, known], 25, axis=1).min()) if known.any() else 0.0


def tracked_speed(t: Values, latitude: Values, longitude: Values) -> tuple[Values, Values]:
  """Returns times, with the speed that the event detector will derive from the positions, or NaN."""
  t, latitude, longitude = each_second(t, latitude, longitude)
  tracked = map(PositionTracker().update, t.tolist(), latitude.tolist(), longitude.tolist())
  return t, np.array([speed for speed, _ in tracked], np.float64)


def course_from_heading(t: Values, heading_deg: Values, speed_mps: Values) -> Course:
  """The course that a compass heading shows, wherever the car moves fast enough to have one."""
  t, heading_deg = each_second(t, np.where(speed_mps < np.where(heading_deg == 0, NORTH_MPS, MOVING_MPS), np.nan, heading_deg))
  return Course(t, -np.unwrap(heading_deg, period=360))


def course_from_yaw_rate(t: Values, rate_rps: Values) -> Course:
  """The course that a yaw rate integrates to."""
  known = np.isfinite(rate_rps)
  t, steps = t[known], np.diff(t[known], prepend=t[known][:1])
  return Course(*each_second(t, np.degrees(np.cumsum(rate_rps[known] * np.where(steps > 2 * SPARSEST_S, 0, steps)))))


def speed_mismatch(measured_mps: Values, true_mps: Values) -> float:
  """The mismatch of two speeds, or NaN if there are too few legs to tell."""
  known = np.isfinite(measured_mps + true_mps)
  return _mismatch(measured_mps[known], true_mps[known]) if known.sum() >= MIN_LEGS else math.nan


def turn_mismatch(measured_deg: Values, true_deg: Values, noise_deg: float = 0.0) -> tuple[float, float]:
  """Returns the mismatch where either turns, and the degrees of turning that it rests on.

  The mismatch is NaN if that is less than a curve.
  """
  either_deg = np.maximum(np.abs(measured_deg), np.abs(true_deg))
  turning = either_deg > max(TURNING_DEG, noise_deg)
  evidence_deg = turning_deg(either_deg[turning])
  return _mismatch(measured_deg[turning], true_deg[turning]) if evidence_deg >= CURVE_DEG else math.nan, evidence_deg


def turning_deg(turns_deg: Values) -> float:
  """To either side, in all. Each degree is in two of the turns."""
  return float(np.abs(turns_deg[np.abs(turns_deg) > TURNING_DEG]).sum() / 2)


def _sum_of_pairs(steps: Values) -> Values:
  return steps[1:] + steps[:-1]


def _mismatch(measured: Values, true: Values) -> float:
  return float(np.abs(measured - true).sum() / (np.abs(measured) + np.abs(true)).sum())
