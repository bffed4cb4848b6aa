"""Times the lyrics from the DiT's attention to them, by the official app's method, and writes them as LRC."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import Floats

SUPPRESSION = 2  # What is under this many times the median of its row, and then of its column, counts as nothing.
BOTH, NEXT_LYRIC, NEXT_TIME = range(3)  # the moves of a path

# S lyric tokens, T tokens of audio


def agreement(heads: Iterable[Floats]) -> Floats:
  """How well each lyric token goes with each moment, as z-scores [S, T], from the attention weights [S, T] of some heads."""
  total_ST, squares, count = np.zeros((), np.float64), 0.0, 0
  for weights_ST in heads:
    raised_ST = np.exp(weights_ST)  # The weights go through a softmax again, along each axis.
    x_ST = (raised_ST / raised_ST.sum(axis=1, keepdims=True)) * (raised_ST / raised_ST.sum(axis=0))
    for axis in (1, 0):
      x_ST = np.maximum(x_ST - SUPPRESSION * np.median(x_ST, axis=axis, keepdims=True), 0)
    x_ST = np.square(x_ST, dtype=np.float64)
    total_ST, squares, count = total_ST + x_ST, squares + float(np.vdot(x_ST, x_ST)), count + 1

  mean = total_ST.mean() / count
  deviation = np.sqrt(max(squares / (count * total_ST.size) - mean**2, 0))
  scores_ST: Floats = ((total_ST / count - mean) / (deviation + 1e-9)).astype(np.float32)
  return scores_ST


def first_moments(scores_ST: Floats) -> NDArray[np.int64]:
  """Where each lyric token begins on the best path through the scores, by dynamic time warping.

  Most scores are equal, so ties decide much of the path. Any tie goes to the move in time, as in the official code.
  """
  lyrics, moments = scores_ST.shape
  width = moments + 1
  gains = np.pad(scores_ST, ((1, 0), (1, 0))).ravel()
  costs = np.full(len(gains), np.inf, np.float32)
  costs[0] = 0
  moves = np.empty(len(gains), np.int8)

  for diagonal in range(2, lyrics + moments + 1):  # The cells of an antidiagonal depend only on the two before it.
    start, stop = diagonal + moments * max(1, diagonal - moments), diagonal + moments * min(lyrics, diagonal - 1) + 1
    both, lyric, time = (costs[start - back : stop - back : moments] for back in (width + 1, width, 1))
    move = np.where((both < lyric) & (both < time), BOTH, np.where((lyric < both) & (lyric < time), NEXT_LYRIC, NEXT_TIME))
    cells = slice(start, stop, moments)
    costs[cells], moves[cells] = np.choose(move, (both, lyric, time)) - gains[cells], move

  firsts = np.zeros(lyrics, np.int64)
  row, column = lyrics, moments
  while row and column:
    firsts[row - 1] = column - 1
    taken = int(moves[row * width + column])
    row, column = row - (taken != NEXT_TIME), column - (taken != NEXT_LYRIC)
  return firsts


def as_lrc(ids: Sequence[int], starts_s: Sequence[float], decode: Callable[[Sequence[int]], str]) -> str:
  """A line for each one of the lyrics, section tags included, at the time of its first token."""
  ends = [i + 1 for i, token in enumerate(ids) if "\n" in decode([token])]
  lines = []
  for first, end in zip([0, *ends], [*ends, len(ids)], strict=True):
    if text := decode(ids[first:end]).strip():
      minutes, seconds = divmod(round(round(starts_s[first], 3), 2), 60)
      lines.append(f"[{minutes:02.0f}:{seconds:05.2f}]{text}\n")
  return "".join(lines)
