"""Tracks the requests to the worker: the one in flight, its retries, the speed that results show, and what became of outros."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec

from ace_tiny.errors import Failure, Setting
from ace_tiny.prompt import Prompt
from composer.music.policy import PolicyInput, SpeedEstimate, WindowPlan
from composer.music.roles import CLOSING
from composer.music.score import MusicTarget
from composer.protocol.worker import NO_ADAPTER, Compose, Ready, Timing

MAX_REJECTIONS = 5  # in a row, when there is no listener to keep trying for
SEEDS = 2**63


def request_for(
  target: MusicTarget, plan: WindowPlan, ready: Ready, section_prompt: Callable[[Prompt], Prompt], *, serial: int, seed: int
) -> Compose:
  """The request for a target's music in a window, with no prefix yet. At either end of a blend, one prompt is enough."""

  def prompt(caption: str) -> Prompt:
    return section_prompt(msgspec.structs.replace(target.prompt, caption=caption))

  blend = prompt(target.blend) if target.blend and ready.geometry.blends and 0 < target.weight < 1 else None
  offered = target.adapter in (None, NO_ADAPTER, *ready.adapters)  # An archive may name one that has gone.
  return Compose(
    serial=serial,
    prompt=prompt(target.blend if target.blend and target.weight > 0.5 and not blend else target.prompt.caption),
    seed=seed % SEEDS,
    window_frames=plan.window_frames,
    guard_frames=plan.guard_frames,
    timbre=ready.timbre,
    final=plan.final,
    state=target.state,
    blend=blend,
    weight=target.weight if blend else 0.0,
    adapter=target.adapter if offered else None,
    adapter_scale=target.adapter_scale if offered else None,
  )


@dataclass(frozen=True)
class PendingRequest:
  """A request that has been sent to the worker, and what it was made from."""

  plan: WindowPlan
  request: Compose
  target: MusicTarget
  role: str
  at_frame: int  # where on the timeline its result begins
  sent_s: float
  outage_s: float = 0.0  # from then until a new worker was ready for it
  shift_samples: int = 0  # by which its frames sound after their place, if it goes on from banked music
  changed: bool = False  # Its prefix may be another target's music.
  previewed_s: float | None = None  # when its first sound came
  for_bank: bool = False  # It has no place on the timeline.


@dataclass
class RequestTracker:
  """The request in flight. There is at most one: a new request cancels the last."""

  pending: PendingRequest | None = None
  serial: int = 0  # of the last request
  rejections: int = 0  # in a row
  worker_lost: bool = False  # Until a new one is ready, there is no telling when a section will come.
  speed: SpeedEstimate = field(default_factory=SpeedEstimate)
  _first_cancelled_s: float | None = None  # when a cut was first cancelled since the last result

  @property
  def placed(self) -> PendingRequest | None:
    """The request in flight, unless it is for the bank."""
    return self.pending if self.pending and not self.pending.for_bank else None

  def next_serial(self) -> int:
    """Banked music takes one too, so that each section of a run has its own."""
    self.serial += 1
    return self.serial

  def on_sent(self, pending: PendingRequest, *, cancels_cut: bool) -> None:
    if cancels_cut and self._first_cancelled_s is None:
      self._first_cancelled_s = pending.sent_s
    self.pending = pending

  def on_worker_ready(self, now_s: float) -> PendingRequest | None:
    """Return the request that has waited for this worker, if there is one, with the length of its outage."""
    was_lost = self.worker_lost
    self.worker_lost = False
    if not (was_lost and self.pending):
      return None
    self.pending = replace(self.pending, outage_s=now_s - self.pending.sent_s)
    return self.pending

  def on_result(self, timing: Timing, now_s: float) -> None:
    """Learn from how long the pending request took, and clear it."""
    assert self.pending
    pending = self.pending
    if pending.plan.revises:
      began_s = pending.sent_s + pending.outage_s
      self.speed = self.speed.revised(pending.plan, (pending.previewed_s or now_s) - began_s, now_s - began_s)
    else:
      self.speed = self.speed.after(pending.plan, timing).delayed(now_s - pending.sent_s - timing.prepare_s - timing.compose_s)
    self.clear()

  def on_preview(self, now_s: float) -> None:
    assert self.pending
    self.pending = replace(self.pending, previewed_s=now_s)

  def displace(self) -> None:
    """Banked music has taken the place of the request in flight, whose result is now for the bank."""
    assert self.pending
    self.pending, self._first_cancelled_s = replace(self.pending, for_bank=True), None

  def on_rejected(self, rejected: PendingRequest) -> None:
    self.rejections += 1
    if not rejected.request.opening:  # Nothing plays yet, so a lost opening is no sign of a slow worker.
      self.speed = self.speed.reviewed(lost_share=1.0)

  def on_spliced(self, plan: WindowPlan, end_frame: int) -> None:
    """`end_frame` falls short of the plan's if the section was trimmed."""
    self.rejections = 0
    self.speed = self.speed.reviewed(lost_share=(plan.end_frame - end_frame) / plan.new_frames)

  def clear(self) -> None:
    """Stop waiting for the pending request. If its result still comes, it is ignored."""
    self.pending = self._first_cancelled_s = None

  def cancelling_s(self, now_s: float) -> float:
    """For how long one cut has been cancelling another, with no result."""
    return 0.0 if self._first_cancelled_s is None else now_s - self._first_cancelled_s

  def require_retries_left(self) -> None:
    if self.rejections >= MAX_REJECTIONS:
      cause = f"{MAX_REJECTIONS} sections in a row were unfit to play."
      raise Failure(f"{cause} Try another caption, or ", Setting("precision", "fp32"), ".")


@dataclass
class EndingTracker:
  """The outros of a run: the final one, and those that a drive asks for as it nears its destination."""

  closed: bool = False  # The timeline's last section is final.
  outro_failed: bool = False  # A final section has been rejected, or has ended too soon.
  _drive_outro_until_frame: int = 0

  def on_rejected(self, rejected: PendingRequest) -> None:
    self.outro_failed |= rejected.plan.final and not rejected.request.opening

  def on_spliced(self, spliced: PendingRequest, *, final: bool, end_frame: int) -> None:
    """`final` is whether the section, as trimmed, ends the piece."""
    self.closed = final
    self.outro_failed |= spliced.plan.final and not final
    if spliced.target.arrangement == CLOSING:
      self._drive_outro_until_frame = end_frame
    else:
      self._drive_outro_until_frame = min(self._drive_outro_until_frame, spliced.at_frame)

  def on_banked(self) -> None:
    """Banked music has taken the place of any outro."""
    self.closed, self._drive_outro_until_frame = False, 0

  def has_unwanted_outro(self, wanted: MusicTarget, committed_frame: int) -> bool:
    """Whether a drive's outro is still to be played, though the drive has since found a new route."""
    return wanted.arrangement != CLOSING and committed_frame < self._drive_outro_until_frame

  def outro_missed(self, pending: PendingRequest | None, state: PolicyInput) -> bool:
    """Whether the outro that a `stop` asked for was rejected, or can no longer come in time."""
    if pending is None:
      return not self.closed
    return state.committed_s >= pending.at_frame * state.geometry.frame_s
