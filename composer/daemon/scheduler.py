"""The daemon's state machine. It takes an event, updates its parts, asks the policy, and carries out the answer.

It has no socket, thread or clock of its own, so `play`, `replay`, `soak` and `composer.stream` all run it unchanged. They
differ in the clock of its log, in what composes its requests, and in what plays its splices.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.bank.player import FOLLOW_BEFORE_S, Passage
from composer.daemon.banking import Banking
from composer.daemon.request_builder import RequestBuilder
from composer.daemon.run_config import RunConfig
from composer.daemon.splicer import PassageOffer, Splicer
from composer.music import forecast, policy
from composer.music.acceptance import SectionRejected, SpliceOffer
from composer.music.requests import EndingTracker, PendingRequest, RequestTracker
from composer.music.roles import CLOSING
from composer.music.score import MusicTarget
from composer.music.targets import TargetQueue, same_sound, without_drive
from composer.music.timeline import BeatMap
from composer.phases import Phase, RunState, Trigger
from composer.protocol.control import Coming, Stopping
from composer.protocol.renderer import Position, Release, Start, ToRenderer
from composer.protocol.worker import Compose, Geometry, Preview, Ready, Section, Timing

STOP_FADE_S = 3.0


class Scheduler:
  """Turns what has happened into requests for the worker and splices for the renderer.

  Call an `on_` method for each thing that happens, and then `act`. While there is an `offer`, the renderer has yet to say
  what the timeline is: nothing is decided, and no command may be given.
  """

  def __init__(
    self,
    config: RunConfig,
    log: events.EventLog,
    to_worker: Callable[[Compose], None],
    to_renderer: Callable[[ToRenderer], None],
    *,
    paced: bool = False,
    banking: Banking | None = None,
    cancel: Callable[[], None] = lambda: None,
  ):
    self.config = config
    self.log = log
    self.to_renderer = to_renderer
    self._to_worker = to_worker
    self._cancel = cancel
    self._paced = paced

    self.state = RunState()
    self.targets = TargetQueue(config.score)
    self.requests = RequestTracker()
    self._splicer = Splicer(log, to_renderer, fades_cuts=paced or banking is not None)
    self._timeline = self._splicer.timeline
    self._builder = RequestBuilder(config, self.targets, self._timeline)
    self._banking = banking
    self._ending = EndingTracker()
    self._forecast = forecast.DryForecast()

    self.ready: Ready | None = None  # the worker's last
    self._geometry: Geometry | None = None  # the worker's, or until it is ready that of the bank
    self._position = Position()  # the renderer's last
    if banking:
      self._builder.prompts.fix(*banking.bank.tempo_and_key())

  @property
  def geometry(self) -> Geometry:
    assert self._geometry
    return self._geometry

  @property
  def offer(self) -> SpliceOffer | PassageOffer | None:
    return self._splicer.offer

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
        self._builder.prompts.fix(ready.planned.bpm, ready.planned.keyscale)
    self.ready, self._geometry = ready, ready.geometry
    self.state.fire(Trigger.READY)
    if self._banking:
      self._banking.on_ready(ready)

    delayed = self.requests.on_worker_ready(self.log.clock())
    if delayed and self._is_cut(delayed) and not self.state.ending:  # It is aimed again.
      self.requests.speed = self.requests.speed.delayed(delayed.outage_s)
      self._discard(delayed)

  def on_lost(self) -> None:
    self.requests.worker_lost = True

  def on_preview(self, preview: Preview) -> None:
    pending = self.requests.placed
    if pending and pending.plan.revises and preview.serial == pending.request.serial and not self.offer:
      self.requests.on_preview(self.log.clock())
      self._splicer.preview(pending, preview.pcm, self.geometry)

  def on_section(self, section: Section, modelled: Timing | None = None) -> None:
    """Check a result, and offer it to the renderer. On the virtual clock, the policy learns from the `modelled` timing alone."""
    pending = self.requests.pending
    if not (pending and self.ready and section.serial == pending.request.serial):
      return
    now_s = self.log.clock()
    self.requests.on_result(modelled or section.timing, now_s)
    if self._banking and pending.for_bank:
      self._banking.on_section(pending, section, self.ready, now_s)
      return

    self.log.add(events.Composed.of(section, busy_s=now_s - pending.sent_s))
    try:
      if not self._splicer.offer_section(pending, section, self._policy_input(), stopping=self.state.ending):
        self.log.add(events.Late(section.serial))
    except SectionRejected as reason:
      self.requests.on_rejected(pending)
      self._ending.on_rejected(pending)
      self.log.add(events.Rejected(section.serial, str(reason)))

  def on_position(self, position: Position) -> None:
    self._position = position
    match self._splicer.answer(position):
      case SpliceOffer() as offer, taken:
        self.requests.speed = self.requests.speed.handed_over(self.log.clock() - offer.arrived_s, late=not taken)
        if taken:
          self._accept_section(offer)
      case PassageOffer() as passage, True:
        self._accept_passage(passage)

    if self._geometry and not self.state.paused:  # A quick cut begins behind the listener, but is not heard in a pause.
      self.targets.play_until(position.committed / self.geometry.frame_samples)
      committed_frame = min(position.committed // self.geometry.frame_samples, self._timeline.end_frame)
      self._timeline.forget_before(committed_frame - self.geometry.prefix_frames - self.geometry.lag_frames)

  # Decisions

  def act(self) -> None:
    """Do what the phase calls for. Call it after anything has happened."""
    for banked in self._banking.stored() if self._banking else ():
      self.log.add(banked)
    if self.offer:
      return
    match self.state.phase:
      case Phase.WARMING | Phase.BUFFERING | Phase.PLAYING:
        self.start_if_buffered()
        if self._banking:
          self._play_from_bank(self._banking)
        if self.ready and not self.offer:
          self._follow_policy()
      case Phase.OUTRO if self._ending.outro_missed(self.requests.pending, self._policy_input()):
        self.fade_out(STOP_FADE_S)

  def start_if_buffered(self) -> None:
    if not self.state.playing and self._timeline.sections and policy.may_start(state := self._policy_input()):
      self.state.fire(Trigger.START)
      dry_in_s = policy.dry_in_s(state)
      self._forecast.update(dry_in_s)
      self.log.add(events.Playing(dry_in_s))
      self.to_renderer(Start())

  def _play_from_bank(self, banking: Banking) -> None:
    """Open with banked music, change to it, or fill in with it."""
    target, spliced, pending = self.targets.wanted, self.targets.spliced, self.requests.placed
    passage: Passage | None = None
    if not self.state.playing:
      goes_on = self.config.goes_on and same_sound(self.config.score.opening, target)
      passage = banking.open(target) if not goes_on and banking.is_warm(target) else None
    elif target != spliced and banking.holds(target):
      passage = banking.enter(target, self._timeline.beats, self._position, on_bar=self.targets.on_bar)
    elif spliced:
      due_in_s = forecast.due_in_s(self.requests.speed, pending, self.log.clock()) if pending else None
      if policy.needs_passage(
        self._policy_input(), math.inf if pending and self.requests.worker_lost else due_in_s, FOLLOW_BEFORE_S
      ):
        target = banking.filler(target, spliced)
        passage = banking.follow(target, self._timeline.beats, self._position)
    if not passage:
      return

    if not self._geometry:
      self._geometry = passage.span.clip.geometry
      self.log.add(events.BankOpened(geometry=self._geometry, provenance=passage.span.clip.provenance))
    if pending:
      self._discard(pending, for_bank=banking.takes(pending))
    prompt = self._builder.prompts.prompt(target.prompt, passage.role, 0.0, 0.0)
    self._splicer.offer_passage(PassageOffer(passage, target, prompt, self.requests.next_serial()))

  def _follow_policy(self) -> None:
    state = self._policy_input()
    if plan := policy.decide(state):
      self._request(plan)
    elif self.requests.worker_lost and self.requests.placed and self._forecast.dry_at_s is None:
      plan = self.requests.placed.plan  # It is no nearer to being done, while the buffer drains.
    else:
      if self._banking and state.playing and not (self.requests.pending or state.closed):
        behind = state.banked and not (state.keeps_up or self.state.paused or self.state.parked)
        self._send(self._banking.request(self.targets.wanted, self.requests.next_serial, self.log.clock(), behind=behind))
      return

    dry_in_s = policy.dry_in_s(state, plan) if self.state.playing and not plan.revises else None
    first = not self._forecast.ever_dry
    if self._forecast.update(None if dry_in_s is None else state.head_s + dry_in_s):
      self.log.add(events.Predicted(self._forecast.dry_at_s, first and self._forecast.ever_dry))

  # Commands from the listener and the drive

  def steer(self, target: MusicTarget, *, on_bar: bool) -> None:
    """Ask for other music. A back end that cannot blend plays the heavier caption, so only a change of that is one."""
    if self.ready and not self.geometry.blends:
      target = replace(target, weight=float(target.weight > 0.5))
    self.targets.steer(target, on_bar=on_bar)
    self.act()

  def arrange(self, arrangement: tuple[str, ...] | None) -> None:
    """Take a drive's choice of roles. An outro for a destination that has gone is thrown away, if there is time."""
    if self.state.ending or self.offer or not self.targets.arrange(arrangement):
      return
    pending = self.requests.placed
    if (
      pending
      and pending.target.arrangement == CLOSING
      and not pending.plan.final
      and policy.may_start_again(self._policy_input())
    ):
      self._discard(pending)

  def stop(self) -> Stopping:
    """End with an outro if there is time to compose one and it would be heard, or else with a fade."""
    if not self.state.playing or self.state.paused or self.state.parked or self.requests.worker_lost or not self.ready:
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
    if self.state.fading:
      return None
    if isinstance(offer := self.offer, PassageOffer) and wanted == without_drive(offer.target) != self.targets.last:
      return self.targets.coming(
        (offer.passage.at_sample - self._position.committed) / SAMPLE_RATE if self.state.playing else None
      )

    pending = offer.pending if isinstance(offer, SpliceOffer) else self._serving
    brings_it = pending is not None and without_drive(pending.target) == wanted
    in_s = None
    if wanted == self.targets.last and (pending is None or brings_it):
      if self.targets.last_frame is None:
        return None
      in_s = forecast.reached_in_s(self._policy_input(), self.targets.first_new_frame) if self.state.playing else None
    elif self.state.playing and self.ready and not self.requests.worker_lost:
      in_s = forecast.heard_in_s(self._policy_input(), pending, brings_it, self.log.clock())
    return self.targets.coming(in_s)

  # The policy's input, and the carrying out of its answers

  def _policy_input(self) -> policy.PolicyInput:
    position, targets, banking, now_s = self._position, self.targets, self._banking, self.log.clock()
    pending = self._serving
    growing = self.requests.pending if not pending else None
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
      busy=pending is not None or bool(banking and banking.is_storing(targets.wanted) and targets.wanted != targets.spliced),
      cutting=self._cutting,
      cancelling_s=self.requests.cancelling_s(now_s) if self.state.playing else 0.0,
      changed=targets.needs_cut(pending.target if pending else None),
      bars=self._timeline.beats if targets.on_bar else None,
      urgent=self._ending.has_unwanted_outro(targets.wanted, position.committed // self.geometry.frame_samples),
      loose=self._splicer.acceptor.reanchor or (targets.spliced is not None and not same_sound(targets.spliced, targets.wanted)),
      rejections=self.requests.rejections,
      outro_failed=self._ending.outro_failed,
      source_frames=self.config.given_frames(self.geometry),
      paced=self._paced,
      revisable=targets.revisable,
      revising=pending is not None and pending.plan.revises,
      banked=bool(banking and (banking.covers if self.state.playing else banking.is_warm)(targets.wanted)),
      grows=bool(banking and banking.wants_more(now_s)),
      growing_s=forecast.due_in_s(self.requests.speed, growing, now_s) if growing else None,
    )

  @property
  def _serving(self) -> PendingRequest | None:
    """The request that the listener waits for. One for the bank is, if it will bring the first music of the wanted target."""
    pending = self.requests.pending
    if pending and pending.for_bank and not pending.target == self.targets.wanted != self.targets.spliced:
      return None
    return pending

  @property
  def _cutting(self) -> bool:
    """Whether the request in flight brings a change ahead of what is queued."""
    pending = self.requests.pending
    return pending is not None and pending.target != self.targets.spliced and self._is_cut(pending)

  def _is_cut(self, pending: PendingRequest) -> bool:
    return not pending.for_bank and pending.plan.start_frame < self._timeline.end_frame

  def _request(self, plan: policy.WindowPlan) -> None:
    assert self.ready
    pending = self._builder.build(plan, self.requests.next_serial(), self.ready, self.log.clock(), ending=self.state.ending)
    request = pending.request
    self.log.add(events.Requested(serial=request.serial, prompt=request.prompt, seed=request.seed, **vars(plan)))
    self._send(pending)

  def _send(self, pending: PendingRequest | None) -> None:
    if pending:
      self.requests.on_sent(pending, cancels_cut=self._cutting)
      self._to_worker(pending.request)

  def _discard(self, pending: PendingRequest, *, for_bank: bool = False) -> None:
    if for_bank:
      self.requests.displace()
    else:
      self.requests.clear()
      self._cancel()
    self.log.add(events.Discarded(pending.request.serial, for_bank))

  def _accept_section(self, offer: SpliceOffer) -> None:
    """Tell each part that the renderer has taken a section."""
    pending, checked = offer.pending, offer.checked
    self._splicer.keep_section(offer, self._position.head / SAMPLE_RATE, self.geometry.frame_s)
    self.targets.splice(pending.at_frame, pending.target, pending.plan.start_frame)
    self.requests.on_spliced(pending.plan, self._timeline.end_frame)
    self._ending.on_spliced(pending, final=checked.final, end_frame=self._timeline.end_frame)
    self._builder.prompts.fix_from_analysis(checked.grid, checked.key)
    if self._banking and self.ready:
      self._banking.on_spliced(offer, self.ready, self.log.clock(), keeps_up=self._policy_input().keeps_up)

  def _accept_passage(self, offer: PassageOffer) -> None:
    assert self._banking
    self._splicer.keep_passage(offer, self._position.head / SAMPLE_RATE)
    self.targets.splice(offer.passage.at_frame, offer.target, offer.passage.at_frame + 1)
    self.requests.rejections = 0
    self._ending.on_banked()
    self._banking.on_passage(offer.passage)
