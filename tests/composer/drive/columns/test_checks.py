"""A column is believed only if it behaves like its quantity."""

import numpy as np
import pytest

from ace_tiny.errors import BadInput
from composer.drive.sources.log_files import DriveLog
from tests.composer.drive.roads import ERRAND_EVENTS, assert_events, detected, road, table

T, V, RATE, HEADING, LATITUDE, LONGITUDE = road(hz=2, east=1)
NOISE = np.random.default_rng(0).standard_normal((3, len(T)))
SPEED, POSITION = {"speed_mps": V}, {"lat": LATITUDE, "lon": LONGITUDE}
FIELD_X, FIELD_Y = -21 * np.sin(np.radians(HEADING)), 21 * np.cos(np.radians(HEADING))  # µT
WHEEL = np.degrees(16 * 3.1 * RATE / V.clip(1))


@pytest.fixture
def save(tmp_path):
  return lambda columns: table(tmp_path / "drive.csv", {"t": T} | columns)


def now_and_then(values):
  """A phone's fixes come less often than its other sensors."""
  return np.where(T % 1.5, "", values.astype(str))


@pytest.mark.parametrize("position", [POSITION, {}], ids=["with positions", "without"])
def test_a_phone_s_magnetometer_and_compass_are_not_its_course(save, position):
  fix = {"locationSpeed(m/s)": V, "locationCourse": np.where(V, HEADING, -1), **position}
  phone = {"locationHeadingX(µT)": FIELD_X, "locationHeadingY(µT)": FIELD_Y, "locationTrueHeading": (9 * T) % 360}
  assert_events(detected(save(phone | {name: now_and_then(values) for name, values in fix.items()})))


@pytest.mark.parametrize(
  "wrong",
  [
    {"heading": FIELD_X},
    {"heading": (90 - HEADING) % 360},
    {"course": 0 * T},
    {"bearing": 180 + 50 * NOISE[0]},
    {"yaw_rate_left_rps": -RATE},
    {"gyro z (rad/s) left": 0.01 * NOISE[0]},
    {"steering_left_deg": WHEEL / 15},
    {"speed_mps": 0 * T},
    {"speed_mps": 0 * T + 12},
    {"speed_kph": 30 + T},
    {"speed": 900 + 150 * V},
  ],
  ids=lambda wrong: next(iter(wrong)),
)
def test_a_column_that_the_positions_disprove_is_ignored_by_name(save, wrong, caplog):
  assert_events(detected(save(POSITION | wrong)))
  assert f"Ignored {next(iter(wrong))!r}" in caplog.text


@pytest.mark.parametrize(
  "columns",
  [
    {"speed_mps": np.where(T < 85, V, 0), "gps speed (m/s)": V, **POSITION},
    {"speed_mps": 40 * NOISE[0] ** 2, "gps speed (m/s)": V, "course": HEADING},
    {"V": 12 + NOISE[0] / 9, "Speed": 3.6 * V, **POSITION},
    {**SPEED, "bearing": FIELD_X, "gps course": HEADING, **POSITION},
    {**SPEED, "bearing": FIELD_X, "gps course": HEADING, "gyro_z": RATE},
    {**SPEED, "heading": 360 * (NOISE[0] % 1), "steering_deg": WHEEL},
    {**SPEED, "rotation z (deg/s) left": HEADING, "steering_deg": WHEEL},
    {**SPEED, "gyro z (rad/s)": 0.01 * NOISE[0], "steering_deg": WHEEL},
    {**SPEED, "yaw_rate_left_rps": 0.01 * NOISE[0], "course": HEADING},
    {**SPEED, "Lat": NOISE[0] / 9, "Long": NOISE[1] / 9, "GPS latitude": LATITUDE, "GPS longitude": LONGITUDE},
    {**SPEED, "Lat": 0 * T + 48, "Lon": 0 * T + 1, "GPS latitude": LATITUDE, "GPS longitude": LONGITUDE},
    {**SPEED, "Injection time (ms)": 3 + NOISE[0], "course": HEADING},
    {**SPEED, "Time to empty (s)": 9000 - 7 * T, "course": HEADING},
  ],
  ids=lambda columns: ",".join(columns),
)
def test_the_column_that_behaves_is_taken_over_one_with_a_plainer_name(save, columns):
  assert_events(detected(save(columns)))


def test_the_positions_overrule_a_wrong_unit_of_speed_unless_it_was_chosen(save, caplog):
  path = save({"speed_mps": 3.6 * V} | POSITION)
  assert DriveLog(path).recording.top_speed_mps == pytest.approx(14) and "as km/h" in caplog.text
  assert DriveLog(path, ["speed=speed_mps"]).recording.top_speed_mps == pytest.approx(3.6 * 14)


