"""Checks a composed section for silence, fades and bad values, and makes the splice of one that is fit to play.

The model likes to end its song inside a window, and a faded prefix breeds more silence. The functions here find where that
starts, and trim the section there. `SectionAcceptor` chooses which of them apply.
"""

from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key, estimate_key
from ace_tiny.audio.files import MAX_LEVEL
from ace_tiny.prompt import Prompt
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from composer.music import policy
from composer.music.loudness import HOP_S, HOP_SAMPLES, BandPowers, Doubles, DriftDetector, lufs, moving_mean
from composer.music.requests import PendingRequest
from composer.music.roles import CLOSING, OUTRO
from composer.music.score import MusicTarget
from composer.music.targets import same_sound
from composer.music.timeline import BeatMap
from composer.protocol.renderer import Splice
from composer.protocol.worker import Compose, Geometry, Section

FLOOR_LUFS = -55.0
SILENT_BELOW_DB = 35.0  # under the loud parts of the same section
DIP_BELOW_DB = 15.0  # under its median
DIP_SMOOTHING_HOPS = 5
GAP_HOPS = round(1.8 / HOP_S)  # Rests of 1.6 s are part of the music, and gaps of 2 s are not.
LEADING_HOPS = round(0.5 / HOP_S)
TAIL_HOPS = round(1.0 / HOP_S)
LAST_HOPS = round(0.3 / HOP_S)
FADED_BELOW_DB = 12.0
FALLING_BELOW_DB = 10.0
FADE_STARTS_BELOW_DB = 4.0
FADED_START_DB = 10.0
START_HOPS = slice(25, 100)  # a section's first three new seconds
END_HOPS = slice(-50, None)  # and its last two
MIN_KEPT_SAMPLES = 5 * SAMPLE_RATE  # of new sound, for a trimmed section to be worth keeping

LOOP_S = 8.0
COLLAPSE_DB = 25.0  # A section this far under the last one counts as silent.


class SectionRejected(Exception):
  """A section is unfit to play. The message says why, as in "it is not finite"."""


@dataclass(frozen=True)
class CheckedSection:
  """A section as trimmed, with what has been measured of it."""

  section: Section
  powers: BandPowers
  final: bool  # It ends the piece.
  trimmed: bool = False
  grid: BeatGrid = field(default_factory=BeatGrid)
  key: Key = field(default_factory=Key)


def sounding_samples(powers: BandPowers, *, may_fade: bool = False, may_dip: bool = False, floor_lufs: float = FLOOR_LUFS) -> int:
  """How much comes before the first long silence or dip and, unless `may_fade`, before any fade at the end of that."""
  silent = _silent(powers.power, floor_lufs)
  if not (may_dip or may_fade):
    silent |= lufs(powers.power) < np.median(lufs(moving_mean(powers.power, DIP_SMOOTHING_HOPS))) - DIP_BELOW_DB
  gaps = np.flatnonzero(moving_mean(silent.astype(np.float64), GAP_HOPS) > 1 - 0.5 / GAP_HOPS)
  hops = int(gaps[0]) if len(gaps) else len(powers.power)
  below_db = FADE_STARTS_BELOW_DB if len(gaps) else FADED_BELOW_DB  # Any fall that leads into a gap is its fade.
  return HOP_SAMPLES * (hops if may_fade else _unfaded_hops(powers.power[:hops], below_db))


def leading_silence_samples(powers: BandPowers) -> int:
  """How much comes before the first sound. A breath is left alone, and so is a section with no sound."""
  hops = int(np.argmin(_silent(powers.power, FLOOR_LUFS)))
  return HOP_SAMPLES * (hops - 1) if hops > LEADING_HOPS else 0


def unfaded_samples(powers: BandPowers) -> int:
  """How much comes before the closing fade and silence. Silence further back does not matter."""
  sounding = np.flatnonzero(~_silent(powers.power, FLOOR_LUFS))
  return HOP_SAMPLES * _unfaded_hops(powers.power[: sounding[-1] + 1]) if len(sounding) else 0


def _silent(power: Doubles, floor_lufs: float) -> NDArray[np.bool_]:
  return np.asarray(lufs(power) < max(floor_lufs, np.percentile(lufs(power), 90) - SILENT_BELOW_DB))


def _unfaded_hops(power: Doubles, faded_below_db: float = FADED_BELOW_DB) -> int:
  if len(power) > TAIL_HOPS:
    levels = lufs(moving_mean(power, TAIL_HOPS))
    usual = np.percentile(levels, 75)
    # The second that follows has not been decoded. A fade that has only begun here would be deep by then.
    falling = levels[-1] < usual - FADE_STARTS_BELOW_DB and lufs(power[-LAST_HOPS:].mean()) < usual - FALLING_BELOW_DB
    if falling or levels[-1] < usual - faded_below_db:
      return int(np.flatnonzero(levels > usual - FADE_STARTS_BELOW_DB)[-1]) + TAIL_HOPS // 2
  return len(power)


