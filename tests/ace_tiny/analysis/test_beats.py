import json

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.audio.files import read_audio
from ace_tiny.cli.main import run
from tests.band import DRUMS, RATE, STYLES, play
from tests.material import case


def near(bpm, want):
  return min(abs(bpm / want / octave - 1) for octave in (0.5, 1, 2)) < 0.02


def worst_miss_s(got, want):
  """Of whichever has fewer beats, so that half or double time counts. The ends of the sound are left out."""
  few, many = sorted([np.array(got), np.array(want)], key=len)
  return np.abs(few[1:-1, None] - many).min(axis=1).max()


def sections(pcm, lengths_s):
  grid, start_s = None, 0
  for length_s in lengths_s:
    grid = track_beats(pcm[round(start_s * RATE) :][: round(length_s * RATE)], start_s=start_s, previous=grid)
    start_s += length_s
    yield grid


@pytest.mark.parametrize("bpm", [70, 97, 151, 180])
@pytest.mark.parametrize("style", STYLES)
def test_steady_music_is_found_with_no_hint(style, bpm):
  pcm, beats_s = play(style, bpm)
  grid = track_beats(pcm)
  assert grid.sure and near(grid.bpm, bpm)
  assert worst_miss_s(grid.beats_s, beats_s) < 0.03


@pytest.mark.parametrize(("style", "bpm"), [("rock", 104), ("hip hop", 94), ("waltz", 140), ("ballad", 112)])
def test_bars_begin_where_they_were_written(style, bpm):
  pcm, beats_s = play(style, bpm, 20)
  grid, beats_per_bar = track_beats(pcm[RATE:], start_s=1), STYLES[style][0]
  assert grid.beats_per_bar == beats_per_bar and grid.bar_confidence > 0.5
  assert worst_miss_s(grid.downbeats_s, beats_s[::beats_per_bar]) < 0.03


def test_a_doubtful_metre_in_three_is_not_carried_on():
  pcm, beats_s = play("rock", 120, 20)
  doubtful = BeatGrid(120, tuple(beats_s[:8]), confidence=1.0, beats_per_bar=3, bar_confidence=0.1)
  grid = track_beats(pcm[4 * RATE :], start_s=4, previous=doubtful)
  assert grid.beats_per_bar == 4 and worst_miss_s(grid.downbeats_s, beats_s[::4]) < 0.03


@pytest.mark.parametrize(("hint", "bpm"), [(40, 40), (80, 80), (160, 160), (84, 80), (105, 80)])
def test_a_hint_picks_the_level_and_cannot_overrule_the_sound(hint, bpm):
  assert track_beats(play("rock", 80)[0], bpm=hint).bpm == pytest.approx(bpm, rel=0.01)


def test_a_band_that_speeds_up_is_followed():
  pcm, beats_s = play("rock", 110, 40, speeding=0.04)
  grid = track_beats(pcm)
  assert grid.sure and worst_miss_s(grid.beats_s, beats_s) < 0.03


def test_an_edit_inside_a_section_is_followed():
  pcm, beats_s = play("rock", 120, 24)
  grid = track_beats(np.delete(pcm, np.s_[12 * RATE : round(12.15 * RATE)], axis=0))
  edited = np.where(beats_s < 12, beats_s, beats_s - 0.15)
  assert grid.bpm == pytest.approx(120, rel=0.005)
  assert worst_miss_s([t for t in grid.beats_s if abs(t - 12) > 1], edited) < 0.03


def test_the_gain_makes_no_difference():
  pcm, _ = play("hip hop", 92)
  assert track_beats(pcm / 100).beats_s == pytest.approx(track_beats(pcm).beats_s, abs=0.003)


def test_tempo_phase_and_bar_are_carried_through_short_sections():
  pcm, beats_s = play("rock", 113, 30)
  grids = list(sections(pcm, [12, 2.3, 3, 5.1, 7.6]))
  assert all(grid.sure and grid.bpm == pytest.approx(113, rel=0.005) for grid in grids)
  assert [t for grid in grids for t in grid.beats_s] == pytest.approx(beats_s, abs=0.03)
  assert [t for grid in grids for t in grid.downbeats_s] == pytest.approx(beats_s[::4], abs=0.03)
  assert not track_beats(pcm[12 * RATE : 15 * RATE]).sure


