"""Decides what to compose next. Everything here is pure: time comes in as the position on the timeline.

A section is an *append* if it starts at the end of the timeline, and a *cut* if it replaces music that is already queued. A
*revision* is a cut that keeps the queued music's beats and chords, and so can be short.

T is the time from a request to its PCM, and its lead is 1.2 T + 0.25 s: how far ahead of the listener it must aim to be sure of
coming in time. The 0.25 s is for handing the section over, and grows if that is seen to take longer. In a paced run a cut fades
in wherever the listener has come to, so it aims only as far ahead as has been measured.
"""

import itertools
import math
import statistics
from dataclasses import dataclass, replace

from msgspec import structs

from composer.music.timeline import BeatMap
from composer.protocol.worker import Geometry, Timing

PREBUFFER_S = 58.0
REFILL_S = 30.0
MAX_BUFFER_S = 120.0  # for a worker that barely keeps up
MARGIN_S = 4.0
BURST_S = 2.0  # Commands that cancel each other for longer would let nothing land.
KEEPS_UP_RTF = 0.95
LONG_SECTIONS_RTF = 0.9  # from which sections are made longer, so that less of each window is prefix and guard
SPARE_SECTION_RTF = 0.75  # from which a buffer that has once run low would take minutes to fill again
UNMEASURED_RTF = 0.75
PREVIEW_SHARE = 0.3  # of a revision's time, until one has been measured
REVISION_MARGIN_S = 2.0
STALL_S = 1.0  # A revision that took this much more than twice what a section suggests was held up by something else.
OUTRO_WITHIN_S = 15.0  # Nobody waits longer for a `stop` to begin.
FIRST_CUT_S = 3.0  # A cut before this would have next to no prefix.
MAX_CUT_LATE_S = 1.0  # By then the old and the new have gone their own ways, and a short fade would not hide the join.
MAX_HANDOVER_S = 4.0
SEAM_S = 0.1  # A loop begins this long before the music runs out.
SPEED_HISTORY = 4  # sections
LOSS_HISTORY = 64
MIN_LOSS_HISTORY = 8  # Sections that have not come yet count as whole, so that one early loss is no trend.
BACK_UP_LAGS = 2  # for each rejection in a row


@dataclass(frozen=True)
class WindowPlan:
  """The window of one request: a prefix from the timeline, then new frames, then a guard that is thrown away."""

  start_frame: int  # the first new one
  prefix_frames: int
  window_frames: int
  guard_frames: int = 0
  final: bool = False
  revises: bool = False

  @property
  def new_frames(self) -> int:
    return self.window_frames - self.prefix_frames - self.guard_frames

  @property
  def end_frame(self) -> int:
    return self.start_frame + self.new_frames


