"""Checks a run's level, tempo, key, beat, spectrum and repetition. Joins are judged against the rest of the piece."""

import itertools
from collections import Counter
from collections.abc import Callable, Container

import numpy as np

from ace_tiny.analysis.beats import beat_places, steadiness
from ace_tiny.analysis.grid import MIN_CONFIDENCE
from ace_tiny.analysis.key import CHROMA_RATE
from ace_tiny.analysis.spectra import TICK_RATE
from ace_tiny.analysis.tempo import Autocorrelation, beat_ticks
from ace_tiny.units import SAMPLE_RATE
from composer.archive.reader import RunHistory
from composer.music.loudness import Doubles, lufs, moving_mean
from evidence.music.features import HOP_RATE, Features, Piece, PlayedSection, played_piece
from evidence.verdict import Verdict, at_most, not_run

DIP_DB, DIP_S = 15.0, 1.0
REST_S, REST_DB, REST_HOPS = 1.8, 6.0, 8  # A rest is part of the music if it is short, and is not faded into.
MIN_SECTION_S = 10.0  # for a tempo or a key
TEMPO_ERROR, MAX_SHARE = 0.03, 0.1
FAR_SEMITONES, KEY_MARGIN = (1, 2, 3, 4, 6, 8, 9, 10, 11), 0.2  # Music moves by a fifth within its key.
JOIN_S = 1.0  # A section first rewrites the end of the last one, so the change comes within this of its start.
PHASE_S, PHASE_FLOOR_MS = 4.0, 35.0
SPECTRUM_S, SPECTRUM_FLOOR_DB = 2.0, 3.0
LEVEL_S, LEVEL_FLOOR_DB = 3.0, 6.0
ELSEWHERE_STEP_S, MAX_ELSEWHERE = 0.7, 1000
REPEAT_S, REPEAT_SHARE, MIN_PEAKS = 8.0, 0.5, 8
MIN_LOOP_S = 1.0  # A held tone repeats itself sooner than this.
MIN_CHANGE_DB = 3.0


def dips(piece: Piece) -> Verdict:
  """Counts the times that the level falls far under its median."""
  if not (judged := piece.judged()).any():
    return not_run("the run is too short")
  power = piece.features.bands.sum(axis=1)
  median = np.median(lufs(moving_mean(power[judged], HOP_RATE)))
  low = judged & (lufs(power) < median - DIP_DB)
  at_s = [
    start / HOP_RATE
    for start, stop in np.flatnonzero(np.diff(low, prepend=False, append=False)).reshape(-1, 2).tolist()
    if stop - start >= (REST_S if lufs(power[start - REST_HOPS : start].mean()) > median - REST_DB else DIP_S) * HOP_RATE
  ]
  return at_most(0, len(at_s), f"times that it falls {DIP_DB:g} dB under the median, rests apart", at_s=at_s[:20])


def tempo(piece: Piece) -> Verdict:
  """Compares each section with the tempo asked for, or else the piece's usual one. Half and double count as the same."""
  steady = _steady_sections(piece)
  if len(steady) < 2:
    return not_run("fewer than two sections have a steady beat")

  def differ(bpm: float, other: float) -> bool:
    return bool(abs((np.log2(bpm / other) + 0.5) % 1 - 0.5) > np.log2(1 + TEMPO_ERROR))

  usual = min((bpm for _, bpm in steady[:50]), key=lambda bpm: sum(differ(bpm, other) for _, other in steady))
  share = np.mean([differ(bpm, section.bpm or usual) for section, bpm in steady])
  measure = f"the share of sections that are over {TEMPO_ERROR:.0%} off the tempo"
  return at_most(
    MAX_SHARE, float(share), measure, sections=len(steady), without_a_beat=len(_long_sections(piece)) - len(steady), bpm=usual
  )


def key(piece: Piece) -> Verdict:
  """A section has changed key if its pitches fit the last one's better when they are transposed."""
  profiles = [
    (section, piece.features.chroma[round(section.start_s * CHROMA_RATE) : round(stop_s * CHROMA_RATE)].sum(axis=0))
    for section, stop_s in _long_sections(piece)
  ]
  changed = []
  for (earlier, before), (later, after) in itertools.pairwise(each for each in profiles if each[1].std() > 0):
    if earlier.key in (None, later.key):
      fits = np.corrcoef(before, [np.roll(after, semitones) for semitones in (0, *FAR_SEMITONES)])[0, 1:]
      changed.append(fits[1:].max() > fits[0] + KEY_MARGIN)
  if not changed:
    return not_run("no two sections with pitches were asked for one key")
  return at_most(MAX_SHARE, float(np.mean(changed)), "the share of joins at which the key changes", joins=len(changed))


