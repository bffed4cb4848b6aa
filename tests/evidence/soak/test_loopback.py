import shutil

import numpy as np
import pytest

from evidence.soak.loopback import MIN_CORRELATION, correlations, same_samples, speaker
from tests.composer.rig import RATE


def test_a_dropout_shows():
  played = np.random.default_rng(0).normal(size=(1000, 2)).astype(np.float32)
  silence = np.zeros((37, 2), np.float32)
  assert same_samples(played, np.concatenate([silence, played, silence]).ravel()) == 1000
  assert same_samples(played, np.concatenate([played[:800], silence, played[800:]]).ravel()) == 800
  assert same_samples(played, silence.ravel()) == 0


def test_a_gap_in_a_lossy_recording_shows():
  rng = np.random.default_rng(0)
  played = rng.standard_normal(6 * RATE)
  recording = (played + 0.5 * rng.standard_normal(len(played)))[12_345:][: 5 * RATE]
  muted = recording * (np.arange(5 * RATE) // 960 != 200)
  skipped = np.delete(recording, 4 * RATE)
  out_of_place = [(correlations(played, each) < MIN_CORRELATION).sum() for each in (recording, muted, skipped)]
  assert out_of_place == [0, 1, 49]


@pytest.mark.skipif(not (shutil.which("pulseaudio") and shutil.which("parec")), reason="needs PulseAudio")
def test_a_real_portaudio_device_gets_what_is_archived():
  result = speaker(3)
  assert result["samples"] == 3 * 48_000
  assert result["recorded_bit_for_bit"] > 4800  # Busy cores may cause dropouts, so only the recorded result asks for it all.