def test_the_positions_show_that_a_fast_logger_counts_milliseconds(tmp_path):
  t, *_, latitude, longitude = road([(5, 20, 0), (15, 20, 0)], hz=200, east=1)
  path = table(tmp_path / "drive.csv", {"time": 1000 * t, "lat": latitude, "lon": longitude})
  assert DriveLog(path).recording.duration_s == pytest.approx(t[-1])


def test_minutes_of_longitude_near_greenwich(save):
  minutes = {name: 100 * (degrees // 1) + 60 * (degrees % 1) for name, degrees in POSITION.items()}
  assert [reading.longitude for reading in DriveLog(save(minutes)).readings()] == pytest.approx(LONGITUDE)


def test_positions_on_another_scale_than_the_speed_are_named(save):
  with pytest.raises(BadInput, match=r"5\d times the speed that the positions and times give"):
    t, v, *_, latitude, longitude = road([(50, 30, 0), (550, 30, 0)], hz=1, east=1)
    DriveLog(save({"t": t, "speed_mps": v, "lat": np.radians(latitude) - 0.8, "lon": np.radians(longitude) * 0.67}))


@pytest.mark.parametrize(
  "wrong",
  [
    {"signal": -70 + 5 * NOISE[0].round()},
    {"alert": 1 + NOISE[0] ** 2},
    {"parked": T > 5},
    {"eta_s": T},
    {"remaining_m": 99 - T / 9},
  ],
  ids=lambda wrong: next(iter(wrong)),
)
def test_a_switch_or_a_countdown_that_is_none_gives_no_event(save, wrong):
  assert_events(DriveLog(save(SPEED | wrong)).recording.notable, ERRAND_EVENTS[2:])


def test_headers_that_have_lost_their_case(save):
  assert_events(
    detected(save({"LOCATIONSPEED": V, "LOCATIONHEADINGX": FIELD_X, "locationlatitude": LATITUDE, "gpslon": LONGITUDE}))
  )


def test_three_quarters_of_a_roundabout_disprove_no_good_column(save, caplog):
  t, v, rate, heading, latitude, longitude = road([(20, 7, 0), (8, 7, 270), (20, 7, 0), (6, 7, -60), (20, 7, 0)], hz=2, speed=7)
  drive = DriveLog(save({"t": t, "speed_mps": v, "course": heading, "gyro_z": -rate, "lat": latitude, "lon": longitude}))
  assert [reading.yaw_rate_rps for reading in drive.readings()] == pytest.approx(rate) and not caplog.records


def test_noisy_positions_disprove_no_good_column(save, caplog):
  noisy = {"lat": LATITUDE + 4e-5 * NOISE[0], "lon": LONGITUDE + 6e-5 * NOISE[1]}  # 4.5 m each way
  late = {"course": np.interp(T - 1.5, T, np.unwrap(HEADING, period=360)) % 360, "speed": 3.6 * np.interp(T - 1.5, T, V)}
  assert_events(detected(save(noisy | late | {"gyro_z": -RATE + 0.01})))
  assert not caplog.records


def spoilt_positions():
  """A long drive with one curve to each side, and its positions as poor receivers give them."""
  t, v, rate, heading, *position = road([(60, 14, 0), (6, 14, 80), (300, 14, 0), (6, 14, -90), (200, 14, 0)], 1, 14, east=1)
  noise = np.random.default_rng(1).standard_normal((2, len(t))) / [[111_195], [74_400]]  # of 1 m
  drift = np.array([np.convolve(each, 0.436 * 0.9 ** np.arange(60))[: len(t)] for each in noise])
  spoilt = {
    "drifting": position + 12 * drift,
    "scattered": position + 15 * noise,
    "wild": position + 30 * noise,
    "rounded": np.round(position, 3),
    "late": [np.interp(t - 4, t, each) for each in position],
  }
  columns = {"course": heading, "yaw_rate_left_rps": rate}
  return [
    pytest.param({"t": t, "speed_mps": v, "lat": latitude, "lon": longitude, name: values}, id=f"{kind} {name}")
    for kind, (latitude, longitude) in spoilt.items()
    for name, values in columns.items()
  ]


@pytest.mark.parametrize("columns", spoilt_positions())
def test_poor_positions_do_not_overrule_good_turning(save, columns, caplog):
  curves = detected(save(columns), "curve")
  assert [curve.direction for curve in curves] == ["left", "right"] and not caplog.records
  assert [curve.t for curve in curves] == pytest.approx([62, 368], abs=2)


def test_a_winding_road_is_not_taken_for_noise(save, caplog):
  t, v, rate, _, latitude, longitude = road([(7, 14, 70), (9, 14, -90), (6, 14, 60), (11, 14, -50)] * 5, 1, 14, east=1)
  DriveLog(save({"t": t, "speed_mps": v, "lat": latitude, "lon": longitude, "yaw_rate_left_rps": rate / 20}))
  assert "does not follow the positions" in caplog.text
