import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from ace_tiny.audio.levels import limited

RATE = 48_000
TIME_S = np.arange(RATE // 2)[:, None] / RATE
NOISE = np.random.default_rng(0).standard_normal((RATE // 2, 2))


def through(pcm, cuts=()):
  return np.concatenate(list(limited(np.split(pcm.astype(np.float32), sorted(cuts)))))


def true_peak_db(pcm):
  """By ideal interpolation, sixteen times over."""
  padded = np.pad(pcm.astype(np.float64), ((4096, 4096), (0, 0)))
  return 20 * np.log10(16 * np.abs(np.fft.irfft(np.fft.rfft(padded, axis=0), 16 * len(padded), axis=0)).max())


@pytest.mark.parametrize(
  "pcm",
  [
    1.6 * np.sin(2 * np.pi * 60 * TIME_S) * [1, 0.2],
    1.1 * np.sin(2 * np.pi * 12_000 * TIME_S + np.pi / 4) * [1, 1],  # every sample is under the ceiling
    np.sign(np.sin(2 * np.pi * 440 * TIME_S)) * [1.6, 1.6],
    0.75 * np.sign(np.sin(2 * np.pi * 440 * TIME_S)) * [1, 1],  # as is every sample of this, which rings at each step
    0.5 * NOISE,
    0.05 * NOISE + 30 * (np.arange(len(NOISE)) % 9000 == 0)[:, None],
  ],
  ids=["bass", "between samples", "square", "steps", "noise", "clicks"],
)
def test_the_true_peak_ends_just_under_minus_one_db(pcm):
  assert -2.5 < true_peak_db(through(pcm)) < -1.0


def test_the_peak_is_also_under_minus_one_db_behind_a_converters_filter():
  """A click whose top of the band is upside down grows when that is filtered off."""
  offsets = np.arange(-2000, 2001)
  click = (2 * 0.9 * np.sinc(0.9 * offsets) - np.sinc(offsets)) * np.hanning(len(offsets))
  heard = soxr.resample(through(2 * click[:, None] * [1, 1]), RATE, 4 * RATE)
  assert 20 * np.log10(np.abs(heard).max()) < -1.3


def test_a_loud_tone_is_turned_down_and_not_clipped():
  out = through(1.6 * np.sin(2 * np.pi * 1000 * TIME_S) * [1, 1])[4800:-4800, 0]
  power = np.abs(np.fft.rfft(out.astype(np.float64))) ** 2
  assert np.delete(power, power.argmax()).sum() < 1e-6 * power.max()


@pytest.mark.parametrize("samples", [1, 100, 24_000])
def test_quiet_sound_passes_untouched(samples):
  pcm = (0.1 * NOISE[:samples]).astype(np.float32)
  assert np.array_equal(through(pcm), pcm)


@settings(max_examples=20)
@given(st.lists(st.integers(0, len(NOISE)), max_size=30))
def test_block_sizes_change_nothing(cuts):
  pcm = NOISE * np.where(TIME_S % 0.2 < 0.02, 0.6, 0.03)
  assert np.array_equal(through(pcm, cuts), through(pcm))
