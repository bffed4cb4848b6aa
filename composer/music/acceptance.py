"""Decides whether a composed section is played: which checks apply to it, and the gain and loop that it is spliced with."""

from dataclasses import dataclass, field

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE
from composer.music import policy, section_checks
from composer.music.drift import DriftDetector
from composer.music.requests import PendingRequest
from composer.music.roles import CLOSING, OUTRO
from composer.music.score import MusicTarget
from composer.music.section_checks import FLOOR_LUFS, CheckedSection, SectionRejected
from composer.music.timeline import BeatMap
from composer.protocol.renderer import Splice
from composer.protocol.worker import Section

LOOP_S = 8.0
COLLAPSE_DB = 25.0  # A section this far under the last one counts as silent.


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
  _drift: DriftDetector = field(default_factory=DriftDetector)
  _last_target: MusicTarget | None = None
  _last_gain_db: float = 0.0

  def check(self, pending: PendingRequest, section: Section, state: policy.PolicyInput, *, stopping: bool) -> CheckedSection:
    """Return the part of the section that is fit to play, or raise SectionRejected."""
    geometry = state.geometry
    checked = section_checks.measured(section, pending.request, geometry)
    given_samples = pending.plan.prefix_frames * geometry.frame_samples if pending.request.opening else 0
    if pending.request.opening and not given_samples:
      checked = section_checks.without_leading_silence(checked, geometry)

    needed_samples = None
    if state.finish_s is not None and not stopping:
      needed_samples = round(state.finish_s * SAMPLE_RATE) - pending.at_frame * geometry.frame_samples
    may_dip = state.rejections > 0  # If it comes again, it may well be how this music goes.
    may_be_softer = may_dip or pending.plan.final or pending.target.arrangement == CLOSING
    previous = self._drift.last if self._last_target == pending.target and not may_be_softer else None
    floor_lufs = max(FLOOR_LUFS, previous.loudness_lufs - COLLAPSE_DB) if previous else FLOOR_LUFS
    checked = section_checks.checked(
      checked, geometry, given_samples=given_samples, needed_samples=needed_samples, floor_lufs=floor_lufs, may_dip=may_dip
    )
    if previous:
      section_checks.require_unfaded_start(checked, previous)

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
    checked = section_checks.analysed(checked, pending.request.prompt, at_s, beats.at(at_s - 1e-3).grid)
    gain_db = self._drift_for(pending.target).gain_db(checked.powers, pending.role)
    if self._last_target and (checked.final or pending.target.arrangement == CLOSING):
      gain_db = min(gain_db, self._last_gain_db)  # An outro is meant to be softer.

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
    self._last_gain_db = offer.splice.gain_db
    reason = None if offer.checked.final else self._drift.update(offer.checked.powers, offer.pending.role)
    self.reanchor = reason is not None
    return reason

  def _drift_for(self, target: MusicTarget) -> DriftDetector:
    """A new caption is judged afresh."""
    return self._drift if self._last_target and self._last_target.prompt == target.prompt else DriftDetector()


def loop_samples(prompt: Prompt, grid: BeatGrid, end_s: float) -> int:
  """The length of a fallback loop: whole bars, about LOOP_S long, as heard before `end_s` or else at the requested tempo."""
  if grid.sure:
    beats = max(1, round(LOOP_S / grid.bar_s)) * grid.beats_per_bar
    return round((end_s - grid.time_at(grid.position(end_s) - beats)) * SAMPLE_RATE)
  if prompt.bpm is None:
    return round(LOOP_S * SAMPLE_RATE)
  bar_s = (section_checks.beats_per_bar(prompt) or 4) * 60 / prompt.bpm
  return round(max(1, round(LOOP_S / bar_s)) * bar_s * SAMPLE_RATE)
