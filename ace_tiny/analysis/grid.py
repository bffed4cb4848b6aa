"""The beat grid: where the beats and bars of some music fall."""

import bisect
import math
from typing import Annotated

import msgspec
from msgspec import Meta

MIN_CONFIDENCE = 0.5  # the confidence from which a grid or a key may be acted on
SLACK_BEATS = 1e-3  # A time that was rounded to a sample is still on its beat.


class BeatGrid(msgspec.Struct, frozen=True):
  """The tempo, beat times and bars that beat tracking has found.

  A *position* counts beats from the first. Past either end the grid runs on at its tempo. The methods need a tempo.
  """

  bpm: Annotated[float, Meta(ge=1, le=1000)] | None = None
  beats_s: tuple[Annotated[float, Meta(ge=-1e9, le=1e9)], ...] = ()
  confidence: float = 0.0
  beats_per_bar: Annotated[int, Meta(ge=1, le=64)] = 4
  first_downbeat: Annotated[int, Meta(ge=0, le=1 << 20)] = 0  # an index into beats_s
  bar_confidence: float = 0.0
  accent: float = 0.0  # the RMS level just after the beats, in the last music that struck them

  @property
  def sure(self) -> bool:
    return self.confidence >= MIN_CONFIDENCE

  @property
  def beat_s(self) -> float:
    if self.bpm is None:
      raise ValueError("This grid has no beats. Ask whether it is sure before timing anything by it.")
    return 60 / self.bpm

  @property
  def bar_s(self) -> float:
    return self.beats_per_bar * self.beat_s

  @property
  def downbeats_s(self) -> tuple[float, ...]:
    return self.beats_s[self.first_downbeat :: self.beats_per_bar]

  def position(self, t_s: float) -> float:
    """The position of a time."""
    beat_s, after = self.beat_s, bisect.bisect_right(self.beats_s, t_s)
    index = max(after - 1, 0)
    if 0 < after < len(self.beats_s):
      beat_s = self.beats_s[after] - self.beats_s[index]
    return index + (t_s - self.beats_s[index]) / beat_s

  def time_at(self, position: float) -> float:
    """The time of a position."""
    beat_s, last = self.beat_s, len(self.beats_s) - 1
    index = min(max(math.floor(position), 0), last)
    if 0 <= position < last:
      beat_s = self.beats_s[index + 1] - self.beats_s[index]
    return self.beats_s[index] + (position - index) * beat_s

  def next_beat(self, t_s: float, division: int = 1) -> float:
    """The first beat at or after `t_s`, or the first half-beat with a `division` of 2, and so on."""
    return self._next(t_s, 0, 1 / division)

  def next_bar(self, t_s: float) -> float:
    """The first downbeat at or after `t_s`."""
    return self._next(t_s, self.first_downbeat, self.beats_per_bar)

  def _next(self, t_s: float, origin: int, step: float) -> float:
    steps = math.ceil((self.position(t_s) - origin - SLACK_BEATS) / step)
    return max(t_s, self.time_at(origin + steps * step))
