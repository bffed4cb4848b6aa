"""Chooses which banked music comes next. Everything here is pure: time comes in as a sample of the timeline.

Music is *fresh* if it has not been heard for an hour. Fresh music plays in the order in which it was composed, which needs no
join, from a random place. When none is left, what was heard longest ago is *replayed*, in stretches of under 30 s and through
joins that have not been used, so that no half-minute comes twice.
"""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ace_tiny.units import SAMPLE_RATE
from composer.bank.clip import PRE_ROLL_SAMPLES, Clip

FRESH_AFTER = 3600 * SAMPLE_RATE
MIN_RUN = 6 * SAMPLE_RATE  # Less is not worth a join.
REPLAY_RANGE = (12 * SAMPLE_RATE, 24 * SAMPLE_RATE)
TOUCH = 2 * PRE_ROLL_SAMPLES  # A bar that has sounded for less has not been heard.
MAX_SPANS = 2048  # hours of them
SHORTLIST = 12  # the clips whose bars are weighed

# The costs of an entry. A harmony that has nothing in common with the one that it follows costs 1.
SKIPPED_COST = 0.02  # for each second of fresh music that it passes over
TEMPO_COST = 10.0  # for an octave
NO_BEAT_COST = 0.3
USED_JOIN_COST = 10.0
RECENT_COST = 1.0  # for a bar that has only just been heard
CHANCE_COST = 0.1


class Span(NamedTuple):
  """The samples of a clip from `start` to `stop`, which sound from `at_sample` on the timeline."""

  clip: Clip
  start: int
  stop: int
  at_sample: int

  @property
  def end_sample(self) -> int:
    return self.at_sample + self.stop - self.start


def cut(spans: Sequence[Span], at_sample: int) -> list[Span]:
  """The spans that remain when the timeline is replaced from a sample on."""
  kept = [span for span in spans[-MAX_SPANS:] if span.at_sample < at_sample]
  if kept and kept[-1].end_sample > at_sample:
    kept[-1] = kept[-1]._replace(stop=kept[-1].start + at_sample - kept[-1].at_sample)
  return kept


def continues(earlier: Span, later: Span) -> bool:
  """Whether one runs into the other with no join."""
  whole = earlier.stop == earlier.clip.samples and later.start == 0 and earlier.end_sample == later.at_sample
  return whole and earlier.clip.before == later.clip.after


