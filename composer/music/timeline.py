"""The timeline of a run: the back end's state for each frame, and the beats and key of each section."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from ace_tiny.units import Floats

FREE_BEAT_S = 0.5  # These two space a phrase's notes when there is no beat to follow.
FREE_BAR_S = 2.0
KEPT_BEATS_S = 20.0  # behind the listener, for the longest loop


class SectionBeats(NamedTuple):
  """The beat grid and the key that hold from `start_s` until the next section."""

  start_s: float
  grid: BeatGrid
  key: Key


@dataclass(frozen=True)
class BeatMap:
  """Finds beats and bars across sections.

  Times are on the timeline plus `offset_s`. Where the beat is unsure, any time is on it.
  """

  sections: tuple[SectionBeats, ...] = ()
  offset_s: float = 0.0

  def spliced(self, start_s: float, grid: BeatGrid, key: Key, head_s: float) -> Self:
    """With a new section in place of all from `start_s` on, and without those that are far behind the play head."""
    kept = [section for section in self.sections if section.start_s < start_s]
    while len(kept) > 1 and kept[1].start_s < head_s - KEPT_BEATS_S:
      del kept[0]
    return replace(self, sections=(*kept, SectionBeats(start_s, grid, key)))

  def at(self, t_s: float) -> SectionBeats:
    begun = [section for section in self.sections if section.start_s <= t_s - self.offset_s + 1e-9]
    return begun[-1] if begun else SectionBeats(0.0, BeatGrid(), Key())

  def sure(self, t_s: float) -> bool:
    return self.at(t_s).grid.sure

  def beat_s(self, t_s: float) -> float:
    """The length of a beat at `t_s`."""
    return self.at(t_s).grid.beat_s if self.sure(t_s) else FREE_BEAT_S

  def next_beat(self, t_s: float) -> float:
    """The first beat at or after `t_s`."""
    return self._next(t_s, bar=False)

  def next_bar(self, t_s: float) -> float:
    """The first downbeat at or after `t_s`."""
    return self._next(t_s, bar=True)

  def beat_after(self, beat_s: float) -> float:
    return self.next_beat(beat_s + (self.beat_s(beat_s) / 2 if self.sure(beat_s) else FREE_BEAT_S))

  def bar_after(self, bar_s: float) -> float:
    return self.next_bar(bar_s + (self.at(bar_s).grid.bar_s / 2 if self.sure(bar_s) else FREE_BAR_S))

  def between(self, start_s: float, stop_s: float) -> tuple[list[float], list[float]]:
    """The sure beats, and those of them that begin a bar."""
    beats_s = []
    t_s = self.next_beat(start_s)
    while t_s < stop_s and self.sure(t_s):
      beats_s.append(t_s)
      t_s = self.beat_after(t_s)
    return beats_s, [t_s for t_s in beats_s if self.next_bar(t_s) - t_s < 0.01]

  def _next(self, t_s: float, bar: bool) -> float:
    here = self.at(t_s)
    if not here.grid.sure:
      return t_s
    find = here.grid.next_bar if bar else here.grid.next_beat
    next_s = self.offset_s + find(t_s - self.offset_s)
    there = self.at(next_s)
    if there is here or not there.grid.sure:
      return next_s
    return self._next(self.offset_s + there.start_s, bar)  # Past a join, the next section's own beats count.


class Placement(NamedTuple):
  """How a section lies on the timeline. Banked music is joined on a beat, to the sample, and has a past of its own."""

  frame: int
  shift_samples: int = 0  # how much later its frames sound than their numbers say
  lead: Floats | None = None  # the rows that it really goes on from


@dataclass
class Timeline:
  """Holds the back end's state, one row a frame, from which any continuation takes its prefix."""

  sections: int = 0  # how many have been spliced
  revisions: int = 0  # how many of those have only revised another
  beats: BeatMap = BeatMap()
  _first_frame: int = 0
  _rows: Floats = field(default_factory=lambda: np.zeros((0, 0), np.float32))
  _placements: list[Placement] = field(default_factory=list)

  @property
  def end_frame(self) -> int:
    return self._first_frame + len(self._rows)

  def before(self, frame: int, frames: int) -> Floats:
    """The last `frames` rows of the music that leads up to `frame`."""
    assert self._first_frame <= frame - frames and frame <= self.end_frame
    rows = self._rows[frame - frames - self._first_frame : frame - self._first_frame].copy()
    for start, _, lead in self._placements:
      if lead is not None and frame - frames < start < frame and (reach := min(len(lead), start - frame + frames)):
        rows[: start - frame][-reach:] = lead[-reach:]
    return rows

  def after(self, frame: int, frames: int) -> Floats:
    """The rows from `frame` on, up to `frames` of them."""
    return self._rows[frame - self._first_frame :][:frames]

  def shift_samples(self, frame: int) -> int:
    """That of the music which leads up to `frame`."""
    return next((each.shift_samples for each in reversed(self._placements) if each.frame < frame), 0)

  def splice(self, placement: Placement, rows: Floats, beats: SectionBeats, head_s: float) -> None:
    """Replace everything from the placement's frame on with a section."""
    frame = placement.frame
    assert self._first_frame <= frame <= self.end_frame
    kept = self._rows[: frame - self._first_frame]
    self._rows = np.concatenate([kept, rows]) if len(kept) else rows.copy()
    self._placements = [*(each for each in self._placements if each.frame < frame), placement]
    self.beats = self.beats.spliced(*beats, head_s)
    self.sections += 1

  def forget_before(self, frame: int) -> None:
    if frame > self._first_frame:
      self._rows = self._rows[frame - self._first_frame :]
      self._first_frame = frame
      while len(self._placements) > 1 and self._placements[1].frame <= frame:
        del self._placements[0]
