"""The daemon's logic, with no sockets and no clock of its own: it is told what happened, and says what to send."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.errors import Failure
from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.daemon.run_config import RunConfig
from composer.music import policy, section_checks
from composer.music.drift import DriftDetector
from composer.music.roles import AUTO, CLOSING, OUTRO, PLAIN, arranged_role
from composer.music.score import MusicTarget
from composer.music.section_checks import FLOOR_LUFS
from composer.music.targets import TargetQueue, asked
from composer.music.timeline import BeatMap, Timeline
from composer.protocol.control import Coming, Stopping
from composer.protocol.renderer import Position, Release, Splice, Start, ToRenderer
from composer.protocol.worker import Compose, Ready, Section, Timing

RELEASE_S = 3.0
LOOP_S = 8.0
COLLAPSE_DB = 25.0  # A section this far under the last one counts as silent.
MOST_REJECTIONS = 5  # in a row, when there is no listener to keep trying for
NEW_PREDICTION_S = 1.0
SEEDS = 2**63


@dataclass(frozen=True)
class PendingRequest:
  plan: policy.WindowPlan
  request: Compose
  wish: MusicTarget
  role: str
  at_frame: int  # where on the timeline its result begins
  sent_s: float
  outage_s: float = 0.0  # from then until a new worker was ready for it


class Scheduler:
  def __init__(
    self, brief: RunConfig, log: events.EventLog, to_worker: Callable[[Compose], None], to_renderer: Callable[[ToRenderer], None]
  ):
    self._brief, self._log, self._to_worker, self._to_renderer = brief, log, to_worker, to_renderer
    self.wish = brief.score.opening
    self.job: PendingRequest | None = None  # in the worker's hands
    self.offer: tuple[PendingRequest, section_checks.CheckedSection, Splice] | None = (
      None  # in the renderer's hands; nothing is decided until it answers
    )
    self.ready: Ready | None = None
    self.playing = self.stopping = self.released = self.resting = False
    self.rejections = 0  # in a row
    self._wishes, self._reloading = TargetQueue(brief.score), False
    self._cancelled_s: float | None = None  # when a cut was first cancelled since the last result
    self._timeline, self._position, self._speed, self._drift = Timeline(0), Position(), policy.SpeedEstimate(), DriftDetector()
    self._prompts = brief.section_prompts()
    self._dry_at_s: float | None = None
    self._cuts = True
    self._granted: MusicTarget | None = None  # the wish of the timeline's last section
    self._pulse, self._on_bar = BeatMap(), False
    self._outro_until_frame = self._turns = 0  # The turns are those that the granted arrangement has had.
    self._serial = self._sections = 0
    self._gain_db = self._came_s = 0.0
    self._closed = self._reanchor = self._outro_failed = self._warned = False

  @property
  def played_s(self) -> float:
    return self._position.played / SAMPLE_RATE

  @property
  def pulse(self) -> BeatMap:
    """On the output's clock."""
    position = self._position
    return replace(self._pulse, offset_s=(position.played - position.head) / SAMPLE_RATE) if self.playing else BeatMap()

  def on_ready(self, ready: Ready) -> None:
    if self._brief.resumed:
      self._brief.resumed.require_same_model(ready)
    if self.ready is None:
      self._timeline, self._speed = Timeline(ready.geometry.state_width), policy.SpeedEstimate(prepare_s=ready.prepare_s)
      if ready.planned:
        self._prompts.fix(ready.planned.bpm, ready.planned.keyscale)
    self.ready = ready
    if self._reloading and (job := self.job):
      self.job = replace(job, outage_s=self._log.clock() - job.sent_s)
      if job.plan.start_frame < self._timeline.end_frame and not self.stopping:  # It is aimed again.
        self._speed = self._speed.delayed(self.job.outage_s)
        self._discard(job)
    self._reloading = False

  def on_lost(self) -> None:
    """Until the next `on_ready`, there is no telling when a section will come."""
    self._reloading = True

  def on_position(self, position: Position) -> None:
    self._position = position
    if self.offer and self.offer[2].revision in (position.accepted_revision, position.refused_revision):
      (job, fit, splice), self.offer = self.offer, None
      self._speed = self._speed.handed_over(self._log.clock() - self._came_s, splice.revision != position.accepted_revision)
      if splice.revision == position.accepted_revision:
        self._accept(job, fit, splice)
      else:
        self._log.add(events.Late(job.request.serial))
    if self.ready:
      self._wishes.play_until(position.committed / self.ready.geometry.frame_samples)
    if self.ready:
      geometry = self.ready.geometry
      committed_frame = min(position.committed // geometry.frame_samples, self._timeline.end_frame)
      self._timeline.forget_before(committed_frame - geometry.prefix_frames)

  def on_section(self, section: Section, modelled: Timing | None = None) -> None:
    """On the virtual clock, the policy learns from the `modelled` timing alone."""
    if not (job := self.job) or section.serial != job.request.serial:
      return
    timing, self._came_s = modelled or section.timing, self._log.clock()
    busy_s = self._came_s - job.sent_s
    self._speed = self._speed.after(job.plan, timing).delayed(busy_s - timing.prepare_s - timing.compose_s)
    self.job = self._cancelled_s = None
    self._log.add(
      events.Composed(
        serial=section.serial,
        timing=section.timing,
        busy_s=busy_s,
        peak_host_bytes=section.peak_host_bytes,
        device_bytes=section.device_bytes,
      )
    )
    try:
      self._offer(job, self._reviewed(job, section))
    except section_checks.SectionRejected as unfit:
      self.rejections += 1
      self._outro_failed |= job.plan.final and not job.request.opening
      self._log.add(events.Rejected(section.serial, str(unfit)))
      self._speed = self._speed if job.request.opening else self._speed.reviewed(lost_share=1.0)

  def require_hope(self) -> None:
    if self.rejections >= MOST_REJECTIONS:
      raise Failure(f"{MOST_REJECTIONS} sections in a row were unfit to play. Try another caption, or --precision fp32.")

  def act(self) -> None:
    """Call after anything has happened."""
    if not self.ready or self.offer or self.released:
      return
    if self.stopping:
      if self._outro_missed():
        self.release(RELEASE_S)
      return
    self.start_if_buffered()
    state = self._state()
    if plan := policy.decide(state):
      self._request(plan)
      self._predict(state, plan)
    elif self._reloading and self.job and self._dry_at_s is None:
      self._predict(state, self.job.plan)

  def start_if_buffered(self) -> None:
    if self._sections and not self.playing and policy.may_start(state := self._state()):
      self.playing, self._dry_at_s = True, policy.dry_in_s(state)
      self._warned = self._dry_at_s is not None
      self._log.add(events.Playing(self._dry_at_s))
      self._to_renderer(Start())

  def append(self, wish: MusicTarget) -> None:
    """From now on a wish follows all that is queued, where `steer` would cut into it."""
    self.wish, self._cuts = wish, False

  def arrange(self, arrangement: tuple[str, ...] | None) -> None:
    """A drive's choice of roles. It gives way to a role that the listener holds."""
    arrangement = arrangement if self.wish.role == AUTO else None
    if arrangement == self.wish.arrangement or self.stopping or self.offer:
      return
    self.wish, self._on_bar = replace(self.wish, arrangement=arrangement), True
    if (job := self.job) and job.wish.arrangement == CLOSING and not job.plan.final and policy.may_start_again(self._state()):
      self._discard(job)

  def steer(self, wish: MusicTarget, on_bar: bool = False) -> None:
    """Like `stop`, this is not for while there is an offer."""
    self.wish = replace(wish, arrangement=self.wish.arrangement if wish.role == AUTO else None)
    self._on_bar = on_bar
    self.act()

  def coming(self) -> Coming | None:
    """The listener's wish, until it is heard."""
    wish, job = asked(self.wish), self.offer[0] if self.offer else self.job
    granted = wish == self._wishes.last and (job is None or asked(job.wish) == wish)
    if self.released or (granted and self._wishes.last_frame is None):
      return None
    in_s = self._heard_in_s(job, granted) if self.playing and (granted or not self._reloading) else None
    return self._wishes.coming(wish, in_s)

  def _heard_in_s(self, job: PendingRequest | None, granted: bool) -> float | None:
    """If the worker keeps its speed. None if the run ends first."""
    state = self._state()
    start_frame, wait_s = state.end_frame, 0.0
    if granted:
      start_frame = (self._wishes.last_frame or 0) + state.geometry.lag_frames
    elif job:
      plan, speed = job.plan, self._speed.expecting(job.plan)
      due_s = job.sent_s + job.outage_s + speed.compose_s(plan.window_frames, plan.new_frames)
      wait_s = max(0.0, due_s - self._log.clock())
      if asked(job.wish) != asked(self.wish):
        plan = policy.plan_after(replace(state, speed=speed), plan, wait_s)
        wait_s += speed.compose_s(plan.window_frames, plan.new_frames)
      start_frame = plan.start_frame
    start_s = start_frame * state.geometry.frame_s
    return max(0.0, wait_s, start_s - state.head_s) if state.finish_s is None or start_s < state.finish_s else None

  def stop(self, with_outro: bool) -> Stopping:
    if not (with_outro and self.playing) or self.released or self.resting or self._reloading:
      self.release(RELEASE_S)
    elif not self.stopping:
      state = self._state()
      if plan := policy.outro(state):
        self.stopping, self.job = True, None
        self._log.add(events.Ending(outro=True))
        if not self._closed or plan.end_frame < state.end_frame:  # or else the ending that is queued comes sooner
          self._closed = False
          self._request(plan)
      else:
        self.release(RELEASE_S)
    if self.released:
      return Stopping(RELEASE_S if self._position.played else 0.0, outro=False)
    state = self._state()
    end_s = (self.job.plan.end_frame if self.job else state.end_frame) * state.geometry.frame_s
    return Stopping(min(end_s, state.finish_s or math.inf) - state.head_s, outro=True)

  def release(self, fade_s: float) -> None:
    if not self.released:
      self._log.add(events.Ending(outro=False))
    self.stopping = self.released = True
    self.job = None
    self._to_renderer(Release(fade_s))

  @property
  def _cutting(self) -> bool:
    """Whether the work in hand brings a change ahead of what is queued."""
    job = self.job
    return job is not None and job.wish != self._granted and job.plan.start_frame < self._timeline.end_frame

  def _discard(self, job: PendingRequest) -> None:
    self.job = self._cancelled_s = None
    self._log.add(events.Discarded(job.request.serial))

  def _outro_missed(self) -> bool:
    if self.job is None:
      return not self._closed
    state = self._state()
    return state.committed_s >= self.job.at_frame * state.geometry.frame_s

  def _state(self) -> policy.PolicyInput:
    assert self.ready
    position, geometry, total = self._position, self.ready.geometry, self._brief.total_samples
    return policy.PolicyInput(
      geometry=geometry,
      speed=self._speed,
      end_frame=self._timeline.end_frame,
      closed=self._closed,
      playing=self.playing,
      head_s=position.head / SAMPLE_RATE,
      committed_s=position.committed / SAMPLE_RATE,
      finish_s=None if total is None else (position.head + total - position.played) / SAMPLE_RATE,
      busy=self.job is not None,
      cutting=self._cutting,
      cancelling_s=0.0 if self._cancelled_s is None or not self.playing else self._log.clock() - self._cancelled_s,
      changed=self._cuts and self.wish != (self.job.wish if self.job else self._granted),
      bars=self._pulse if self._on_bar else None,
      urgent=self.wish.arrangement != CLOSING and position.committed < self._outro_until_frame * geometry.frame_samples,
      loose=self._reanchor or (self._granted is not None and self._granted.prompt != self.wish.prompt),
      rejections=self.rejections,
      outro_failed=self._outro_failed,
      source_frames=self._brief.given_frames(geometry),
    )

  def _role(self, plan: policy.WindowPlan) -> str:
    assert self.ready
    if self.stopping:
      return OUTRO
    if self.wish.role != AUTO:
      return self.wish.role
    if plan.final and (self._sections or not plan.prefix_frames):
      return OUTRO if self._sections else PLAIN  # A piece of one section is neither its intro nor its outro.
    if turns := self.wish.arrangement:
      return turns[self._turns % len(turns) if self._granted and self._granted.arrangement == turns else 0]
    sung = self._prompts.sung_role((plan.start_frame + plan.end_frame) / 2 * self.ready.geometry.frame_s)
    return sung or arranged_role(self._sections + (self._brief.given_frames(self.ready.geometry) > 0))

  def _predict(self, state: policy.PolicyInput, plan: policy.WindowPlan) -> None:
    dry_in_s = policy.dry_in_s(state, plan) if self.playing else None
    before, now = self._dry_at_s, None if dry_in_s is None else state.head_s + dry_in_s
    if before != now and (before is None or now is None or abs(now - before) > NEW_PREDICTION_S):
      self._log.add(events.Predicted(now, first=now is not None and not self._warned))
      self._dry_at_s, self._warned = now, self._warned or now is not None

  def _request(self, plan: policy.WindowPlan) -> None:
    assert self.ready
    geometry, opening, role = self.ready.geometry, not self._sections, self._role(plan)
    window_s = (plan.start_frame - plan.prefix_frames) * geometry.frame_s
    source = self._brief.source if opening else None
    resumed = self._brief.resumed.rows if self._brief.resumed and plan.prefix_frames else None
    request = Compose(
      serial=self._serial + 1,
      prompt=self._prompts.prompt(self.wish.prompt, role, window_s, window_s + plan.window_frames * geometry.frame_s),
      seed=(self._brief.seed + self._serial) % SEEDS,
      window_frames=plan.window_frames,
      guard_frames=plan.guard_frames,
      timbre=self.ready.timbre,
      prefix=resumed if opening else self._timeline.before(plan.start_frame, plan.prefix_frames),
      source=None if source is None else source[-plan.prefix_frames * geometry.frame_samples :],
      opening=opening,
      final=plan.final,
    )
    self._serial += 1
    if self._cutting and self._cancelled_s is None:
      self._cancelled_s = self._log.clock()
    self.job = PendingRequest(
      plan, request, self.wish, role, 0 if opening else plan.start_frame - geometry.lag_frames, self._log.clock()
    )
    self._log.add(events.Requested(serial=request.serial, prompt=request.prompt, seed=request.seed, **vars(plan)))
    self._to_worker(request)

  def _reviewed(self, job: PendingRequest, section: Section) -> section_checks.CheckedSection:
    state, last = self._state(), self._drift.last
    frame_samples = state.geometry.frame_samples
    fit = section_checks.as_it_came(section, job.request, state.geometry)
    needed_samples, floor_lufs = None, FLOOR_LUFS
    if state.finish_s is not None and not self.stopping:
      needed_samples = round(state.finish_s * SAMPLE_RATE) - job.at_frame * frame_samples
    last = (
      last if self._granted == job.wish and not (self.rejections or job.plan.final or job.wish.arrangement == CLOSING) else None
    )
    if last:
      floor_lufs = max(FLOOR_LUFS, last.loudness_lufs - COLLAPSE_DB)
    given_samples = job.plan.prefix_frames * frame_samples if job.request.opening else 0
    if job.request.opening and not given_samples:
      fit = section_checks.without_leading_silence(fit, state.geometry)
    may_dip = self.rejections > 0  # If it comes again, it may well be how this music goes.
    fit = section_checks.checked(
      fit, state.geometry, given_samples=given_samples, needed_samples=needed_samples, floor_lufs=floor_lufs, may_dip=may_dip
    )
    if last:
      section_checks.require_unfaded_start(fit, last)
    if job.role == OUTRO and job.plan.final and not (fit.final or self._outro_failed) and policy.may_start_again(state):
      raise section_checks.SectionRejected("it ends too soon, and a second outro would have to follow")
    if fit.trimmed and not fit.final and policy.would_drain(state, job.at_frame + len(fit.section.state)):
      raise section_checks.SectionRejected("what is left of it would replace music that the buffer needs")
    return fit

  def _offer(self, job: PendingRequest, fit: section_checks.CheckedSection) -> None:
    assert self.ready
    at_sample = job.at_frame * self.ready.geometry.frame_samples
    at_s = at_sample / SAMPLE_RATE
    fit = section_checks.analysed(fit, job.request.prompt, at_s, self._pulse.at(at_s - 1e-3).grid)
    gain_db = self._drift_of(job).gain_db(fit.measure, job.role)
    softer = fit.final or job.wish.arrangement == CLOSING  # as an outro is meant to be
    splice = Splice(
      at_sample=at_sample,
      pcm=fit.section.pcm,
      revision=job.request.serial,
      gain_db=min(gain_db, self._gain_db) if softer and self._sections else gain_db,
      loop_samples=loop_samples(job.request.prompt, fit.grid, at_s + len(fit.section.pcm) / SAMPLE_RATE),
      final=fit.final,
    )
    self.offer = job, fit, splice
    self._to_renderer(splice)

  def _accept(self, job: PendingRequest, fit: section_checks.CheckedSection, splice: Splice) -> None:
    assert self.ready
    self._timeline.splice(job.at_frame, fit.section.state)
    self._pulse = self._pulse.spliced(splice.at_sample / SAMPLE_RATE, fit.grid, fit.key, self._position.head / SAMPLE_RATE)
    self._turns = self._turns + 1 if self._granted and self._granted.arrangement == job.wish.arrangement else 1
    closing = job.wish.arrangement == CLOSING
    self._outro_until_frame = self._timeline.end_frame if closing else min(self._outro_until_frame, job.at_frame)
    self._drift = self._drift_of(job)
    self._prompts.fix_as_heard(fit.grid, fit.key)
    self._speed = self._speed.reviewed((job.plan.end_frame - self._timeline.end_frame) / job.plan.new_frames)
    self._granted = job.wish
    self._wishes.splice(job.at_frame, job.wish)
    self._sections, self.rejections, self._gain_db = self._sections + 1, 0, splice.gain_db
    self._closed, self._reanchor = fit.final, False
    self._outro_failed |= job.plan.final and not fit.final
    spliced = events.Spliced(
      serial=splice.revision,
      at_sample=splice.at_sample,
      samples=len(splice.pcm),
      new_s=(self._timeline.end_frame - job.plan.start_frame) * self.ready.geometry.frame_s,
      gain_db=splice.gain_db,
      trimmed=fit.trimmed,
      final=fit.final,
      caption=job.wish.prompt.caption,
      role=job.role,
      state=job.wish.state,
      grid=fit.grid,
      key=fit.key,
    )
    self._log.add(spliced, fit.section)
    if not fit.final and (reason := self._drift.hear(fit.measure, job.role)):
      self._reanchor = True
      self._log.add(events.Reanchored(reason))

  def _drift_of(self, job: PendingRequest) -> DriftDetector:
    """A new caption is judged afresh."""
    return self._drift if self._granted and self._granted.prompt == job.wish.prompt else DriftDetector()


def loop_samples(prompt: Prompt, grid: BeatGrid, end_s: float) -> int:
  """Whole bars, about LOOP_S long: those that were heard before `end_s`, or else those of the requested tempo."""
  if grid.sure:
    beats = max(1, round(LOOP_S / grid.bar_s)) * grid.beats_per_bar
    return round((end_s - grid.time_at(grid.position(end_s) - beats)) * SAMPLE_RATE)
  if prompt.bpm is None:
    return round(LOOP_S * SAMPLE_RATE)
  bar_s = (section_checks.beats_per_bar(prompt) or 4) * 60 / prompt.bpm
  return round(max(1, round(LOOP_S / bar_s)) * bar_s * SAMPLE_RATE)
