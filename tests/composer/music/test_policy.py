import functools
import math
import random
from dataclasses import replace

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from composer.backends.base import GEOMETRY
from composer.music.policy import PolicyInput, SpeedEstimate, WindowPlan, decide, dry_in_s, may_start, may_start_again, refill_s
from composer.protocol.worker import Timing


def state(buffer_s, compose_s, **rest):
  speed = SpeedEstimate().after(WindowPlan(0, 300, 1200, 200), Timing(compose_s))
  return PolicyInput(
    geometry=GEOMETRY, speed=speed, end_frame=3024, playing=True, head_s=120 - buffer_s, committed_s=120 - buffer_s, **rest
  )


def test_it_refills_at_30_s_or_sooner_for_a_slow_worker():
  assert decide(state(30.1, 10)) is None and decide(state(29.9, 10)).start_frame == 3024
  assert refill_s(state(0, 25)) == 1.2 * 25 + 0.25 + 4
  assert decide(state(100, 31)) is not None


def test_a_cut_starts_where_the_formula_says():
  measured = state(30, 4, changed=True, loose=True)
  measured = replace(measured, speed=measured.speed.after(WindowPlan(0, 200, 700, 200), Timing(1.5, prepare_s=0.5)))
  assert decide(measured).start_frame == 25 * 90 + math.ceil(25 * (1.2 * 2 + 0.25)) + 24


def test_sections_shorten_when_only_a_short_one_comes_in_time():
  assert [decide(state(buffer_s, 10)).window_frames for buffer_s in (20, 9, 8, 1)] == [1200, 950, 700, 1200]


def test_a_fast_worker_starts_after_the_opening_and_a_slow_one_fills_the_prebuffer():
  assert [may_start(replace(state(0, compose_s), end_frame=750)) for compose_s in (5, 21)] == [True, False]
  assert may_start(replace(state(0, 90), end_frame=1450))


class Policy(RuleBasedStateMachine):
  """A worker of steady speed that keeps up, a listener, and any pattern of steering."""

  @initialize(rtf=st.floats(0.005, 0.8), finish_s=st.none() | st.floats(1, 300))
  def begin(self, rtf, finish_s):
    self.cost_s = lambda plan: 28 * rtf * plan.window_frames / 1200
    self.state, self.plan, self.left_s = PolicyInput(geometry=GEOMETRY, finish_s=finish_s), None, 0.0
    self.decide()

  def decide(self):
    if self.state.end_frame and may_start(self.state):
      self.state = replace(self.state, playing=True)
    if plan := decide(self.state):
      assert plan.window_frames in GEOMETRY.window_frames and plan.prefix_frames <= plan.start_frame <= self.state.end_frame
      self.plan, self.left_s, self.state = plan, self.cost_s(plan), replace(self.state, busy=True, changed=False)

  @rule(loose=st.booleans())
  def steer(self, loose):
    self.state = replace(self.state, changed=True, loose=loose)
    self.decide()

  @rule(seconds=st.sampled_from([0.1, 1, 5, 30]))
  def listen(self, seconds):
    while seconds > 0 and self.state.head_s < (self.state.finish_s or math.inf):
      step_s = min(seconds, 0.25, self.left_s if self.plan else math.inf)
      seconds, self.left_s = seconds - step_s, self.left_s - step_s
      head_s = self.state.head_s + step_s * self.state.playing
      self.state = replace(self.state, head_s=head_s, committed_s=head_s)
      self.never_dry()
      if (plan := self.plan) and self.left_s <= 0:
        assert not plan.start_frame or (plan.start_frame - 24) / 25 >= head_s, "it would change what was played"
        speed = self.state.speed.after(plan, Timing(self.cost_s(plan)))
        self.plan, self.state = None, replace(self.state, speed=speed, busy=False, end_frame=plan.end_frame, closed=plan.final)
      self.decide()

  @invariant()
  def never_dry(self):
    state = self.state
    assert state.end_frame / 25 >= state.finish_s - 1e-6 if state.closed else not state.playing or state.buffer_s > 0


TestPolicy = Policy.TestCase
TestPolicy.settings = settings(max_examples=60, stateful_step_count=30)


