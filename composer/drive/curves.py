"""Detects curves and their apexes, from how the car has turned and how it expects to. Angles are in degrees, left positive."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from composer.drive.schema import DriveEvent, Forecast, side_of

MIN_RATE_DPS, MIN_ANGLE_DEG = 4.0, 25.0
FAST_MPS = 18.0  # Above it both shrink, so that a motorway's curve counts by its sideways pull.
GYRO_WINDOW_S, HEADING_WINDOW_S = 0.5, 1.9
GYRO_LOOKS_AHEAD_S = 0.2  # A car that turns this fast will go on turning for that long.
SPARSEST_S = 3.5  # Readings further apart would time a curve only after it is over.
CRAWL_S = 15.0  # A heading freezes at walking pace, and is picked up again after this long at most.
SAME_CURVE_S = 2.0
PAST_APEX, APEX_WITHIN_S = 0.85, 1.5
FORECAST_HORIZON_S, STEADY_FORECAST_S = 2.5, 0.15


@dataclass
class Turn:
  """A turn in progress, which counts as a curve once its angle is large enough."""

  sign: float
  from_deg: float
  peak_t: float
  peak_dps: float = 0.0
  announced: bool = False
  past_apex: bool = False


class CurveDetector:
  """Appends `curve` and `apex` events to `events`, given yaw rates, headings or openpilot's forecast."""

  def __init__(self, events: list[DriveEvent]):
    self._events = events
    self.rate_dps = 0.0
    self._angles: deque[tuple[float, float]] = deque()  # the time, and all the turning until then
    self._heading: tuple[float, float] | None = None
    self._turn: Turn | None = None
    # For each side, until when turning belongs to a curve already announced.
    self._same_curve_until = {1.0: -math.inf, -1.0: -math.inf}
    self._last_curve_t = {1.0: -math.inf, -1.0: -math.inf}  # when the last curve announced to each side is driven
    self._forecast_side: tuple[float, float] | None = None  # the side of a forecast curve, and since when

  def update_yaw_rate(self, t: float, rate_dps: float, speed_mps: float, standing: bool) -> None:
    step_s = t - self._angles[-1][0] if self._angles else 0.0
    if step_s > SPARSEST_S:
      self.reset()
    self._accumulate(t, rate_dps * step_s, GYRO_WINDOW_S)
    self._update_turn(t, _threshold_scale(speed_mps), GYRO_LOOKS_AHEAD_S, standing)

  def update_heading(self, t: float, heading_deg: float) -> None:
    if not self._heading or t - self._heading[0] > CRAWL_S:
      self.reset()
    self._accumulate(t, math.remainder(self._heading[1] - heading_deg, 360) if self._heading else 0.0, HEADING_WINDOW_S)
    self._heading = t, heading_deg
    self._update_turn(t, 1.0, 0.0, standing=False)

  def update_forecast(self, t: float, forecast: Forecast, speed_mps: float) -> None:
    """Announces a curve ahead of time, once the forecast has shown it steadily."""
    if not (coming := _forecast_curve(forecast, _threshold_scale(speed_mps))):
      self._forecast_side = None
      return

    sign, apex_in_s = coming
    if not self._forecast_side or self._forecast_side[0] != sign:
      self._forecast_side = sign, t
    if t - self._forecast_side[1] >= STEADY_FORECAST_S:
      self._announce(t, sign, round(apex_in_s, 2))
      self._same_curve_until[sign] = t + FORECAST_HORIZON_S + SAME_CURVE_S

  def reset(self) -> None:
    """Drops the history of turning, after a gap or a change of sensor."""
    self._angles.clear()
    self._heading = self._turn = None

  def _accumulate(self, t: float, by_deg: float, window_s: float) -> None:
    """Adds to the total angle, and updates the yaw rate over the last `window_s`."""
    angles = self._angles
    angles.append((t, angles[-1][1] + by_deg if angles else 0.0))
    while len(angles) > 1 and t - angles[1][0] >= window_s:
      angles.popleft()
    self.rate_dps = (angles[-1][1] - angles[0][1]) / max(t - angles[0][0], window_s)

  def _update_turn(self, t: float, threshold_scale: float, ahead_s: float, standing: bool) -> None:
    """Begins, announces or ends the current turn, according to the yaw rate."""
    turn = self._turn
    rate_dps = abs(self.rate_dps)
    if turn and turn.sign * self.rate_dps < threshold_scale * MIN_RATE_DPS / 2:
      self._announce_apex(t, turn)
      turn = self._turn = None

    if not turn and rate_dps > threshold_scale * MIN_RATE_DPS:
      sign, from_deg = math.copysign(1, self.rate_dps), self._angles[0][1]
      if t <= self._same_curve_until[-sign]:  # Straight after a curve, it counts from where that one ended.
        from_deg = sign * min(sign * angle_deg for _, angle_deg in self._angles)
      turn = self._turn = Turn(sign, from_deg, t)
    if not turn:
      return

    if rate_dps > 1.05 * turn.peak_dps:
      turn.peak_t, turn.peak_dps = t, rate_dps
    angle_deg = turn.sign * (self._angles[-1][1] - turn.from_deg) + ahead_s * rate_dps
    if turn.announced:
      self._same_curve_until[turn.sign] = t + SAME_CURVE_S
      if rate_dps < PAST_APEX * turn.peak_dps or t - turn.peak_t > APEX_WITHIN_S:
        self._announce_apex(t, turn)
    elif angle_deg >= threshold_scale * MIN_ANGLE_DEG and not standing:
      turn.announced = True
      self._announce(t, turn.sign)
    elif t <= self._same_curve_until[turn.sign]:
      self._same_curve_until[turn.sign] = t + SAME_CURVE_S

  def _announce(self, t: float, sign: float, apex_in_s: float | None = None) -> None:
    """Turning that goes on is the same curve, unless one to the other side has come between."""
    at_t = t + (apex_in_s or 0.0)
    if t > self._same_curve_until[sign] or self._last_curve_t[sign] < self._last_curve_t[-sign] < at_t:
      self._last_curve_t[sign] = at_t
      self._events.append(DriveEvent(t, "curve", side_of(sign), in_s=apex_in_s))
    self._same_curve_until[sign] = t + SAME_CURVE_S

  def _announce_apex(self, t: float, turn: Turn) -> None:
    if turn.announced and not turn.past_apex:
      turn.past_apex = True
      self._events.append(DriveEvent(t, "apex", side_of(turn.sign)))


