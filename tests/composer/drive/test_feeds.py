import json
import queue
import subprocess

import numpy as np
import pytest
import soundfile

from ace_tiny.errors import BadInput
from composer import Client
from composer.drive.event_feeds import ClockComparison, LiveFeed, RecordedFeed
from composer.drive.schema import DriveEvent, Reading
from tests.composer.drive.roads import assert_events, readings
from tests.composer.rig import PATIENCE_S, command, heard, run_config, running, session, until


def test_a_live_drive_gives_the_recordings_events_whatever_its_own_clock_says():
  now_s, detected = 0.0, []
  feed = LiveFeed(clock=lambda: 5000 + now_s)
  for reading in readings():
    now_s, reading.t = reading.t, -reading.t
    feed.put(reading)
    detected += feed.due(now_s)
  assert_events([event for event in detected if event.kind in ("curve", "stop", "go")])


@pytest.mark.parametrize("reading", [Reading(speed_mps=9), Reading(heading_deg=9)])
def test_a_pipe_that_closes_ends_the_drive_for_good(reading):
  feed, detected = LiveFeed([reading]), []
  until(lambda: detected.extend(feed.due(1.0)) or "end" in [event.kind for event in detected])
  assert [event.kind for event in [*detected, *feed.due(2.0)] if event.kind != "speed"] == ["pause", "end"]


def test_play_follows_a_pipe_and_the_control_socket_and_ends_with_the_pipe(tmp_path):
  options = "--drive", "-", "--stems", tmp_path, "--out", tmp_path / "mix.flac", "--json"
  with command("play", "calm", *options, stdin=subprocess.PIPE, bufsize=0) as play:
    heard(0.2)
    play.stdin.write(b'not a reading\n{"speed_mps": 20}\n{"lane_change": "left"}\n')
    first_s = until(lambda: (status := Client().status()).gestures and status.seconds)
    heard(first_s + 1.2)
    Client().drive(maneuver_m=50, maneuver="right")
    with pytest.raises(BadInput, match="speed_mps"):
      Client().drive(speed_mps=1e6)
    until(lambda: Client().status().gestures == 2)
    out, error = play.communicate(timeout=PATIENCE_S)
  assert json.loads(out)["clock_error_s"] is not None
  assert json.loads(out)["phase"] == "ended" and b"Skipped a line" in error and b"Traceback" not in error
  mix, music, gestures = (soundfile.read(tmp_path / f"{name}.flac")[0] for name in ("mix", "music", "gestures"))
  assert np.abs(music + gestures - mix)[np.abs(mix).max(axis=1) < 0.5].mean() < 1e-3
  assert [np.square(part).sum(axis=0).argmax() for part in np.split(gestures, [round((first_s + 1.2) * 48_000)])] == [0, 1]


def test_an_unpaced_run_takes_no_live_drive():
  with running(session(run_config())):
    heard(0.1)
    with pytest.raises(BadInput, match="paced"):
      Client().drive(speed_mps=3)


def test_the_clock_error_is_the_drift_and_the_jitter_whatever_the_zeros_and_across_a_restart():
  clocks = ClockComparison()
  for second in range(3601):
    clocks.add(9000 + second, 7 + 1.0001 * second)  # a sound card that runs 100 ppm fast
  assert clocks.error_s == pytest.approx(0.36)
  clocks.add(0, 3700)
  clocks.add(1, 3701.344)
  assert clocks.error_s == pytest.approx(0.36)
  clocks.add(2, 3702.5)
  assert clocks.error_s == pytest.approx(0.5)


@pytest.mark.parametrize(("times", "error_s"), [((50.0, 51.0, 52.0), 0.344), ((0.0, 0.0, 0.0), 0.0)], ids=["stamped", "not"])
def test_a_reading_that_is_held_up_on_its_way_shows_if_it_has_a_time(times, error_s):
  sent, now_s = queue.Queue(), 0.0
  feed = LiveFeed(iter(sent.get, None), clock=lambda: 100 + now_s)
  for t, now_s in zip(times, (1.0, 2.344, 3.0), strict=True):
    sent.put(Reading(t=t, speed_mps=9))
    until(feed._queue.qsize)
    feed.due(now_s)
  sent.put(None)
  assert feed.clock_error_s == pytest.approx(error_s)


def test_a_recorded_events_clock_error_is_its_lateness():
  feed = RecordedFeed([DriveEvent(1, "go"), DriveEvent(2, "stop")])
  assert (feed.due(0.5), feed.clock_error_s) == ([], None)
  feed.due(1.04)
  feed.due(2.02)
  assert feed.clock_error_s == pytest.approx(0.03)
