import bz2
import datetime
import json
import socket
import threading
from pathlib import Path

import numpy as np
import pytest

from ace_tiny.errors import BadInput
from composer.drive.schema import Reading
from composer.drive.sources import live
from composer.drive.sources.log_files import DriveLog
from tests.composer.drive.roads import assert_events, detected, road
from tests.composer.drive.trip import TRIP, TRIP_EVENTS, trip_gpx

DRIVE_TESTS = Path(__file__).parents[1]
POINTS = list(zip(*(column.tolist() for column in road(hz=1)), strict=True))


def iso(t):
  return (datetime.datetime(2024, 5, 1, tzinfo=datetime.UTC) + datetime.timedelta(seconds=t)).strftime("%Y-%m-%dT%H:%M:%S.000Z")


def gpx(points, version="1/1", more=lambda v: ""):
  body = "".join(f'<trkpt lat="{lat}" lon="{lon}"><time>{iso(t)}</time>{more(v)}</trkpt>' for t, v, _, _, lat, lon in points)
  head = f'<?xml version="1.0" encoding="ISO-8859-1"?><gpx xmlns="http://www.topografix.com/GPX/{version}" xmlns:x="x">'
  return f'{head}<wpt lat="1" lon="1"><time>{iso(-999)}</time></wpt><trk><name>é</name><trkseg>{body}</trkseg></trk></gpx>'


def tpv(t, v, _, heading, lat, lon):
  return {"class": "TPV", "device": "/dev/a", "mode": 3, "time": iso(t), "lat": lat, "lon": lon, "track": heading, "speed": v}