def beat(piece: Piece) -> Verdict:
  """Measures how far the phase of the beat jumps at the joins."""
  if not (steady := _steady_sections(piece)):
    return not_run("no section has a steady beat")

  def jump_ms(t_s: float) -> float:
    """The delay at which the onsets after, folded into one beat, best match those before."""
    beat_s = 60 / next((bpm for section, bpm in reversed(steady) if section.start_s < t_s), steady[0][1])
    speeds, folded = 2j * np.pi * np.arange(1, 5)[:, None] / beat_s, []
    for start_s in (t_s - PHASE_S, t_s + JOIN_S):
      ticks = round(start_s * TICK_RATE) + np.arange(round(PHASE_S * TICK_RATE))
      folded.append(np.exp(-speeds * ticks / TICK_RATE) @ piece.features.onsets[ticks])
    delays_s = beat_s * np.linspace(-0.5, 0.5, 101)
    matches = (folded[1] * folded[0].conj()).sum(axis=1) @ np.exp(speeds * delays_s)
    return 1000 * abs(float(delays_s[matches.real.argmax()]))

  return _at_joins(piece, jump_ms, PHASE_S, PHASE_FLOOR_MS, "ms by which the beat jumps")


def spectrum(piece: Piece) -> Verdict:
  """Measures how far the shape of the spectrum jumps at the joins."""

  def jump_db(t_s: float) -> float:
    return _distance_db(*_before_and_after(piece.features, t_s, SPECTRUM_S))

  return _at_joins(piece, jump_db, SPECTRUM_S, SPECTRUM_FLOOR_DB, "dB by which the spectrum jumps")


def level(piece: Piece) -> Verdict:
  """Measures how far the loudness steps at the joins."""

  def step_db(t_s: float) -> float:
    before, after = _before_and_after(piece.features, t_s, LEVEL_S)
    return abs(float(lufs(after.sum()) - lufs(before.sum())))

  return _at_joins(piece, step_db, LEVEL_S, LEVEL_FLOOR_DB, "dB by which the level steps", percentiles=(100, 100))


