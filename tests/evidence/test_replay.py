import json
import signal

import msgspec
import numpy as np
import pytest
import soundfile

from composer import events
from composer.archive.reader import RunHistory
from composer.backends import base
from composer.daemon import drive_scoring
from composer.drive.event_feeds import RecordedFeed
from composer.drive.schema import DriveEvent
from composer.protocol.renderer import Position
from evidence import replay
from tests.composer.conftest import runtime  # noqa: F401
from tests.composer.drive.roads import road, table
from tests.composer.rig import TONE_BACKEND

LEGS = [(3, 12, 0), (5, 12, 90), (9, 12, 0), (5, 12, -90), (4, 12, 0)]


@pytest.fixture(autouse=True)
def scripted(monkeypatch):
  monkeypatch.setitem(base.BACKENDS, "ace", TONE_BACKEND.module)
  monkeypatch.setattr(signal, "signal", lambda *_: None)


def drive(folder, legs=LEGS):
  t, speed, _, heading, latitude, longitude = road(legs)
  return table(folder / "drive.csv", {"t": t, "speed_mps": speed, "heading": heading, "lat": latitude, "lon": longitude})


FOR_MUSIC = ("tempo", "key", "beat", "spectrum", "level", "new_sound")  # A few seconds of scripted tones cannot be judged.


def failed(report):
  return [check["name"] for check in report["checks"] if check["status"] != "passed" and check["name"] not in FOR_MUSIC]


def test_a_log_that_just_stops_passes_and_its_archive_holds_no_location(command, tmp_path):
  result = command("replay", drive(tmp_path), "--archive", tmp_path / "archive", "--out", tmp_path / "mix.flac")
  report = result.report
  assert result.code == 0 and report["passed"] and not failed(report)
  assert (report["events"]["curve"], report["gestures"], report["ending"]) == (2, 4, "release")
  pcm, rate = soundfile.read(tmp_path / "mix.flac")
  assert len(pcm) / rate == report["seconds"] == pytest.approx(26 + 4, abs=0.5) and np.abs(pcm[-2000:]).max() < 1e-3

  lines = [json.loads(line) for line in (tmp_path / "archive/log.jsonl").read_text().splitlines()]
  sensed = {name for line in lines if line["kind"] == "sensed" for name in line["event"]}
  assert sensed == {"t", "kind", "direction", "speed_mps"} and lines[-1]["checks"] == report["checks"]
  assert command("replay", "--stored", tmp_path / "archive").report["pcm_sha256"] == report["pcm_sha256"]


def test_a_glance_at_the_future_is_caught_even_if_the_log_hides_it(command, tmp_path, monkeypatch):
  def early(feed, found):
    plain(feed, [msgspec.structs.replace(event, t=event.t - 1.5 * (event.kind != "end")) for event in found])

  plain = RecordedFeed.__init__
  monkeypatch.setattr(RecordedFeed, "__init__", early)
  result = command("replay", drive(tmp_path))
  assert result.code == 1 and "causality" in failed(result.report) and "future" not in failed(result.report)


def test_late_gestures_and_a_slow_worker_fail(command, tmp_path, monkeypatch):
  plain = drive_scoring.Cue
  monkeypatch.setattr(drive_scoring, "Cue", lambda pcm, at_sample: plain(pcm, at_sample - 9600))
  result = command("replay", drive(tmp_path, [*LEGS, (45, 12, 0)]), "--assume-rtf", 3, "--no-causality")
  statuses = {check["name"]: check["status"] for check in result.report["checks"]}
  assert result.code == 1 and [statuses[name] for name in ("loops", "gestures", "causality")] == ["failed", "failed", "not run"]


def test_a_log_of_an_instant_passes(command, tmp_path):
  (tmp_path / "drive.csv").write_text("t,speed_mps\n0,5\n0.02,5\n")
  assert command("replay", tmp_path / "drive.csv").report["passed"]


END = events.Sensed(DriveEvent(5, "end"), 5.01)
HEARD = events.Heard(Position(played=8 * 48_000))


@pytest.mark.parametrize(
  ("check", "log"),
  [
    (replay.underruns, [events.Heard(Position(underruns=1))]),
    (replay.gestures, [events.Gestured("stop", None, 1.0, 1.2, True), HEARD]),
    (replay.future, [events.Sensed(DriveEvent(5, "stop"), 4.9)]),
    (replay.future, [events.Gestured("stop", None, 1.0, 0.9, True)]),
    (replay.ending, [events.Rested("release", 1, 5), HEARD]),
    (replay.ending, [END, events.Rested("release", 5, 9), HEARD]),
  ],
)
def test_each_check_can_fail(check, log):
  assert check(RunHistory(events=log)).status == "failed"


@pytest.mark.parametrize(
  ("options", "cause"),
  [
    ([], "nothing to replay"),
    (["DRIVE", "--out", "DRIVE"], "drive.csv"),
    (["DRIVE", "--stored", "."], "takes no"),
    (["DRIVE", "--column", "speed=absent"], "absent"),
    (["DRIVE", "--caption", " "], "caption"),
  ],
)
def test_bad_input_is_refused_in_one_line(command, tmp_path, options, cause):
  result = command("replay", *(drive(tmp_path) if option == "DRIVE" else option for option in options))
  assert result.code == 2 and cause in result.err and result.err.count("\n") == 1
