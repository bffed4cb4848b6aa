"""Drives scored over a band whose beats and key are known, through the scheduler and the mixer."""

import numpy as np
import pytest
import soundfile

from ace_tiny.audio.files import read_audio
from composer import events
from composer.backends.files import FilesBackend
from composer.drive.event_feeds import RecordedFeed, detect_events, without_rests
from composer.drive.schema import DriveEvent
from composer.protocol.control import Steer
from tests import band
from tests.composer.drive.roads import readings
from tests.composer.rig import RATE, WILD, Simulation, levels_db, run_config

BPM = 113


@pytest.fixture(scope="module")
def song(tmp_path_factory):
  pcm, beats_s = band.play("rock", BPM, 90, first_s=0.02, tonic=9, mode="minor")
  soundfile.write((folder := tmp_path_factory.mktemp("song")) / "song.wav", pcm / 2, RATE)
  return FilesBackend(folder), beats_s


def scored(script, backend=None, rtf=0.77, until_s=np.inf, role="auto"):
  """The PCM has four columns: the music's, and then the gestures'."""
  feed = RecordedFeed(without_rests(line if isinstance(line, DriveEvent) else DriveEvent(*line) for line in script))
  sim = Simulation(run_config(role=role), backend, rtf, feed)
  sim.mixer.block = lambda: np.hstack([stems := sim.mixer.stems(), np.zeros((len(stems), 4 - stems.shape[1]), np.float32)])
  return sim.run(until_s)


