"""Finds where a sound occurs in a longer one, to the sample and at any gain. It knows nothing of how the bank chooses.

Band levels narrow the search to a few places, and the waveforms decide among them. All sound here is mono.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import SAMPLE_RATE
from composer.music.loudness import Doubles

Mono = NDArray[np.int16]

HOP = SAMPLE_RATE // 100
BAND_BINS = (1, 2, 4, 8, 16, 32, 64, 128)
CANDIDATES = 12
VERIFIED_SAMPLES = SAMPLE_RATE
PROBE_SAMPLES = 10 * SAMPLE_RATE  # Any repeat of twice this length holds a whole probe.
BLOCK = SAMPLE_RATE // 4
SAME = 0.98  # the correlation of a block with a copy of itself. The pocket's takes of one bar come to about 0.9.
MAX_GAP_BLOCKS = 12  # A stinger over a repeat does not end it.
REACH_SAMPLES = 120 * SAMPLE_RATE  # how far a repeat is followed each way


class Match(NamedTuple):
  """Where a probe starts in the longer sound, and how well it correlates there."""

  sample: int
  correlation: float


def to_mono(pcm: NDArray[np.float32]) -> Mono:
  return np.asarray(np.rint(pcm.mean(axis=1).clip(-1, 1) * 32767), np.int16)


def slopes(sound: Mono) -> Doubles:
  """The first difference, in which the bass no longer drowns the rest."""
  return np.diff(sound.astype(np.float64), prepend=sound[:1])


class Searchable:
  """A long sound, prepared for searches."""

  def __init__(self, sound: Mono):
    self.sound = sound
    self._levels = np.concatenate([_levels(sound[at : at + 6000 * HOP]) for at in range(0, len(sound), 6000 * HOP)])
    self._size = 1 << len(self._levels).bit_length()
    self._spectrum = np.fft.rfft(self._levels.T, self._size)
    self._sums = np.cumsum(np.insert(self._levels, 0, 0, axis=0), axis=0)
    self._squares = np.cumsum(np.insert(np.square(self._levels).sum(axis=1), 0, 0))

  def find(self, probe: Mono, before: int | None = None) -> list[Match]:
    """The likeliest places, the best first. With `before`, only those that start before that sample."""
    levels = _levels(probe)
    hops = len(levels)
    fits = np.fft.irfft((self._spectrum * np.fft.rfft((levels - levels.mean(axis=0)).T, self._size).conj()).sum(axis=0))
    spread = self._squares[hops:] - self._squares[:-hops] - np.square(self._sums[hops:] - self._sums[:-hops]).sum(axis=1) / hops
    fits = (fits[: len(spread)] / np.sqrt(np.maximum(spread, 1e-3)))[: None if before is None else max(0, before // HOP)]
    peaks = np.flatnonzero((fits >= np.roll(fits, 1)) & (fits >= np.roll(fits, -1)))
    matches = [self._refined(probe, HOP * int(hop)) for hop in peaks[np.argsort(-fits[peaks])[:CANDIDATES]]]
    return sorted(matches, key=lambda match: -match.correlation)

  def _refined(self, probe: Mono, near: int) -> Match:
    skipped = len(probe) - VERIFIED_SAMPLES  # Its start may lie under a stinger.
    start = max(0, near + skipped - 2 * HOP)
    wanted, around = slopes(probe[skipped:]), slopes(self.sound[start : start + VERIFIED_SAMPLES + 4 * HOP])
    products = np.fft.irfft(np.fft.rfft(around, 1 << 16) * np.fft.rfft(wanted, 1 << 16).conj())
    lag = int(np.argmax(products[: max(1, len(around) - len(wanted) + 1)]))
    norms = np.linalg.norm(wanted) * np.linalg.norm(around[lag : lag + len(wanted)])
    return Match(start + lag - skipped, float(products[lag] / (norms + 1e-9)))


def takeover_sample(output: Mono, source: Mono) -> int:
  """The sample from which `output` is best explained as `source` at some gain. The two are aligned, and agree at their end."""
  heard, wanted = slopes(output), slopes(source)
  last = slice(-VERIFIED_SAMPLES, None)
  wanted *= heard[last] @ wanted[last] / (wanted[last] @ wanted[last] + 1e-9)
  explained = np.square(heard) - np.square(heard - wanted)
  return len(heard) - 1 - int(np.argmax(np.cumsum(explained[::-1])))


def longest_repeat(sound: Mono) -> tuple[float, float]:
  """The length in seconds of the longest stretch that has come before, and when it starts. Under 20 s, one may be missed."""
  searchable = Searchable(sound)
  longest = 0.0, 0.0
  for at in range(PROBE_SAMPLES, len(sound) - PROBE_SAMPLES + 1, PROBE_SAMPLES):
    for match in searchable.find(sound[at : at + PROBE_SAMPLES], before=at - SAMPLE_RATE)[:4]:
      near = _same_blocks(sound, at, at + PROBE_SAMPLES, at - match.sample)
      if match.sample >= 0 and near.mean() > 0.5:
        longest = max(longest, _repeat_around(sound, at, at - match.sample))
  return longest


def _repeat_around(sound: Mono, at: int, lag: int) -> tuple[float, float]:
  start = max(lag, at - REACH_SAMPLES)
  same = np.flatnonzero(_same_blocks(sound, start, min(len(sound), at + REACH_SAMPLES), lag))
  runs = np.split(same, 1 + np.flatnonzero(np.diff(same) > MAX_GAP_BLOCKS))
  spans = [((run[-1] + 1 - run[0]) * BLOCK / SAMPLE_RATE, (start + run[0] * BLOCK) / SAMPLE_RATE) for run in runs if len(run)]
  length_s, start_s = max(spans, default=(0.0, 0.0))
  return float(length_s), float(start_s)


def _same_blocks(sound: Mono, start: int, stop: int, lag: int) -> NDArray[np.bool_]:
  """For each block, whether it is a copy of the one that came `lag` samples earlier."""
  start = max(start, lag)
  stop -= (stop - start) % BLOCK
  now, then = (slopes(sound[start - back : stop - back]).reshape(-1, BLOCK) for back in (0, lag))
  return np.asarray(np.einsum("bs,bs->b", now, then) > SAME * np.linalg.norm(now, axis=1) * np.linalg.norm(then, axis=1))


def _levels(sound: Mono) -> Doubles:
  """[hops, bands], in decibels."""
  hops = sound[: len(sound) // HOP * HOP].reshape(-1, HOP).astype(np.float32)
  power = np.add.reduceat(np.square(np.abs(np.fft.rfft(hops))), BAND_BINS, axis=1)
  return np.asarray(10 * np.log10(power + 1e4), np.float64)