@dataclass(frozen=True)
class SpeedEstimate:
  """What recent sections have shown of the worker's speed. Each measurement gives a new estimate."""

  recent: tuple[tuple[WindowPlan, Timing], ...] = ()
  prepare_s: float = 0.0  # for the last caption that was not ready
  handover_s: float = 0.0  # from a result's coming to the renderer's answer
  losses: tuple[float, ...] = ()  # of each section's new frames, the share that was trimmed or rejected
  delays_s: tuple[float, ...] = ()  # by which each request took longer than its work, as it does when the worker is replaced
  revisions: tuple[tuple[WindowPlan, float, float], ...] = ()  # with how long each took to its first sound, and to its end

  @property
  def last(self) -> tuple[WindowPlan, Timing]:
    """Music from the bank may be playing before any section has been timed."""
    return self.recent[-1] if self.recent else (WindowPlan(0, 300, 1200, 200), Timing(28 * UNMEASURED_RTF))

  def after(self, plan: WindowPlan, timing: Timing) -> "SpeedEstimate":
    """With one more section timed. What every section spends on preparing is its lyrics, and not the cost of a new caption.

    A revision that stalled is forgotten. It would rule out all others, and so never be corrected.
    """
    recent = (*self.recent, (plan, timing))[-SPEED_HISTORY:]
    had_new_caption = timing.prepare_s > 2 * min(each.prepare_s for _, each in recent)
    new = replace(self, recent=recent, prepare_s=timing.prepare_s if had_new_caption else max(timing.prepare_s, self.prepare_s))
    usual = (
      (each, first_s, whole_s)
      for each, first_s, whole_s in self.revisions
      if whole_s <= 2 * (new.prepare_s + new.expected_s(each.window_frames, each.new_frames)) + STALL_S
    )
    return replace(new, revisions=tuple(usual))

  def revised(self, plan: WindowPlan, first_s: float, whole_s: float) -> "SpeedEstimate":
    """With one more revision timed."""
    return replace(self, revisions=(*self.revisions, (plan, first_s, whole_s))[-SPEED_HISTORY:])

  def revision_s(self, plan: WindowPlan) -> tuple[float, float]:
    """How long a revision is likely to take to its first sound, and to its end."""
    if self.revisions:
      _, firsts_s, wholes_s = zip(*self.revisions, strict=True)
      return statistics.median_low(firsts_s), statistics.median_high(wholes_s)
    whole_s = self.expected_s(plan.window_frames, plan.new_frames)
    return self.prepare_s + PREVIEW_SHARE * whole_s, self.prepare_s + whole_s

  def expecting(self, plan: WindowPlan) -> "SpeedEstimate":
    """As it is likely to be once `plan` has been timed. A promise made on the cautious guess would rule out cuts that come."""
    if any((each.window_frames, each.new_frames) == (plan.window_frames, plan.new_frames) for each, _ in self.recent):
      return self
    last, timing = self.last
    ratio = max(plan.window_frames / last.window_frames, plan.new_frames / last.new_frames)
    scaled = structs.replace(timing, compose_s=timing.compose_s * ratio)
    return replace(self, recent=(*self.recent, (plan, scaled))[-SPEED_HISTORY:])

  def reviewed(self, lost_share: float) -> "SpeedEstimate":
    """With one more section checked, of which this share was trimmed or rejected."""
    return replace(self, losses=(*self.losses, lost_share)[-LOSS_HISTORY:])

  def delayed(self, delay_s: float) -> "SpeedEstimate":
    """With one more request that took this much longer than its work."""
    return replace(self, delays_s=(*self.delays_s, max(0.0, delay_s))[-LOSS_HISTORY:])

  @property
  def kept_share(self) -> float:
    return 1 - sum(self.losses) / max(len(self.losses), MIN_LOSS_HISTORY)

  @property
  def worst_loss(self) -> float:
    """The most sections' worth of music that has been lost in a row."""
    return max((sum(run) for _, run in itertools.groupby(self.losses, bool)), default=0.0)

  @property
  def usual_prepare_s(self) -> float:
    """What every section has needed of late, as it does when each has new lyrics."""
    return min(timing.prepare_s for _, timing in self.recent) if len(self.recent) == SPEED_HISTORY else 0.0

  def handed_over(self, took_s: float, late: bool) -> "SpeedEstimate":
    """With one more splice answered. The allowance doubles with each miss, or an unmeasured delay would make every cut miss."""
    return replace(self, handover_s=min(max(took_s, self.handover_s * (2 if late else 0.5)), MAX_HANDOVER_S))

  def compose_s(self, window_frames: int, new_frames: int) -> float:
    """As measured, or else a cautious guess: some of the cost follows the window, some the new frames, and some neither."""
    if same := [timing for plan, timing in self.recent if (plan.window_frames, plan.new_frames) == (window_frames, new_frames)]:
      return max(timing.compose_s for timing in same)
    plan, timing = self.last
    ratio = max(window_frames / plan.window_frames, new_frames / plan.new_frames)
    return timing.compose_s * max(ratio, (1 + ratio) / 2)

  def expected_s(self, window_frames: int, new_frames: int) -> float:
    """The likeliest time, from the last section: the DiT's half follows the window, and the decoder's half the new frames."""
    plan, timing = self.last
    return timing.compose_s * (window_frames / plan.window_frames + new_frames / plan.new_frames) / 2