def _threshold_scale(speed_mps: float) -> float:
  """The factor on the thresholds of a curve, which fall at speed."""
  return max(0.5, FAST_MPS / max(speed_mps, FAST_MPS))


def _forecast_curve(forecast: Forecast, threshold_scale: float) -> tuple[float, float] | None:
  """The side of the last curve to begin within FORECAST_HORIZON_S, and the time to its apex."""
  runs: list[list[tuple[float, float, float]]] = []  # unbroken turning to one side: (time ahead, rate, angle)
  for (from_s, before_rps), (ahead_s, rate_rps) in pairwise(((0.0, 0.0), *forecast)):
    rate_dps = abs(math.degrees(rate_rps))
    if rate_dps > threshold_scale * MIN_RATE_DPS:
      if not runs or runs[-1][-1][0] != from_s or before_rps * rate_rps < 0:
        runs.append([])
      runs[-1].append((ahead_s, math.copysign(rate_dps, rate_rps), rate_dps * (ahead_s - from_s)))

  curves = [
    run for run in runs if run[0][0] <= FORECAST_HORIZON_S and sum(angle for *_, angle in run) >= threshold_scale * MIN_ANGLE_DEG
  ]
  if not curves:
    return None
  apex_in_s, rate_dps, _ = max(curves[-1], key=lambda point: abs(point[1]))
  return math.copysign(1, rate_dps), apex_in_s
