"""Output levels: peak normalization, and a look-ahead true-peak limiter."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats

SILENT = 1e-6

CEILING_DB = -1.6  # A peak can hide between the interpolated points, and the promise is -1 dBTP.
OVERSAMPLING = 4
REACH_SAMPLES = 24  # of the interpolator, each way
CONVERTER_BAND = 0.95  # Converters and meters cut the top of the band, which moves the peaks of noisy sound.
ATTACK_SAMPLES = 192
STEPS_PER_DB = 48_000
RELEASE_STEPS = 40  # a sample, which is 40 dB a second
FIXED_POINT_ONE = 2.0**16

HOLD_SAMPLES = ATTACK_SAMPLES + 2 * REACH_SAMPLES  # The gain is flat over all the samples that make up a peak.
LATENCY_SAMPLES = ATTACK_SAMPLES - 1 + 2 * REACH_SAMPLES

Steps = NDArray[np.int64]

CEILING = 10 ** (CEILING_DB / 20)


def normalized(blocks: Iterable[Floats], clipped_per_million: int) -> Iterator[Floats]:
  """Turns a track up or down until only a few samples clip, which is acestep.cpp's loudness rule.

  It has to hold the whole track, but no copy of it.
  """
  seconds = [block[start : start + SAMPLE_RATE] for block in blocks for start in range(0, len(block), SAMPLE_RATE)]
  total = sum(second.size for second in seconds)
  count = total - int((total - 1) * (1 - clipped_per_million / 1e6))
  loudest = np.zeros(0, np.float32)
  for second in seconds:
    levels = np.concatenate([loudest, np.abs(second).ravel()])
    loudest = np.partition(levels, max(0, len(levels) - count))[-count:]

  full_scale = float(loudest.min())
  for second in seconds:
    yield np.clip(second / full_scale, -1, 1) if full_scale >= SILENT else second


def _interpolators(band: float) -> NDArray[np.float64]:
  offsets = np.arange(-REACH_SAMPLES, REACH_SAMPLES + 1) - np.arange(OVERSAMPLING)[:, None] / OVERSAMPLING
  return np.asarray(np.rint(FIXED_POINT_ONE * band * np.sinc(band * offsets) * np.kaiser(2 * REACH_SAMPLES + 1, 3.0)))


TAPS = np.vstack([_interpolators(1)[1:], _interpolators(CONVERTER_BAND)])  # The row left out gives the samples themselves.

# Two bounds on an interpolated point, each in units of the ceiling: by the largest sample, and by that and the largest step.
_GAINS = TAPS / (0.999 * CEILING * FIXED_POINT_ONE)  # The margin is for the samples' rounding.
MAX_GAIN, STEADY_GAIN = np.abs(_GAINS).sum(axis=1).max(), np.abs(_GAINS.sum(axis=1)).max()
_SIDES = np.stack([_GAINS[:, :REACH_SAMPLES], _GAINS[:, :REACH_SAMPLES:-1]])  # each from its far end to the middle
STEP_GAIN = np.abs(_SIDES.cumsum(axis=2)).sum(axis=(0, 2)).max()


class Limiter:
  """A look-ahead true-peak limiter. Sound that stays under the ceiling passes bit for bit.

  Attenuation is held in whole steps and the interpolator works on whole numbers, so every sum is exact and the result does not
  depend on how the stream is cut into blocks.

  `process` returns the stream LATENCY_SAMPLES short, in place in time, and `flush` returns the rest.
  """

  def __init__(self) -> None:
    self._pcm = np.zeros((LATENCY_SAMPLES, CHANNELS), np.float32)
    self._needed: Steps = np.zeros(HOLD_SAMPLES - 1, np.int64)
    self._released: Steps = np.zeros(ATTACK_SAMPLES, np.int64)
    self._lead_in = LATENCY_SAMPLES

  def process(self, pcm: Floats) -> Floats:
    if not (count := len(pcm)):
      return pcm
    stream = np.concatenate([self._pcm, pcm])
    needed = np.concatenate([self._needed, _needed_steps(stream[-count - 2 * REACH_SAMPLES :])])
    out = stream[:count]
    if needed.any() or self._released.any():
      out = out * self._gain(_sliding_max(needed, HOLD_SAMPLES))[:, None]

    self._pcm, self._needed = stream[count:], needed[count:]
    skipped = min(self._lead_in, count)
    self._lead_in -= skipped
    return out[skipped:]

  def flush(self) -> Floats:
    return self.process(np.zeros((LATENCY_SAMPLES, CHANNELS), np.float32))

  def _gain(self, held: Steps) -> Floats:
    # released[n] = max(held[n], released[n - 1] - RELEASE_STEPS), as a running maximum on a slope.
    slope = RELEASE_STEPS * np.arange(1, len(held) + 1)
    released = np.maximum(np.maximum.accumulate(held + slope), self._released[-1]) - slope
    history = np.concatenate([self._released, released])
    self._released = history[-ATTACK_SAMPLES:]
    sums = np.cumsum(history)
    mean_db = (sums[ATTACK_SAMPLES:] - sums[:-ATTACK_SAMPLES]) / (ATTACK_SAMPLES * STEPS_PER_DB)
    return np.asarray(10 ** (-mean_db / 20), np.float32)


def limited(blocks: Iterable[Floats]) -> Iterator[Floats]:
  """A whole stream through one limiter, with as many samples out as in."""
  limiter = Limiter()
  yield from map(limiter.process, blocks)
  yield limiter.flush()


def _needed_steps(pcm: Floats) -> Steps:
  """The attenuation that each sample calls for, but for REACH_SAMPLES at either end."""
  peak = np.zeros(len(pcm) - 2 * REACH_SAMPLES)
  level = np.abs(pcm).max()
  if level * MAX_GAIN < 1 or level * STEADY_GAIN + np.abs(np.diff(pcm, axis=0)).max() * STEP_GAIN < 1:
    return peak.astype(np.int64)
  for channel in np.rint(np.ascontiguousarray(pcm.T, np.float64) * FIXED_POINT_ONE):
    np.maximum(peak, np.abs(channel[REACH_SAMPLES:-REACH_SAMPLES]) * FIXED_POINT_ONE, out=peak)
    for taps in TAPS:
      np.maximum(peak, np.abs(np.correlate(channel, taps)), out=peak)
  over = np.maximum(peak / (CEILING * FIXED_POINT_ONE**2), 1.0)
  return np.asarray(np.ceil(20 * STEPS_PER_DB * np.log10(over)), np.int64)


def _sliding_max(values: Steps, width: int) -> Steps:
  covered = 1
  while covered < width:
    step = min(covered, width - covered)
    values, covered = np.maximum(values[step:], values[:-step]), covered + step
  return values