@dataclass(frozen=True, kw_only=True)
class PolicyInput:
  """All that a decision depends on."""

  geometry: Geometry
  speed: SpeedEstimate = SpeedEstimate()
  end_frame: int = 0  # of the timeline
  closed: bool = False  # Its last section is final.
  playing: bool = False
  head_s: float = 0.0
  committed_s: float = 0.0
  finish_s: float | None = None  # where on the timeline a run of fixed length ends
  busy: bool = False  # A request is in flight.
  cutting: bool = False  # The request in flight is a cut.
  cancelling_s: float = 0.0  # for how long one cut has been cancelling another, with no result
  changed: bool = False  # The newest target is neither on the timeline nor being composed.
  bars: BeatMap | None = None  # A cut starts on one of them if it can afford to.
  urgent: bool = False  # What is queued is an outro that is no longer wanted, so a cut need not survive a miss.
  loose: bool = False  # The next section should follow its caption more than its prefix.
  rejections: int = 0  # in a row
  outro_failed: bool = False  # Then the next one goes over nothing that is already good.
  source_frames: int = 0  # of the user's audio, for the opening to go on from
  paced: bool = False  # The speed is measured and not modelled, and the worker is ready for long windows and revisions.
  revisable: bool = False  # The newest target has the tempo and key of all that is queued.
  revising: bool = False  # The request in flight is a revision.
  banked: bool = False  # The bank holds music for the newest target, so the buffer cannot run dry.
  grows: bool = False  # The bank has a use for idle time.
  growing_s: float | None = None  # how much longer a request for the bank will take. It does not count as `busy`.

  @property
  def buffer_s(self) -> float:
    return (self.end_frame - (0 if self.closed else self.geometry.lag_frames)) * self.geometry.frame_s - self.head_s

  @property
  def longest_window(self) -> int:
    return self.geometry.window_frames[-1]

  @property
  def prefix_frames(self) -> int:
    return self.geometry.loose_prefix_frames if self.loose else self.geometry.prefix_frames

  def new_frames(self, window_frames: int) -> int:
    return window_frames - self.prefix_frames - self.geometry.guard_frames

  def new_s(self, window_frames: int) -> float:
    return self.new_frames(window_frames) * self.geometry.frame_s

  @property
  def usual_window(self) -> int:
    """The longest ordinary window wherever that keeps up. Else the shortest long one that does, or that comes nearest."""
    if not (self.paced and self.speed.recent):
      return self.longest_window
    rtfs = {}
    for window in (self.longest_window, *self.geometry.long_window_frames):
      work_s = self.speed.expected_s(window, self.new_frames(window)) + self.speed.usual_prepare_s
      rtfs[window] = work_s / max(self.new_s(window) * self.speed.kept_share, 1e-9)
      if rtfs[window] <= LONG_SECTIONS_RTF:
        return window
    return window if rtfs[window] < 1 else self.longest_window  # Longer waits between loops would help nobody.

  @property
  def usual_section(self) -> tuple[float, float]:
    """The seconds of work that a long section takes, and the seconds of music that are kept of it."""
    window = self.usual_window
    work_s = self.compose_s(window) if window == self.longest_window else self.speed.expected_s(window, self.new_frames(window))
    return work_s + self.speed.usual_prepare_s, self.new_s(window) * self.speed.kept_share

  @property
  def keeps_up(self) -> bool:
    work_s, kept_s = self.usual_section
    return work_s <= KEEPS_UP_RTF * kept_s

  @property
  def cancel_s(self) -> float:
    """How long the worker may take to drop its work."""
    return self.speed.last[1].step_s if self.busy or self.growing_s is not None else 0.0

  def compose_s(self, window_frames: int) -> float:
    return self.speed.compose_s(window_frames, self.new_frames(window_frames))

  def lead_s(self, window_frames: int) -> float:
    """How far ahead of the listener a section of this size must aim."""
    work_s = self.cancel_s + self.speed.prepare_s + self.compose_s(window_frames)
    return 1.2 * work_s + max(0.25, 1.2 * self.speed.handover_s)


