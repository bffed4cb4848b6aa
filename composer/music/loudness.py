"""Measures loudness (ITU-R BS.1770) and brightness, from one short-time spectrum."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats

HOP_SAMPLES = 1920
HOP_S = HOP_SAMPLES / SAMPLE_RATE
GATE_HOPS = 10  # ITU-R BS.1770's block of 400 ms
SILENT_LUFS = -70.0
TARGET_LUFS = -14.0
MAX_GAIN_DB = 24.0

# BS.1770's K-weighting at 48 kHz, as the numerators and denominators of a shelf and a high-pass.
K_FILTERS = (
  ((1.53512485958697, -2.69169618940638, 1.19839281085285), (1.0, -1.69065929318241, 0.73248077421585)),
  ((1.0, -2.0, 1.0), (1.0, -1.99004745483398, 0.99007225036621)),
)
K_POWER = np.prod([np.abs(np.fft.rfft(b, HOP_SAMPLES) / np.fft.rfft(a, HOP_SAMPLES)) ** 2 for b, a in K_FILTERS], axis=0)
BAND_BINS = 2 ** np.arange(1, 10)  # octaves from 50 Hz

Doubles = NDArray[np.float64]


def lufs(power: Doubles) -> Doubles:
  """K-weighted power as a level in LUFS."""
  level_db: Doubles = 10 * np.log10(power + 1e-20)
  return level_db - 0.691


def moving_mean(values: Doubles, hops: int) -> Doubles:
  """Element i covers [i, i + hops), or all of a shorter input."""
  hops = min(hops, len(values))
  return np.convolve(values, np.full(hops, 1 / hops), "valid")


@dataclass(frozen=True)
class BandPowers:
  """The K-weighted power of some audio, for each 40 ms and each octave."""

  bands: Doubles  # [hops, octaves] of K-weighted power

  @classmethod
  def of(cls, pcm: Floats) -> "BandPowers":
    hops = pcm[: len(pcm) // HOP_SAMPLES * HOP_SAMPLES].reshape(-1, HOP_SAMPLES, CHANNELS)
    power = sum(np.abs(np.fft.rfft(hops[:, :, channel])).astype(np.float64) ** 2 for channel in range(CHANNELS))
    return cls(np.add.reduceat(power * (2 * K_POWER / HOP_SAMPLES**2), BAND_BINS, axis=1))

  @property
  def power(self) -> Doubles:
    return np.asarray(self.bands.sum(axis=1))

  @property
  def loudness_lufs(self) -> float:
    """The gated loudness."""
    blocks = moving_mean(self.power, GATE_HOPS)
    if not len(blocks := blocks[lufs(blocks) > SILENT_LUFS]):
      return SILENT_LUFS
    return float(lufs(blocks[blocks > blocks.mean() / 10].mean()))

  @property
  def gain_db(self) -> float:
    """The gain that brings it to the target loudness."""
    return min(TARGET_LUFS - self.loudness_lufs, MAX_GAIN_DB)

  @property
  def brightness_octaves(self) -> float:
    """The spectral centroid, in octaves above the lowest band."""
    return float(np.average(np.arange(len(BAND_BINS)), weights=self.bands.sum(axis=0) + 1e-20))
