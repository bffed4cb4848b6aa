"""Tempo estimation: the length of a beat, from the lags at which the onsets repeat.

A pulse a half longer than the beat repeats nearly as well as the beat does, so a prior for usual tempos would often pick it.
The metre is therefore found first, with hardly any prior, and only then which of its levels to call the beat.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ace_tiny.analysis.spectra import TICK_RATE
from ace_tiny.units import Floats

Doubles = NDArray[np.float64]

SLOWEST_BPM, FASTEST_BPM, USUAL_BPM = 66.0, 215.0, 118.0  # Slower music reads as twice its tempo, unless it is hinted.
STEP = 0.001  # between the tempos that are tried, as a ratio
METRE_OCTAVES, LEVEL_OCTAVES, HINT_OCTAVES = 3.0, 0.7, 0.05  # the widths of the priors
HINT_BONUS = 0.35
IN_TWO, IN_THREE = (1, 2, 4, 8, 16), (1, 3, 6, 12, 24)  # beats after which music repeats itself
EVERY_BEAT = tuple(range(1, 13))
HALVES, THIRDS = (1 / 2,), (1 / 3, 2 / 3)
THREE_WEIGHT, HALVES_WEIGHT, THIRDS_WEIGHT = 0.95, 0.1, 0.03  # Where both fit alike, music is in two.
HOLLOW = 0.1  # Half of a bar in three has good multiples, but hardly repeats itself: by less than this share of them.


class Autocorrelation:
  """The autocorrelation of the onsets in all their registers, up to two thirds of their length."""

  def __init__(self, onsets: Floats):
    ticks = len(onsets)
    spectrum = np.fft.rfft(onsets.T, 1 << (2 * ticks).bit_length())
    sums = np.fft.irfft((np.abs(spectrum) ** 2).sum(axis=0))[: 2 * ticks // 3]
    self._lags = np.arange(len(sums))
    self._correlation = sums / (ticks - self._lags) / (sums[0] / ticks + 1e-12)

  def at(self, multiples: tuple[float, ...], periods: ArrayLike) -> Doubles:
    """For each period, the mean over those of its multiples that are in reach."""
    lags = np.multiply.outer(multiples, periods)
    sums = np.interp(lags, self._lags, self._correlation, right=0).sum(axis=0)
    means: Doubles = sums / np.maximum((lags <= self._lags[-1]).sum(axis=0), 1)
    return means

  def fit(self, bpms: Doubles) -> Doubles:
    """How well each tempo explains the repetition, in its beats, bars and subdivisions."""
    periods = 60 * TICK_RATE / bpms
    grouped = np.maximum(self.at(IN_TWO, periods), THREE_WEIGHT * self.at(IN_THREE, periods))
    divided = np.maximum(HALVES_WEIGHT * self.at(HALVES, periods), THIRDS_WEIGHT * self.at(THIRDS, periods))
    hollow = np.maximum(HOLLOW * grouped - self.at((1,), periods), 0)
    return np.asarray((grouped + self.at(EVERY_BEAT, periods)) / 2 + divided - hollow)


def beat_ticks(autocorrelation: Autocorrelation, hint_bpm: float | None) -> float:
  """The length of a beat in ticks. `hint_bpm` favours a tempo, and widens the range to hold it."""
  centre = hint_bpm or USUAL_BPM
  slowest, fastest = min(SLOWEST_BPM, centre / 1.1), max(FASTEST_BPM, centre * 1.1)

  def posterior(bpms: Doubles, octaves: float) -> Doubles:
    hinted = HINT_BONUS * _prior(bpms, hint_bpm, HINT_OCTAVES) if hint_bpm else 0
    return autocorrelation.fit(bpms) * _prior(bpms, centre, octaves) * (1 + hinted)

  bpms = np.exp(np.arange(np.log(slowest), np.log(fastest), STEP))
  bpm = bpms[np.argmax(posterior(bpms, METRE_OCTAVES))]
  period = 60 * TICK_RATE / bpm
  halved = autocorrelation.at(HALVES, period) > autocorrelation.at(THIRDS, period)
  levels = np.array([level for level in (bpm, bpm / 2, 2 * bpm if halved else bpm) if level == bpm or slowest < level < fastest])
  return float(60 * TICK_RATE / levels[np.argmax(posterior(levels, LEVEL_OCTAVES))])


def _prior(bpms: Doubles, centre: float, octaves: float) -> Doubles:
  return np.exp(-0.5 * (np.log2(bpms / centre) / octaves) ** 2)
