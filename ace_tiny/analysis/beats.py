"""Beat tracking: the beats and bars of a piece of music, on its own or as the continuation of another.

`track_beats` finds the tempo, places beats of that length, rates how steady they are, and finds the downbeats. *Places* are the
times of beats in ticks.
"""

import numpy as np
from numpy.typing import NDArray

from ace_tiny.analysis.grid import MIN_CONFIDENCE, BeatGrid
from ace_tiny.analysis.key import CHROMA_RATE, Chroma, chroma
from ace_tiny.analysis.spectra import TICK_RATE, moving_mean, onsets, ramp
from ace_tiny.analysis.tempo import Autocorrelation, Doubles, beat_ticks
from ace_tiny.units import SAMPLE_RATE, Floats

REGISTER_WEIGHTS = np.array([0.8, 1.0, 0.5, 0.7, 0.7])
PICKUPS = {1 / 3: 0.4, 1 / 4: 0.2}  # Of two onsets this part of a beat apart, the second is more often the beat.
SLOW_TICKS, HALF_WEIGHT = 60, 0.6  # A beat this slow may be two of the music's, and then its middle is a beat too.
# Costs are in standard deviations of the onsets, of which a clear beat has about 3.
DRIFT_COST = 0.8  # for a tick squared
JUMP_COST = 20.0  # for an edit, or the join of two songs
HALF_JUMP_COST = 60.0  # more, since what looks like a jump of half a beat is nearly always syncopation
CARRY_SHARE = 0.65  # The beat of the music before is kept if it meets this share of the onsets that the best one does.
SMOOTH_BEATS = 4
KNEE = 2.0  # Louder onsets count for less: a beat is struck every time, and a syncopation hard but only now and then.

LAGS_BEATS = (1, 2, 3, 4, 6, 8)
TEMPO_REACH_BEATS = 16
LOCAL_REACH = 3 * TICK_RATE
CHANCE = 0.8  # Noise correlates by less than this over the root of its number of onsets.
# Each is where the confidence is 0 and where it is 1.
PULSE_RAMP = (0.03, 0.21)  # the correlation beyond chance. Steady music has 0.2 to 0.8, and rubato under 0.1.
COVER_RAMP = (0.65, 0.95)  # the share of the sound in which the pulse is heard
DEPTH_RAMP = (0.02, 0.05)  # the onsets' deviation. A held chord flickers very regularly, but by far less.

ACCENT_WEIGHTS = np.array([0.6, -0.2, 0.0, 0.2, -0.2])  # by register
BASS_CHANGE_WEIGHT = 0.3
BAR_MARGIN_RAMP = (0.5, 3.5)  # standard errors between the best choice and the next, for a confidence of 0 and of 1
THREE_MARGIN = 0.03

SHORTEST_S = 1.0
STANDALONE_S = 6.0  # Less than this can only confirm the beat of the music before.
ATTACK_S = 0.015  # A note is heard, and marked by other trackers, a little after its first sample.
JOIN_S = 0.04  # The beats on each side of a join agree if they are this near.
ACCENT_S = 0.06
WEAKER_ACCENT = 0.8  # An accent under this share of another is plainly the weaker.
OFF_BEAT_BEATS = 0.2
OVERRULE_CONFIDENCE = 0.9  # the bar confidence that breaks the count carried over a join


def track_beats(
  pcm: Floats,
  *,
  start_s: float = 0.0,
  bpm: float | None = None,
  beats_per_bar: int | None = None,
  previous: BeatGrid | None = None,
) -> BeatGrid:
  """Returns the beat grid of `pcm`, which is empty if it has no beat.

  `pcm` has any number of channels, and begins at `start_s` on the timeline of `previous` and of the result. `bpm` and
  `previous` decide what the sound leaves open. Where it clearly says otherwise, the sound wins.
  """
  length_s = len(pcm) / SAMPLE_RATE
  if length_s < SHORTEST_S or not (rises := onsets(pcm)).std() > 1e-6:
    return BeatGrid()

  before = previous if previous and previous.sure else None
  autocorrelation = Autocorrelation(rises)
  hint_bpm = before.bpm if before else bpm
  period = before.beat_s * TICK_RATE if before and length_s < STANDALONE_S else beat_ticks(autocorrelation, hint_bpm)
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
    return BeatGrid()
  period = _mean_step(places) if length_s >= STANDALONE_S else period
  if before and not _continues(before, beats_s):
    before = None
  if not before and length_s < STANDALONE_S:
    confidence = min(confidence, 0.9 * MIN_CONFIDENCE * length_s / STANDALONE_S)

  pitches = chroma(pcm)
  metre_is_open = not (beats_per_bar or (before and before.bar_confidence >= MIN_CONFIDENCE))
  beats_per_bar = beats_per_bar or (before.beats_per_bar if before else bar_length(autocorrelation, period))
  first, bar_confidence = first_downbeat(rises, pitches, places, beats_per_bar)
  if metre_is_open and beats_per_bar == 3 and bar_confidence < MIN_CONFIDENCE:
    # A figure in three over a beat in four repeats as a waltz does, but its harmony changes every four beats.
    in_four = first_downbeat(rises, pitches, places, 4)
    if in_four[1] > bar_confidence:
      beats_per_bar, (first, bar_confidence) = 4, in_four
  if before and before.beats_per_bar == beats_per_bar:
    counted = (before.first_downbeat - round(before.position(beats_s[0]))) % beats_per_bar
    if counted == first:
      bar_confidence = max(bar_confidence, before.bar_confidence)
    elif bar_confidence < OVERRULE_CONFIDENCE:
      first, bar_confidence = counted, max(0.0, before.bar_confidence - bar_confidence)
  return BeatGrid(
    bpm=round(60 * TICK_RATE / period, 3),
    beats_s=tuple(beats_s.round(4).tolist()),
    confidence=round(confidence, 3),
    beats_per_bar=beats_per_bar,
    first_downbeat=first,
    bar_confidence=round(min(bar_confidence, confidence), 3),
    accent=round(accent, 5),
  )