def decide(state: PolicyInput) -> WindowPlan | None:
  """The section to request now, if any. A plan made while the worker is busy takes the place of its work."""
  if not state.end_frame:
    return _opening(state) if state.changed or not state.busy else None
  if state.revising:  # It is soon done, and a fader that cancelled each one would never be heard.
    return None
  if state.changed and (cut := _revision(state) or (state.cancelling_s <= BURST_S and _cut_ahead(state))):
    return cut
  if state.busy or state.closed:
    return None
  plan = _append(state)
  lead_s = state.lead_s(plan.window_frames)
  if state.growing_s is not None and not state.changed and (state.banked or state.buffer_s - state.growing_s >= lead_s):
    return None
  if state.banked and state.speed.recent and not (_comes_in_time(state, plan.window_frames) or lead_s <= state.buffer_s):
    return None  # The worker is of more use to the bank.
  return plan if plan.final or not state.playing or state.buffer_s <= refill_s(state) else None


def needs_passage(state: PolicyInput, due_in_s: float | None, low_s: float) -> bool:
  """Whether to queue banked music now. `due_in_s` is when the request in flight will extend the timeline, if one will.

  It has to be queued by `low_s` before the end. A worker that keeps up gets more, so that it can go on from that music in time.
  """
  if state.closed or (state.finish_s is not None and state.head_s + state.buffer_s >= state.finish_s):
    return False
  if due_in_s is not None:
    return state.buffer_s < min(low_s, 1.2 * due_in_s + low_s / 3)
  if state.banked and state.speed.recent and state.keeps_up and not _comes_in_time(state, state.longest_window):
    return state.buffer_s < max(low_s, state.lead_s(state.longest_window))
  return state.buffer_s < low_s


def may_start(state: PolicyInput) -> bool:
  """Whether enough is buffered to start playing. A fast worker needs less than the whole prebuffer."""
  enough_s = min(PREBUFFER_S, 2 * state.lead_s(state.longest_window) + MARGIN_S)
  return state.closed or state.banked or state.end_frame * state.geometry.frame_s >= enough_s


def refill_s(state: PolicyInput) -> float:
  """The buffer at which the next section is begun. It has room for the most retries in a row, and the longest delay, of late."""
  if not state.keeps_up:
    return MAX_BUFFER_S
  work_s, kept_s = state.usual_section
  has_spare = state.paced and not state.banked and work_s > SPARE_SECTION_RTF * kept_s
  attempts = 1 + max(math.ceil(state.speed.worst_loss), has_spare)
  needed_s = attempts * (state.lead_s(state.usual_window) + max(state.speed.delays_s, default=0.0)) + MARGIN_S
  return max(REFILL_S, min(needed_s + (work_s if state.grows else 0.0), MAX_BUFFER_S))


def plan_after(state: PolicyInput, wait_s: float) -> WindowPlan:
  """The section that takes a change which has to wait for the request in flight. `state` has the timeline that this leaves."""
  head_s = state.head_s + wait_s
  state = replace(state, busy=False, cutting=False, head_s=head_s, committed_s=max(state.committed_s, head_s))
  return _revision(state) or _cut_ahead(state) or _append(state)


def dry_in_s(state: PolicyInput, plan: WindowPlan | None = None) -> float | None:
  """When the buffer first runs dry if the worker composes nonstop from now, or None if it does not. It starts with `plan`.

  Section k arrives at k T, when B + (k - 1) N seconds have been queued. Music comes in lumps, so this is
  sooner than B / (1 - 1/r).
  """
  if state.closed or state.banked:
    return None
  work_s, kept_s = state.usual_section
  first_s, first_kept_s = state.usual_section
  if plan:
    first_s = state.speed.compose_s(plan.window_frames, plan.new_frames) + state.speed.usual_prepare_s
    lost_frames = plan.new_frames * (1 - state.speed.kept_share)
    first_kept_s = (plan.end_frame - lost_frames - state.end_frame) * state.geometry.frame_s

  left_s = state.buffer_s + first_kept_s - first_s - SEAM_S  # when the first has come
  if first_s > state.buffer_s - SEAM_S:
    dry_s = state.buffer_s
  elif (plan and plan.final) or work_s <= min(kept_s, left_s):
    return None
  else:
    in_time = math.floor((left_s - kept_s) / (work_s - kept_s)) if work_s <= left_s else 0
    dry_s = state.buffer_s + first_kept_s + in_time * kept_s
  return None if state.finish_s is not None and state.head_s + dry_s >= state.finish_s else dry_s