@pytest.mark.parametrize(
  "text",
  [
    gpx(POINTS, "1/0", lambda v: f"<speed>{v}</speed>"),
    gpx(POINTS, more=lambda v: f"<extensions><x:TrackPointExtension><x:speed>{v}</x:speed></x:TrackPointExtension></extensions>"),
    gpx([point for point in POINTS if not 8 < point[0] < 22 for _ in range(2)]),
    gpx(POINTS)[:-70],
  ],
  ids=["1.0", "extension", "repeats and a gap", "cut off"],
)
def test_gpx(tmp_path, text):
  (tmp_path / "drive.GPX").write_text(text, "latin-1")
  assert_events(detected(tmp_path / "drive.GPX"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("kind", ["csv", "gpx", "jsonl"])
def test_a_log_as_notepad_or_powershell_saves_it(tmp_path, kind, encoding):
  text = {
    "csv": "\n".join(["Zeit (µs);Breitengrad;Längengrad", *(f"{t * 1e6:.0f};{lat};{lon}" for t, *_, lat, lon in POINTS)]),
    "gpx": gpx(POINTS).replace("ISO-8859-1", "UTF-8"),
    "jsonl": "\n".join(json.dumps(tpv(*point) | {"device": "é"}, ensure_ascii=False) for point in POINTS),
  }[kind]
  (tmp_path / "drive").write_text(text, encoding, newline="\r\n")
  assert_events(detected(tmp_path / "drive"))


def test_the_example_trip_has_the_events_that_it_was_built_from():
  path = DRIVE_TESTS.parents[2] / "examples/trip.gpx"
  assert path.read_text() == trip_gpx()
  assert_events(detected(path), TRIP_EVENTS)
  assert DriveLog(path).recording.top_speed_mps == pytest.approx(max(speed for _, speed, _ in TRIP), abs=0.7)


def test_the_village_waits_two_minutes_without_arriving_and_wanders_without_turning(shared):
  recording = DriveLog(shared / "data/drives/village.gpx").recording
  assert recording.duration_s == 514 and max(event.speed_mps or 0 for event in recording.events) == pytest.approx(
    94 / 3.6, abs=0.5
  )
  assert [event.t >= 514 for event in recording.events if event.kind == "arrival"] == [True]
  assert not [event for event in recording.events if event.kind in ("curve", "go") and (235 < event.t < 345 or event.t > 415)]


def test_the_first_version_of_our_own_lines():
  events = [
    event for event in DriveLog(DRIVE_TESTS / "version_1.jsonl").recording.events if event.t <= 9 and event.kind != "speed"
  ]
  assert [(event.t, event.kind, event.direction) for event in events] == [
    *[(1, "signal", "left"), (1, "maneuver", "left"), (2.5, "curve", "left")],
    *[(4, "lane_change", "right"), (4, "approach", None), (4, "alert", None), (9, "stop", None), (9, "arrival", None)],
  ]


def test_lines_as_a_script_writes_them(tmp_path):
  lines = [{"t": 0, "speed_mps": np.nan, "maneuver": ""}, {"t": None}, {"T": 1, "Speed_MPS": "9", "lane_change": " LEFT"}]
  (tmp_path / "drive.jsonl").write_text("\n".join(map(json.dumps, lines)))
  assert list(DriveLog(tmp_path / "drive.jsonl").readings()) == [Reading(), Reading(t=1, speed_mps=9, lane_change="left")]


def test_gpsd_reports_without_a_fix_or_from_a_second_receiver_are_left_out(tmp_path):
  reports = [{"class": "VERSION"}, {"class": "TPV", "mode": 1, "time": "1980-01-06T00:00:00.000Z", "speed": 0}]
  for point in POINTS:
    reports += [tpv(*point), {"class": "SKY"}, tpv(*point), tpv(*point) | {"device": "/dev/b", "track": 1, "speed": 9}]
  (tmp_path / "gpspipe.log").write_text("\r\n".join(map(json.dumps, reports))[:-9])
  assert_events(detected(tmp_path / "gpspipe.log"))


@pytest.mark.parametrize(
  ("text", "cause"),
  [
    ('{"t": 0}\n{"t": 1, "speed_mps": "fast"}\n', "Line 2.*speed_mps"),
    ('{"t": 0}\n{"t": 1, "speed_mps": "nan"}\n', "Line 2.*speed_mps"),
    ('{"t": 90}\n{"t": 1}\n', "falls back by 89 s in line 2"),
    ('{"a": ' + "[" * 9999 + "\n", "Line 1"),
    ('<gpx><rte><rtept lat="1" lon="2"/></rte></gpx>', "no track points"),
    ("<gpx><trk></gpx>", "not valid XML"),
    ("<a>" * 99, "nests"),
    ("BZh9", "--schema"),
  ],
  ids=range(8),
)
def test_bad_files_are_refused_with_their_cause(tmp_path, text, cause):
  (tmp_path / "drive").write_text(text)
  with pytest.raises(BadInput, match=cause):
    DriveLog(tmp_path / "drive")


def test_gpsd_is_asked_to_watch_and_is_found_again_after_a_restart(monkeypatch):
  monkeypatch.setattr(live, "RETRY_S", 0)
  asked = []

  def serve():
    for point in POINTS[:2]:
      with server.accept()[0] as link:
        asked.append(link.recv(99))
        link.sendall(b'{"class":"VERSION"}\r\nnot json\r\n' + json.dumps(tpv(*point) | {"speed": len(asked)}).encode() + b"\r\n")

  with socket.create_server(("127.0.0.1", 0)) as server:
    threading.Thread(target=serve, daemon=True).start()
    readings = live.open_live(f"gpsd://127.0.0.1:{server.getsockname()[1]}")
    assert [next(readings).speed_mps for _ in range(2)] == [1, 2]
    readings.close()
  assert asked == [b'?WATCH={"enable":true,"json":true};\n'] * 2


@pytest.fixture(scope="module")
def route():
  """The errand as openpilot logs it: the wheel is positive to the left, and the model's yaw to the right."""
  schema = pytest.importorskip("capnp", reason="needs the openpilot extra").SchemaParser().load(str(DRIVE_TESTS / "log.capnp"))
  t, v, rate, *_ = road(hz=5)
  ahead, messages = 10 * (np.arange(33) / 32) ** 2, []
  for now, speed, yaw in zip(t.tolist(), v.tolist(), rate.tolist(), strict=True):
    wheel = float(np.degrees(15 * 3.2 * yaw / max(speed, 1)))
    change = {"laneChangeState": "laneChangeStarting" if 12 <= now < 15 else "preLaneChange", "laneChangeDirection": "right"}
    for kind, body in {
      "modelV2": {"orientationRate": {"z": (-np.interp(now + ahead, t, rate)).tolist()}, "meta": change},
      "carState": {"vEgo": speed, "steeringAngleDeg": wheel, "rightBlinker": 10 <= now < 14, "gearShifter": "drive"},
      "selfdriveState": {"alertSound": "prompt" if 20 <= now < 22 else "none"},
      "navInstruction": {"distanceRemaining": 1500 - 10 * now, "timeRemaining": 150 - now},
      "aForksOwn": "?",
    }.items():
      event = schema.Event.new_message(
        logMonoTime=int((now + 500) * 1e9), valid=kind != "navInstruction" or now < 65, **{kind: body}
      )
      messages.append(event.to_bytes())
  return messages


@pytest.mark.parametrize("suffix", ["", ".bz2", ".zst"])
def test_an_openpilot_route_out_of_order_cut_off_and_from_a_fork(tmp_path, route, suffix):
  pack = {"": bytes, ".bz2": bz2.compress, ".zst": pytest.importorskip("zstandard").compress}[suffix]
  for number, messages in ((9, route[:1500][::-1]), (10, [*route[1500:], route[0][:20]])):
    (folder := tmp_path / f"route--{number}").mkdir()
    (folder / f"rlog{suffix}").write_bytes(pack(b"".join(messages)) + pack(route[-1] * 9)[:30] * bool(suffix))
    (folder / "qlog").write_bytes(b"")
  (tmp_path / "log.capnp").write_text((DRIVE_TESTS / "log.capnp").read_text().replace("aForksOwn @7 :Text;", ""))
  events = detected(tmp_path, "signal", "lane_change", "alert", "curve", "approach", "reroute", "stop", schema=tmp_path)
  early = [("signal", "right", 10, 10.3), ("lane_change", "right", 12, 12), ("alert", None, 20, 20)]
  late = [("approach", None, 60, 60), ("reroute", None, 65, 65), ("stop", None, 69, 72)]
  assert_events(events, [*early, ("curve", "left", 27, 30), ("curve", "right", 47, 50), *late])


def test_a_qlog_has_no_forecast_so_the_wheel_gives_its_curves(tmp_path, route):
  (tmp_path / "qlog").write_bytes(b"".join(route[1::5]))
  assert_events(detected(tmp_path / "qlog", schema=DRIVE_TESTS))