def beat_places(onsets: Floats, period: float, expected: float | None) -> Doubles:
  """Places beats of a known length, from just before the onsets to just after.

  The onsets are cut into rows of one beat each. A steady beat is then a straight line down the rows, and a drifting one a
  gentle curve, which the Viterbi algorithm follows. `expected` is where the music before would put any one of the beats.
  """
  strength = np.convolve(onsets @ REGISTER_WEIGHTS, [0.25, 0.5, 0.25], "same")
  strength = np.arcsinh(strength / (strength.std() + 1e-9) / KNEE)
  strength /= strength.std() + 1e-9

  def strength_at(ticks: Doubles) -> Doubles:
    return np.asarray(np.interp(ticks, np.arange(len(strength)), strength, left=0, right=0))

  def gain(ticks: Doubles) -> Doubles:
    return sum(
      (w * (strength_at(ticks - part * period) - strength_at(ticks + part * period)) for part, w in PICKUPS.items()),
      strength_at(ticks),
    )

  columns = round(period)
  ticks = (np.arange(-2, np.ceil(len(strength) / period) + 2)[:, None] + np.arange(columns) / columns) * period
  path, jumps = _best_path(gain(ticks) + HALF_WEIGHT * (period > SLOW_TICKS) * strength_at(ticks + period / 2))
  # A path that drifts off the side of the rows skips a beat, or takes one twice. Counting the beats mends both.
  places = ticks[np.arange(len(path)), path]
  counts = np.cumsum(np.rint(np.diff(places, prepend=places[0]) / period))
  places, jumps = np.interp(np.arange(counts[-1] + 1), counts, places), counts[jumps].astype(int)
  if expected is not None:
    shifts = _wrap_offsets(expected - places[2], period) + np.arange(-2, 3)
    gains = gain(places + shifts[:, None]).sum(axis=1)
    if abs(shifts[2]) > period / 8 and gains.max() > CARRY_SHARE * gain(places).sum():
      places += shifts[gains.argmax()]

  near = places[:, None] + np.arange(-2, 3)
  mass = np.maximum(strength_at(near), 0) ** 2 + 1e-3
  centres = (near * mass).sum(axis=1) / mass.sum(axis=1)
  weights = np.sqrt(mass.sum(axis=1))
  return np.concatenate([*map(_smoothed, np.split(centres, jumps), np.split(weights, jumps))])


def _wrap_offsets(offsets: Doubles, period: float) -> Doubles:
  return (offsets + period / 2) % period - period / 2


def _best_path(gains: Doubles) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
  """The Viterbi path: a column for each row, and the rows that are reached by a jump."""
  rows, columns = gains.shape
  at = np.arange(columns)
  moves = np.abs(_wrap_offsets(np.subtract.outer(at, at), columns))
  jump_costs = JUMP_COST + HALF_JUMP_COST * (moves > 0.45 * columns)
  costs = np.minimum(DRIFT_COST * moves**2, jump_costs)

  total, came_from = gains[0], np.zeros((rows, columns), np.intp)
  for row in range(1, rows):
    options = total - costs
    came_from[row] = options.argmax(axis=1)
    total = options[at, came_from[row]] + gains[row]

  path = np.full(rows, total.argmax())
  for row in range(rows - 1, 0, -1):
    path[row - 1] = came_from[row, path[row]]
  return path, 1 + np.flatnonzero((costs == jump_costs)[path[1:], path[:-1]])