def would_drain(state: PolicyInput, end_frame: int) -> bool:
  """Whether a section that ends here takes music away and leaves too little for a refill."""
  shortened = replace(state, end_frame=end_frame, closed=False)
  return end_frame < state.end_frame and shortened.buffer_s < state.lead_s(state.longest_window)


def outro(state: PolicyInput) -> WindowPlan | None:
  """An ending as soon as it can be heard, or None if there is no time for one."""
  window = state.geometry.window_frames[0]
  if not state.playing or state.lead_s(window) > OUTRO_WITHIN_S:
    return None
  start = _earliest_frame(state, window)
  return _final(state, _plan(state, start, window)) if start <= state.end_frame else None


def may_start_again(state: PolicyInput) -> bool:
  """Whether the request in flight can be thrown away, and the section that replaces it still come with time to spare."""
  in_time = [window for window in state.geometry.window_frames if _comes_in_time(state, window)]
  return bool(in_time) and state.lead_s(in_time[-1]) < state.buffer_s


def _opening(state: PolicyInput) -> WindowPlan:
  window = state.longest_window if state.source_frames else state.geometry.opening_frames
  return _with_ending(state, WindowPlan(state.source_frames, state.source_frames, window, state.geometry.guard_frames))


def _revision(state: PolicyInput) -> WindowPlan | None:
  """A revision from where the listener will be when its first sound comes, if it leaves time for a section to follow."""
  geometry = state.geometry
  if not (geometry.revision and state.paced and state.playing and state.revisable) or state.rejections:
    return None
  revision = geometry.revision
  plan = WindowPlan(0, revision.prefix_frames, revision.window_frames, revision.guard_frames, revises=True)
  first_s, whole_s = state.speed.revision_s(plan)
  # A first sound that comes late is still heard at once, while one that comes early has to wait.
  start_s = state.committed_s + min((each_s for _, each_s, _ in state.speed.revisions), default=first_s / 2)
  start_frame = max(math.floor((state.bars.next_bar(start_s) if state.bars else start_s) / geometry.frame_s), plan.prefix_frames)
  # It goes no further than its draft. A longer prefix fills the window.
  prefix_frames = plan.prefix_frames + max(0, start_frame + plan.new_frames - state.end_frame)
  plan = replace(plan, start_frame=start_frame, prefix_frames=prefix_frames)

  left_s = (plan.end_frame - geometry.lag_frames) * geometry.frame_s - state.committed_s - state.cancel_s - whole_s
  fits = prefix_frames <= min(start_frame, geometry.prefix_frames)
  has_preview = plan.new_frames >= revision.preview_frames + geometry.lag_frames
  shortest = geometry.window_frames[0]
  recovers = left_s >= state.lead_s(shortest) + REVISION_MARGIN_S and state.lead_s(shortest) < state.new_s(shortest)
  in_the_run = state.finish_s is None or start_frame * geometry.frame_s < state.finish_s
  return plan if fits and has_preview and recovers and in_the_run else None


def _cut_ahead(state: PolicyInput) -> WindowPlan | None:
  """The shortest section that leaves time for a refill and the margin, whether it lands or comes too late."""
  refill_lead_s = state.lead_s(state.longest_window)
  frame_s = state.geometry.frame_s
  for window, bars in itertools.product(state.geometry.window_frames, (state.bars, None) if state.bars else (None,)):
    start_frame = _earliest_frame(state, window, fades_in=state.paced)
    plan = _plan(state, round(bars.next_bar(start_frame * frame_s) / frame_s) if bars else start_frame, window)
    if_late_s = state.buffer_s - state.lead_s(window) - (0.0 if state.cutting else MARGIN_S)  # or a withdrawn change lands
    if_landed_s = plan.new_frames * frame_s - (0.0 if window == state.longest_window else MARGIN_S)  # No refill brings more.
    survives_a_miss = state.closed or state.urgent or not state.playing or if_late_s >= refill_lead_s
    in_the_run = state.finish_s is None or plan.start_frame * frame_s < state.finish_s
    if plan.start_frame < state.end_frame and in_the_run and survives_a_miss and (plan.final or if_landed_s >= refill_lead_s):
      return plan
  return None


