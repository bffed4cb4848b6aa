"""Turns readings into drive events. It takes one reading at a time and answers at once, so it cannot see ahead."""

import math

from composer.drive.curves import SPARSEST_S, CurveDetector
from composer.drive.lanes import LaneChangeDetector, SignalDetector
from composer.drive.motion import MotionDetector, PositionTracker
from composer.drive.navigation import NavigationDetector
from composer.drive.schema import DriveEvent, Reading

SPEED_LASTS_S = 10.0  # Then positions take over.
SPEED_LAGS_S = 6.0  # A receiver may miss a slow corner. After standing for longer, what turns is a phone in a hand.
HEADING_MPS = 2.0  # Any slower, and a receiver's heading is noise.
NORTH_MPS = 6.0  # Any slower, and a heading of exactly 0 means that it has none.
GYRO, FORECAST, HEADING, POSITION = range(4)  # sources of turning, the best first


class EventDetector:
  """Passes each reading to the detectors of motion, signals, lane changes, curves and navigation."""

  def __init__(self) -> None:
    self._events: list[DriveEvent] = []
    self._positions = PositionTracker()
    self._motion = MotionDetector(self._events)
    self._curves = CurveDetector(self._events)
    self._signals = SignalDetector(self._events)
    self._lanes = LaneChangeDetector(self._events)
    self._navigation = NavigationDetector(self._events)
    self._speed_t = self._turning_t = -math.inf
    self._turning_source = POSITION
    self._parked = self._alert = self._closed = False

  def update(self, reading: Reading) -> list[DriveEvent]:
    """Returns the events that this reading reveals. Times must not fall. A reading of only the time advances the clock."""
    t, motion = reading.t, self._motion
    travelled_mps = bearing_deg = None
    if reading.latitude is not None and reading.longitude is not None:
      travelled_mps, bearing_deg = self._positions.update(t, reading.latitude, reading.longitude)
    if reading.speed_mps is not None:
      self._speed_t = t
      motion.update_speed(t, abs(reading.speed_mps))
    elif travelled_mps is not None and t - self._speed_t > SPEED_LASTS_S:
      motion.update_speed(t, travelled_mps)

    if self._closed:
      self._closed = False
      motion.reopen(t)
    if self._events and self._events[-1].kind == "departure":
      self._navigation.depart()

    if reading.left_blinker is not None or reading.right_blinker is not None:
      self._signals.update(t, reading.left_blinker, reading.right_blinker)
    self._signals.advance(t)
    if reading.lane_change:
      self._lanes.report(t, None if reading.lane_change == "none" else reading.lane_change)
    self._update_turning(reading, bearing_deg)

    if (reading.route, reading.remaining_s, reading.remaining_m, reading.maneuver_m, reading.maneuver) != (None,) * 5:
      self._navigation.update(reading, motion.speed_mps or 0.0)
    if reading.alert is not None:
      self._set_alert(t, reading.alert)

    self._parked = self._parked if reading.parked is None else reading.parked
    motion.advance(t, self._parked or self._navigation.at_destination)
    return self._drain_events()

  def close(self, t: float) -> list[DriveEvent]:
    """Returns the events that end a trip, when the readings stop for good or until another trip."""
    self._closed = True
    self._signals.close(t)
    self._set_alert(t, False)
    self._motion.close(t)
    return self._drain_events()

  def _update_turning(self, reading: Reading, bearing_deg: float | None) -> None:
    """Updates the curves and lane changes from the best sensor of turning that the reading has."""
    t, curves = reading.t, self._curves
    standing = self._motion.stood_s(t) > SPEED_LAGS_S
    speed_mps = NORTH_MPS if self._motion.speed_mps is None else self._motion.speed_mps
    if reading.forecast and not self._motion.standing:
      curves.update_forecast(t, reading.forecast, speed_mps)

    if reading.yaw_rate_rps is not None and self._select_source(t, GYRO):
      curves.update_yaw_rate(t, math.degrees(reading.yaw_rate_rps), speed_mps, standing)
      self._lanes.update_yaw_rate(t, curves.rate_dps, speed_mps, self._signals.side)
    elif reading.forecast and self._select_source(t, FORECAST):
      curves.update_yaw_rate(t, math.degrees(reading.forecast[0][1]), speed_mps, standing)
    elif reading.heading_deg is not None and self._select_source(t, HEADING):
      if speed_mps >= (HEADING_MPS if reading.heading_deg else NORTH_MPS):
        curves.update_heading(t, reading.heading_deg)
    elif (
      reading.latitude is not None and self._select_source(t, POSITION) and bearing_deg is not None and speed_mps >= HEADING_MPS
    ):
      curves.update_heading(t, bearing_deg)

  def _select_source(self, t: float, source: int) -> bool:
    """Whether to use this source of turning. One is kept until a better one reports, or it falls silent."""
    lapsed = t - self._turning_t > SPARSEST_S
    if source > self._turning_source and not lapsed:
      return False
    if source != self._turning_source or lapsed:
      self._curves.reset()
    self._turning_source, self._turning_t = source, t
    return True

  def _set_alert(self, t: float, alert: bool) -> None:
    if alert != self._alert:
      self._alert = alert
      self._events.append(DriveEvent(t, "alert" if alert else "alert_end"))

  def _drain_events(self) -> list[DriveEvent]:
    events = self._events.copy()
    self._events.clear()
    return events
