"""Measures loudness (ITU-R BS.1770) and brightness from one short-time spectrum, and detects drift in them.

Drift is a chain of continuations that has wandered from where its caption began, or that repeats itself.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.music.roles import INTRO, OUTRO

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

MAX_LOUDNESS_DRIFT_DB = 9.0
ROLE_RANGE_DB = (-3.0, 1.5)  # around the target, so that a chorus still lifts and a bridge still thins
MAX_BRIGHTNESS_DRIFT_OCTAVES = 1.5
MAX_SIMILARITY = 0.97  # A groove that is played again correlates less than a copy does.
STEADY_DB = 0.1
EXCERPT_HOPS = round(12 / HOP_S)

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
    # With no `norm`, NumPy transforms FP32 in FP64, at half the speed.
    spectra = (np.fft.rfft(hops[:, :, channel], norm="forward") for channel in range(CHANNELS))
    power = sum(np.square(np.abs(spectrum), dtype=np.float64) for spectrum in spectra)
    return cls(np.add.reduceat(power * (2 * K_POWER), BAND_BINS, axis=1))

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


class DriftDetector:
  """Follows the sections of one caption. Each is judged against the first of its own role, which is that role's anchor."""

  def __init__(self) -> None:
    self._anchors: dict[str, BandPowers] = {}
    self.last: BandPowers | None = None

  def update(self, section: BandPowers, role: str) -> str | None:
    """Takes the next section, and returns the reason to re-anchor after it, if there is one."""
    anchor = self._anchors.setdefault(role, section)
    last, self.last = self.last, section
    if abs(section.loudness_lufs - anchor.loudness_lufs) > MAX_LOUDNESS_DRIFT_DB:
      return "loudness"
    if abs(section.brightness_octaves - anchor.brightness_octaves) > MAX_BRIGHTNESS_DRIFT_OCTAVES:
      return "brightness"
    if last and similarity(last, section) > MAX_SIMILARITY:
      return "repetition"
    return None

  def gain_db(self, section: BandPowers, role: str) -> float:
    """The gain that brings a section to its role's level: the target, moved by how loud the role is among the others."""
    anchors = {name: anchor.loudness_lufs for name, anchor in ({role: section} | self._anchors).items()}
    body = [level for name, level in anchors.items() if name not in (INTRO, OUTRO)] or [anchors[role]]
    return min(section.gain_db + float(np.clip(anchors[role] - np.median(body), *ROLE_RANGE_DB)), MAX_GAIN_DB)


def similarity(earlier: BandPowers, later: BandPowers) -> float:
  """The best correlation of the end of `later` with any stretch of `earlier`. Steady sound has no pattern, and scores low."""
  if min(len(earlier.bands), len(later.bands)) < EXCERPT_HOPS:
    return 0.0
  stretches = np.lib.stride_tricks.sliding_window_view(_levels(earlier), EXCERPT_HOPS, axis=0)
  excerpt = _levels(later)[-EXCERPT_HOPS:].T
  stretches, excerpt = (x - x.mean(axis=-1, keepdims=True) for x in (stretches, excerpt))
  energies = np.einsum("sbt,sbt->s", stretches, stretches) * np.square(excerpt).sum()
  return float((np.einsum("sbt,bt->s", stretches, excerpt) / np.sqrt(energies + (excerpt.size * STEADY_DB**2) ** 2)).max())


def _levels(section: BandPowers) -> Doubles:
  return lufs(section.bands + section.power.mean() / 1000)  # A band 30 dB down is not heard, and must not count.
