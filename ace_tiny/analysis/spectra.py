"""Short-time spectra, and the onset strength taken from them. A *tick* is a hundredth of a second."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ace_tiny.units import FRAME_RATE, SAMPLE_RATE, Floats

BATCH_SAMPLES = 1 << 17  # Frames are transformed a few at a time, so that memory is flat and they stay in the cache.

TICK_RATE = 100
RATE, FFT_SIZE = SAMPLE_RATE // 2, 768
BANDS = 40
REGISTERS_HZ = (0, 160, 500, 1500, 4500)  # where each begins
FLOOR = 0.1  # of a band's mean level: quieter sound counts for little
SILENCE = 1e-5
LOOK_BACK = (2, 3, 4)
BUZZ_TICKS = TICK_RATE // FRAME_RATE


def mono(pcm: Floats, factor: int) -> Floats:
  """The mean of the channels and of every `factor` samples. What aliases is weak, and keeps its timing."""
  width = factor * pcm.shape[1]
  return np.asarray(pcm[: len(pcm) // factor * factor].reshape(-1, width) @ np.full(width, 1 / width, np.float32))


def magnitudes(sound: Floats, size: int, hop: int) -> Iterator[Floats]:
  """Batches of [frames, bins]. Frame n is centred on sample n * hop, and a sine's peak is its amplitude."""
  window = (4 * np.hanning(size)).astype(np.float32)
  frames = sliding_window_view(np.pad(sound, size // 2), size)[::hop]
  for start in range(0, len(frames), BATCH_SAMPLES // size):
    yield np.abs(np.fft.rfft(frames[start : start + BATCH_SAMPLES // size] * window, norm="forward"))


def moving_mean(values: NDArray[np.floating], reach: int) -> Floats:
  """The mean along the first axis, over `reach` each way or as far as there is."""
  sums = np.cumsum(np.insert(values, 0, 0, axis=0), axis=0, dtype=np.float64)
  at = np.arange(len(values))
  first, end = np.maximum(at - reach, 0), np.minimum(at + reach + 1, len(values))
  return np.asarray(((sums[end] - sums[first]).T / (end - first)).T, np.float32)


def ramp(value: float, zero_at: float, one_at: float) -> float:
  """Maps a measure linearly to a confidence from 0 to 1."""
  return float(np.clip((value - zero_at) / (one_at - zero_at), 0, 1))


def _filter_banks() -> tuple[Floats, Floats]:
  """Mel triangles as [bins, bands], and the mean of each register's bands as [bands, registers]."""
  edges_hz = 700 * np.expm1(np.linspace(np.log1p(10 / 700), np.log1p(11_000 / 700), BANDS + 2))
  bins_hz = np.fft.rfftfreq(FFT_SIZE, 1 / RATE)
  triangles = np.stack([np.interp(bins_hz, edges_hz[band : band + 3], [0, 1, 0]) for band in range(BANDS)], axis=1)
  members = np.eye(len(REGISTERS_HZ))[np.searchsorted(REGISTERS_HZ, edges_hz[1:-1]) - 1]
  return triangles.astype(np.float32), (members / members.sum(axis=0)).astype(np.float32)


MEL_FILTERS, REGISTER_MEANS = _filter_banks()


def onsets(pcm: Floats) -> Floats:
  """How much new sound begins at each moment, as [ticks, registers].

  It is the rise in log level, less its mean nearby, so it does not depend on the gain.
  """
  bands = np.concatenate(
    [batch @ MEL_FILTERS for batch in magnitudes(mono(pcm, SAMPLE_RATE // RATE), FFT_SIZE, RATE // TICK_RATE)]
  )
  levels = np.log(bands + FLOOR * (bands.mean(axis=0) + bands.mean()) + SILENCE)

  reach = max(LOOK_BACK)
  before = np.maximum.reduce([levels[reach - back : -back] for back in LOOK_BACK])
  rises = np.zeros((len(levels), len(REGISTERS_HZ)), np.float32)
  rises[reach:] = np.maximum(levels[reach:] - before, 0) @ REGISTER_MEANS
  rises[: reach + 2] = rises[-2:] = 0  # The cuts at each end are no onsets.

  rises -= moving_mean(rises, 15)
  for tick in range(BUZZ_TICKS):  # A decoder can buzz once a latent frame, which is steady but is no beat.
    rises[tick::BUZZ_TICKS] -= moving_mean(rises[tick::BUZZ_TICKS], FRAME_RATE)
  return rises
