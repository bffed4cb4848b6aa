import numpy as np
import pyloudnorm
import pytest

from ace_tiny.audio.files import read_audio
from composer.music.acceptance import sounding_samples
from composer.music.loudness import BandPowers, DriftDetector
from tests.composer.rig import RATE

TIME_S = np.arange(20 * RATE)[:, None] / RATE
NOISE = 0.1 * np.random.default_rng(0).standard_normal((len(TIME_S), 2))


def measure(pcm):
  return BandPowers.of(pcm.astype(np.float32))


@pytest.fixture(scope="module", params=["vibe_ace.ogg", "hungarian_dance_5.ogg"])
def music(request, shared):
  return read_audio(shared / "data" / "music" / request.param)[: 40 * RATE]


@pytest.mark.parametrize("pcm", [NOISE, NOISE * (TIME_S < 8), 0.3 * np.sin(2 * np.pi * 110 * TIME_S) * [1, 0.5]])
def test_loudness_agrees_with_pyloudnorm(pcm):
  assert measure(pcm).loudness_lufs == pytest.approx(pyloudnorm.Meter(RATE).integrated_loudness(pcm), abs=0.3)


def test_real_music_is_measured_rightly_and_passes_the_checks(music):
  assert measure(music).loudness_lufs == pytest.approx(pyloudnorm.Meter(RATE).integrated_loudness(music), abs=0.3)
  assert sounding_samples(measure(music[: 28 * RATE])) == 28 * RATE
  drift = DriftDetector()
  assert [drift.update(measure(music[start * RATE :][: 16 * RATE]), "verse") for start in (8, 24, 24)] == [
    None,
    None,
    "repetition",
  ]


@pytest.mark.parametrize(
  ("times_s", "gains", "may_fade", "kept_s"),
  [
    ([5, 5.01, 6.2, 6.21], [1, 0, 0, 1], False, (20, 20)),  # a rest
    ([5, 5.01, 7, 7.01], [1, 0, 0, 1], False, (4.9, 5.1)),
    ([5, 5.01, 6.6, 6.61], [1, 0, 0, 1], False, (20, 20)),
    ([5, 5.01, 9, 9.01], [1, 0.1, 0.1, 1], False, (4.9, 5.1)),  # a hole that is 20 dB deep
    ([14, 20], [1, 0], False, (14, 17)),
    ([14, 20], [1, 0], True, (20, 20)),
    ([10, 14], [1, 0], True, (13.5, 14.1)),
    ([0], [1e-4], False, (0, 0)),
    ([10, 11], [1, 0.5], False, (20, 20)),  # a softer passage
  ],
)
def test_a_section_is_kept_up_to_its_silence_or_fade(times_s, gains, may_fade, kept_s):
  assert kept_s[0] <= sounding_samples(measure(NOISE * np.interp(TIME_S, times_s, gains)), may_fade=may_fade) / RATE <= kept_s[1]


def test_a_change_of_brightness_is_drift_and_steady_sound_is_no_repetition():
  drift, dull = DriftDetector(), 0.2 * np.sin(2 * np.pi * 500 * TIME_S) * [1, 1]
  assert [drift.update(measure(pcm), "verse") for pcm in (NOISE, NOISE[::-1], dull)] == [None, None, "brightness"]


def test_each_role_is_judged_against_itself():
  drift, played = (
    DriftDetector(),
    [("intro", 0.2), ("verse", 1), ("bridge", 0.3), ("verse", 1.1), ("bridge", 0.3), ("verse", 0.3)],
  )
  assert [drift.update(measure(NOISE[: 5 * RATE] * gain), role) for role, gain in played] == [None] * 5 + ["loudness"]


def test_a_chorus_stays_louder_than_a_verse_and_drift_within_a_role_is_undone():
  drift, levels = DriftDetector(), []
  for role, gain_db in [("verse", 0), ("chorus", 2), ("verse", -5), ("chorus", 6)]:
    section = measure(pcm := NOISE * 10 ** (gain_db / 20))
    levels.append(pyloudnorm.Meter(RATE).integrated_loudness(pcm) + drift.gain_db(section, role))
    drift.update(section, role)
  assert levels == pytest.approx([-14, -13, -15, -13], abs=0.3)
