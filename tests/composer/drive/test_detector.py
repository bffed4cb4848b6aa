import math

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from composer.drive.event_feeds import detect_events, without_rests
from composer.drive.schema import Reading
from tests.composer.drive.roads import ERRAND_EVENTS, assert_events, detected, readings, road

STRAIGHT = [(40, 25, 0)]
NAVIGATION = ("approach", "reroute", "arrival", "maneuver_ahead", "maneuver", "maneuver_end")


@pytest.mark.parametrize("hz", [1, 10, 50])
@pytest.mark.parametrize("source", ["gyro", "heading", "position"])
def test_each_source_of_turning_finds_the_corners_through_noise(source, hz):
  t, v, rate, heading, latitude, longitude = road(hz=hz)
  noise = np.random.default_rng(hz).standard_normal((2, len(t)))
  fields = {
    "gyro": {"speed_mps": v, "yaw_rate_rps": rate + 0.02 * noise[0]},
    "heading": {"speed_mps": v, "heading_deg": np.where(v < 1, 0, (heading + 2 * noise[0]) % 360)},
    "position": {"latitude": latitude + 3e-6 * noise[0], "longitude": longitude + 3e-6 * noise[1]},
  }[source]
  assert_events(detected([Reading(t=now, **{name: values[i] for name, values in fields.items()}) for i, now in enumerate(t)]))


def test_speed_alone_has_no_curves_and_a_dropout_is_no_stop():
  drive = readings(hz=1, yaw_rate_rps=lambda t: None)
  drive[20].speed_mps = 0.0
  drive[19].speed_mps = drive[21].speed_mps = 20.0
  assert_events(detected(drive), ERRAND_EVENTS[2:])


def test_a_curve_has_one_apex_and_a_motorway_curve_counts():
  assert_events(detected(readings(), "apex"), [("apex", "left", 33, 35), ("apex", "right", 53, 55)])
  assert_events(detected(readings([(5, 35, 0), (20, 35, -40), (5, 35, 0)], speed=35)), [("curve", "right", 5, 20)])


def test_a_forecast_announces_each_curve_once_before_it_begins():
  t, _, rate, *_ = road()
  ahead = [10 * (i / 32) ** 2 for i in range(33)]
  drive = readings(forecast=lambda now: tuple(zip(ahead, np.interp(np.add(now, ahead), t, rate).tolist(), strict=True)))
  curves = detected(drive, "curve")
  assert_events(curves, [("curve", "left", 27, 30), ("curve", "right", 47, 50)])
  assert [curve.t + curve.in_s for curve in curves] == pytest.approx([33, 53], abs=0.3)
  assert len(detected(drive, "apex")) == 2


@pytest.mark.parametrize("first", [1, -1])
@pytest.mark.parametrize("source", ["gyro", "heading", "forecast"])
def test_each_of_three_quick_turns_is_announced_once(source, first):
  legs = [(10, 5, 0), (4, 5, 100 * first), (1.5, 5, -40 * first), (2, 5, 100 * first), (10, 5, 0)]
  t, _, rate, heading, *_ = road(legs, speed=5)
  ahead = [10 * (i / 32) ** 2 for i in range(33)]
  fields = {
    "gyro": {},
    "heading": {"yaw_rate_rps": lambda now: None, "heading_deg": lambda now: heading[round(10 * now)]},
    "forecast": {"forecast": lambda now: tuple(zip(ahead, np.interp(np.add(now, ahead), t, rate).tolist(), strict=True))},
  }[source]
  sides, early_s = ["left", "right", "left", "right"][first < 0 :], 2.5 * (source == "forecast")
  spans = [(10, 14), (14, 16), (15.5, 17.5)]
  expected = [("curve", side, start - early_s, end - early_s) for side, (start, end) in zip(sides, spans, strict=False)]
  assert_events(detected(readings(legs, speed=5, **fields), "curve"), expected)


def test_a_maneuver_keeps_its_side_and_one_just_after_it_is_called_too():
  drive = readings(
    [(20, 10, 0)], hz=1, speed=10, maneuver_m=lambda t: 105 - 10 * t + 20 * (t > 10), maneuver={0: "left", 11: "right"}.get
  )
  calls = [("maneuver", "left", 3, 3), ("maneuver", "right", 11, 11)]
  assert_events(detected(drive, "maneuver"), calls)


def test_a_flashing_lamp_is_one_signal_and_hazards_are_none():
  def lamp(start, stop):
    return lambda t: (start <= t < stop or 30 + start / 1000 <= t < 35) and t % 0.8 < 0.4

  drive = readings(STRAIGHT, hz=100, speed=25, left_blinker=lamp(4, 12), right_blinker=lamp(16, 20))
  expected = [("signal", "left", 4, 4.1), ("signal_end", "left", 12, 13), ("signal", "right", 16, 16.1)]
  assert_events(detected(drive, "signal", "signal_end", "lane_change"), [*expected, ("signal_end", "right", 20, 21)])


