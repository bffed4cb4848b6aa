"""What holds an endless piece together: the guard tail, one tempo and key, lyrics that advance, and the level."""

import msgspec
import numpy as np
import pyloudnorm
import pytest

from ace_tiny.prompt import Prompt
from composer import events
from composer.protocol.control import Steer
from evidence.soak.behaviours import ENDED, LEVEL, MisbehavingBackend
from evidence.soak.tone_backend import ToneBackend
from tests import band
from tests.composer.rig import CALM, RATE, WILD, Simulation, faulty, levels_db, run_config


def test_an_ending_is_neither_played_nor_gone_on_from_and_costs_no_section():
  sim = Simulation(run_config(), MisbehavingBackend(("endings",))).run(200)
  assert not sim.status.trimmed_sections + sim.status.rejected_sections + sim.status.fallback_loops
  assert all(np.allclose(request.prefix[:, 0], LEVEL) for request in sim.requests[1:])
  assert np.ptp(levels_db(sim.pcm[RATE:], 1.2)) < 1


@pytest.mark.parametrize("seconds", [31, 35, 58, 61, 63.5, 86])
def test_a_piece_has_one_outro_which_plays_its_fade(seconds):
  class Ending(MisbehavingBackend):
    def _envelope(self, request, times_s, rng):
      return np.interp(times_s[-1] - times_s, [3, 5], [ENDED, 1])

  sim = Simulation(run_config(seconds, role="auto"), Ending()).run()
  roles = [event.role for event, _ in sim.sections]
  assert roles.count("outro") == (seconds > 35) and not sim.status.rejected_sections + sim.status.trimmed_sections
  assert sim.sections[-1][1].state[-1, 0] < 0.05 * LEVEL and np.ptp(levels_db(sim.pcm[RATE : -3 * RATE], 1.2)) < 4


@pytest.mark.parametrize("seconds", [20, 34.5, 70])
def test_the_silence_before_an_opening_is_cut_off(seconds):
  sim = Simulation(run_config(seconds), MisbehavingBackend(("silent opening",))).run()
  assert not sim.status.rejected_sections and len(sim.pcm) == seconds * RATE
  assert levels_db(sim.pcm[RATE // 10 : -2 * RATE]).min() > -25


def test_the_slope_counts_all_the_work_and_only_the_music_that_was_kept(tmp_path):
  """Four requests of 30, 28, 28 and 28 s, of which the third is rejected."""
  sim = Simulation(run_config(), faulty({3: ["silence"]}, tmp_path).load(), rtf=0.2).run(45)
  assert len(sim.requests) == 4 and sim.status.buffer_slope == pytest.approx(86 / (0.2 * 114) - 1)


class Band(ToneBackend):
  def compose(self, request, progress):
    state, pcm = super().compose(request, progress)
    return state, band.play("rock", 112, len(pcm) / RATE, tonic=9, mode="minor")[0]


def metas(sim):
  return [(request.prompt.bpm, request.prompt.keyscale) for request in sim.requests]


def test_the_tempo_and_key_that_are_heard_in_the_opening_go_with_every_later_section():
  sim = Simulation(run_config(), Band(), rtf=0.1).run(5)
  sim.steering.steer(Steer(caption=WILD), 0.0)
  assert metas(sim.run(10))[:3] == [(None, None), (112, "A minor"), (112, "A minor")]
  sim.steering.steer(Steer(bpm=90), 0.0)
  assert metas(sim.run(20))[-1] == (90, "A minor")


def test_the_listener_comes_before_the_planner_and_the_planner_before_what_is_heard():
  class Planning(Band):
    def plan(self, prompt, seed, progress):
      return msgspec.structs.replace(prompt, bpm=77, keyscale="F major")

  assert set(metas(Simulation(run_config(prompt=Prompt(CALM, bpm=140)), Planning()).run(1))) == {(140, "F major")}


def test_each_window_gets_its_own_lines_and_their_tag_sets_the_role():
  """Lines are 4 s long and start at 8 s. The windows cover 0 to 38 s, 18 to 66 s and 46 to 94 s."""
  chorus, verse = ([f"{name} {number}" for number in range(count)] for name, count in (("la", 12), ("da", 12)))
  prompt = Prompt(CALM, lyrics="\n".join(["[Chorus - loud]", *chorus, "", "[verse 2]", *verse]))
  first, second, third, *_ = (request.prompt for request in Simulation(run_config(prompt=prompt, role="auto")).run(60).requests)
  assert first.lyrics.split("\n") == ["[Instrumental]", "", "[Chorus - loud]", *chorus[:8]]
  assert second.lyrics.split("\n") == ["[Chorus - loud]", *chorus[2:], "", "[verse 2]", *verse[:2]]
  assert third.lyrics.split("\n") == ["[Chorus - loud]", *chorus[10:], "", "[verse 2]", *verse[:10]]
  assert [each.caption.split(", ")[1] for each in (second, third)] == ["chorus", "verse"]


def test_a_sparse_intro_causes_no_re_anchor_and_no_verse_that_is_too_loud():
  class Sparse(ToneBackend):
    def compose(self, request, progress):
      self.level = 0.05 if "intro" in request.prompt.caption else 0.2
      return super().compose(request, progress)

  sim = Simulation(run_config(role="auto"), Sparse()).run(120)
  loudness = [pyloudnorm.Meter(RATE).integrated_loudness(sim.pcm[at_s * RATE :][: 2 * RATE]) for at_s in range(20, 50)]
  assert not sim.events.of(events.Reanchored) and max(loudness) < -14 + 4


def test_an_outro_that_ends_too_soon_is_composed_again_and_a_soft_one_is_kept():
  class Early(MisbehavingBackend):
    def _envelope(self, request, times_s, rng):
      return np.interp(times_s[-1] - times_s, [5.5, 7.5], [ENDED, 1]) * (0.25 if "outro" in request.prompt.caption else 1)

  sim = Simulation(run_config(70, role="auto"), Early(), rtf=0.3).run()
  assert [event.role for event, _ in sim.sections] == ["intro", "verse", "outro"]
  assert ["too soon" in event.reason for event in sim.events.of(events.Rejected)] == [True]


def test_an_opening_that_is_nearly_all_silence_is_rejected_and_is_no_sign_of_a_slow_worker():
  class Late(MisbehavingBackend):
    def _envelope(self, request, times_s, rng):
      return 1.0 * (times_s > 28 * (request.serial == 1) - 1)

  status = Simulation(run_config(), Late()).run(5).status
  assert (status.rejected_sections, status.trimmed_sections, status.predicted_dry_s) == (1, 0, None)
