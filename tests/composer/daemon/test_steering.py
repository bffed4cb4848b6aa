"""Steering commands in whole runs on the virtual clock: what is promised, and what is then heard."""

from dataclasses import replace

import numpy as np
import pytest

from ace_tiny.errors import BadInput
from composer import events
from composer.music import acceptance
from composer.music.roles import ROLES
from composer.music.schedule import Schedule, ScheduleEntry
from composer.music.score import read_score
from composer.protocol.control import Steer, Stop
from evidence.soak.tone_backend import ToneBackend
from tests.composer.rig import RATE, WILD, Simulation, click, faulty, first_heard_s, levels_db, run_config


def steer(sim, **changes):
  return sim.steering.steer(Steer(**changes), latency_s=0.0).heard_in_s


@pytest.mark.parametrize("rtf", [0.02, 0.2])
def test_a_new_caption_cuts_ahead_and_is_heard_when_promised(rtf):
  sim = Simulation(run_config(), rtf=rtf).run(10)
  asked_s, promised_s = sim.mixer.played / RATE, steer(sim, caption=WILD)
  delay_s = first_heard_s(sim.run(60).pcm, WILD) - asked_s
  assert delay_s == pytest.approx(promised_s, abs=0.1)
  assert delay_s <= 1.2 * (28 * rtf) + 1.5  # T is at most that of a whole section
  assert sim.status.caption == WILD and not sim.status.fallback_loops and click(sim.pcm) < 0.02


def test_a_slow_worker_takes_the_change_at_its_next_append():
  sim = Simulation(run_config(), rtf=0.9).run(30)
  serial = sim.scheduler.requests.pending.request.serial
  asked_s, promised_s = sim.mixer.played / RATE, steer(sim, caption=WILD)
  assert first_heard_s(sim.run(100).pcm, WILD) - asked_s == pytest.approx(promised_s, abs=0.1)
  assert serial in [event.serial for event, _ in sim.sections] and not sim.status.fallback_loops


def test_a_role_keeps_the_whole_prefix_and_a_caption_does_not():
  sim = Simulation(run_config(), rtf=0.05).run(15)
  steer(sim, role="Pre-Chorus")
  assert (len(sim.requests[-1].prefix), sim.requests[-1].prompt.caption) == (300, f"calm, {ROLES['prechorus']}")
  steer(sim, bpm=140, key="E minor")
  assert (len(sim.requests[-1].prefix), sim.requests[-1].prompt.bpm, sim.requests[-1].prompt.keyscale) == (
    200,
    140,
    "E minor",
  )


def test_a_burst_collapses_to_its_last_command():
  sim = Simulation(run_config(), rtf=0.05).run(5)
  for caption in ("one", "two", "three", WILD):
    steer(sim, caption=caption)
  assert {event.caption for event, _ in sim.run(20).sections} == {"calm", WILD}


@pytest.mark.parametrize("rtf", [0.2, 0.3])
def test_a_correction_during_a_refill_replaces_the_command_and_is_heard_when_promised(rtf):
  sim, second = Simulation(run_config(), rtf=rtf), 1
  while not sim.run(second).scheduler.requests.pending:
    second += 1
  steer(sim, caption="oops")
  asked_s, promised_s = sim.run(second + 3).mixer.played / RATE, steer(sim, caption=WILD)
  assert first_heard_s(sim.run(second + 25).pcm, WILD) - asked_s == pytest.approx(promised_s, abs=0.1)
  assert {event.caption for event, _ in sim.sections} == {"calm", WILD} and not sim.status.fallback_loops


def test_a_change_that_waits_for_the_first_cut_of_a_run_is_heard_when_promised():
  sim = Simulation(run_config(), rtf=0.3)
  steer(sim.run(29), caption="one")
  steer(sim.run(30), caption="two")
  promised_s = steer(sim.run(33), caption=WILD)
  assert first_heard_s(sim.run(48).pcm, WILD) - 33 == pytest.approx(promised_s, abs=0.5)


@pytest.fixture(scope="module")
def undisturbed():
  return Simulation(run_config(), rtf=0.05).run(5).pcm


@pytest.mark.parametrize("rtf", [0.1, 0.4, 0.8])
def test_ceaseless_steering_never_drains_the_buffer(rtf):
  sim = Simulation(run_config(), rtf=rtf)
  for second in range(1, 80, 2):
    steer(sim.run(second), caption=f"take {second}")
  assert not sim.status.fallback_loops and sim.status.caption.startswith("take")