def test_a_signal_and_a_swerve_are_a_lane_change_but_a_corner_is_not():
  lanes = ("lane_change", "lane_change_end")
  swerve = readings([(6, 25, 0), (2.5, 25, -3.5), (2.5, 25, 3.5), (6, 25, 0)], speed=25, right_blinker=lambda t: 5 < t < 9)
  assert_events(detected(swerve, "curve", *lanes), [("lane_change", "right", 6, 10), ("lane_change_end", "right", 9, 12)])
  assert not detected(readings(left_blinker=lambda t: 27 < t < 34), *lanes)


def test_a_red_light_is_no_arrival_but_park_a_long_wait_and_switching_off_are():
  def wait(seconds, **fields):
    return readings([(10, 12, 0), (5, 0, 0), (seconds, 0, 0), (5, 12, 0), (5, 12, 0)], hz=2, **fields)

  assert not detected(wait(180), "arrival")
  assert_events(detected(wait(400), "arrival", "departure"), [("arrival", None, 250, 260), ("departure", None, 415, 418)])
  assert_events(detected(wait(30, parked=lambda t: 20 <= t < 40), "arrival"), [("arrival", None, 20, 20)])
  assert_events(detected(wait(30)[:60], "arrival"), [("arrival", None, 29.5, 31)])
  assert not detected(readings([(9, 0, 0), (9, 9, 0)], speed=0, parked=lambda t: t < 5), "arrival")


def test_navigation_calls_a_maneuver_nears_the_end_and_notices_a_detour():
  drive = readings(
    [(200, 10, 0)],
    hz=1,
    speed=10,
    remaining_m=lambda t: 1500 - 10 * t + 2000 * (t >= 100),
    maneuver_m=lambda t: 800 - 10 * t if t < 82 else 5000,
    maneuver=lambda t: "left",
  )
  maneuver = [("maneuver", "left", 72, 72), ("maneuver_end", "left", 80, 80)]
  expected = [("maneuver_ahead", "left", 20, 20), ("approach", None, 60, 60), *maneuver, ("reroute", None, 100, 100)]
  assert_events(detected(drive, *NAVIGATION), expected)


def test_a_route_that_is_dropped_at_its_end_is_an_arrival_and_elsewhere_a_change():
  def until(dropped_s):
    legs = [(20, 10, 0), (2, 0, 0), (9, 0, 0), (5, 9, 0)]
    return readings(
      legs, speed=10, route=lambda t: int(t < dropped_s), remaining_m=lambda t: 200 - 10 * t if t < dropped_s else None
    )

  assert [event.kind for event in detected(until(19), *NAVIGATION)] == ["approach", "arrival"]
  assert [event.kind for event in detected(until(9), *NAVIGATION)] == ["approach", "reroute"]


@pytest.mark.parametrize("logged", [True, False])
def test_hours_parked_are_cut_from_the_music_clock(logged):
  trip = readings([(5, 12, 0), (20, 12, 0), (5, 0, 0), (3, 0, 0)], speed=0)
  parked = [Reading(t=t, speed_mps=0.0) for t in range(35, 20_000, 5) if logged]
  recording = detect_events([*trip, *parked, *(msgspec.structs.replace(each, t=each.t + 20_000) for each in trip)])
  cut = [event for event in without_rests(recording.events) if event.kind in ("arrival", "departure", "end")]
  assert [event.kind for event in cut] == ["arrival", "departure", "arrival", "end"]
  assert cut[1].t - cut[0].t == pytest.approx(10) and cut[-1].t == pytest.approx(75 + 237 * logged, abs=3)


ANY_READING = st.builds(
  Reading,
  t=st.sampled_from([0, 0.02, 0.5, 1, 4, 300]),
  speed_mps=st.none() | st.floats(0, 40),
  yaw_rate_rps=st.none() | st.floats(-1, 1),
  heading_deg=st.none() | st.floats(0, 360),
  latitude=st.none() | st.floats(50, 50.001),
  longitude=st.just(8.0),
  forecast=st.none() | st.lists(st.tuples(st.floats(0, 10), st.floats(-1, 1)), max_size=3).map(tuple),
  left_blinker=st.none() | st.booleans(),
  remaining_m=st.none() | st.floats(-20, 2000),
  maneuver_m=st.none() | st.floats(-20, 500),
  parked=st.none() | st.booleans(),
)


@settings(max_examples=40)
@given(st.lists(ANY_READING, min_size=1, max_size=15), st.lists(ANY_READING, max_size=15), st.lists(ANY_READING, max_size=15))
def test_events_are_in_order_and_never_depend_on_later_readings(past, one, other):
  def timed(steps):
    return [
      msgspec.structs.replace(each, t=t) for each, t in zip(steps, np.cumsum([each.t for each in steps]).tolist(), strict=True)
    ]

  now = timed(past)[-1].t
  each = [list(without_rests(detect_events(timed(past + future)).events)) for future in (one, other)]
  assert all(np.diff([event.t for event in events]).min() > -1e-9 and math.isfinite(events[-1].t) for events in each)
  before = [[event for event in detect_events(timed(past + future)).events if event.t < now] for future in (one, other)]
  assert before[0] == before[1]