def measured(section: Section, request: Compose, geometry: Geometry) -> CheckedSection:
  """Check a section's shape, and measure its band powers."""
  start, stop = request.span(geometry)
  shapes = (request.kept_frames - start, geometry.state_width), ((stop - start) * geometry.frame_samples, CHANNELS)
  if (section.state.shape, section.pcm.shape) != shapes:
    raise SectionRejected("it has the wrong length")
  with np.errstate(all="ignore"):
    return CheckedSection(section, BandPowers.of(section.pcm), request.final)


def require_unfaded_start(candidate: CheckedSection, last: BandPowers) -> None:
  """A fade can begin in a section's last second, which is decoded only with the next section. That one then carries it on."""
  before_lufs = min(last.loudness_lufs, BandPowers(last.bands[END_HOPS]).loudness_lufs)
  start = candidate.powers.bands[START_HOPS]
  if len(start) and BandPowers(start).loudness_lufs < before_lufs - FADED_START_DB:
    raise SectionRejected("it goes on from a fade")


def without_leading_silence(candidate: CheckedSection, geometry: Geometry) -> CheckedSection:
  """Trim the silence before an opening, which joins nothing and so may start anywhere."""
  frames = leading_silence_samples(candidate.powers) // geometry.frame_samples
  if not frames:
    return candidate
  samples = frames * geometry.frame_samples
  if len(candidate.section.pcm) - samples < MIN_KEPT_SAMPLES:
    raise SectionRejected("it is silent nearly to its end")
  section = msgspec.structs.replace(
    candidate.section, state=candidate.section.state[frames:], pcm=candidate.section.pcm[samples:]
  )
  return CheckedSection(section, BandPowers(candidate.powers.bands[samples // HOP_SAMPLES :]), candidate.final, trimmed=True)


def trimmed_to_sound(
  candidate: CheckedSection,
  geometry: Geometry,
  *,
  given_samples: int,
  needed_samples: int | None,
  floor_lufs: float,
  may_dip: bool,
) -> CheckedSection:
  """Cut a section off where it falls silent or fades.

  Its first `given_samples` are the user's own, and not judged. A final section may fade, and may end early unless
  `needed_samples` says how long it must last.
  """
  section = candidate.section
  if not (np.isfinite(section.state).all() and (np.abs(section.pcm) < MAX_LEVEL).all()):
    raise SectionRejected("it is not finite")

  given_hops = given_samples // HOP_SAMPLES
  new = BandPowers(candidate.powers.bands[given_hops:])
  sounding = sounding_samples(new, may_fade=candidate.final, may_dip=may_dip, floor_lufs=floor_lufs)
  too_short = candidate.final and len(section.pcm) < (needed_samples or 0)  # An opening has lost its leading silence.
  if sounding == len(new.bands) * HOP_SAMPLES and not too_short:
    return candidate

  final = candidate.final and (needed_samples is None or given_hops * HOP_SAMPLES + sounding >= needed_samples)
  if candidate.final and not final:
    sounding = sounding_samples(new, may_dip=may_dip, floor_lufs=floor_lufs)
  if sounding < (needed_samples - given_samples if final and needed_samples else MIN_KEPT_SAMPLES) or not sounding:
    raise SectionRejected("it is silent, or soon falls silent")

  frames = (given_hops * HOP_SAMPLES + sounding) // geometry.frame_samples
  samples = (frames - (0 if final else geometry.lag_frames)) * geometry.frame_samples
  section = msgspec.structs.replace(section, state=section.state[:frames], pcm=section.pcm[:samples])
  return CheckedSection(section, BandPowers(candidate.powers.bands[: samples // HOP_SAMPLES]), final, trimmed=True)


def analysed(candidate: CheckedSection, prompt: Prompt, start_s: float, previous: BeatGrid) -> CheckedSection:
  """Add the beat grid and the key. `previous` is the grid that the section goes on from."""
  grid = track_beats(
    candidate.section.pcm, start_s=start_s, bpm=prompt.bpm, beats_per_bar=beats_per_bar(prompt), previous=previous
  )
  return replace(candidate, grid=grid, key=estimate_key(candidate.section.pcm))


def beats_per_bar(prompt: Prompt) -> int | None:
  beats = (prompt.timesignature or "").partition("/")[0].strip()
  return int(beats) if beats in ("2", "3", "4", "5", "6", "7") else None


@dataclass(frozen=True)
class SpliceOffer:
  """A section that has passed its checks. The renderer may still refuse it, if the listener has passed its start."""

  pending: PendingRequest
  checked: CheckedSection
  splice: Splice
  arrived_s: float  # when it came from the worker


@dataclass
class SectionAcceptor:
  """Judges each section against the last one that was accepted."""

  reanchor: bool = False  # The music has drifted, so the next section should follow its caption more than its prefix.
  last_gain_db: float = 0.0
  _drift: DriftDetector = field(default_factory=DriftDetector)
  _last_target: MusicTarget | None = None

  def check(self, pending: PendingRequest, section: Section, state: policy.PolicyInput, *, stopping: bool) -> CheckedSection:
    """Return the part of the section that is fit to play, or raise SectionRejected."""
    geometry = state.geometry
    checked = measured(section, pending.request, geometry)
    given_samples = pending.plan.prefix_frames * geometry.frame_samples if pending.request.opening else 0
    if pending.request.opening and not given_samples:
      checked = without_leading_silence(checked, geometry)

    needed_samples = None
    if state.finish_s is not None and not stopping:
      needed_samples = round(state.finish_s * SAMPLE_RATE) - pending.at_frame * geometry.frame_samples
    may_dip = state.rejections > 0  # If it comes again, it may well be how this music goes.
    may_be_softer = may_dip or pending.plan.final or pending.target.arrangement == CLOSING
    previous = self._drift.last if self._last_target == pending.target and not may_be_softer else None
    floor_lufs = max(FLOOR_LUFS, previous.loudness_lufs - COLLAPSE_DB) if previous else FLOOR_LUFS
    checked = trimmed_to_sound(
      checked, geometry, given_samples=given_samples, needed_samples=needed_samples, floor_lufs=floor_lufs, may_dip=may_dip
    )
    if previous:
      require_unfaded_start(checked, previous)

    outro_ends_early = pending.role == OUTRO and pending.plan.final and not checked.final
    if outro_ends_early and not state.outro_failed and policy.may_start_again(state):
      raise SectionRejected("it ends too soon, and a second outro would have to follow")
    if checked.trimmed and not checked.final and policy.would_drain(state, pending.at_frame + len(checked.section.state)):
      raise SectionRejected("what is left of it would replace music that the buffer needs")
    return checked

  def offer(
    self, pending: PendingRequest, checked: CheckedSection, *, at_sample: int, beats: BeatMap, arrived_s: float
  ) -> SpliceOffer:
    """Find the section's beats, key and gain, and make its splice. `beats` are those of the timeline."""
    at_s = at_sample / SAMPLE_RATE
    if pending.plan.revises:  # It has the beats and chords of its draft.
      draft = beats.at(at_s + len(checked.section.pcm) / SAMPLE_RATE / 2)
      checked = replace(checked, grid=draft.grid, key=draft.key)
    else:
      checked = analysed(checked, pending.request.prompt, at_s, beats.at(at_s - 1e-3).grid)
    gain_db = self._drift_for(pending.target).gain_db(checked.powers, pending.role)
    if self._last_target and (checked.final or pending.target.arrangement == CLOSING):
      gain_db = min(gain_db, self.last_gain_db)  # An outro is meant to be softer.

    splice = Splice(
      at_sample=at_sample,
      pcm=checked.section.pcm,
      revision=pending.request.serial,
      gain_db=gain_db,
      loop_samples=loop_samples(pending.request.prompt, checked.grid, at_s + len(checked.section.pcm) / SAMPLE_RATE),
      final=checked.final,
    )
    return SpliceOffer(pending, checked, splice, arrived_s)

  def accept(self, offer: SpliceOffer) -> str | None:
    """Note that the renderer has taken the offer. Return the reason to re-anchor after it, if there is one."""
    self._drift = self._drift_for(offer.pending.target)
    self._last_target = offer.pending.target
    self.last_gain_db = offer.splice.gain_db
    reason = None if offer.checked.final else self._drift.update(offer.checked.powers, offer.pending.role)
    self.reanchor = reason is not None or offer.pending.plan.revises  # A whole prefix would reach back before the revision.
    return reason

  def _drift_for(self, target: MusicTarget) -> DriftDetector:
    """A new caption is judged afresh."""
    return self._drift if same_sound(self._last_target, target) else DriftDetector()


def loop_samples(prompt: Prompt, grid: BeatGrid, end_s: float) -> int:
  """The length of a fallback loop: whole bars, about LOOP_S long, as heard before `end_s` or else at the requested tempo."""
  if grid.sure:
    beats = max(1, round(LOOP_S / grid.bar_s)) * grid.beats_per_bar
    return round((end_s - grid.time_at(grid.position(end_s) - beats)) * SAMPLE_RATE)
  if prompt.bpm is None:
    return round(LOOP_S * SAMPLE_RATE)
  bar_s = (beats_per_bar(prompt) or 4) * 60 / prompt.bpm
  return round(max(1, round(LOOP_S / bar_s)) * bar_s * SAMPLE_RATE)
