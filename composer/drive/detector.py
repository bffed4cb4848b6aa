"""From readings to events. It takes one reading at a time and answers at once, so it cannot see ahead."""

import math

from composer.drive.curves import SPARSEST_S, Curves
from composer.drive.events import DriveEvent
from composer.drive.lanes import Lanes, Signals
from composer.drive.motion import Motion, PositionTracker
from composer.drive.navigation import Navigation
from composer.drive.reading import Reading

SPEED_LASTS_S = 10.0  # Then positions take over.
SPEED_LAGS_S = 6.0  # A receiver may miss a slow corner. After standing for longer, what turns is a phone in a hand.
HEADING_MPS = 2.0  # Any slower, and a receiver's heading is noise.
NORTH_MPS = 6.0  # Any slower, and a heading of exactly 0 means that it has none.
GYRO, FORECAST, HEADING, POSITION = range(4)  # sources of turning, the best first


class EventDetector:
  def __init__(self) -> None:
    self._out: list[DriveEvent] = []
    self._motion, self._track, self._curves = Motion(self._out), PositionTracker(), Curves(self._out)
    self._signals, self._lanes, self._navigation = Signals(self._out), Lanes(self._out), Navigation(self._out)
    self._speed_t = self._turning_t = -math.inf
    self._turning = POSITION
    self._parked = self._alert = self._closed = False

  def take(self, reading: Reading) -> list[DriveEvent]:
    """Times must not fall. A reading of nothing but the time lets it pass."""
    t, motion = reading.t, self._motion
    travelled_mps = bearing_deg = None
    if reading.latitude is not None and reading.longitude is not None:
      travelled_mps, bearing_deg = self._track.take(t, reading.latitude, reading.longitude)
    if reading.speed_mps is not None:
      self._speed_t = t
      motion.measure(t, abs(reading.speed_mps))
    elif travelled_mps is not None and t - self._speed_t > SPEED_LASTS_S:
      motion.measure(t, travelled_mps)
    if self._closed:
      self._closed = False
      motion.reopen(t)
    if self._out and self._out[-1].kind == "departure":
      self._navigation.depart()
    if reading.left_blinker is not None or reading.right_blinker is not None:
      self._signals.take(t, reading.left_blinker, reading.right_blinker)
    self._signals.pass_time(t)
    if reading.lane_change:
      self._lanes.report(t, None if reading.lane_change == "none" else reading.lane_change)
    self._turn(reading, bearing_deg)
    if (reading.route, reading.remaining_s, reading.remaining_m, reading.maneuver_m, reading.maneuver) != (None,) * 5:
      self._navigation.take(reading, motion.speed_mps or 0.0)
    if reading.alert is not None:
      self._set_alert(t, reading.alert)
    self._parked = self._parked if reading.parked is None else reading.parked
    motion.pass_time(t, self._parked or self._navigation.there)
    return self._told()

  def close(self, t: float) -> list[DriveEvent]:
    """The readings stop, for good or until another trip."""
    self._closed = True
    self._signals.close(t)
    self._set_alert(t, False)
    self._motion.close(t)
    return self._told()

  def _turn(self, reading: Reading, bearing_deg: float | None) -> None:
    t, curves, standing = reading.t, self._curves, self._motion.stood_s(reading.t) > SPEED_LAGS_S
    speed_mps = NORTH_MPS if self._motion.speed_mps is None else self._motion.speed_mps
    if reading.forecast and not self._motion.standing:
      curves.take_forecast(t, reading.forecast, speed_mps)
    if reading.yaw_rate_rps is not None and self._is_best(t, GYRO):
      curves.take_rate(t, math.degrees(reading.yaw_rate_rps), speed_mps, standing)
      self._lanes.take_rate(t, curves.rate_dps, speed_mps, self._signals.side)
    elif reading.forecast and self._is_best(t, FORECAST):
      curves.take_rate(t, math.degrees(reading.forecast[0][1]), speed_mps, standing)
    elif reading.heading_deg is not None and self._is_best(t, HEADING):
      if speed_mps >= (HEADING_MPS if reading.heading_deg else NORTH_MPS):
        curves.take_heading(t, reading.heading_deg)
    elif reading.latitude is not None and self._is_best(t, POSITION) and bearing_deg is not None and speed_mps >= HEADING_MPS:
      curves.take_heading(t, bearing_deg)

  def _is_best(self, t: float, source: int) -> bool:
    """A source of turning holds until a better one speaks, or it falls silent."""
    lapsed = t - self._turning_t > SPARSEST_S
    if source > self._turning and not lapsed:
      return False
    if source != self._turning or lapsed:
      self._curves.forget()
    self._turning, self._turning_t = source, t
    return True

  def _set_alert(self, t: float, alert: bool) -> None:
    if alert != self._alert:
      self._alert = alert
      self._out.append(DriveEvent(t, "alert" if alert else "alert_end"))

  def _told(self) -> list[DriveEvent]:
    told = self._out.copy()
    self._out.clear()
    return told