def test_work_is_thrown_away_only_if_its_replacement_has_time_to_spare():
  assert may_start_again(state(27, 21.5)) and not may_start_again(state(22, 21.5)) and not may_start_again(state(3, 21.5))


def after_losses(measured, *shares):
  return replace(measured, speed=functools.reduce(SpeedEstimate.reviewed, shares, measured.speed))


def test_the_dry_time_counts_only_what_is_kept():
  """Sections of 21 s come every 25 s, when 60, 81, 102, ... s are queued. The tenth comes at 250 s, and 249 s are queued."""
  assert dry_in_s(state(60, 25)) is None
  assert dry_in_s(after_losses(state(60, 25), *[0, 0, 0, 1] * 2)) == pytest.approx(249)
  assert dry_in_s(after_losses(state(60, 25), *[1] * 8)) == pytest.approx(60)


def test_the_buffer_makes_room_for_as_many_retries_as_have_been_needed():
  lead_s, fine = 1.2 * 20 + 0.25, [0] * 30
  refills_s = [refill_s(after_losses(state(0, 20), *fine, *losses)) for losses in ([], [0.3], [1, 0, 1], [1, 1, 0])]
  assert refills_s == pytest.approx([30, 2 * lead_s + 4, 2 * lead_s + 4, 3 * lead_s + 4])


def test_the_buffer_makes_room_for_the_longest_that_a_worker_has_been_away():
  measured = state(0, 2)
  assert refill_s(replace(measured, speed=measured.speed.delayed(40).delayed(0))) == pytest.approx(1.2 * 2 + 0.25 + 40 + 4)


def test_the_time_that_new_lyrics_take_does_not_replace_that_of_a_new_caption():
  speed = functools.reduce(
    lambda speed, s: speed.after(WindowPlan(0, 300, 1200, 200), Timing(10, s)), [4, 1, 1, 1, 1], SpeedEstimate()
  )
  assert (speed.prepare_s, speed.usual_prepare_s) == (4, 1)


def paced_hour(rtf, seed, *, paced=True, rejected=()):
  """The least buffer and the windows of an hour's run. Each section's time is off by up to 10%, and 60% of it is the DiT's."""
  rng = random.Random(seed)
  state = PolicyInput(geometry=msgspec.structs.replace(GEOMETRY, long_window_frames=(1700, 2200)), paced=paced)
  least_s, windows = math.inf, []
  while state.head_s < 3600:
    state = replace(state, playing=state.playing or bool(state.end_frame and may_start(state)))
    plan = decide(state)
    took_s = 28 * rtf * (0.6 * plan.window_frames / 1200 + 0.4 * plan.new_frames / 700) * rng.uniform(0.9, 1.1) if plan else 1
    head_s = state.head_s + took_s * state.playing
    state = replace(state, head_s=head_s, committed_s=head_s)
    least_s = min(least_s, state.buffer_s) if state.playing else least_s
    if plan:
      windows.append(plan.window_frames)
      lost = len(windows) in rejected
      speed = state.speed.after(plan, Timing(took_s)).reviewed(float(lost))
      state = replace(state, speed=speed, end_frame=state.end_frame if lost else plan.end_frame)
  return least_s, windows[1:]


@pytest.mark.parametrize("rtf", [0.8, 0.9, 1.0, 1.05])
def test_longer_sections_keep_a_machine_near_real_time_from_running_dry(rtf):
  least_s, windows = paced_hour(rtf, 0)
  assert least_s > 4 and (set(windows) == {1200}) == (rtf == 0.8)


def test_a_machine_that_only_just_keeps_up_has_a_section_to_spare():
  assert paced_hour(0.8, 0, rejected=[20])[0] > 4 and paced_hour(0.8, 0, rejected=[20], paced=False)[0] < 0


def test_sections_stay_as_they_are_in_an_unpaced_run_and_where_longer_ones_would_not_keep_up():
  least_s, windows = paced_hour(1.05, 0, paced=False)
  assert least_s < 0 and max(windows) == max(paced_hour(3, 0)[1]) == 1200
