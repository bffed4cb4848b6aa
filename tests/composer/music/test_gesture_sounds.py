import numpy as np
import pytest

from ace_tiny.analysis.key import Key
from composer.music.gesture_sounds import PHRASES, VOICES, beats_of, cadence, render, synthesise
from tests.composer.rig import RATE


def power(pcm):
  return np.fft.rfftfreq(len(pcm), 1 / RATE), np.abs(np.fft.rfft(pcm[:, 0])) ** 2


def pitch_classes(pcm, a_hz=440.0):
  """Those that hold over a twentieth of the power, from C."""
  hz, each = (values[1:] for values in power(pcm * np.hanning(len(pcm))[:, None]))
  shares = np.bincount((np.rint(12 * np.log2(hz / a_hz)).astype(int) + 9) % 12, each) / each.sum()
  return set(np.flatnonzero(shares > 0.05).tolist())


@pytest.mark.parametrize("name", ["click", "tick", "body", "brush", "riser", "sweep"])
def test_a_voice_has_no_pitch_and_no_hard_edge(name):
  pcm = synthesise(VOICES[name])
  hz, each = (values[1:] for values in power(pcm))
  semitones = np.bincount(np.rint(12 * np.log2(hz / hz[0])).astype(int), each)
  assert semitones.max() < 0.35 * semitones.sum()  # A tone has all of its power in one.
  assert not pcm[[0, -1]].any() and 0.1 < np.abs(pcm).max() < 1


@pytest.mark.parametrize("name", PHRASES)
def test_a_phrase_starts_on_its_slot_and_leans_to_its_side(name):
  beats_s = 7 + 0.45 * np.arange(beats_of(name) + 1)
  left, right, middle = (render(name, side, beats_s) for side in ("left", "right", None))
  leaning = [10 * np.log10(np.divide(*np.square(pcm).sum(axis=0))) for pcm in (left, middle, right)]
  assert leaning[0] > leaning[1] + 2 and leaning[2] < leaning[1] - 2
  assert np.abs(left[: RATE // 100]).max() > 0.01 and np.abs(left).max() < 1


def test_notes_follow_uneven_beats():
  sounding = np.abs(render("signal", "left", [3.0, 3.6, 4.35])).max(axis=1) > 0
  quiet_before = np.convolve(sounding, np.ones(48))[: len(sounding) - 1] == 0
  assert (1 + np.flatnonzero(sounding[1:] & quiet_before)) / RATE == pytest.approx([0, 0.6, 1.35], abs=0.001)


@pytest.mark.parametrize(
  ("key", "a_hz", "dominant", "tonic"),
  [(Key(0, "major"), 440, {7, 11, 2}, {0, 4, 7}), (Key(9, "minor", tuning_cents=-45), 428.7, {4, 8, 11}, {9, 0, 4})],
)
def test_a_cadence_is_five_then_one_in_the_musics_own_tuning(key, a_hz, dominant, tonic):
  pcm = cadence(key, resolve_s=1.0)
  assert pitch_classes(pcm[:RATE], a_hz) == dominant
  assert pitch_classes(pcm[round(1.2 * RATE) :], a_hz) == tonic
  assert np.abs(pcm[-100:]).max() < 1e-4
