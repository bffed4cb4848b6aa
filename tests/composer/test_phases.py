"""The table of transitions, and the phase that the status shows."""

import itertools

import pytest

from composer.phases import TRANSITIONS, Phase, RunState, Trigger

ORDER = list(Phase)


def phases_after(*triggers):
  state = RunState()
  for trigger in triggers:
    state.fire(trigger)
    yield state.phase


def test_a_run_that_is_stopped_and_then_interrupted_goes_through_every_phase():
  assert list(phases_after(Trigger.READY, Trigger.START, Trigger.OUTRO, Trigger.FADE, Trigger.END)) == ORDER[1:]


def test_no_transition_goes_back():
  assert all(ORDER.index(after) >= ORDER.index(before) for before, row in TRANSITIONS.items() for after in row.values())


@pytest.mark.parametrize("phase", ORDER[:-1])
def test_a_run_can_fade_and_can_end_in_any_phase(phase):
  assert (TRANSITIONS[phase][Trigger.FADE], TRANSITIONS[phase][Trigger.END]) == (Phase.FADING, Phase.ENDED)


@pytest.mark.parametrize("phase", ORDER[1:-1])
def test_a_replacement_worker_changes_no_phase(phase):
  assert TRANSITIONS[phase][Trigger.READY] is phase


@pytest.mark.parametrize(
  ("phase", "trigger"),
  [
    *((phase, Trigger.START) for phase in Phase if phase not in (Phase.WARMING, Phase.BUFFERING)),
    *((phase, Trigger.OUTRO) for phase in Phase if phase is not Phase.PLAYING),
    *itertools.product([Phase.ENDED], [Trigger.READY, Trigger.FADE, Trigger.END]),
  ],
)
def test_a_transition_that_makes_no_sense_is_refused(phase, trigger):
  state = RunState(phase)
  with pytest.raises(KeyError):
    state.fire(trigger)
  assert state.phase is phase


@pytest.mark.parametrize(
  ("holds", "labels"),
  [
    ({}, "warming buffering playing ending ending ended"),
    ({"parked": True}, "parked parked parked ending ending ended"),
    ({"parked": True, "paused": True}, "paused paused paused ending ending ended"),
  ],
)
def test_a_hold_is_shown_until_the_run_is_ending(holds, labels):
  assert [RunState(phase, **holds).label for phase in Phase] == labels.split()
