"""The grid of a piece of music, on its own or as the continuation of another."""

import numpy as np

from ace_tiny.analysis.bars import bar_length, first_downbeat
from ace_tiny.analysis.grid import SURE, Grid
from ace_tiny.analysis.onsets import TICK_RATE, onsets
from ace_tiny.analysis.phase import beat_places
from ace_tiny.analysis.pitches import chroma
from ace_tiny.analysis.steadiness import steadiness
from ace_tiny.analysis.tempo import Doubles, Repetition, beat_ticks
from ace_tiny.units import SAMPLE_RATE, Floats

SHORTEST_S = 1.0
ALONE_S = 6.0  # Less than this can only confirm the beat of the music before.
ATTACK_S = 0.015  # A note is heard, and marked by other trackers, a little after its first sample.
JOIN_S = 0.04  # The beats on each side of a join agree if they are this near.
ACCENT_S = 0.06
WEAKER_ACCENT = 0.8  # An accent under this share of another is plainly the weaker.
OFF_BEAT_BEATS = 0.2
OVERRULE = 0.9  # the bar confidence that breaks the count carried over a join


def track_beats(
  pcm: Floats, *, start_s: float = 0.0, bpm: float | None = None, beats_per_bar: int | None = None, previous: Grid | None = None
) -> Grid:
  """`pcm` has any number of channels, and begins at `start_s` on the timeline of `previous` and of the result.

  `bpm` and `previous` settle what the sound leaves open. Where it clearly says otherwise, the sound wins.
  """
  length_s = len(pcm) / SAMPLE_RATE
  if length_s < SHORTEST_S or not (rises := onsets(pcm)).std() > 1e-6:
    return Grid()
  before = previous if previous and previous.sure else None
  repetition = Repetition(rises)
  hint_bpm = before.bpm if before else bpm
  period = before.beat_s * TICK_RATE if before and length_s < ALONE_S else beat_ticks(repetition, hint_bpm)
  places = beat_places(rises, period, None)
  accent = _accent(pcm, places)
  if before:
    # Of two pulses half a beat apart, the one that is struck harder is the beat: a break keeps the drums' beat, and drums
    # that enter correct an off-beat intro.
    off_beat = before.accent > 0 and _is_off_beat(before, start_s + places / TICK_RATE + ATTACK_S)
    if off_beat and accent < WEAKER_ACCENT * before.accent:
      places, accent = (places[1:] + places[:-1]) / 2, before.accent
    elif not (off_beat and before.accent < WEAKER_ACCENT * accent):
      places = beat_places(rises, period, (before.next_beat(start_s) - start_s - ATTACK_S) * TICK_RATE)
  confidence = steadiness(rises, places, period)

  times_s = places / TICK_RATE + ATTACK_S
  inside = (times_s >= 0) & (times_s < length_s)
  places, beats_s = places[inside], start_s + times_s[inside]
  if len(places) < 2:
    return Grid()
  period = _mean_step(places) if length_s >= ALONE_S else period
  if before and not _continues(before, beats_s):
    before = None
  if not before and length_s < ALONE_S:
    confidence = min(confidence, 0.9 * SURE * length_s / ALONE_S)

  beats_per_bar = beats_per_bar or (before.beats_per_bar if before else bar_length(repetition, period))
  first, bar_confidence = first_downbeat(rises, chroma(pcm), places, beats_per_bar)
  if before and before.beats_per_bar == beats_per_bar:
    counted = (before.first_downbeat - round(before.position(beats_s[0]))) % beats_per_bar
    if counted == first:
      bar_confidence = max(bar_confidence, before.bar_confidence)
    elif bar_confidence < OVERRULE:
      first, bar_confidence = counted, max(0.0, before.bar_confidence - bar_confidence)
  return Grid(
    bpm=round(60 * TICK_RATE / period, 3),
    beats_s=tuple(beats_s.round(4).tolist()),
    confidence=round(confidence, 3),
    beats_per_bar=beats_per_bar,
    first_downbeat=first,
    bar_confidence=round(min(bar_confidence, confidence), 3),
    accent=round(accent, 5),
  )


def _accent(pcm: Floats, places: Doubles) -> float:
  starts = np.rint(places * SAMPLE_RATE / TICK_RATE).astype(int)
  attacks = pcm.take(starts[:, None] + np.arange(round(ACCENT_S * SAMPLE_RATE)), axis=0, mode="clip")
  return float(np.median(attacks.reshape(len(starts), -1).std(axis=1)))


def _is_off_beat(before: Grid, beats_s: Doubles) -> bool:
  """Whether the first beats fall midway between those of the music before."""
  return all(abs(before.position(t_s) % 1 - 0.5) < OFF_BEAT_BEATS for t_s in beats_s[2:5])


def _mean_step(places: Doubles) -> float:
  """But for jumps."""
  steps = np.diff(places)
  usual = np.sort(steps)[len(steps) // 2]
  return float(steps[np.abs(steps / usual - 1) < 0.03].mean())


def _continues(before: Grid, beats_s: Doubles) -> bool:
  first = round(before.position(beats_s[0]))
  return all(abs(before.time_at(first + index) - t_s) < JOIN_S for index, t_s in enumerate(beats_s[:4]))
