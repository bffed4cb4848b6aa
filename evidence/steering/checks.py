"""Finds in the sound where a style changes and how far a blend has come, and judges both. It trusts nothing that `play` logs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ace_tiny.analysis.spectra import TICK_RATE, magnitudes, mono
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.music.loudness import Doubles
from evidence.verdict import Verdict, at_most

FFT_SIZE = 2048
BAND_EDGES_HZ = np.concatenate([np.arange(40, 1400, 2 * SAMPLE_RATE / FFT_SIZE), np.geomspace(1400, 16_000, 60)])
LOUDNESS_EXPONENT = 0.3  # of a band's power, by Stevens' law
RIDGE = 0.01  # of the mean variance

BEFORE_S, AFTER_S = 2.0, 4.0  # around a command, where its change is looked for. Each style is learnt from the rest of its time.
MAX_MEDIAN_S = 0.5
MAX_LOCATING_ERROR_S = 0.1
PROMISE_S, PROMISE_SHARE = 1.0, 0.2

MIN_SEPARATION = 0.15  # between the ends of a sweep, as a share of their loudness
MAX_STEP_BACK, MAX_STEP, MAX_DEVIATION = 0.1, 0.35, 0.25  # as shares of the way from one end to the other

Span = tuple[float, float]  # in seconds of output

# T ticks, B bands


class Change(NamedTuple):
  """A place in the sound at which a command was sent, and the spans in which the styles before and after it play."""

  sent_s: float
  before: Span
  after: Span


def band_loudness(pcm: Floats) -> Doubles:
  """The loudness of each narrow band, as [ticks, bands]."""
  first_bins = np.round(BAND_EDGES_HZ * FFT_SIZE / SAMPLE_RATE).astype(int)
  batches = magnitudes(mono(pcm, 1), FFT_SIZE, SAMPLE_RATE // TICK_RATE)
  powers = np.concatenate([np.add.reduceat(np.square(batch), first_bins, axis=1)[:, :-1] for batch in batches])
  return np.asarray(powers.astype(np.float64) ** LOUDNESS_EXPONENT)


def changes_at(sent_s: Sequence[float], end_s: float) -> list[Change]:
  """The changes of a run in which each command brings a new style."""
  starts_s = [0.0, *(each + AFTER_S for each in sent_s)]
  spans = list(zip(starts_s, [*(each - BEFORE_S for each in sent_s), end_s], strict=True))
  return [Change(each, *pair) for each, pair in zip(sent_s, itertools.pairwise(spans), strict=True)]


def change_place_s(loudness_TB: Doubles, change: Change) -> float:
  """Where the new style takes over from the old."""
  around = change.sent_s - BEFORE_S, change.sent_s + AFTER_S
  return around[0] + _turning_point_s(*(_within(loudness_TB, span) for span in (change.before, change.after, around)))


def locating_error_s(loudness_TB: Doubles, change: Change) -> float:
  """How far off the search is at a known join, which is cut together from sound that it has not learnt from."""
  old_TB, new_TB = _within(loudness_TB, change.before), _within(loudness_TB, change.after)
  ticks = round(BEFORE_S * TICK_RATE)
  return abs(_turning_point_s(old_TB[:-ticks], new_TB[ticks:], np.concatenate([old_TB[-ticks:], new_TB[:ticks]])) - BEFORE_S)


def latency_verdicts(
  latencies_s: Sequence[float], promises_s: Sequence[float | None], errors_s: Sequence[float]
) -> dict[str, Verdict]:
  """Judge when each change was heard, against the target and against what its reply promised."""
  broken = sum(
    promise_s is None or abs(promise_s - heard_s) > max(PROMISE_S, PROMISE_SHARE * heard_s)
    for heard_s, promise_s in zip(latencies_s, promises_s, strict=True)
  )
  # A change that seems to come before its command was not found, and must not help the median.
  counted_s = [heard_s if heard_s > 0 else AFTER_S for heard_s in latencies_s]
  return {
    "latency": at_most(
      MAX_MEDIAN_S,
      float(np.median(counted_s)),
      "seconds from a command to its sound, at the median",
      each_s=_rounded(latencies_s),
    ),
    "heard_in_s": at_most(
      0,
      broken,
      f"replies that were off by over {PROMISE_S:g} s and {PROMISE_SHARE:.0%}",
      promised_s=[each and round(each, 3) for each in promises_s],
    ),
    "locating": at_most(
      MAX_LOCATING_ERROR_S,
      float(np.median(errors_s)),
      "seconds by which the search misses a known join",
      each_s=_rounded(errors_s),
    ),
  }


def sweep_verdicts(loudness_TB: Doubles, first: Span, last: Span, steps: Sequence[tuple[float, Span]]) -> dict[str, Verdict]:
  """Judge the spectrum of each weight's span by how far it lies along the line from the first style's to the last's."""

  def shape(span: Span) -> Doubles:
    mean_B = (_within(loudness_TB, span) ** (1 / LOUDNESS_EXPONENT)).mean(axis=0) ** LOUDNESS_EXPONENT
    return np.asarray(mean_B / np.linalg.norm(mean_B))

  start_B, way_B = shape(first), shape(last) - shape(first)
  separation = float(np.linalg.norm(way_B))
  if separation < MIN_SEPARATION:
    return {"ends": Verdict("failed", "the two styles sound alike", round(separation, 4), MIN_SEPARATION)}
  weights, shares = [weight for weight, _ in steps], [float((shape(span) - start_B) @ way_B) / separation**2 for _, span in steps]
  moves = np.diff([0, *shares, 1])
  return {
    "ends": Verdict(
      "passed", "how far apart the two styles sound, which must reach the limit", round(separation, 4), MIN_SEPARATION
    ),
    "step_back": at_most(MAX_STEP_BACK, max(0, -moves.min()), "the longest step back, as a share of the way"),
    "step": at_most(MAX_STEP, moves.max(), "the longest step forward, as a share of the way"),
    "deviation": at_most(
      MAX_DEVIATION,
      np.abs(np.subtract(shares, weights)).max(),
      "the most by which the share of the way differs from the weight",
      weights=_rounded(weights),
      shares=_rounded(shares),
    ),
  }


def _within(loudness_TB: Doubles, span: Span) -> Doubles:
  return loudness_TB[round(span[0] * TICK_RATE) : round(span[1] * TICK_RATE)]


def _turning_point_s(old_TB: Doubles, new_TB: Doubles, searched_TB: Doubles) -> float:
  """Fisher's linear discriminant scores each tick, and the best split has the old style's before it and the new one's after."""
  scatter_BB = np.cov(old_TB.T) + np.cov(new_TB.T)
  scatter_BB += RIDGE * scatter_BB.diagonal().mean() * np.eye(len(scatter_BB))
  old_B, new_B = old_TB.mean(axis=0), new_TB.mean(axis=0)
  scores_T = (searched_TB - (old_B + new_B) / 2) @ np.linalg.solve(scatter_BB, new_B - old_B)
  return int(np.cumsum([0, *scores_T]).argmin()) / TICK_RATE


def _rounded(values: Sequence[float]) -> list[float]:
  return [round(value, 3) for value in values]
