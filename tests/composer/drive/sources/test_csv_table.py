import datetime
import json

import numpy as np
import pytest

from ace_tiny.cli.main import run
from ace_tiny.errors import BadInput
from composer.drive.sources.log_files import DriveLog
from tests.composer.drive.roads import assert_events, detected, road, table

T, V, RATE, HEADING, LATITUDE, LONGITUDE = (column.round(7) for column in road(hz=2))
KMH, POSITION = {"Speed(km/h)": (3.6 * V).round(2)}, {"lat": LATITUDE, "lon": LONGITUDE}
CORNERS = [("right", 25, 29), ("left", 40, 45), ("right", 64, 68), ("right", 102, 106), ("right", 115, 119), ("left", 145, 149)]
CORNERS += [("right", 167, 171), ("left", 196, 200)]


def stamps(form, start=datetime.datetime(2024, 3, 1, 23, 59, 20)):
  return [(start + datetime.timedelta(seconds=t)).strftime(form) for t in T]


@pytest.fixture
def file(tmp_path):
  return tmp_path / "drive.csv"


@pytest.mark.parametrize(
  "clock",
  [
    {"millis": 1000 * T},
    {"timestamp": 1.7e9 + T},
    {"Timestamp": (1.7e12 + 1000 * T).astype(int)},
    {"time": 1000 * T},
    {"Time": 45_000 + T / 86_400},
    {"time": [float(text) for text in stamps("%H%M%S.%f", datetime.datetime(2024, 3, 1, 9, 59, 20))]},
    {"time": stamps("%Y-%m-%dT%H:%M:%S.%f+05:30")},
    {"GPS Time": stamps("%a %b %d %H:%M:%S GMT+01:00 %Y"), " Device Time": stamps("%d-%b-%Y %H:%M:%S.%f")},
    {"Date": stamps("%m/%d/%Y %I:%M:%S %p")},
    {"Datum": stamps("%d.%m.%Y"), "Uhrzeit": stamps("%H:%M:%S.%f")},
    {"time": stamps("%H:%M:%S")},
    {"Elapsed": stamps("%M:%S.%f", datetime.datetime(2024, 3, 1))},
    {"Time": stamps("%M:%S.%f")},
    {"Second": stamps("%S.%f"), "Minute": stamps("%M"), "Hour": stamps("%H")},
  ],
  ids=lambda clock: str(next(iter(clock.values()))[1]),
)
def test_clocks_as_loggers_write_them(file, clock):
  assert_events(detected(table(file, clock | KMH | {"Bearing": HEADING})))
  assert DriveLog(file).recording.duration_s == pytest.approx(T[-1], abs=0.5)


@pytest.mark.parametrize(
  ("header", "per_mps"),
  [
    ("speed_mph", 2.23694),
    ("Speed (OBD)(km/h)", 3.6),
    ("GPS Speed (Meters/second)", 1),
    ("SOG [kn]", 1.94384),
    ("speedKph", 3.6),
  ],
)
def test_a_header_gives_the_unit_and_other_speeds_are_passed_over(file, header, per_mps):
  table(file, {"t": T, "Engine speed": 900 + T, "Speed limit (km/h)": 50 + T, "speed accuracy (m/s)": T, header: V * per_mps})
  assert [reading.speed_mps for reading in DriveLog(file).readings()] == pytest.approx(V, rel=1e-4)


@pytest.mark.parametrize(("per_mps", "per_rps"), [(1, 1), (3.6, -57.3), (2.237, 57.3), (3.6, -1)])
def test_positions_decide_the_units_of_a_bare_speed_and_yaw_rate(file, per_mps, per_rps):
  drive = DriveLog(table(file, {"t": T, "speed": V * per_mps, "yawrate": RATE * per_rps} | POSITION))
  assert np.array([(each.speed_mps, each.yaw_rate_rps) for each in drive.readings()]) == pytest.approx(np.c_[V, RATE], rel=1e-3)


@pytest.mark.parametrize(("north", "east"), [("N/S", "E/W"), ("lat_dir", "lon_dir")])
def test_hemispheres_in_columns_of_their_own_keep_left_from_right(file, north, east):
  west = {"lat": LATITUDE, north: ["N"] * len(T), "Longtitude": (240 - LONGITUDE) % 360, east: ["W"] * len(T)}
  assert_events(detected(table(file, {"t": T, **KMH, **west})))


def test_the_wheel_calibrates_a_gyro_or_stands_in_for_one(file):
  wheel = {"t": T, **KMH, "steering_deg": np.degrees(16 * 3.1 * RATE / V.clip(1))}
  assert_events(detected(table(file, wheel | {"yaw_rate_rps": -RATE})))
  assert_events(detected(table(file, wheel)))


@pytest.mark.parametrize(
  ("columns", "choice"),
  [
    ({"t": T, **KMH, "yaw_rate_rps": -RATE}, "yaw_rate=yaw_rate_rps:rad/s:right"),
    ({"t": T, "speed": np.where(V, 3.6 * V, 1.0), "heading": HEADING}, "speed=speed:km/h"),
    ({"time": 20 * np.arange(len(T)), **KMH}, "time=time:ms"),
  ],
)
def test_a_doubt_that_changes_an_event_is_named_with_its_cure(file, columns, choice):
  with pytest.raises(BadInput, match=choice):
    DriveLog(table(file, columns))
  if "t" in columns:
    assert_events(detected(file, columns=[choice]))