@pytest.mark.parametrize("first_s", [0.0, 0.25])
def test_the_music_before_decides_which_of_two_equal_pulses_is_the_beat(first_s):
  previous = BeatGrid(120.0, (first_s - 1, first_s - 0.5), confidence=1.0)
  grid = track_beats(np.tile(DRUMS[1][: RATE // 4, None], (40, 1)), previous=previous)
  assert grid.next_beat(4.9) == pytest.approx(5 + first_s, abs=0.03)


@pytest.mark.parametrize("styles", [("house", "house break", "house break", "house"), ("house break", "house", "house break")])
def test_the_beat_of_the_drums_is_kept_through_a_break_that_plays_off_beats(styles):
  grid = None
  for index, style in enumerate(styles):
    pcm, beats_s = play(style, 120, 16, first_s=0.1)
    grid = track_beats(pcm, start_s=16 * index, previous=grid)
    if "house" in styles[: index + 1]:
      assert grid.sure and worst_miss_s(grid.beats_s, 16 * index + beats_s) < 0.03


@pytest.mark.parametrize(("bpm", "first_s"), [(137, 0.1), (100, 0.47)])
def test_another_song_overrules_the_music_before(bpm, first_s):
  previous, (pcm, beats_s) = track_beats(play("rock", 100, 12)[0]), play("rock", bpm, first_s=first_s)
  grid = track_beats(pcm, start_s=12, previous=previous)
  assert grid.sure and worst_miss_s(grid.beats_s, 12 + beats_s) < 0.03
  assert not track_beats(pcm[: 3 * RATE], start_s=12, previous=previous).sure


def no_beat(name):
  rng, t = np.random.default_rng(1), np.arange(14 * RATE) / RATE
  noise = rng.standard_normal(len(t)) / 8
  return {
    "silence": lambda: 0 * t,
    "noise": lambda: noise,
    "buzz": lambda: noise * (t % 0.04 < 0.01),
    "chord": lambda: sum(np.sin(2 * np.pi * hz * t) for hz in (220, 277.18, 329.63)) / 4,
    "rain": lambda: noise * np.repeat(rng.random(len(t) // 960) < 0.06, 960),
    "rubato": lambda: play("ballad", 110, 14, rubato=0.15)[0][:, 0],
    "two songs": lambda: np.concatenate([play("rock", 100, 12)[0], play("rock", 137, 12)[0]])[:, 0],
  }[name]().astype(np.float32)[:, None]


@pytest.mark.parametrize("name", ["silence", "noise", "buzz", "chord", "rain", "rubato", "two songs"])
def test_sound_with_no_one_beat_is_unsure(name):
  pcm, previous = no_beat(name), BeatGrid(120.0, (-0.5, 0.0), confidence=1.0)
  assert not track_beats(pcm).sure
  assert not track_beats(pcm, bpm=120).sure
  assert not track_beats(pcm[: 3 * RATE], previous=previous).sure


def test_the_untrained_model_is_unsure():
  assert not track_beats(case("vae_decode")["pcm"][0].T, previous=BeatGrid(125.0, (-0.48, 0.0), confidence=1.0)).sure


@settings(max_examples=40)
@given(
  st.integers(0, 7 * RATE), st.sampled_from([None, 30, 300]), st.sampled_from([None, 1, 7]), st.sampled_from([0, 30.0, 300.0])
)
def test_any_length_and_hint_gives_a_well_formed_grid(samples, bpm, beats_per_bar, bpm_before):
  pcm = np.random.default_rng(samples).standard_normal((samples, 1), np.float32) ** 9
  previous = BeatGrid(bpm_before, (0.0, 60 / bpm_before), confidence=1.0) if bpm_before else None
  grid = track_beats(pcm, start_s=5, bpm=bpm, beats_per_bar=beats_per_bar, previous=previous)
  assert 0 <= grid.bar_confidence <= grid.confidence <= 1 and 0 <= grid.first_downbeat < grid.beats_per_bar
  assert (np.diff([5 - 1e-9, *grid.beats_s, 5.0001 + samples / RATE]) > 0).all()


def test_a_grid_runs_on_past_its_ends():
  grid = BeatGrid(120.0, (10.0, 10.5, 11.1), 1.0, beats_per_bar=3, first_downbeat=1)
  assert [grid.next_beat(t) for t in (8.9, 10.5, 10.6, 11.2)] == pytest.approx([9, 10.5, 11.1, 11.6])
  assert [grid.next_beat(10.6, 2), grid.next_bar(8), grid.next_bar(10.51)] == pytest.approx([10.8, 9, 12.1])
  assert [grid.time_at(grid.position(t)) for t in (3, 10.7, 50)] == pytest.approx([3, 10.7, 50])


@pytest.mark.parametrize("bpm", [70, 100, 130, 155, 180])
def test_real_music_at_any_speed(shared, bpm):
  pcm = read_audio(shared / "data/music/vibe_ace.ogg")[10 * RATE : 50 * RATE]
  grid = track_beats(soxr.resample(pcm, bpm, 130, "LQ"))
  assert grid.sure and near(grid.bpm, bpm)


def test_real_rubato_is_unsure_in_every_section_and_so_is_a_short_solo(shared):
  pcm = read_audio(shared / "data/music/hungarian_dance_5.ogg")
  assert not any(track_beats(part).sure for part in [pcm, *(pcm[t * RATE :][: 28 * RATE] for t in range(0, 19, 3))])
  assert not track_beats(read_audio(shared / "data/music/trumpet_90bpm_f.ogg")).sure


def test_the_command(tmp_path, capsys):
  pcm, beats_s = play("rock", 96, tonic=9, mode="minor")
  soundfile.write(tmp_path / "song.flac", soxr.resample(pcm[:, 0], RATE, 22_050), 22_050)
  assert run(["analyze", str(tmp_path / "song.flac"), "--json"]) == 0
  said = json.loads(capsys.readouterr().out)
  assert said["bpm"] == pytest.approx(96, rel=0.002) and said["beats_s"] == pytest.approx(beats_s, abs=0.03)
  assert said["key"] == "A minor" and min(said["beat_confidence"], said["key_confidence"]) > 0.5
  assert run(["analyze", str(tmp_path / "song.flac")]) == 0
  assert "96.0 BPM" in capsys.readouterr().out


@pytest.mark.parametrize("samples", [1, 3 * RATE])
def test_the_command_on_silence(tmp_path, capsys, samples):
  soundfile.write(tmp_path / "silence.wav", np.zeros(samples), RATE)
  assert run(["analyze", str(tmp_path / "silence.wav"), "--json"]) == 0
  said = json.loads(capsys.readouterr().out)
  assert [said[key] for key in ("bpm", "beats_s", "beat_confidence", "key", "key_confidence")] == [None, [], 0, None, 0]
  assert run(["analyze", str(tmp_path / "silence.wav")]) == 0
