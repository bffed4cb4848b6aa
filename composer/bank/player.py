"""Plays from the bank: turns each choice of `selection.py` into a passage, with all that the timeline and the renderer need."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.bank.clip import FADE_SAMPLES, FREE_FADE_SAMPLES, PRE_ROLL_SAMPLES, Clip, Sound, shifted
from composer.bank.selection import TOUCH, Selection, Span, cut
from composer.bank.store import Bank
from composer.music.score import MusicTarget
from composer.music.targets import without_drive
from composer.music.timeline import BeatMap

__all__ = ["FOLLOW_BEFORE_S", "PRE_ROLL_SAMPLES", "BankPlayer", "Passage"]

FOLLOW_BEFORE_S = 6.0  # With this much queued, a bar of the slowest music is still to begin.
CHANGE_FADE_SAMPLES = 4 * FADE_SAMPLES  # at most, since a change must be heard at once even in music with no beat
TURN_SAMPLES = 80 * SAMPLE_RATE  # After this long with no join, new music or a drive's next role takes its turn.


@dataclass(frozen=True, kw_only=True)
class Passage:
  """Banked music in its place on the timeline."""

  span: Span
  pcm: Floats
  fade_samples: int  # at its start, which cross-fade with what is queued there
  at_frame: int
  rows: Floats  # from `at_frame` to the back end's lag past the PCM, as a section's are
  lead: Floats  # the clip's own rows before `at_frame`
  shift_samples: int  # Frame f sounds this much after f times the length of a frame, since beats are joined to the sample.
  grid: BeatGrid

  @property
  def at_sample(self) -> int:
    return self.span.at_sample

  @property
  def end_sample(self) -> int:
    return self.span.end_sample

  @property
  def gain_db(self) -> float:
    return self.span.clip.gain_db

  @property
  def role(self) -> str:
    return self.span.clip.role

  @property
  def key(self) -> Key:
    return self.span.clip.key


class BankPlayer:
  """Offers passages, and remembers which have been played. An offer changes nothing until `on_passage`."""

  def __init__(self, bank: Bank, seed: int):
    self._bank = bank
    self._rng = random.Random(seed)
    self._spans: list[Span] = []

  def enter(self, target: MusicTarget, beat_sample: int) -> Passage | None:
    """A passage of the target's music that has a downbeat at `beat_sample`, or at the very start of an empty timeline."""
    selection = Selection(self._spans, max(0, beat_sample - PRE_ROLL_SAMPLES), self._rng)
    return self._passage(
      lambda: selection.entry(self._bank.clips(target), self._bank.added), selection.at_sample + CHANGE_FADE_SAMPLES
    )

  def follow(self, target: MusicTarget, beats: BeatMap, earliest_sample: int, end_sample: int) -> Passage | None:
    """A passage to come after the music that is queued until `end_sample`. It begins no sooner than `earliest_sample`."""
    at_end = Selection(self._spans, end_sample, self._rng)
    at_bar = Selection(self._spans, _last_join(at_end.last, beats, earliest_sample, end_sample), self._rng)

    def choose() -> Span | None:
      clips = self._bank.clips(target) or self._bank.clips(without_drive(target))
      run = at_end.unbroken()
      waiting = {clip.id for clip in clips if clip.id in self._bank.added and at_bar.has_fresh(clip)}
      if target.arrangement and len(roles := {span.clip.role for span in run}) == 1:
        waiting = waiting or {clip.id for clip in clips if clip.role not in roles and at_bar.has_fresh(clip)}
      successor = at_end.successor(clips)
      turn_is_over = waiting and end_sample - run[-1].at_sample >= TURN_SAMPLES if run else True
      return successor if successor and (successor.clip.id in waiting or not turn_is_over) else at_bar.entry(clips, waiting)

    return self._passage(choose, end_sample)

  def on_passage(self, passage: Passage) -> None:
    """Note that the renderer has taken a passage."""
    self._spans = [*cut(self._spans, passage.at_sample), passage.span]

  def on_section(self, at_sample: int, end_sample: int, clip: Clip | None) -> None:
    """Note that the renderer has taken a new section, whose end is in the bank if there is a `clip`."""
    self._spans = cut(self._spans, at_sample) + ([Span(clip, 0, clip.samples, end_sample - clip.samples)] if clip else [])

  def _passage(self, choose: Callable[[], Span | None], fade_until: int) -> Passage | None:
    while span := choose():
      if sound := self._bank.read(span.clip):  # A damaged clip is not listed again.
        return _placed(span, sound, fade_until)
    return None


def _last_join(last: Span | None, beats: BeatMap, earliest_sample: int, end_sample: int) -> int:
  """Where to leave the queued music: just before its last downbeat, or else its last beat, or else as late as a fade allows."""
  if last:
    joins = (last.at_sample + bar - last.start - PRE_ROLL_SAMPLES for bar in last.clip.bars if bar > last.start + TOUCH)
    if in_reach := [sample for sample in joins if earliest_sample <= sample <= end_sample - last.clip.fade_samples]:
      return in_reach[-1]
  end_s = (end_sample + PRE_ROLL_SAMPLES - FADE_SAMPLES) / SAMPLE_RATE
  start_s = (earliest_sample + PRE_ROLL_SAMPLES) / SAMPLE_RATE
  beats_s, bars_s = beats.between(max(start_s, end_s - FOLLOW_BEFORE_S), end_s)
  if places_s := bars_s or beats_s:
    return round(places_s[-1] * SAMPLE_RATE) - PRE_ROLL_SAMPLES
  return min(max(earliest_sample, end_sample - FREE_FADE_SAMPLES), end_sample)


def _placed(span: Span, sound: Sound, fade_until: int) -> Passage:
  clip = span.clip
  geometry = clip.geometry
  frame_samples = geometry.frame_samples
  joined = span.start > 0 or span.at_sample < fade_until
  start = span.start if span.at_sample else span.start // frame_samples * frame_samples
  frames = min(clip.frames, math.ceil((span.stop + clip.fade_samples) / frame_samples))  # with room for the join out of it
  span = span._replace(start=start, stop=frames * frame_samples)

  origin = span.at_sample - start  # where the clip's first sample would be
  origin_frame = round(origin / frame_samples)
  first_frame = max(start // frame_samples, -origin_frame)
  return Passage(
    span=span,
    pcm=sound.pcm[start : span.stop],
    fade_samples=min(clip.fade_samples, max(FADE_SAMPLES, fade_until - span.at_sample)) if joined else 0,
    at_frame=origin_frame + first_frame,
    rows=sound.rows[first_frame : frames + geometry.lag_frames],
    lead=sound.rows_before(first_frame, geometry.prefix_frames),
    shift_samples=origin - origin_frame * frame_samples,
    grid=shifted(clip.grid, origin / SAMPLE_RATE),
  )
