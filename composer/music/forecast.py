"""Foretells when a request will be done, when a change will be heard, and when the buffer will run dry. It reads no clock."""

from dataclasses import dataclass, replace

from composer.music import policy
from composer.music.acceptance import LOOP_S
from composer.music.policy import PolicyInput, SpeedEstimate, WindowPlan
from composer.music.requests import PendingRequest

NEW_PREDICTION_S = 1.0  # A prediction that moves by less is not news.


@dataclass
class DryForecast:
  """Where on the timeline the log last said that the buffer will run dry."""

  dry_at_s: float | None = None
  ever_dry: bool = False

  def update(self, dry_at_s: float | None) -> bool:
    """Return whether the prediction is news."""
    before_s = self.dry_at_s
    if before_s == dry_at_s or (before_s is not None and dry_at_s is not None and abs(dry_at_s - before_s) <= NEW_PREDICTION_S):
      return False
    self.dry_at_s = dry_at_s
    self.ever_dry |= dry_at_s is not None
    return True


def due_in_s(speed: SpeedEstimate, pending: PendingRequest, now_s: float) -> float:
  """The time until a request's result. One that is overdue is taken to need half as long again as it has overrun."""
  left_s = pending.sent_s + pending.outage_s + _work_s(speed, pending.plan, pending.changed) - now_s
  return max(left_s, -left_s / 2)


def reached_in_s(state: PolicyInput, frame: int) -> float | None:
  """The time until the listener comes to a frame that is queued, or None if the run ends first."""
  at_s = frame * state.geometry.frame_s
  return max(0.0, at_s - state.head_s) if state.finish_s is None or at_s < state.finish_s else None


def heard_in_s(state: PolicyInput, pending: PendingRequest | None, brings_it: bool, now_s: float) -> float | None:
  """When a change that is not yet on the timeline will be heard, or None if the run ends first.

  `brings_it` says whether the request in flight has the change, or the one after it will.
  """
  if not pending:
    return reached_in_s(state, state.end_frame)
  plan = pending.plan
  wait_s = due_in_s(state.speed, pending, now_s)
  if pending.for_bank:
    return wait_s
  if brings_it and plan.revises:
    first_s = 0.0 if pending.previewed_s else abs(pending.sent_s + state.speed.revision_s(plan)[0] - now_s)
    return _after_waiting(state, plan, first_s, 0.0)
  cuts = plan.start_frame < state.end_frame and not plan.revises
  misses = cuts and state.committed_s + wait_s > plan.start_frame * state.geometry.frame_s + policy.MAX_CUT_LATE_S
  if brings_it and not misses:
    return _after_waiting(state, plan, wait_s, 0.0)

  looped_s = _looped_s(state, plan, wait_s)
  slowdown = (now_s + wait_s - pending.sent_s - pending.outage_s) / max(_work_s(state.speed, plan, pending.changed), 1e-9)
  speed = state.speed if plan.revises else state.speed.expecting(plan)
  state = replace(state, speed=speed) if misses else replace(state, speed=speed, end_frame=plan.end_frame, closed=plan.final)
  plan = policy.plan_after(state, wait_s - looped_s)
  work_s = speed.revision_s(plan)[0] if plan.revises else _work_s(speed, plan, changed=True)
  return _after_waiting(state, plan, wait_s + slowdown * work_s, looped_s)


def _after_waiting(state: PolicyInput, plan: WindowPlan, wait_s: float, looped_s: float) -> float | None:
  """When a section is heard that takes `wait_s` to come, if loops have held the timeline back by `looped_s` before it."""
  reached_s = reached_in_s(state, plan.start_frame)
  if reached_s is None:
    return None
  heard_s = max(wait_s, reached_s + looped_s + _looped_s(state, plan, wait_s - looped_s))
  return heard_s if state.finish_s is None or state.head_s + heard_s < state.finish_s else None


def _looped_s(state: PolicyInput, plan: WindowPlan, wait_s: float) -> float:
  """For how long loops will play before an append that takes `wait_s` to come. The last is played to its end."""
  late_s = wait_s - state.buffer_s
  return -(-late_s // LOOP_S) * LOOP_S if late_s > 0 and plan.start_frame >= state.end_frame else 0.0


def _work_s(speed: SpeedEstimate, plan: WindowPlan, changed: bool) -> float:
  if plan.revises:
    return speed.revision_s(plan)[1]
  prepare_s = speed.prepare_s if changed else speed.usual_prepare_s
  return prepare_s + speed.expecting(plan).compose_s(plan.window_frames, plan.new_frames)
