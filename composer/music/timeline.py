"""The beat and the key along the timeline, a section at a time.

The back end's state along the timeline, one row a frame, from which any continuation takes its prefix.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from ace_tiny.units import Floats


class Timeline:
  def __init__(self, state_width: int):
    self._first_frame = 0
    self._rows: Floats = np.zeros((0, state_width), np.float32)

  @property
  def end_frame(self) -> int:
    return self._first_frame + len(self._rows)

  def before(self, frame: int, frames: int) -> Floats:
    assert self._first_frame <= frame - frames and frame <= self.end_frame
    return self._rows[frame - frames - self._first_frame : frame - self._first_frame]

  def splice(self, frame: int, rows: Floats) -> None:
    assert self._first_frame <= frame <= self.end_frame
    self._rows = np.concatenate([self._rows[: frame - self._first_frame], rows])

  def forget_before(self, frame: int) -> None:
    if frame > self._first_frame:
      self._rows, self._first_frame = self._rows[frame - self._first_frame :], frame


FREE_BEAT_S, FREE_BAR_S = 0.5, 2.0  # what spaces a phrase's notes when there is no beat to follow
KEPT_S = 20.0  # behind the listener, for the longest loop


class SectionBeats(NamedTuple):
  start_s: float
  grid: BeatGrid
  key: Key


@dataclass(frozen=True)
class BeatMap:
  """Times are on the timeline plus `offset_s`. Where the beat is unsure, any time is on it."""

  stretches: tuple[SectionBeats, ...] = ()
  offset_s: float = 0.0

  def spliced(self, start_s: float, grid: BeatGrid, key: Key, head_s: float) -> Self:
    kept = [stretch for stretch in self.stretches if stretch.start_s < start_s]
    while len(kept) > 1 and kept[1].start_s < head_s - KEPT_S:
      del kept[0]
    return replace(self, stretches=(*kept, SectionBeats(start_s, grid, key)))

  def at(self, t_s: float) -> SectionBeats:
    begun = [stretch for stretch in self.stretches if stretch.start_s <= t_s - self.offset_s + 1e-9]
    return begun[-1] if begun else SectionBeats(0.0, BeatGrid(), Key())

  def sure(self, t_s: float) -> bool:
    return self.at(t_s).grid.sure

  def beat_s(self, t_s: float) -> float:
    return self.at(t_s).grid.beat_s if self.sure(t_s) else FREE_BEAT_S

  def next_beat(self, t_s: float) -> float:
    """At or after `t_s`."""
    return self._next(t_s, bar=False)

  def next_bar(self, t_s: float) -> float:
    return self._next(t_s, bar=True)

  def beat_after(self, beat_s: float) -> float:
    return self.next_beat(beat_s + self.beat_s(beat_s) / 2) if self.sure(beat_s) else self.next_beat(beat_s + FREE_BEAT_S)

  def bar_after(self, bar_s: float) -> float:
    return self.next_bar(bar_s + (self.at(bar_s).grid.bar_s / 2 if self.sure(bar_s) else FREE_BAR_S))

  def between(self, start_s: float, stop_s: float) -> tuple[list[float], list[float]]:
    """The sure beats, and those of them that begin a bar."""
    beats_s, t_s = [], self.next_beat(start_s)
    while t_s < stop_s and self.sure(t_s):
      beats_s.append(t_s)
      t_s = self.beat_after(t_s)
    return beats_s, [t_s for t_s in beats_s if self.next_bar(t_s) - t_s < 0.01]

  def _next(self, t_s: float, bar: bool) -> float:
    if not (here := self.at(t_s)).grid.sure:
      return t_s
    next_s = self.offset_s + (here.grid.next_bar if bar else here.grid.next_beat)(t_s - self.offset_s)
    if (there := self.at(next_s)) is here or not there.grid.sure:
      return next_s
    return self._next(self.offset_s + there.start_s, bar)  # Past a join, the next section's own beats count.