def _append(state: PolicyInput) -> WindowPlan:
  """The next section: the outro if one reaches the end of the run, or else the longest that comes in time."""

  def backed_up(plan: WindowPlan, start_frame: int) -> WindowPlan:
    start_frame = min(max(start_frame, _earliest_frame(state, plan.window_frames)), state.end_frame)
    earlier = _plan(state, start_frame, plan.window_frames)
    return earlier if earlier.final == plan.final else plan

  plans = [_plan(state, state.end_frame, window) for window in state.geometry.window_frames]
  last = next((plan for plan in plans if plan.final), None)
  if last and not state.outro_failed:
    # Start it early enough that the model's own ending falls on the last second.
    return backed_up(last, last.start_frame - (last.end_frame - _finish_frame(state)))
  in_time = next((plan for plan in reversed(plans) if _comes_in_time(state, plan.window_frames)), plans[-1])
  plan = last or (state.paced and _paced_append(state, plans)) or in_time
  # What spoilt the last attempt may be its prefix, whose last frames were never decoded and so not checked.
  return backed_up(plan, state.end_frame - BACK_UP_LAGS * state.rejections * state.geometry.lag_frames)


def _paced_append(state: PolicyInput, ordinary: list[WindowPlan]) -> WindowPlan | None:
  """The longest section that has its whole lead and gains time, or the shortest while a change waits to be revised in."""
  longer = [window for window in state.geometry.long_window_frames if window <= state.usual_window]
  long = [_plan(state, state.end_frame, window) for window in (longer if state.playing else longer[:1])]
  safe = [
    plan
    for plan in (*ordinary, *(plan for plan in long if not plan.final))
    if not state.playing or state.lead_s(plan.window_frames) <= state.buffer_s
    if plan in long or _comes_in_time(state, plan.window_frames)
  ]
  if safe and state.changed and state.revisable and state.lead_s(safe[0].window_frames) < state.new_s(safe[0].window_frames) / 2:
    return safe[0]
  return safe[-1] if safe else None


def _comes_in_time(state: PolicyInput, window_frames: int) -> bool:
  """A short section costs more for each second, so it helps only if it still gains time."""
  compose_s = state.compose_s(window_frames)
  return not state.playing or compose_s + state.speed.prepare_s < min(state.buffer_s, state.new_s(window_frames))


def _earliest_frame(state: PolicyInput, window_frames: int, *, fades_in: bool = False) -> int:
  """A section that `fades_in` may come after its start, so it needs only the time that has been measured."""
  if fades_in and state.playing:
    lead_s = state.cancel_s + state.speed.prepare_s + state.compose_s(window_frames) + state.speed.handover_s
    start_frame = math.ceil((state.committed_s + lead_s) / state.geometry.frame_s)
  else:
    lead_s = state.lead_s(window_frames) if state.playing else 0.0
    start_frame = math.ceil((state.committed_s + lead_s) / state.geometry.frame_s) + state.geometry.lag_frames
  return max(start_frame, round(FIRST_CUT_S / state.geometry.frame_s), state.geometry.lag_frames + 1)


def _plan(state: PolicyInput, start_frame: int, window_frames: int) -> WindowPlan:
  return _with_ending(
    state, WindowPlan(start_frame, min(state.prefix_frames, start_frame), window_frames, state.geometry.guard_frames)
  )


def _with_ending(state: PolicyInput, plan: WindowPlan) -> WindowPlan:
  final = _final(state, plan)
  return final if state.finish_s is not None and final.end_frame >= _finish_frame(state) else plan


def _final(state: PolicyInput, plan: WindowPlan) -> WindowPlan:
  """Once an outro has failed, the next takes no chance on the model's own ending."""
  return replace(plan, guard_frames=plan.guard_frames if state.outro_failed else state.geometry.final_guard_frames, final=True)


def _finish_frame(state: PolicyInput) -> int:
  assert state.finish_s is not None
  return math.ceil(state.finish_s / state.geometry.frame_s - 1e-6)  # Less than a sample, against rounding.
