"""What a command makes of the music, and the steps of a timed move."""

from dataclasses import replace

import pytest

from ace_tiny.errors import BadInput
from composer.music.commands import TimedMoves, change
from composer.music.roles import ROLES
from composer.music.score import read_score
from composer.protocol.control import Steer

SCORE = read_score("adventure", None, ROLES)
EXPLORE, BATTLE = (SCORE.state(name)[0] for name in ("explore", "battle"))


def after(*steers, target=EXPLORE):
  intensity = None
  for steer in steers:
    changed = change(SCORE, target, intensity, steer)
    target, intensity = changed.target, changed.intensity
  return target


def test_a_weight_blends_a_caption_or_a_state_into_what_plays_and_can_be_moved_alone():
  assert after(Steer(caption="rain", weight=0.3), Steer(weight=0.6)) == replace(EXPLORE, blend="rain", weight=0.6)
  assert after(Steer(state="Battle", weight=0.3)) == replace(EXPLORE, blend=BATTLE.prompt.caption, weight=0.3)


@pytest.mark.parametrize(("weight", "kept"), [(0.3, EXPLORE.prompt.caption), (0.7, "rain")])
def test_a_third_caption_takes_the_place_of_the_weaker(weight, kept):
  target = after(Steer(caption="rain", weight=weight), Steer(caption="wind", weight=0.2))
  assert (target.prompt.caption, target.blend, target.weight) == (kept, "wind", 0.2)


def test_a_plain_caption_or_state_ends_a_blend_and_keeps_the_adapter():
  blended = after(Steer(caption="rain", weight=0.3, adapter="tape"))
  assert after(Steer(state="battle"), target=blended) == replace(BATTLE, adapter="tape", adapter_scale=1.0)
  assert after(Steer(caption="wind"), target=blended).blend is None


@pytest.mark.parametrize("steer", [Steer(weight=0.5), Steer(caption=" ", weight=0.5), Steer(state="nowhere", weight=0.5)])
def test_a_weight_needs_a_caption(steer):
  with pytest.raises(BadInput):
    after(steer)


def test_a_state_that_is_named_prevails_over_that_of_an_intensity():
  assert after(Steer(intensity=1.0)) != after(Steer(intensity=0.0))
  assert after(Steer(intensity=1.0, state="town")).state == "town"


def steps(steer, *, interrupted_by=None):
  moves, first = TimedMoves().after(steer, SCORE, EXPLORE, None, 10.0)
  if interrupted_by:
    moves, _ = moves.after(interrupted_by, SCORE, after(first), None, 10.1)
  return [first, *filter(None, (moves.due(10 + tenths / 10, after(first)) for tenths in range(50)))]


def test_a_move_goes_in_even_steps_and_ends_on_what_was_asked():
  assert [step.weight for step in steps(Steer(caption="rain", weight=0.8, over_s=2))] == [0.2, 0.4, 0.6, 0.8]
  assert [step.adapter_scale for step in steps(Steer(adapter="tape", over_s=1))] == [0.5, 1.0]
  assert after(*steps(Steer(state="battle", over_s=2))) == BATTLE
  assert after(*steps(Steer(state="battle", over_s=0.1))) == BATTLE


def test_a_command_ends_the_move_of_what_it_sets_and_no_other():
  move = Steer(caption="rain", over_s=2)
  assert [len(steps(move, interrupted_by=by)) for by in (Steer(state="town"), Steer(weight=0.1), Steer(gain_db=-3))] == [1, 1, 4]