def test_a_doubt_that_changes_no_event_is_no_error(file):
  assert not detected(table(file, {"t": T, "speed": 20 + T / 9, "yaw_rate_rps": RATE / 100}))


def test_unknown_headers_can_be_named(file):
  table(file, {"a": 1000 * T, "b:c": 3.6 * V, "d": -np.degrees(RATE)})
  assert_events(detected(file, columns=["time=A:ms", "Speed=b:c:kph", "yaw rate=d:deg/s:right"]))


@pytest.mark.parametrize(
  "layout",
  [
    {"separator": "\t"},
    {"separator": "  "},
    {"separator": ", ", "top": "\ufeffMy drive, at speed\n\nExported,2024-03-01\n"},
    {"separator": ";", "top": "sep=;\n", "spell": lambda value: f"{value:,.3f}".replace(",", "\xa0").replace(".", ",")},
    {"spell": lambda value: f'"{value:,.3f}"'.replace("-", "\u2212")},
    {"spell": lambda value: f'"{value:.3f}"'.replace(".", ",")},
  ],
)
def test_layouts_as_spreadsheets_save_them(file, layout):
  table(file, {"millis": 1000 * T, **KMH, "yaw_rate_left_dps": np.degrees(RATE)}, **layout)
  assert_events(detected(file))


def test_rows_that_are_not_readings_and_rows_out_of_order(file):
  header, *rows = table(file, {"time": T, "speed": 3.6 * V, "course": HEADING}).read_text().splitlines()
  for body in (rows[::-1], [*rows[:9], "", ",,", header, "# paused", "4.2,n/a,#DIV/0!", "4.3,1e999,", *rows[9:], "Total,9,9"]):
    file.write_text("\r\n".join([header, "s,km/h,°", *body]))
    assert_events(detected(file))


def test_signals_gears_and_navigation_in_words(file):
  signal = np.select([(T > 25) & (T < 35), T > 100], ["Left", "hazard"], "off")
  table(file, {"t": T, **KMH, "turn_signal": signal, "Gear": np.where((T > 80) & (T < 85), "P", "D"), "eta_s": 130 - T})
  expected = [("signal", "left", 25, 26), ("approach", None, 40, 40), ("arrival", None, 80, 81), ("approach", None, 90, 93)]
  assert_events(detected(file, "signal", "approach", "arrival"), expected)


@pytest.mark.parametrize(
  ("content", "cause"),
  [
    (b"", "empty"),
    (b"t,speed_mps\n", "fewer than two"),
    (b"1,2\n3,4\n", "No column holds the time"),
    (b"t,rpm\n1,2\n3,4\n", "No column holds a speed"),
    (b"t,speed_mps\n1,2000\n3,4000\n", "too fast"),
    (bytes(range(256)), "not text"),
    (b"time,mph\n" + b"1/2/2024 10:00,5\n" * 9 + b"1/2/2024 10:01,5\n", "lost their seconds"),
    (b"time,mph\n1/2/2024 10:00:01,5\n5/7/2024 10:00:02,5\n", "day or the month"),
    (b"t,mph,blinker\n1,2,0\n2,2,1\n", "sides as numbers"),
    (b"t,mph\n1," + b"9" * 100_000, "characters long"),
    (b"PK\x03\x04", "workbook"),
  ],
  ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_its_cause(file, content, cause, capsys):
  file.write_bytes(content)
  assert run(["events", str(file), "--json"]) == 2
  out, error = capsys.readouterr()
  assert not out and cause in error and error.count("\n") == 1


def test_the_command_gives_the_log_s_own_times_and_no_location(file, capsys):
  table(file, {"t": np.r_[T, T + 7200], **{name: np.r_[values, values] for name, values in (KMH | POSITION).items()}})
  assert run(["events", str(file), "--json"]) == 0
  report = json.loads(capsys.readouterr().out)
  assert report["duration_s"] == 7200 + T[-1] and report["skipped_s"] == pytest.approx(7200 - T[-1] - 10, abs=2)
  assert [event["t"] for event in report["events"] if event["kind"] == "stop"] == pytest.approx([71, 7271], abs=1)
  assert {key for event in report["events"] for key in event} == {"t", "kind", "direction"}


def test_the_highway_has_no_curve_or_stop(shared):
  assert not detected(shared / "data/drives/highway.csv")


def test_the_town_has_its_eight_corners(shared):
  curves = [event for event in detected(shared / "data/drives/town.csv", "curve") if not 55 < event.t < 61]  # A swerve may count.
  assert_events(curves, [("curve", *corner) for corner in CORNERS])


def test_the_commute_stops_where_the_car_says_and_arrives_only_at_its_end(shared):
  events = detected(shared / "data/drives/commute.csv", "stop", "curve", "arrival")
  assert_events(events, [*(("stop", None, t, t) for t in (217, 1624, 1669, 1845)), ("arrival", None, 1845, 1860)])


@pytest.mark.filterwarnings("error")
def test_the_largest_float_is_a_blank(file):
  assert_events(detected(table(file, {"t": T, **KMH, "yawrate": np.where(T == 10, np.finfo(float).max, RATE)} | POSITION)))


@pytest.mark.filterwarnings("error")
def test_a_column_filled_only_in_rows_with_no_time_is_empty(file):
  file.write_text("t,speed_mph,heading\n0,9,\n1,9,\n,9,90\n2,9,\n")
  assert [reading.heading_deg for reading in DriveLog(file).readings()] == [None] * 3
