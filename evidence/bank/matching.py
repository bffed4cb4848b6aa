"""Finds where a sound occurs in a longer one, to the sample and at any gain. It knows nothing of how the bank chooses.

Landmarks narrow the search to a few places, and the waveforms decide among them. All sound here is mono.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import SAMPLE_RATE
from composer.music.loudness import Doubles

Mono = NDArray[np.int16]

CHUNK_SAMPLES = 60 * SAMPLE_RATE
PEAK_BLOCK = SAMPLE_RATE // 100
SIGN_OFFSETS = np.arange(1, 25) ** 2
CANDIDATES = 4
VERIFIED_SAMPLES = SAMPLE_RATE
PROBE_SAMPLES = 10 * SAMPLE_RATE  # Any repeat of twice this length holds a whole probe.
BLOCK = SAMPLE_RATE // 4
SAME = 0.98  # the correlation of a block with a copy of itself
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
  """A long sound, indexed by its landmarks."""

  def __init__(self, sound: Mono):
    self.sound = sound
    parts = [(at, *_landmarks(sound[at : at + CHUNK_SAMPLES])) for at in range(0, len(sound), CHUNK_SAMPLES)]
    samples, hashes = np.concatenate([at + found for at, found, _ in parts]), np.concatenate([each for *_, each in parts])
    self._samples, self._hashes = samples[order := np.argsort(hashes)], hashes[order]

  def find(self, probe: Mono, before: int | None = None) -> list[Match]:
    """The places for which most landmarks vote, the best first. With `before`, only those that start before that sample."""
    samples, hashes = _landmarks(probe)
    firsts, lasts = (np.searchsorted(self._hashes, hashes, side) for side in ("left", "right"))
    votes = np.concatenate([[], *(self._samples[a:b] - at for at, a, b in zip(samples, firsts, lasts, strict=True))]).astype(int)
    last_start = min(len(self.sound) - len(probe), len(self.sound) if before is None else before)
    starts, counts = np.unique(votes[(votes >= 0) & (votes <= last_start)], return_counts=True)
    matches = [
      Match(int(at), _correlation(probe, self.sound[at : at + len(probe)])) for at in starts[np.argsort(-counts)[:CANDIDATES]]
    ]
    return sorted(matches, key=lambda match: -match.correlation)


def _landmarks(sound: Mono) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
  """The samples at which the slope is steepest, which are the same in any copy, and the signs of the slope after each."""
  slope = np.diff(sound.astype(np.int32))
  blocks = np.abs(slope[: len(slope) // PEAK_BLOCK * PEAK_BLOCK]).reshape(-1, PEAK_BLOCK)
  heights = blocks.max(axis=1)
  highest = (heights > np.roll(heights, 1)) & (heights >= np.roll(heights, -1))
  samples = np.flatnonzero(highest) * PEAK_BLOCK + blocks[highest].argmax(axis=1)
  return samples, (slope.take(samples[:, None] + SIGN_OFFSETS, mode="clip") > 0) @ (1 << np.arange(len(SIGN_OFFSETS)))


def _correlation(probe: Mono, source: Mono) -> float:
  """Over the last second, since the start of a probe may lie under a stinger."""
  heard, wanted = slopes(probe[-VERIFIED_SAMPLES:]), slopes(source[-VERIFIED_SAMPLES:])
  return float(heard @ wanted / (np.linalg.norm(heard) * np.linalg.norm(wanted) + 1e-9))


def takeover_sample(output: Mono, coming: Mono, leaving: Mono | None) -> int:
  """The sample from which `output` is better explained as `coming` than as `leaving`, each at some gain.

  All are aligned, and `output` agrees with `leaving` in its first second and with `coming` in its last. Without `leaving`, a note
  that the two share can put the answer 0.2 s early.
  """
  heard = slopes(output)

  def error(source: Mono, agreeing: slice) -> Doubles:
    wanted = slopes(source)
    gain = heard[agreeing] @ wanted[agreeing] / (wanted[agreeing] @ wanted[agreeing] + 1e-9)
    return np.asarray(np.square(heard - gain * wanted))

  before = np.square(heard) if leaving is None else error(leaving, slice(VERIFIED_SAMPLES))
  explained = before - error(coming, slice(-VERIFIED_SAMPLES, None))
  return len(heard) - 1 - int(np.argmax(np.cumsum(explained[::-1])))


def longest_repeat(sound: Mono) -> tuple[float, float]:
  """The length in seconds of the longest stretch that has come before, and when it starts. Under 20 s, one may be missed."""
  searchable = Searchable(sound)
  longest = 0.0, 0.0
  for at in range(PROBE_SAMPLES, len(sound) - PROBE_SAMPLES + 1, PROBE_SAMPLES):
    for match in searchable.find(sound[at : at + PROBE_SAMPLES], before=at - SAMPLE_RATE):
      near = _same_blocks(sound, at, at + PROBE_SAMPLES, at - match.sample)
      if near.mean() > 0.5:
        longest = max(longest, _repeat_around(sound, at, at - match.sample))
  return longest


def found_share(sound: Mono) -> float:
  """A control for `longest_repeat`: the share of stretches that the same search finds from a copy at another gain."""
  searchable = Searchable(sound)
  starts = np.linspace(0, len(sound) - PROBE_SAMPLES, 20).astype(int)
  copies = ((sound[at : at + PROBE_SAMPLES] * np.linspace(0.6, 0.8, PROBE_SAMPLES)).astype(np.int16) for at in starts)
  return float(
    np.mean([at in (match.sample for match in searchable.find(copy)) for at, copy in zip(starts, copies, strict=True)])
  )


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
