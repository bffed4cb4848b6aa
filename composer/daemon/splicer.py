"""Offers music to the renderer, and puts what it takes on the timeline and in the log.

Music comes as a section from the worker, as the preview of a revision, or as a passage from the bank.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from ace_tiny.audio.files import MAX_LEVEL
from ace_tiny.prompt import Prompt
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer import events
from composer.bank.player import Passage
from composer.music.acceptance import FLOOR_LUFS, SectionAcceptor, SpliceOffer, loop_samples
from composer.music.loudness import BandPowers
from composer.music.policy import MAX_CUT_LATE_S, PolicyInput
from composer.music.requests import PendingRequest
from composer.music.score import MusicTarget
from composer.music.timeline import Placement, SectionBeats, Timeline
from composer.protocol.renderer import Position, Splice, ToRenderer
from composer.protocol.worker import Geometry, Section, Timing

FADE_SAMPLES = SAMPLE_RATE * 30 // 1000


@dataclass(frozen=True)
class PassageOffer:
  """Banked music that the renderer has yet to take."""

  passage: Passage
  target: MusicTarget
  prompt: Prompt
  serial: int


@dataclass
class Splicer:
  """Keeps the daemon's timeline the same as the renderer's. There is at most one offer at a time."""

  log: events.EventLog
  to_renderer: Callable[[ToRenderer], None]
  fades_cuts: bool  # A cut fades in, so that it may come late, and may follow banked music at any frame.
  timeline: Timeline = field(default_factory=Timeline)
  acceptor: SectionAcceptor = field(default_factory=SectionAcceptor)
  offer: SpliceOffer | PassageOffer | None = None
  _revision: int = 0  # of the last splice

  def offer_section(self, pending: PendingRequest, section: Section, state: PolicyInput, *, stopping: bool) -> bool:
    """Check a section and offer it. Raise SectionRejected if it is unfit to play, and return False if it is too late."""
    geometry, plan = state.geometry, pending.plan
    arrived_s = self.log.clock()
    fades = self.fades_cuts and state.playing and plan.start_frame < self.timeline.end_frame
    allowed_s = plan.new_frames * geometry.frame_s / 2 if plan.revises else MAX_CUT_LATE_S
    if fades and state.committed_s > plan.start_frame * geometry.frame_s + allowed_s:
      return False

    checked = self.acceptor.check(pending, section, state, stopping=stopping)
    at_sample = pending.at_frame * geometry.frame_samples + pending.shift_samples
    self.offer = self.acceptor.offer(pending, checked, at_sample=at_sample, beats=self.timeline.beats, arrived_s=arrived_s)
    splice = self.offer.splice
    skipped = geometry.lag_frames * geometry.frame_samples if plan.revises else 0  # It begins where its preview does.
    fade_samples = FADE_SAMPLES if fades else 0
    self._send(
      msgspec.structs.replace(splice, at_sample=at_sample + skipped, pcm=splice.pcm[skipped:], fade_samples=fade_samples)
    )
    return True

  def offer_passage(self, offer: PassageOffer) -> None:
    passage = offer.passage
    self.offer = offer
    self._send(
      Splice(
        at_sample=passage.at_sample,
        pcm=passage.pcm,
        revision=0,
        gain_db=passage.gain_db,
        loop_samples=loop_samples(offer.prompt, passage.grid, passage.end_sample / SAMPLE_RATE),
        fade_samples=passage.fade_samples,
      )
    )

  def preview(self, pending: PendingRequest, pcm: Floats, geometry: Geometry) -> None:
    """Lay the start of a revision over its draft, which goes on after it if the rest fails. So it needs no answer."""
    shape = pending.request.preview_frames * geometry.frame_samples, CHANNELS
    if pcm.shape == shape and (np.abs(pcm) < MAX_LEVEL).all() and BandPowers.of(pcm).loudness_lufs > FLOOR_LUFS:
      self._send(
        Splice(
          at_sample=pending.plan.start_frame * geometry.frame_samples + pending.shift_samples,
          pcm=pcm,
          revision=0,
          gain_db=self.acceptor.last_gain_db,
          loop_samples=0,
          fade_samples=FADE_SAMPLES,
          keeps_rest=True,
        )
      )

  def answer(self, position: Position) -> tuple[SpliceOffer | PassageOffer, bool] | None:
    """The offer and whether it was taken, once the renderer has said."""
    offer = self.offer
    if not offer or self._revision not in (position.accepted_revision, position.refused_revision):
      return None
    self.offer = None
    taken = self._revision == position.accepted_revision
    if not taken:
      self.log.add(events.Late(offer.serial if isinstance(offer, PassageOffer) else offer.pending.request.serial))
    return offer, taken

  def keep_section(self, offer: SpliceOffer, head_s: float, frame_s: float) -> None:
    pending, checked = offer.pending, offer.checked
    beats = SectionBeats(offer.splice.at_sample / SAMPLE_RATE, checked.grid, checked.key)
    self.timeline.splice(Placement(pending.at_frame, pending.shift_samples), checked.section.state, beats, head_s)
    self.timeline.revisions += pending.plan.revises
    spliced = events.Spliced(
      serial=pending.request.serial,
      at_sample=offer.splice.at_sample,
      at_frame=pending.at_frame,
      samples=len(offer.splice.pcm),
      new_s=(self.timeline.end_frame - pending.plan.start_frame) * frame_s,
      gain_db=offer.splice.gain_db,
      trimmed=checked.trimmed,
      final=checked.final,
      caption=pending.target.prompt.caption,
      role=pending.role,
      state=pending.target.state,
      target=events.TargetRecord.of(pending.target),
      grid=checked.grid,
      key=checked.key,
    )
    self.log.add(spliced, checked.section)
    if reason := self.acceptor.accept(offer):
      self.log.add(events.Reanchored(reason))

  def keep_passage(self, offer: PassageOffer, head_s: float) -> None:
    passage = offer.passage
    beats = SectionBeats(passage.at_sample / SAMPLE_RATE, passage.grid, passage.key)
    self.timeline.splice(Placement(passage.at_frame, passage.shift_samples, passage.lead), passage.rows, beats, head_s)
    self.acceptor = SectionAcceptor(last_gain_db=passage.gain_db)  # The next section goes on from no section of this run.
    spliced = events.Spliced(
      serial=offer.serial,
      at_sample=passage.at_sample,
      at_frame=passage.at_frame,
      samples=len(passage.pcm),
      new_s=0.0,
      gain_db=passage.gain_db,
      trimmed=False,
      final=False,
      caption=offer.target.prompt.caption,
      role=passage.role,
      state=offer.target.state,
      target=events.TargetRecord.of(offer.target),
      grid=passage.grid,
      key=passage.key,
      banked=True,
      prompt=offer.prompt,
    )
    self.log.add(spliced, Section(serial=offer.serial, state=passage.rows, pcm=passage.pcm, timing=Timing(0.0)))

  def _send(self, splice: Splice) -> None:
    self._revision += 1
    self.to_renderer(msgspec.structs.replace(splice, revision=self._revision))