def repetition(piece: Piece) -> Verdict:
  """Counts the stretches whose waveform copies earlier sound."""
  judged = piece.judged()
  peaks = [(sample / SAMPLE_RATE, back) for sample, back in piece.features.peaks if judged[sample * HOP_RATE // SAMPLE_RATE]]
  if not peaks:
    return not_run("the run is too short")
  times_s, at_s = np.array([t_s for t_s, _ in peaks]), list[float]()
  for first, end in enumerate(np.searchsorted(times_s, times_s + REPEAT_S)):
    if peaks[first][1] and end - first >= MIN_PEAKS and (not at_s or times_s[first] > at_s[-1] + REPEAT_S):
      back, count = Counter(back for _, back in peaks[first:end]).most_common(1)[0]
      copied_s = [t_s for t_s, each in peaks[first:end] if each == back]
      if back >= MIN_LOOP_S * SAMPLE_RATE and count >= REPEAT_SHARE * (end - first) and copied_s[-1] - copied_s[0] > REPEAT_S - 1:
        at_s.append(round(float(times_s[first]), 2))
  return at_most(0, len(at_s), f"stretches of {REPEAT_S:g} s that copy earlier sound", at_s=at_s[:20])


def new_sound(piece: Piece) -> Verdict:
  """Whether a new caption changes the spectrum. It takes the second half of each section, as a model leaves its prefix slowly."""
  spectra = [(section, _mean_bands(piece.features, (section.start_s + stop_s) / 2, stop_s)) for section, stop_s in piece.spans()]
  changes_db = [
    _distance_db(a, b) for (earlier, a), (later, b) in itertools.pairwise(spectra) if earlier.caption != later.caption
  ]
  if not changes_db:
    return not_run("the caption never changed")
  measure = f"the share of new captions that moved the spectrum by less than {MIN_CHANGE_DB:g} dB"
  share = float(np.mean(np.array(changes_db) < MIN_CHANGE_DB))
  return at_most(0.25, share, measure, changes_db=np.round(changes_db[:20], 1).tolist())


CHECKS = (dips, tempo, key, beat, spectrum, level, repetition, new_sound)
FOR_ANY_SOUND = (dips, level, repetition)


def verdicts(run: RunHistory, features: Features, spoilt: Container[int] = ()) -> dict[str, Verdict]:
  """Runs every check. The sections with `spoilt` serial numbers were made to sound wrong, and are not judged."""
  piece, provenance = played_piece(run, features, spoilt), run.status.provenance

  def verdict(check: Callable[[Piece], Verdict]) -> Verdict:
    if provenance.get("backend") == "files":
      return not_run("recordings are played as they are")
    if provenance.get("untrained") and check not in FOR_ANY_SOUND:
      return not_run("untrained weights make no music")
    return check(piece) if piece.sections else not_run("the run is too short")

  return {check.__name__: verdict(check) for check in CHECKS}


def _long_sections(piece: Piece) -> list[tuple[PlayedSection, float]]:
  """The sections that are long enough to analyse, each up to the first loop or rest in it."""
  spans = [
    (section, min([stop_s, *(max(start_s, section.start_s) for start_s, end_s in piece.excused if end_s > section.start_s)]))
    for section, stop_s in piece.spans()
  ]
  return [(section, stop_s) for section, stop_s in spans if stop_s - section.start_s >= MIN_SECTION_S]


def _steady_sections(piece: Piece) -> list[tuple[PlayedSection, float]]:
  """The long sections that have a steady beat, each with its tempo."""
  tempos = [(section, _bpm(piece.features, section.start_s, stop_s)) for section, stop_s in _long_sections(piece)]
  return [(section, bpm) for section, bpm in tempos if bpm]


def _bpm(features: Features, start_s: float, stop_s: float) -> float | None:
  """The tempo, found with no hint of what was asked for. None where the beat is not steady."""
  rises = features.onsets[round(start_s * TICK_RATE) : round(stop_s * TICK_RATE)]
  if not rises.std() > 1e-6:
    return None
  period = beat_ticks(Autocorrelation(rises), None)
  return (
    round(60 * TICK_RATE / period, 2) if steadiness(rises, beat_places(rises, period, None), period) >= MIN_CONFIDENCE else None
  )


def _mean_bands(features: Features, start_s: float, stop_s: float) -> Doubles:
  first = min(round(start_s * HOP_RATE), len(features.bands) - 1)
  return np.asarray(features.bands[first : max(first + 1, round(stop_s * HOP_RATE))].mean(axis=0))


def _before_and_after(features: Features, t_s: float, reach_s: float) -> tuple[Doubles, Doubles]:
  return _mean_bands(features, t_s - reach_s, t_s), _mean_bands(features, t_s + JOIN_S, t_s + JOIN_S + reach_s)


def _distance_db(bands: Doubles, other: Doubles) -> float:
  """Between the shapes of two spectra. A band 35 dB under the whole is hardly heard, and counts for little."""
  a, b = (lufs(each / (each.sum() + 1e-20) + 3e-4) for each in (bands, other))
  return float(np.sqrt(np.mean(np.square(a - b))))


def _at_joins(
  piece: Piece, jump: Callable[[float], float], reach_s: float, floor: float, what: str, percentiles: tuple[int, int] = (75, 95)
) -> Verdict:
  """One percentile of the jumps at the joins may not pass another of those elsewhere. Under `floor`, any jump passes."""
  judged, starts_s = piece.judged(), np.array([section.start_s for section in piece.sections])

  def is_judged(t_s: float) -> bool:
    first, end = round((t_s - reach_s) * HOP_RATE), round((t_s + JOIN_S + reach_s) * HOP_RATE)
    return first >= 0 and end <= len(judged) and bool(judged[first:end].all())

  def is_continued(earlier: PlayedSection, later: PlayedSection) -> bool:
    return earlier.caption == later.caption and earlier.bpm in (None, later.bpm)

  joins = [jump(b.start_s) for a, b in itertools.pairwise(piece.sections) if is_continued(a, b) and is_judged(b.start_s)]
  times_s = np.arange(0, piece.features.seconds, max(ELSEWHERE_STEP_S, piece.features.seconds / MAX_ELSEWHERE))
  elsewhere = [jump(t_s) for t_s in times_s.tolist() if np.abs(starts_s - t_s).min() > reach_s + JOIN_S and is_judged(t_s)]
  if not (joins and elsewhere):
    return not_run("no join was played within one caption")
  limit = max(floor, float(np.percentile(elsewhere, percentiles[1])))
  value = float(np.percentile(joins, percentiles[0], method="lower"))
  return at_most(limit, value, f"{what} at the joins, against elsewhere", joins=len(joins), worst=round(max(joins), 2))