def test_tempo_steering_that_is_faster_than_composing_is_heard_and_leaves_a_buffer():
  """The shortest cut is 12 s, and takes 1.08 s."""
  sim = Simulation(run_config(), rtf=0.09)
  for second in range(1, 46):
    steer(sim.run(second), bpm=90 + second)
  heard = {sim.requests[event.serial - 1].prompt.bpm for event, _ in sim.sections}
  assert sim.status.min_buffer_s > 6 and len(heard) > 7


def test_a_change_that_waits_for_a_burst_to_land_is_heard_when_promised():
  sim = Simulation(run_config(), rtf=0.1)
  for second in (6, *range(12, 22)):  # The first shows how long a cut takes.
    steer(sim.run(second), bpm=90 + second)
    if sim.requests[-1].prompt.bpm != 90 + second:
      break
  asked_s, promised_s = sim.mixer.played / RATE, steer(sim, caption=WILD)
  assert WILD not in sim.requests[-1].prompt.caption
  assert first_heard_s(sim.run(asked_s + 8).pcm, WILD) - asked_s == pytest.approx(promised_s, abs=0.1)


def test_what_is_coming_is_all_that_has_yet_to_land():
  def coming():
    return (change := sim.steering.coming(0.0)) and (change.text, change.state, change.role)

  sim = Simulation(run_config(score=read_score("adventure", None, ROLES)), rtf=0.05).run(3)
  assert coming() is None
  steer(sim, state="battle")
  assert coming() == ("battle", "battle", None)
  steer(sim, role="auto", bpm=99, gain_db=-6, lowpass_hz=900)
  assert coming() == ("battle, auto, 99 bpm", "battle", "auto")
  assert (sim.run(9).status.state, coming(), sim.status.gain_db, sim.status.lowpass_hz) == ("battle", None, -6, 900)


def test_a_worker_that_reloads_gets_no_promise_and_its_cut_is_aimed_again():
  sim = Simulation(run_config(), rtf=0.05).run(5)
  sim.scheduler.on_lost()
  assert steer(sim, caption=WILD) is None and sim.steering.coming(0.0).text == WILD
  sim.clock.rtf = 100
  sim.run(15)
  sim.clock.rtf = 0.05
  sim.scheduler.on_ready(sim.scheduler.ready)
  sim.scheduler.act()
  due_s = sim.mixer.played / RATE + sim.steering.coming(0.0).in_s
  assert first_heard_s(sim.run(22).pcm, WILD) == pytest.approx(due_s, abs=0.1) and not sim.status.late_splices


def test_a_splice_that_comes_late_is_refused_and_the_old_music_goes_on():
  sim = Simulation(run_config(), rtf=0.05).run(5)
  steer(sim, caption=WILD)
  sim.clock.rtf = 0.3
  sim.run(45)
  assert sim.status.late_splices == 1 and first_heard_s(sim.pcm, WILD) > 10
  assert click(sim.pcm) < 0.02 and not sim.status.fallback_loops


def test_a_cut_that_falls_silent_early_does_not_replace_the_buffer():
  class Halting(ToneBackend):
    def compose(self, request, progress):
      state, pcm = super().compose(request, progress)
      pcm[6 * RATE :] *= request.serial != 3
      return state, pcm

  sim = Simulation(run_config(), Halting(), rtf=0.25).run(10)
  steer(sim, role="chorus")
  assert (sim.run(40).status.rejected_sections, sim.status.fallback_loops, sim.status.role) == (1, 0, "chorus")


def test_a_state_sets_the_music_and_plays_its_stinger_once():
  def played(*states):
    sim = Simulation(run_config(score=read_score("adventure", None, ROLES)), rtf=0.05).run(3)
    sim.asked_s = sim.mixer.played / RATE
    for state in states:
      steer(sim, state=state)
    return sim.run(12)

  plain, once, twice = played(), played("Battle"), played("battle", "battle")
  assert (once.status.state, once.status.role, once.requests[-1].prompt.bpm) == ("battle", "chorus", 144)
  differing = np.flatnonzero((once.pcm[: 5 * RATE] != plain.pcm[: 5 * RATE]).any(axis=1))
  assert 0 <= differing[0] / RATE - once.asked_s < 0.005
  assert np.array_equal(once.pcm, twice.pcm)