def onsets_s(pcm):
  """Of the sounds that come out of silence."""
  sounding = np.flatnonzero(pcm.any(axis=1))
  return sounding[np.diff(sounding, prepend=-RATE) > RATE // 100] / RATE


def miss_s(times_s, beats_s):
  return np.abs(np.subtract.outer(times_s, beats_s)).min(axis=1).max()


def roles(sim, *at_s):
  return [[event.role for event, _ in sim.sections if event.at_sample <= t_s * RATE][-1] for t_s in at_s]


def cruising(speed_mps, start_s, stop_s):
  return [(t, "speed", None, speed_mps) for t in range(start_s, stop_s)]


def test_gestures_land_on_the_bands_beats_across_a_join_and_an_arrival_gets_its_cadence(song):
  backend, beats_s = song
  script = [(3.1, "curve", "left"), (5, "apex", "left"), (24.4, "signal", "right"), (35, "signal_end", "right")]
  sim = scored([*script, (40, "arrival"), (40, "end")], backend)
  gestures, (rest,) = sim.pcm[: 40 * RATE, 2:], sim.events.of(events.Rested)
  assert len(onsets_s(gestures)) >= 8 and miss_s(onsets_s(gestures), beats_s) < 0.03
  sustain_s = [gesture.slot_s for gesture in sim.events.of(events.Gestured) if gesture.name == "signal_sustain"]
  assert len(sustain_s) >= 4 and miss_s(sustain_s, beats_s[::4]) < 0.03
  assert [np.square(part).sum(axis=0).argmax() for part in np.split(gestures, 2)] == [0, 1]
  assert not sim.status.late_gestures and not sim.status.fallback_loops

  assert rest.how == "cadence" and miss_s([rest.until_s - 3], beats_s[::4]) < 0.03
  ring = sim.pcm[round((rest.until_s - 2.8) * RATE) :][:RATE]
  partials_hz = np.argsort(np.abs(np.fft.rfft(ring[:, 2] * np.hanning(RATE))))[-5:]
  assert not ring[:, :2].any() and set(np.rint(12 * np.log2(partials_hz / 440)) % 12) <= {0, 3, 7}  # A, C and E


def test_real_music_gets_gestures_on_an_independent_trackers_beats(shared, tmp_path):
  pcm = read_audio(shared / "data/music/vibe_ace.ogg")[8 * RATE : 52 * RATE]
  soundfile.write(tmp_path / "song.wav", pcm, RATE)
  sim = scored([(t, "lane_change", "left") for t in range(1, 28, 3)], FilesBackend(tmp_path), until_s=29)
  slots_s = np.array([gesture.slot_s for gesture in sim.events.of(events.Gestured) if gesture.on_beat])
  essentia_s = 8.3416 + 0.46125 * np.arange(65)  # a line through the beats of Essentia 2.1b6's RhythmExtractor2013 (degara)
  assert len(slots_s) == 9 and miss_s(8 + slots_s, essentia_s) < 0.03


@pytest.mark.parametrize("kind", ["arrival", "pause"])
def test_with_no_sure_key_or_no_arrival_the_tail_is_released(song, kind):
  sim = scored([(5, kind), (5, "end")], song[0] if kind == "pause" else None)
  assert [rest.how for rest in sim.events.of(events.Rested)] == ["release"] and not sim.pcm[:, 2:].any()
  level = levels_db(sim.pcm[:, :2], 1.0)
  assert 9 < sim.status.seconds < 10 and level[5] > level[4] - 4 and level[8] < level[4] - 15


def test_speed_chooses_the_roles_unless_the_listener_holds_one():
  script = [*cruising(8, 0, 20), *cruising(32, 20, 80)]
  assert roles(scored(script, rtf=0.1, until_s=60), 15, 59) == ["verse", "chorus"]
  assert roles(scored(script, rtf=0.1, until_s=30, role="bridge"), 15, 59) == ["bridge", "bridge"]


@pytest.mark.parametrize("rtf", [0.1, 0.77])
def test_a_destination_asks_for_the_outro_and_a_new_route_discards_it(rtf):
  sim = scored([(1, "speed", None, 30), (10, "approach")], rtf=rtf, until_s=100)
  assert roles(sim, 99) == ["outro"] and not sim.mixer.ended
  sim = scored([(1, "speed", None, 30), (10, "approach"), (45, "reroute")], rtf=rtf, until_s=110)
  assert any("outro" in request.prompt.caption for request in sim.requests)
  assert "outro" not in roles(sim, *range(round(48 + 35 * rtf), 110)) and not sim.status.fallback_loops


def test_an_alert_ducks_the_music_and_a_gesture_under_way():
  plain, ducked = (scored([(2, "curve", "left"), *alert], until_s=8).pcm for alert in ([], [(2.2, "alert"), (5, "alert_end")]))
  for stem in (np.s_[:2], np.s_[2:]):
    drop = levels_db(plain[:, stem]) - levels_db(ducked[:, stem])
    assert drop[27:31] == pytest.approx(15, abs=0.1) and not drop[:22].any() and np.abs(drop[65:]).max() < 0.01


def test_hours_parked_are_a_short_silence_and_the_next_trip_has_music():
  sim = scored([(1, "speed", None, 9), (10, "arrival"), (9000, "departure"), (9008, "pause"), (9008, "end")])
  level = levels_db(sim.pcm[:, :2], 1.0)
  assert sim.status.seconds == pytest.approx(32.2, abs=0.1) and level[15:20].max() < -100 and level[21:28].min() > -30


@pytest.mark.parametrize("at_s", [3.0, 32.55])
def test_changing_everything_after_a_time_leaves_the_sound_before_it(at_s):
  drive = readings(left_blinker=lambda t: 2 < t < 33)
  wild = readings([(5, 30, -200), (55, 30, 300)], right_blinker=lambda t: True, alert=lambda t: t % 1 < 0.6)
  forked = [reading for reading in drive if reading.t <= at_s] + [reading for reading in wild if reading.t > at_s]
  one, other = (scored(detect_events(each).events, rtf=0.2, until_s=at_s + 2).pcm for each in (drive, forked))
  mark = round(at_s * RATE)
  assert one[:mark, 2:].any() and np.array_equal(one[:mark], other[:mark])
  assert not np.array_equal(one[mark : mark + RATE], other[mark : mark + RATE])


def test_steering_waits_for_the_bands_bar(song):
  backend, beats_s = song
  sim = scored([], backend, rtf=0.1, until_s=5)
  asked_s, promised_s = sim.mixer.played / RATE, sim.steering.steer(Steer(event="click", at="bar"), 0.0).heard_in_s
  sim.steering.steer(Steer(caption=WILD, at="bar"), 0.0)
  (heard_s,) = onsets_s(sim.run(10).pcm[:, 2:])
  assert heard_s == pytest.approx(asked_s + promised_s, abs=0.001) and miss_s([heard_s], beats_s[::4]) < 0.03
  cut = next(request for request in sim.events.of(events.Requested) if request.prompt.caption.startswith(WILD))
  assert miss_s([cut.start_frame / 25], beats_s[::4]) < 0.05  # A frame is 40 ms.


def test_a_fallback_loop_is_whole_bars_and_gestures_keep_its_beat(song):
  backend, beats_s = song
  sim = scored([(t, "lane_change", "left") for t in range(55, 76, 3)], backend, rtf=4, until_s=78)
  assert sim.status.fallback_loops >= 2
  bars = (sim.mixer.played - sim.mixer.position().head) / RATE / (4 * 60 / BPM)
  assert bars == pytest.approx(round(bars), abs=0.015)
  assert miss_s([gesture.slot_s for gesture in sim.events.of(events.Gestured)], beats_s) < 0.04