def _smoothed(places: Doubles, weights: Doubles) -> Doubles:
  """Each beat on a line through its neighbours, of which the near and the strong count most."""
  if len(places) < 2:
    return places
  offsets = np.arange(-3 * SMOOTH_BEATS, 3 * SMOOTH_BEATS + 1)
  bell = np.exp(-0.5 * (offsets / SMOOTH_BEATS) ** 2)

  def sums(values: Doubles, power: int) -> Doubles:
    return np.correlate(np.pad(values, len(offsets) // 2), bell * offsets**power)

  s0, s1, s2 = (sums(weights, power) for power in range(3))
  return (s2 * sums(weights * places, 0) - s1 * sums(weights * places, 1)) / (s0 * s2 - s1**2)


def steadiness(onsets: Floats, places: Doubles, period: float) -> float:
  """The confidence in a beat: whether the onsets come again whole beats later, beyond chance, all through the sound.

  The beats were fitted to the onsets, so they would meet some even in noise. Only their slowly changing tempo is used here.
  """
  ticks, steps = np.arange(len(onsets)), np.diff(places)
  steps = np.where(np.abs(steps / period - 1) < 0.08, steps, period)  # A jump is no change of tempo.
  periods = np.interp(ticks, places[1:], moving_mean(steps, TEMPO_REACH_BEATS))
  power = np.einsum("tr,tr->t", onsets, onsets)

  shared, total = np.zeros_like(power), np.full_like(power, 1e-12)
  for beats in (sign * lag for lag in LAGS_BEATS for sign in (-1, 1)):
    other = np.rint(ticks + beats * periods).astype(int)
    inside = (other >= 0) & (other < len(ticks))
    shared += inside * np.einsum("tr,tr->t", onsets, onsets.take(other, axis=0, mode="clip"))
    total += inside * (power + power.take(other, mode="clip")) / 2

  pulse = shared.sum() / total.sum()
  count = power.sum() ** 2 / (power**2).sum()
  has_pulse = moving_mean(shared, LOCAL_REACH) > pulse / 4 * moving_mean(total, LOCAL_REACH)
  cover = np.average(has_pulse, weights=moving_mean(power, LOCAL_REACH))
  return min(ramp(pulse - CHANCE / np.sqrt(count), *PULSE_RAMP), ramp(cover, *COVER_RAMP), ramp(float(onsets.std()), *DEPTH_RAMP))


def bar_length(autocorrelation: Autocorrelation, period: float) -> int:
  """The number of beats in a bar: 3 or 4."""
  return 3 if autocorrelation.at((3, 6, 9), period) > autocorrelation.at((4, 8, 16), period) + THREE_MARGIN else 4


def first_downbeat(onsets: Floats, pitches: Chroma, places: Doubles, beats_per_bar: int) -> tuple[int, float]:
  """Returns the index in `places` of the first downbeat, and a confidence.

  Bars begin where the harmony changes and the bass strikes, and the snare does not.
  """
  if beats_per_bar < 2 or len(places) < 2 * beats_per_bar + 2:
    return 0, 0.0

  near = np.rint(places).astype(int)[:, None] + np.arange(-2, 3)
  accents = onsets.take(near, axis=0, mode="clip").max(axis=1)
  rows = np.rint(places * CHROMA_RATE / TICK_RATE).astype(int)
  harmony, bass = (_standardized(_chroma_changes(chroma, rows)) for chroma in (pitches.whole, pitches.bass))
  cues = harmony + BASS_CHANGE_WEIGHT * bass + _standardized(accents) @ ACCENT_WEIGHTS

  means = np.array([cues[first::beats_per_bar].mean() for first in range(beats_per_bar)])
  error = (cues - means[np.arange(len(cues)) % beats_per_bar]).std() * np.sqrt(2 * beats_per_bar / len(cues))
  second, best = np.sort(means)[-2:]
  return int(means.argmax()), ramp((best - second) / (error + 0.05), *BAR_MARGIN_RAMP)


def _chroma_changes(chroma: Floats, rows: Doubles) -> Doubles:
  """At each beat, the cosine distance between the two beats before it and the two after."""
  sums = np.cumsum(np.insert(chroma, 0, 0, axis=0), axis=0, dtype=np.float64).take(np.pad(rows, 2, "edge"), axis=0, mode="clip")
  before, after = sums[2:-2] - sums[:-4], sums[4:] - sums[2:-2]
  norms = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
  return np.asarray((norms - (before * after).sum(axis=1)) / (norms + 0.05 * norms.mean() + 1e-12))


def _standardized(values: Doubles) -> Doubles:
  return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 0.02))


def _accent(pcm: Floats, places: Doubles) -> float:
  """The median RMS level just after the beats."""
  starts = np.rint(places * SAMPLE_RATE / TICK_RATE).astype(int)
  attacks = pcm.take(starts[:, None] + np.arange(round(ACCENT_S * SAMPLE_RATE)), axis=0, mode="clip")
  return float(np.median(attacks.reshape(len(starts), -1).std(axis=1)))


def _is_off_beat(before: BeatGrid, beats_s: Doubles) -> bool:
  """Whether the first beats fall midway between those of the music before."""
  return all(abs(before.position(t_s) % 1 - 0.5) < OFF_BEAT_BEATS for t_s in beats_s[2:5])


def _mean_step(places: Doubles) -> float:
  """The mean length of a beat, jumps apart."""
  steps = np.diff(places)
  usual = np.sort(steps)[len(steps) // 2]
  return float(steps[np.abs(steps / usual - 1) < 0.03].mean())


def _continues(before: BeatGrid, beats_s: Doubles) -> bool:
  """Whether the first beats fall on the grid of the music before."""
  first = round(before.position(beats_s[0]))
  return all(abs(before.time_at(first + index) - t_s) < JOIN_S for index, t_s in enumerate(beats_s[:4]))
