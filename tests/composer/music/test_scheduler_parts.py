"""Each part of the scheduler's state, fed directly with no run around it."""

from dataclasses import replace

import numpy as np
import pytest

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from ace_tiny.errors import Failure
from ace_tiny.prompt import Prompt
from composer.backends.base import GEOMETRY
from composer.music.acceptance import SectionAcceptor, SectionRejected
from composer.music.policy import PolicyInput, WindowPlan
from composer.music.requests import EndingTracker, PendingRequest, RequestTracker
from composer.music.roles import CLOSING
from composer.music.score import MusicTarget, Score
from composer.music.targets import TargetQueue
from composer.music.timeline import BeatMap, Placement, SectionBeats, Timeline
from composer.protocol.worker import Compose, Section, Timing

CALM = MusicTarget(Prompt("calm"))
WILD = MusicTarget(Prompt("wild"))
ARRIVING = replace(CALM, arrangement=CLOSING)


def pending(target=CALM, *, sent_s=0.0, final=False, opening=False):
  """A request for 300 new frames from frame 750."""
  plan = WindowPlan(750, 300, 800, 200, final)
  prefix = np.zeros((300, GEOMETRY.state_width), np.float32)
  request = Compose(
    serial=1, prompt=target.prompt, seed=0, window_frames=800, guard_frames=200, prefix=prefix, opening=opening, final=final
  )
  return PendingRequest(plan, request, target, "verse", 750 - GEOMETRY.lag_frames, sent_s)


def noise(pending, gain_db=0.0):
  start, stop = pending.request.span(GEOMETRY)
  state = np.zeros((pending.request.kept_frames - start, GEOMETRY.state_width), np.float32)
  pcm = 0.2 * 10 ** (gain_db / 20) * np.random.default_rng(0).standard_normal(((stop - start) * GEOMETRY.frame_samples, 2))
  return Section(serial=1, state=state, pcm=pcm.astype(np.float32), timing=Timing(1.0))


def test_a_splice_replaces_the_rest_of_the_timeline_and_forgetting_keeps_its_frame_numbers():
  timeline = Timeline()
  for frame, value in ((0, 1), (6, 2)):
    timeline.splice(
      Placement(frame), np.full((10, 3), value, np.float32), SectionBeats(frame / 25, BeatGrid(), Key()), head_s=0.0
    )
  timeline.forget_before(4)
  assert (timeline.sections, timeline.end_frame, timeline.beats.at(1.0).start_s) == (2, 16, 6 / 25)
  assert timeline.before(8, 4)[:, 0].tolist() == [1, 1, 2, 2]


def test_a_burst_of_cuts_is_timed_from_its_first_cancellation_until_a_result():
  requests = RequestTracker()
  for sent_s, cancels_cut in ((1.0, False), (2.0, True), (3.0, True)):
    requests.on_sent(pending(sent_s=sent_s), cancels_cut=cancels_cut)
  assert requests.cancelling_s(5.0) == 3.0
  requests.on_result(Timing(1.5), now_s=7.0)
  assert (requests.pending, requests.cancelling_s(8.0), requests.speed.delays_s) == (None, 0.0, (2.5,))


def test_a_request_has_an_outage_only_if_its_worker_was_lost():
  requests = RequestTracker(pending(sent_s=1.0))
  assert requests.on_worker_ready(4.0) is None
  requests.worker_lost = True
  assert requests.on_worker_ready(9.0).outage_s == 8.0 and not requests.worker_lost


def test_only_rejections_in_a_row_use_up_the_retries():
  requests = RequestTracker()
  for _ in range(2):
    requests.on_spliced(pending().plan, end_frame=1050)
    for _ in range(4):
      requests.on_rejected(pending())
    requests.require_retries_left()
  requests.on_rejected(pending())
  with pytest.raises(Failure, match="5 sections in a row"):
    requests.require_retries_left()


def test_a_target_needs_a_cut_until_it_is_in_flight_and_is_coming_until_it_is_played():
  targets = TargetQueue(Score(CALM))
  targets.splice(0, CALM)
  targets.steer(WILD, on_bar=False)
  assert [targets.needs_cut(in_flight) for in_flight in (None, CALM, WILD)] == [True, True, False]
  targets.splice(100, WILD)
  targets.play_until(100)
  assert (targets.needs_cut(None), targets.last_frame, targets.coming(2.0).text) == (False, 100, "wild")
  targets.play_until(101)
  assert (targets.last, targets.last_frame) == (WILD, None)


def test_a_drives_roles_take_turns_and_give_way_to_a_role_that_is_held():
  targets = TargetQueue(Score(CALM))
  assert [targets.arrange(("verse", "chorus")) for _ in range(2)] == [True, False]
  roles = []
  for frame in (0, 700, 1400):
    roles.append(targets.drive_role)
    targets.splice(frame, targets.wanted)
  assert roles == ["verse", "chorus", "verse"]
  targets.steer(replace(CALM, role="bridge"), on_bar=False)
  assert not targets.arrange(("chorus",)) and targets.drive_role is None


@pytest.mark.parametrize(("target", "rejections", "passes"), [(CALM, 0, False), (CALM, 1, True), (WILD, 0, True)])
def test_a_sudden_fall_in_level_is_rejected_unless_it_comes_again_or_was_asked_for(target, rejections, passes):
  acceptor = SectionAcceptor()
  state = PolicyInput(geometry=GEOMETRY, rejections=rejections)
  loud = acceptor.check(pending(), noise(pending()), state, stopping=False)
  acceptor.accept(acceptor.offer(pending(), loud, at_sample=0, beats=BeatMap(), arrived_s=0.0))
  soft = pending(target)
  if passes:
    assert not acceptor.check(soft, noise(soft, -15), state, stopping=False).trimmed
  else:
    with pytest.raises(SectionRejected, match="from a fade"):
      acceptor.check(soft, noise(soft, -15), state, stopping=False)


def test_an_outro_has_failed_if_it_is_rejected_or_ends_too_soon_but_an_opening_has_not():
  rejected, short, opening = EndingTracker(), EndingTracker(), EndingTracker()
  rejected.on_rejected(pending(final=True))
  short.on_spliced(pending(final=True), final=False, end_frame=900)
  opening.on_rejected(pending(final=True, opening=True))
  assert [ending.outro_failed for ending in (rejected, short, opening)] == [True, True, False]


def test_a_drives_outro_is_unwanted_from_a_new_route_until_it_is_played_or_replaced():
  ending = EndingTracker()
  ending.on_spliced(pending(ARRIVING), final=False, end_frame=1050)
  assert [ending.has_unwanted_outro(*case) for case in ((ARRIVING, 800), (CALM, 800), (CALM, 1050))] == [False, True, False]
  ending.on_spliced(pending(), final=False, end_frame=1050)
  assert not ending.has_unwanted_outro(CALM, 800)


def test_an_outro_is_missed_once_the_listener_reaches_its_start_or_if_none_is_left():
  def missed(ending, in_flight, committed_s):
    return ending.outro_missed(in_flight, PolicyInput(geometry=GEOMETRY, committed_s=committed_s))

  assert [missed(EndingTracker(), pending(final=True), at_s) for at_s in (29.0, 29.1)] == [False, True]
  assert [missed(EndingTracker(closed=closed), None, 0.0) for closed in (True, False)] == [False, True]