@pytest.mark.parametrize(
  "bad",
  [
    {"role": "solo"},
    {"state": "battle"},
    {"event": "boom"},
    {"caption": " "},
    {"key": "banana"},
    {"weight": 0.5},
    {"hold_s": 9},
    {"queue": True},
  ],
)
def test_a_refused_command_changes_nothing(bad, undisturbed):
  sim = Simulation(run_config(), rtf=0.05).run(1)
  with pytest.raises(BadInput):
    steer(sim, gain_db=-20, bpm=90, **bad)
  assert np.array_equal(sim.run(5).pcm, undisturbed[: len(sim.pcm)])
  assert sim.scheduler.targets.wanted.prompt.bpm is None


@pytest.mark.parametrize(("rtf", "outro"), [(0.1, True), (2, False)])
def test_stop_composes_an_outro_if_there_is_time_and_else_fades(rtf, outro):
  sim = Simulation(run_config(), rtf=rtf).run(15)
  asked_s, reply = sim.mixer.played / RATE, sim.steering.answer(Stop(), 0.0)
  assert reply.outro == outro == (sim.run().status.role == "outro")
  assert len(sim.pcm) / RATE - asked_s == pytest.approx(reply.ends_in_s, abs=0.05)
  assert levels_db(sim.pcm)[-1] < -50 and click(sim.pcm) < 0.02


@pytest.mark.parametrize("trouble", ["silent", "late"])
def test_an_outro_that_fails_gives_way_to_a_fade(tmp_path, trouble):
  sim = Simulation(run_config(), faulty({3: ["silence"]} if trouble == "silent" else {}, tmp_path).load(), rtf=0.1).run(15)
  assert sim.steering.answer(Stop(), 0.0).outro
  sim.clock.rtf = 5 if trouble == "late" else 0.1
  assert [event.outro for event in sim.run().events.of(events.Ending)] == [True, False]
  assert len(sim.pcm) < 25 * RATE and levels_db(sim.pcm[: -3 * RATE]).min() > -25


def test_a_cut_allows_for_the_time_that_the_daemon_takes_over_a_section(monkeypatch):
  def slowly(*arguments):
    """As on a real clock, where the music plays on meanwhile."""
    sim.clock._now_s += 0.8
    for _ in range(40 * sim.mixer.sounding):
      sim.blocks.append(sim.mixer.block())
    sim.clock._played_s = sim.mixer.played / RATE
    return analysed(*arguments)

  analysed, sim = acceptance.analysed, Simulation(run_config(), rtf=0.005)
  monkeypatch.setattr(acceptance, "analysed", slowly)
  sim.run(3)
  steer(sim, caption=WILD)
  assert first_heard_s(sim.run(12).pcm, WILD) < 7 and not sim.status.late_splices


def heard_after_s(sim, promised_s):
  asked_s = sim.mixer.played / RATE
  return first_heard_s(sim.run(asked_s + 1.25 * promised_s).pcm[round(asked_s * RATE) :], WILD)


def test_on_a_worker_that_is_far_too_slow_the_promise_counts_the_loops():
  sim = Simulation(run_config(), rtf=2.8, paced=True).run(20)
  promised_s = steer(sim, caption=WILD)
  assert promised_s == pytest.approx(heard_after_s(sim, promised_s), rel=0.1) and sim.status.fallback_loops > 5


def test_the_status_corrects_a_promise_when_the_worker_slows_down():
  sim = Simulation(run_config(), rtf=0.6, paced=True).run(2)
  promised_at_s = sim.mixer.played / RATE + steer(sim, caption=WILD)
  sim.clock.rtf = 1.5
  overdue_s, timed_s = (sim.run(second).mixer.played / RATE + sim.steering.coming(0.0).in_s for second in (35, 55))
  assert promised_at_s + 10 < overdue_s
  left_s = timed_s - sim.mixer.played / RATE
  assert left_s == pytest.approx(heard_after_s(sim, left_s), rel=0.2)


def test_a_schedule_and_a_request_change_the_music_of_an_unpaced_run():
  score = read_score("adventure", None, ROLES)
  entries = [ScheduleEntry(state=name, duration="10 s") for name in ("explore", "town")]
  sim = Simulation(run_config(score=replace(score, schedule=Schedule.of(entries, "UTC", score.states))), rtf=0.05).run(1)
  steer(sim, state="cave", queue=True, hold_s=9)
  commands = [(command.source, command.target.state) for command in sim.run(22).events.of(events.Commanded)]
  assert commands == [("queue", "cave"), ("schedule", "town"), ("schedule", "explore")]
