"""Reshapes PCM: resampling, remixing of channels, and the excerpt that a timbre is taken from.

Channels are in WAV's order: left, right, centre, LFE, then the rest.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from ace_tiny.units import SAMPLE_RATE, Floats

# For each channel count whose order differs, the WAV channel that Vorbis and Opus put in each place.
OGG_ORDER = {3: [0, 2, 1], 5: [0, 2, 1, 3, 4], 6: [0, 2, 1, 4, 5, 3], 7: [0, 2, 1, 5, 6, 4, 3], 8: [0, 2, 1, 6, 7, 4, 5, 3]}

EXCERPT_PART_S = 10


def resampled(blocks: Iterable[Floats], from_rate: int, to_rate: int, channels: int) -> Iterator[Floats]:
  """Yields the stream at another sample rate and channel count."""
  mixed = (block if block.shape[1] == channels else block @ _mix_matrix(block.shape[1], channels) for block in blocks)
  if from_rate == to_rate:
    yield from mixed
    return
  resampler = soxr.ResampleStream(from_rate, to_rate, channels)
  yield from map(resampler.resample_chunk, mixed)
  yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)


def in_blocks(pieces: Iterable[Floats], samples: int) -> Iterator[Floats]:
  """The same stream in blocks of one length, but for the last."""
  waiting, count = [], 0
  for piece in pieces:
    waiting.append(piece)
    if (count := count + len(piece)) >= samples:
      *whole, rest = np.split(np.concatenate(waiting), range(samples, count + 1, samples))
      yield from whole
      waiting, count = [rest], len(rest)
  if count:
    yield np.concatenate(waiting)


def _mix_matrix(sources: int, channels: int) -> Floats:
  """[sources, channels]. The front pair keeps its sides, and every other channel goes to both."""
  mix = np.full((sources, 2), math.sqrt(0.5), np.float32)
  if sources > 1:
    mix[:2] = np.eye(2)
  mix /= mix[:, 0].sum()
  return mix.mean(axis=1, keepdims=True) if channels == 1 else np.pad(mix, ((0, 0), (0, channels - 2)))


def timbre_excerpt(sound: Floats, rate: int = SAMPLE_RATE) -> Floats:
  """30 s: the middle 10 s of each third of the clip, which is repeated if it is short. An excerpt is its own excerpt."""
  part = EXCERPT_PART_S * rate
  thirds = np.array_split(np.tile(sound, (math.ceil(3 * part / len(sound)), 1)), 3)
  return np.concatenate([third[(len(third) - part) // 2 :][:part] for third in thirds])