class Selection:
  """The choice of what to play from `at_sample` on, after the spans that are on the timeline."""

  def __init__(self, spans: Sequence[Span], at_sample: int, rng: random.Random):
    self._spans = cut(spans, at_sample)
    self.at_sample = at_sample
    self._rng = rng
    self._by_clip: dict[str, list[Span]] = defaultdict(list)
    for span in self._spans:
      self._by_clip[span.clip.id].append(span)
    self.last = self._spans[-1] if self._spans and self._spans[-1].end_sample == at_sample else None

  def successor(self, clips: Sequence[Clip]) -> Span | None:
    """The fresh start of a clip that was composed to follow the last one, if that has played to its end."""
    for clip in clips:
      follows = self.last and continues(self.last, Span(clip, 0, 0, self.at_sample))
      if follows and (stop := self._fresh_stops(clip)[0]) >= min(MIN_RUN, clip.samples):
        return Span(clip, 0, stop, self.at_sample)
    return None

  def unbroken(self) -> list[Span]:
    """The spans that have played since the last join, the latest first."""
    run = [self.last] if self.last else []
    for span in reversed(self._spans[:-1]) if run else ():
      if not continues(span, run[-1]):
        break
      run.append(span)
    return run

  def has_fresh(self, clip: Clip) -> bool:
    return any(self._fresh_entries(clip))

  def entry(self, clips: Sequence[Clip], preferred: Collection[str] = ()) -> Span | None:
    """The best bar to join, from just before it. Fresh clips whose ids are `preferred` come first."""
    shuffled = self._rng.sample(clips, len(clips))
    for group in ([clip for clip in shuffled if clip.id in preferred], sorted(shuffled, key=self._heard_long_ago)):
      shortlist = itertools.islice(filter(self.has_fresh, group), SHORTLIST)
      if entries := [entry for clip in shortlist for entry in self._fresh_entries(clip)]:
        return self._best(entries, clips)

    by_age = sorted(shuffled, key=lambda clip: max(self._heard_at(clip)))
    older = by_age[: max(SHORTLIST, len(by_age) // 2)]
    shortlist = itertools.islice(self._rng.sample(older, len(older)), SHORTLIST)
    entries = [entry for clip in shortlist for entry in self._replay_entries(clip)]
    return self._best(entries, clips) if entries else None

  def _heard_long_ago(self, clip: Clip) -> int:
    """In which ten minutes a clip that is fresh again was last heard. Any other comes before those."""
    last = max(self._heard_at(clip)) if clip.id in self._by_clip else -math.inf
    return int(last) // (FRESH_AFTER // 6) if 0 <= last < self.at_sample - FRESH_AFTER else -1

  def _heard_at(self, clip: Clip) -> list[float]:
    """When each bar was last heard."""
    heard = [-math.inf] * len(clip.bars)
    for span in self._by_clip.get(clip.id, ()):
      first = max(0, bisect.bisect_right(clip.bars, span.start + TOUCH) - 1)
      for bar in range(first, bisect.bisect_left(clip.bars, span.stop - TOUCH)):
        heard[bar] = span.end_sample
    return heard

  def _fresh_stops(self, clip: Clip) -> list[int]:
    """For each bar, the sample up to which the clip is fresh from there."""
    stop, stops = clip.samples, []
    for bar, heard_at in zip(reversed(clip.bars), reversed(self._heard_at(clip)), strict=True):
      stop = bar if heard_at > self.at_sample - FRESH_AFTER else stop
      stops.append(stop)
    return stops[::-1]

  def _fresh_entries(self, clip: Clip) -> Iterator[tuple[Clip, int, int, float]]:
    """Each is a clip, the bar at which to enter, the sample at which to stop, and a cost."""
    stops = self._fresh_stops(clip)
    for bar, stop in enumerate(stops):
      if stop - clip.bars[bar] >= MIN_RUN:
        yield clip, bar, stop, SKIPPED_COST * (clip.bars[bar] - clip.bars[stops.index(stop)]) / SAMPLE_RATE

  def _replay_entries(self, clip: Clip) -> Iterator[tuple[Clip, int, int, float]]:
    used = {
      later.start + PRE_ROLL_SAMPLES
      for earlier, later in itertools.pairwise(self._spans)
      if later.clip.id == clip.id and self._leaves_as(earlier)
    }
    heard = self._heard_at(clip)
    length = self._rng.randint(*REPLAY_RANGE)
    for bar, start in enumerate(clip.bars):
      if bar == 0 or clip.samples - start >= MIN_RUN:
        stop = max((end for end in clip.bars[bar + 2 :: 2] if end - start <= length), default=clip.samples)
        goes_straight_on = self.last and self.last.clip.id == clip.id and abs(self.last.stop - start) < TOUCH
        recency = REPLAY_RANGE[1] / (REPLAY_RANGE[1] + self.at_sample - heard[bar])
        yield clip, bar, stop, USED_JOIN_COST * bool(start in used or goes_straight_on) + RECENT_COST * recency

  def _leaves_as(self, span: Span) -> bool:
    """Whether an earlier span ended where the last one does."""
    return self.last is not None and span.clip.id == self.last.clip.id and abs(span.stop - self.last.stop) < TOUCH

  def _best(self, entries: list[tuple[Clip, int, int, float]], clips: Sequence[Clip]) -> Span:
    last = self.last if self.last and any(clip.id == self.last.clip.id for clip in clips) else None

    def cost(entry: tuple[Clip, int, int, float]) -> float:
      clip, bar, _, own_cost = entry
      misfit = join_cost(last.clip, bisect.bisect_left(last.clip.bars, last.stop - TOUCH), clip, bar) if last else 0.0
      return own_cost + misfit + NO_BEAT_COST * (not clip.grid.sure) + CHANCE_COST * self._rng.random()

    clip, bar, stop, _ = min(entries, key=cost)
    return Span(clip, clip.bars[bar] - PRE_ROLL_SAMPLES, stop, self.at_sample)


def join_cost(leaving: Clip, exit_bar: int, coming: Clip, entry_bar: int) -> float:
  """How badly one bar stands in for another: the harmony should agree on both sides of the join, and so should the tempo."""
  sides = (0, 1) if exit_bar < len(leaving.bars) and entry_bar < len(coming.bars) else (0,)
  agreement = [leaving.harmony_before(exit_bar + side) @ coming.harmony_before(entry_bar + side) for side in sides]
  octaves = math.log2(leaving.grid.beat_s / coming.grid.beat_s) if leaving.grid.sure and coming.grid.sure else 0.0
  return 1 - float(sum(agreement)) / len(sides) + TEMPO_COST * abs(octaves - round(octaves))
