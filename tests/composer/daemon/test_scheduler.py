"""Whole runs on the virtual clock, with the tone back end."""

import msgspec
import numpy as np
import pyloudnorm
import pytest

from ace_tiny.prompt import Prompt
from composer import events
from composer.music import acceptance
from composer.music.loudness import DriftDetector
from evidence.soak.tone_backend import ToneBackend
from tests.composer.rig import CALM, RATE, Simulation, click, faulty, levels_db, run_config


@pytest.mark.parametrize("seconds", [0.01, 7.3, 29.5, 30.01, 58, 61.234])
def test_a_run_is_exactly_as_long_as_asked_and_ends_in_silence(seconds):
  sim = Simulation(run_config(seconds)).run()
  assert len(sim.pcm) == round(seconds * RATE)
  assert not sim.pcm[-1].any() and not sim.status.fallback_loops


def test_sections_follow_the_timeline_and_the_outro_ends_with_the_run():
  sim = Simulation(run_config(100, role="auto")).run()
  spans = [(event.at_sample // 1920, (event.at_sample + event.samples) // 1920, event.role) for event, _ in sim.sections]
  # The outro is a window of 950 frames, less a prefix of 300 and a guard of 75, and with the lag of 24.
  assert spans == [(0, 726, "intro"), (726, 1426, "verse"), (1426, 2126, "prechorus"), (1901, 2500, "outro")]
  assert [request.seed for request in sim.requests] == [7, 8, 9, 10]
  assert sim.requests[1].prompt.caption == f"{CALM}, verse, steady groove, medium energy"
  assert sim.events.of(events.Playing)[0].t_s == pytest.approx(58 * 0.77)


@pytest.mark.parametrize("rtf", [0.3, 0.8])
def test_a_worker_that_keeps_up_never_lets_the_buffer_run_dry(rtf):
  status = Simulation(run_config(200), rtf=rtf).run().status
  assert (status.fallback_loops, status.predicted_dry_s) == (0, None)
  assert status.buffer_slope == pytest.approx(1 / rtf - 1)
  assert status.min_buffer_s == pytest.approx(30 - 28 * rtf, abs=2)


@pytest.mark.parametrize(("rtf", "dry_s"), [(1.1, 337.04), (3, 57.04)])  # 58 s and whole sections, less the 24 frames held back
def test_a_slow_worker_runs_dry_when_predicted_and_whole_bars_fill_in(rtf, dry_s):
  sim = Simulation(run_config(prompt=Prompt(CALM, bpm=100)), rtf=rtf).run(dry_s - 2)
  assert sim.status.predicted_dry_s == pytest.approx(dry_s)
  assert sim.status.buffer_slope == pytest.approx(1 / rtf - 1)
  assert sim.status.fallback_loops == 0
  position = sim.run(dry_s + 1).mixer.position()
  assert (position.fallback_loops, position.played - position.head) == (1, round(3 * 2.4 * RATE))
  tail = sim.run(dry_s + 40).pcm[round((dry_s - 2) * RATE) :]
  assert sim.mixer.position().head > dry_s * RATE + RATE
  assert click(tail) < 0.02 and levels_db(tail).min() > -30 and not sim.status.underruns


def test_loops_are_timed_and_too_many_fail_a_run_that_was_never_predicted_to_go_dry():
  sim = Simulation(run_config(), rtf=0.1).run(5)
  sim.clock.rtf = 100
  dry_s = sim.mixer.position().queued / RATE
  assert sim.status.predicted_dry_s is None
  assert (sim.run(dry_s + 2).status.passed, sim.status.predicted_dry_s) == (True, pytest.approx(dry_s))
  assert sim.run(dry_s + 20).status.loop_s == pytest.approx(sim.mixer.played / RATE - dry_s)
  assert (sim.status.passed, sim.status.failed) == (False, ("loops",))


@pytest.mark.parametrize("fault", ["nan", "nan-state", "silence", "gap", "short"])
def test_an_unfit_section_is_neither_played_nor_used_and_is_tried_with_another_seed(tmp_path, fault):
  sim = Simulation(run_config(100), faulty({3: [fault]}, tmp_path).load(), rtf=0.2).run()
  assert [event.serial for event in sim.events.of(events.Rejected)] == [3]
  assert sim.requests[3].seed != sim.requests[2].seed
  assert all(np.isfinite(request.prefix).all() for request in sim.requests[1:])
  assert levels_db(sim.pcm[: -2 * RATE]).min() > -25 and click(sim.pcm) < 0.02


@pytest.mark.parametrize("checks", [True, False])
def test_a_faded_tail_is_cut_off(tmp_path, monkeypatch, checks):
  if not checks:
    monkeypatch.setattr(acceptance, "trimmed_to_sound", lambda section, *_, **__: section)
    monkeypatch.setattr(acceptance, "require_unfaded_start", lambda *_: None)
  sim = Simulation(run_config(100), faulty({2: ["fade"]}, tmp_path).load(), rtf=0.2).run()
  assert sim.status.trimmed_sections == checks
  assert (levels_db(sim.pcm[: -2 * RATE]).min() > -25) == checks


def test_an_outro_that_ends_early_leaves_no_silence_before_the_end(tmp_path):
  sim = Simulation(run_config(56), faulty({2: ["fade"]}, tmp_path).load(), rtf=0.2).run()
  assert len(sim.pcm) == 56 * RATE and levels_db(sim.pcm[: -2 * RATE]).min() > -25


def test_rejections_in_a_row_keep_the_whole_prefix_and_start_earlier_each_time(tmp_path):
  sim = Simulation(run_config(80), faulty({2: ["silence"], 3: ["silence"]}, tmp_path).load(), rtf=0.1).run()
  starts = [(request.start_frame, request.prefix_frames) for request in sim.events.of(events.Requested)[1:4]]
  assert starts == [(750, 300), (702, 300), (654, 300)]


class Wandering(ToneBackend):
  """Each section is 4 dB under its prefix. Only a short prefix lets the caption bring the level back."""

  def compose(self, request, progress):
    self.level = self.level * 0.63 if request.prefix is not None and len(request.prefix) == 300 else 0.2
    return super().compose(request, progress)


def loudness_by_section(sim):
  return [pyloudnorm.Meter(RATE).integrated_loudness(sim.pcm[(at + 15) * RATE : (at + 25) * RATE]) for at in range(0, 110, 28)]


def test_drift_re_anchors_and_the_loudness_stays_on_target():
  sim = Simulation(run_config(), Wandering(), rtf=0.2).run(140)
  assert [event.reason for event in sim.events.of(events.Reanchored)] == ["loudness"]
  assert [len(request.prefix) for request in sim.requests[1:6]] == [300, 300, 300, 200, 300]
  assert loudness_by_section(sim) == pytest.approx([-14] * 4, abs=1)


def test_without_re_anchoring_and_levelling_the_same_music_dwindles(monkeypatch):
  monkeypatch.setattr(DriftDetector, "update", lambda *_: None)
  monkeypatch.setattr(DriftDetector, "gain_db", lambda *_: 0.0)
  sim = Simulation(run_config(), Wandering(), rtf=0.2).run(140)
  assert not sim.status.reanchors and np.ptp(loudness_by_section(sim)) > 10


class Stuck(ToneBackend):
  def compose(self, request, progress):
    return super().compose(msgspec.structs.replace(request, seed=1), progress)


def test_repetition_re_anchors_but_rejects_nothing():
  sim = Simulation(run_config(), Stuck(level=0.3), rtf=0.2).run(40)
  assert sim.events.of(events.Reanchored)[0].reason == "repetition" and not sim.status.rejected_sections
  assert not Simulation(run_config(), rtf=0.2).run(100).status.reanchors


@pytest.mark.parametrize(("source_s", "frames"), [(0.3, 7), (5.33, 133), (20, 300)])
def test_the_opening_goes_on_from_the_end_of_a_source_of_any_length(source_s, frames):
  source = np.random.default_rng(0).standard_normal((round(source_s * RATE), 2)).astype(np.float32)
  sim = Simulation(run_config(60, source=source)).run()
  assert np.array_equal(sim.requests[0].source, source[-frames * 1920 :])
  assert sim.sections[0][0].new_s == pytest.approx((1000 - frames) / 25) and sim.requests[1].source is None
