"""The daemon's state machine. It takes an event, updates its parts, asks the policy, and carries out the answer.

It has no socket, thread or clock of its own, so `play`, `replay`, `soak` and `composer.stream` all run it unchanged. They
differ in the clock of its log, in what composes its requests, and in what plays its splices.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.daemon.run_config import RunConfig
from composer.music import policy
from composer.music.acceptance import SectionAcceptor, SectionRejected, SpliceOffer
from composer.music.requests import EndingTracker, PendingRequest, RequestTracker
from composer.music.roles import AUTO, CLOSING, OUTRO, PLAIN, arranged_role
from composer.music.targets import TargetQueue, without_drive
from composer.music.timeline import BeatMap, SectionBeats, Timeline
from composer.phases import Phase, RunState, Trigger
from composer.protocol.control import Coming, Stopping
from composer.protocol.renderer import Position, Release, Start, ToRenderer
from composer.protocol.worker import Compose, Geometry, Ready, Section, Timing

STOP_FADE_S = 3.0
NEW_PREDICTION_S = 1.0  # A prediction that moves by less is not logged again.
SEEDS = 2**63


@dataclass
class DryForecast:
  """Where on the timeline the log last said that the buffer will run dry."""

  dry_at_s: float | None = None
  ever_dry: bool = False

  def update(self, dry_at_s: float | None) -> events.Predicted | None:
    """Return the event to log, if the prediction is news."""
    before_s = self.dry_at_s
    if before_s == dry_at_s or (before_s is not None and dry_at_s is not None and abs(dry_at_s - before_s) <= NEW_PREDICTION_S):
      return None
    first = dry_at_s is not None and not self.ever_dry
    self.dry_at_s = dry_at_s
    self.ever_dry |= first
    return events.Predicted(dry_at_s, first)


class Scheduler:
  """Turns what has happened into requests for the worker and splices for the renderer.

  Call an `on_` method for each thing that happens, and then `act`. While there is an `offer`, the renderer has yet to say
  what the timeline is: nothing is decided, and no command may be given.
  """

  def __init__(
    self, config: RunConfig, log: events.EventLog, to_worker: Callable[[Compose], None], to_renderer: Callable[[ToRenderer], None]
  ):
    self.config = config
    self.log = log
    self.to_renderer = to_renderer
    self._to_worker = to_worker

    self.state = RunState()
    self.targets = TargetQueue(config.score)
    self.requests = RequestTracker()
    self._timeline = Timeline()
    self._acceptor = SectionAcceptor()
    self._ending = EndingTracker()
    self._forecast = DryForecast()
    self._prompts = config.section_prompts()

    self.ready: Ready | None = None  # the worker's last
    self.offer: SpliceOffer | None = None
    self._position = Position()  # the renderer's last

  @property
  def geometry(self) -> Geometry:
    assert self.ready
    return self.ready.geometry

  @property
  def played_s(self) -> float:
    return self._position.played / SAMPLE_RATE

  @property
  def beats(self) -> BeatMap:
    """The beats on the output's clock. There are none until the music starts."""
    if not (self.state.playing or self._position.committed):
      return BeatMap()
    return replace(self._timeline.beats, offset_s=(self._position.played - self._position.head) / SAMPLE_RATE)

  # Events from the worker and the renderer

  def on_ready(self, ready: Ready) -> None:
    if self.config.resumed:
      self.config.resumed.require_same_model(ready)
    if self.ready is None:
      self.requests.speed = policy.SpeedEstimate(prepare_s=ready.prepare_s)
      if ready.planned:
        self._prompts.fix(ready.planned.bpm, ready.planned.keyscale)
    self.ready = ready
    self.state.fire(Trigger.READY)

    delayed = self.requests.on_worker_ready(self.log.clock())
    if delayed and delayed.plan.start_frame < self._timeline.end_frame and not self.state.ending:  # A cut is aimed again.
      self.requests.speed = self.requests.speed.delayed(delayed.outage_s)
      self._discard(delayed)

  def on_lost(self) -> None:
    self.requests.worker_lost = True

  def on_section(self, section: Section, modelled: Timing | None = None) -> None:
    """Check a result, and offer it to the renderer. On the virtual clock, the policy learns from the `modelled` timing alone."""
    pending = self.requests.pending
    if not pending or section.serial != pending.request.serial:
      return
    now_s = self.log.clock()
    self.requests.on_result(modelled or section.timing, now_s)
    self.log.add(
      events.Composed(
        serial=section.serial,
        timing=section.timing,
        busy_s=now_s - pending.sent_s,
        peak_host_bytes=section.peak_host_bytes,
        device_bytes=section.device_bytes,
      )
    )

    try:
      checked = self._acceptor.check(pending, section, self._policy_input(), stopping=self.state.ending)
    except SectionRejected as reason:
      self.requests.on_rejected(pending)
      self._ending.on_rejected(pending)
      self.log.add(events.Rejected(section.serial, str(reason)))
      return

    at_sample = pending.at_frame * self.geometry.frame_samples
    self.offer = self._acceptor.offer(pending, checked, at_sample=at_sample, beats=self._timeline.beats, arrived_s=now_s)
    self.to_renderer(self.offer.splice)

  def on_position(self, position: Position) -> None:
    self._position = position
    offer = self.offer
    if offer and offer.splice.revision in (position.accepted_revision, position.refused_revision):
      self.offer = None
      late = offer.splice.revision != position.accepted_revision
      self.requests.speed = self.requests.speed.handed_over(self.log.clock() - offer.arrived_s, late)
      if late:
        self.log.add(events.Late(offer.splice.revision))
      else:
        self._accept(offer)

    if self.ready:
      self.targets.play_until(position.committed / self.geometry.frame_samples)
      committed_frame = min(position.committed // self.geometry.frame_samples, self._timeline.end_frame)
      self._timeline.forget_before(committed_frame - self.geometry.prefix_frames)

  # Decisions

  def act(self) -> None:
    """Do what the phase calls for. Call it after anything has happened."""
    if self.offer:
      return
    match self.state.phase:
      case Phase.BUFFERING | Phase.PLAYING:
        self.start_if_buffered()
        self._follow_policy()
      case Phase.OUTRO if self._ending.outro_missed(self.requests.pending, self._policy_input()):
        self.fade_out(STOP_FADE_S)

  def start_if_buffered(self) -> None:
    if self.state.phase is Phase.BUFFERING and self._timeline.sections and policy.may_start(state := self._policy_input()):
      self.state.fire(Trigger.START)
      dry_in_s = policy.dry_in_s(state)
      self._forecast.update(dry_in_s)
      self.log.add(events.Playing(dry_in_s))
      self.to_renderer(Start())

  def _follow_policy(self) -> None:
    state = self._policy_input()
    if plan := policy.decide(state):
      self._request(plan)
    elif self.requests.worker_lost and self.requests.pending and self._forecast.dry_at_s is None:
      plan = self.requests.pending.plan  # It is no nearer to being done, while the buffer drains.
    else:
      return

    dry_in_s = policy.dry_in_s(state, plan) if self.state.playing else None
    if predicted := self._forecast.update(None if dry_in_s is None else state.head_s + dry_in_s):
      self.log.add(predicted)

  # Commands from the listener and the drive

  def arrange(self, arrangement: tuple[str, ...] | None) -> None:
    """Take a drive's choice of roles. An outro for a destination that has gone is thrown away, if there is time."""
    if self.state.ending or self.offer or not self.targets.arrange(arrangement):
      return
    pending = self.requests.pending
    if (
      pending
      and pending.target.arrangement == CLOSING
      and not pending.plan.final
      and policy.may_start_again(self._policy_input())
    ):
      self._discard(pending)

  def stop(self) -> Stopping:
    """End with an outro if there is time to compose one and it would be heard, or else with a fade."""
    if not self.state.playing or self.state.paused or self.state.parked or self.requests.worker_lost:
      return self.stop_now()
    state = self._policy_input()
    if self.state.phase is Phase.PLAYING:
      if not (plan := policy.outro(state)):
        return self.stop_now()
      self.state.fire(Trigger.OUTRO)
      self.requests.clear()
      self.log.add(events.Ending(outro=True))
      if not state.closed or plan.end_frame < state.end_frame:  # or else the ending that is queued comes sooner
        self._ending.closed = False
        self._request(plan)

    end_frame = self.requests.pending.plan.end_frame if self.requests.pending else state.end_frame
    end_s = min(end_frame * state.geometry.frame_s, state.finish_s or math.inf)
    return Stopping(end_s - state.head_s, outro=True)

  def stop_now(self) -> Stopping:
    """End with a fade."""
    self.fade_out(STOP_FADE_S)
    return Stopping(STOP_FADE_S if self._position.played else 0.0, outro=False)

  def fade_out(self, fade_s: float) -> None:
    if not self.state.fading:
      self.log.add(events.Ending(outro=False))
    self.state.fire(Trigger.FADE)
    self.requests.clear()
    self.to_renderer(Release(fade_s))

  def coming(self) -> Coming | None:
    """The change that the listener has asked for, until it is heard."""
    wanted = without_drive(self.targets.wanted)
    pending = self.offer.pending if self.offer else self.requests.pending
    spliced = wanted == self.targets.last and (pending is None or without_drive(pending.target) == wanted)
    if self.state.fading or (spliced and self.targets.last_frame is None):
      return None
    predictable = self.state.playing and (spliced or not self.requests.worker_lost)
    return self.targets.coming(self._heard_in_s(pending, spliced) if predictable else None)

  def _heard_in_s(self, pending: PendingRequest | None, spliced: bool) -> float | None:
    """When the wanted target will be heard if the worker keeps its speed, or None if the run ends first."""
    state = self._policy_input()
    if spliced:
      return policy.heard_in_s(state, (self.targets.last_frame or 0) + state.geometry.lag_frames)
    if not pending:
      return policy.heard_in_s(state, state.end_frame)

    plan = pending.plan
    speed = state.speed.expecting(plan)
    due_s = pending.sent_s + pending.outage_s + speed.compose_s(plan.window_frames, plan.new_frames)
    wait_s = max(0.0, due_s - self.log.clock())
    if without_drive(pending.target) != without_drive(self.targets.wanted):
      plan = policy.plan_after(replace(state, speed=speed), plan, wait_s)
      wait_s += speed.compose_s(plan.window_frames, plan.new_frames)
    return policy.heard_in_s(state, plan.start_frame, wait_s)

  # The policy's input, and the carrying out of its answers

  def _policy_input(self) -> policy.PolicyInput:
    position = self._position
    targets = self.targets
    pending = self.requests.pending
    total_samples = self.config.total_samples
    return policy.PolicyInput(
      geometry=self.geometry,
      speed=self.requests.speed,
      end_frame=self._timeline.end_frame,
      closed=self._ending.closed,
      playing=self.state.playing,
      head_s=position.head / SAMPLE_RATE,
      committed_s=position.committed / SAMPLE_RATE,
      finish_s=None if total_samples is None else (position.head + total_samples - position.played) / SAMPLE_RATE,
      busy=pending is not None,
      cutting=self._cutting,
      cancelling_s=self.requests.cancelling_s(self.log.clock()) if self.state.playing else 0.0,
      changed=targets.needs_cut(pending.target if pending else None),
      bars=self._timeline.beats if targets.on_bar else None,
      urgent=self._ending.has_unwanted_outro(targets.wanted, position.committed // self.geometry.frame_samples),
      loose=self._acceptor.reanchor or (targets.spliced is not None and targets.spliced.prompt != targets.wanted.prompt),
      rejections=self.requests.rejections,
      outro_failed=self._ending.outro_failed,
      source_frames=self.config.given_frames(self.geometry),
    )

  @property
  def _cutting(self) -> bool:
    """Whether the request in flight brings a change ahead of what is queued."""
    pending = self.requests.pending
    return pending is not None and pending.target != self.targets.spliced and pending.plan.start_frame < self._timeline.end_frame

  def _role(self, plan: policy.WindowPlan) -> str:
    if self.state.ending:
      return OUTRO
    if self.targets.wanted.role != AUTO:
      return self.targets.wanted.role
    if plan.final and (self._timeline.sections or not plan.prefix_frames):
      return OUTRO if self._timeline.sections else PLAIN  # A piece of one section is neither its intro nor its outro.
    middle_s = (plan.start_frame + plan.end_frame) / 2 * self.geometry.frame_s
    has_source = self.config.given_frames(self.geometry) > 0  # which takes the intro's place
    return self.targets.drive_role or self._prompts.sung_role(middle_s) or arranged_role(self._timeline.sections + has_source)

  def _request(self, plan: policy.WindowPlan) -> None:
    assert self.ready
    geometry = self.geometry
    opening = not self._timeline.sections
    role = self._role(plan)
    start_s = (plan.start_frame - plan.prefix_frames) * geometry.frame_s
    if opening:
      prefix, source = self.config.opening_prefix(plan.prefix_frames, geometry)
    else:
      prefix, source = self._timeline.before(plan.start_frame, plan.prefix_frames), None

    request = Compose(
      serial=self.requests.serial + 1,
      prompt=self._prompts.prompt(self.targets.wanted.prompt, role, start_s, start_s + plan.window_frames * geometry.frame_s),
      seed=(self.config.seed + self.requests.serial) % SEEDS,
      window_frames=plan.window_frames,
      guard_frames=plan.guard_frames,
      timbre=self.ready.timbre,
      prefix=prefix,
      source=source,
      opening=opening,
      final=plan.final,
    )
    at_frame = 0 if opening else plan.start_frame - geometry.lag_frames
    pending = PendingRequest(plan, request, self.targets.wanted, role, at_frame, self.log.clock())
    self.requests.on_sent(pending, cancels_cut=self._cutting)
    self.log.add(events.Requested(serial=request.serial, prompt=request.prompt, seed=request.seed, **vars(plan)))
    self._to_worker(request)

  def _discard(self, pending: PendingRequest) -> None:
    self.requests.clear()
    self.log.add(events.Discarded(pending.request.serial))

  def _accept(self, offer: SpliceOffer) -> None:
    """Tell each part that the renderer has taken a section."""
    pending = offer.pending
    checked = offer.checked
    beats = SectionBeats(offer.splice.at_sample / SAMPLE_RATE, checked.grid, checked.key)
    self._timeline.splice(pending.at_frame, checked.section.state, beats, head_s=self._position.head / SAMPLE_RATE)
    self.targets.splice(pending.at_frame, pending.target)
    self.requests.on_spliced(pending.plan, self._timeline.end_frame)
    self._ending.on_spliced(pending, final=checked.final, end_frame=self._timeline.end_frame)
    self._prompts.fix_from_analysis(checked.grid, checked.key)

    spliced = events.Spliced(
      serial=offer.splice.revision,
      at_sample=offer.splice.at_sample,
      samples=len(offer.splice.pcm),
      new_s=(self._timeline.end_frame - pending.plan.start_frame) * self.geometry.frame_s,
      gain_db=offer.splice.gain_db,
      trimmed=checked.trimmed,
      final=checked.final,
      caption=pending.target.prompt.caption,
      role=pending.role,
      state=pending.target.state,
      grid=checked.grid,
      key=checked.key,
    )
    self.log.add(spliced, checked.section)
    if reason := self._acceptor.accept(offer):
      self.log.add(events.Reanchored(reason))
