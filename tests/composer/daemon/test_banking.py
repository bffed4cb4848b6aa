"""Whole runs with a bank, on the virtual clock. Each state has its own pitch, which tells what is playing."""

import contextlib
import shutil
from dataclasses import replace

import msgspec
import pytest

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.prompt import Prompt
from composer import events
from composer.archive.resume import Resumed, last_take, last_target, resume_point
from composer.archive.schema import MusicOptions
from composer.archive.writer import ArchiveWriter
from composer.backends.base import prepare_backend
from composer.bank.growth import BankGrower
from composer.bank.store import Bank
from composer.cli.resume import as_asked
from composer.daemon.session import Session, SessionSetup
from composer.drive.event_feeds import RecordedFeed
from composer.drive.schema import DriveEvent
from composer.music.score import MusicTarget, Score
from composer.protocol.control import Steer, Stop
from composer.protocol.worker import Section, Timing
from composer.renderer.spec import Destination
from tests.composer.daemon.test_revisions import Revising
from tests.composer.rig import CALM, RATE, TONE_BACKEND, WILD, Simulation, click, first_heard_s, levels_db, run_config

STATES = {name: (MusicTarget(Prompt(name), "plain", name), None) for name in (CALM, WILD, "new")}
SCORE = Score(STATES[CALM][0], states=STATES)


def grow(score, targets):
  backend = TONE_BACKEND.load()
  grower = BankGrower(Bank(score, "tones"), prepare_backend(backend, run_config().hello(False), lambda _: None), seed=1)
  for serial, target in enumerate(targets):
    state, pcm = backend.compose(grower.request(target, serial).request, lambda _: None)
    grower.on_section(Section(serial=serial, state=state, pcm=pcm, timing=Timing(1.0)))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
  """A cache with two clips of the first state and one of the second."""
  folder = tmp_path_factory.mktemp("prepared")
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv("ACE_TINY_CACHE", str(folder))
    grow(SCORE, [STATES[name][0] for name in (CALM, CALM, WILD)])
  return folder


@pytest.fixture
def bank(prepared, cache):
  shutil.copytree(prepared, cache, dirs_exist_ok=True)
  return Bank(SCORE, "tones")


def steer(sim, **changes):
  return sim.mixer.played / RATE + sim.steering.steer(Steer(**changes), latency_s=0.0).heard_in_s


def test_a_warm_bank_starts_the_music_and_changes_state_with_no_worker(bank):
  sim = Simulation(run_config(score=SCORE), bank=bank)
  for command in (None, None, Steer(state=WILD), None):
    if command:
      assert sim.steering.steer(command, 0.0).heard_in_s < 0.6
    sim.scheduler.act()
    sim.blocks += [sim.mixer.block() for _ in range(50 * sim.mixer.sounding)]
    sim.scheduler.on_position(sim.mixer.position())
  assert not sim.scheduler.ready and (sim.status.phase, sim.status.state, sim.status.banked) == ("playing", WILD, True)
  assert first_heard_s(sim.pcm, CALM) < 0.1 and 1 < first_heard_s(sim.pcm, WILD) < 2
  assert not sim.steering.answer(Stop(), 0.0).outro


def test_a_state_comes_from_the_bank_when_promised_and_the_model_goes_on_from_it_with_no_seam(bank):
  sim = Simulation(run_config(score=SCORE), rtf=0.3, paced=True, bank=bank).run(2)
  promised_s = steer(sim, state=WILD)
  sim.run(36)
  assert promised_s < 2.7 and first_heard_s(sim.pcm, WILD) == pytest.approx(promised_s, abs=0.5)
  banked, fresh = [event for event in sim.events.of(events.Spliced) if event.state == WILD][:2]
  assert (banked.banked, fresh.banked, fresh.at_sample) == (True, False, banked.at_sample + banked.samples)
  assert banked.at_sample % 1920 and fresh.at_sample < len(sim.pcm) and click(sim.pcm[RATE:]) < 0.02
  assert not sim.status.banked and sim.status.banked_s == pytest.approx(fresh.at_sample / RATE)


def test_a_slow_worker_never_loops_and_what_it_composes_is_mixed_in(bank):
  sim = Simulation(run_config(score=Score(SCORE.opening)), rtf=2, paced=True, bank=Bank(Score(SCORE.opening), "tones")).run(115)
  assert not sim.status.fallback_loops and sim.status.predicted_dry_s is None
  assert levels_db(sim.pcm[RATE:]).min() > -30 and click(sim.pcm[RATE:]) < 0.02
  prepared_clips = {section.state[-1].tobytes() for event, section in sim.sections if event.t_s < 50}
  assert sim.events.of(events.Banked)[0].new_s > 20 and bank.seconds(SCORE.opening) > 75
  assert {section.state[-1].tobytes() for _, section in sim.sections} > prepared_clips


def test_on_a_slow_worker_the_old_state_goes_on_until_one_that_has_no_music_is_ready(bank):
  sim = Simulation(run_config(score=SCORE), rtf=1.6, paced=True, bank=bank).run(47)
  asked_s = sim.mixer.played / RATE
  promised_s = steer(sim, state="new")
  sim.run(promised_s + 6)
  assert first_heard_s(sim.pcm, "new") - asked_s == pytest.approx(promised_s - asked_s, rel=0.2)
  assert not sim.status.fallback_loops and sim.status.state == "new"


def test_idle_time_goes_to_the_states_that_are_not_playing_and_gives_way_to_a_change(bank):
  sim = Simulation(run_config(score=SCORE), rtf=0.1, paced=True, bank=bank).run(8)
  assert sim.events.of(events.Banked)[0].name == "new" and sim.scheduler.requests.pending.for_bank
  steer(sim, caption="other")
  assert sim.requests[-1].prompt.caption == "other" and not sim.scheduler.requests.pending.for_bank


def test_a_worker_that_keeps_up_banks_no_blend(bank):
  sim = Simulation(run_config(score=SCORE), rtf=0.05, paced=True, bank=bank).run(2)
  promised_s = steer(sim, caption=WILD, weight=0.9)
  held_s = bank.seconds(SCORE.opening)
  assert sim.run(8).status.blend == WILD and not sim.status.banked and bank.seconds(SCORE.opening) == held_s
  assert first_heard_s(sim.pcm, WILD) == pytest.approx(promised_s, abs=0.5)


@pytest.mark.parametrize("change", [{"caption": WILD, "weight": 0.7}, {"adapter": "lofi"}])
def test_on_a_slow_worker_a_blend_or_an_adapter_comes_by_way_of_the_bank_and_never_loops(bank, change):
  sim = Simulation(run_config(score=SCORE), Revising(), rtf=1.3, paced=True, bank=bank).run(1)
  steer(sim, **change)
  wanted = sim.scheduler.targets.wanted
  status = sim.run(125).status
  assert (status.weight, status.adapter) == (wanted.weight, wanted.adapter) and not status.fallback_loops
  assert sum((request.weight, request.adapter) == (wanted.weight, wanted.adapter) for request in sim.requests) > 1
  assert bank.clips(wanted) and not {clip.id for clip in bank.clips(wanted)} & {clip.id for clip in bank.clips(SCORE.opening)}
  assert bool(Bank(SCORE, "tones").clips(wanted)) == ("weight" in change)


def test_a_drive_on_a_slow_worker_changes_role_from_the_bank(cache):
  score = run_config(role="auto").score
  grow(score, [replace(score.opening, arrangement=(role,)) for role in ("verse", "chorus")])
  feed = RecordedFeed([DriveEvent(t, "speed", None, 30.0) for t in range(8, 12)])
  sim = Simulation(run_config(score=score), rtf=3.5, feed=feed, paced=True, bank=Bank(score, "tones"))
  assert (sim.run(12).status.role, sim.status.banked) == ("chorus", True)
  assert 8 < sim.events.of(events.Spliced)[-1].at_sample / RATE < 11.5 and not sim.run(50).status.fallback_loops


def test_an_archive_of_banked_music_resumes_from_its_latents_and_finds_the_same_bank(bank, tmp_path):
  writer = ArchiveWriter(tmp_path, "ace", ModelChoice(), resumed=False, paced=False)
  setup = SessionSetup(worker=TONE_BACKEND, destination=Destination(), bank=bank, assumed_rtf=50).with_archive(writer)
  with contextlib.closing(writer):
    assert Session(run_config(3, score=SCORE), setup).run().banked_s == 3
  take = last_take(tmp_path)
  resumed, prompt = resume_point(take)
  clips = [bank.read(clip).rows.tobytes() for clip in bank.clips(SCORE.opening)]
  assert len(resumed.rows) == 300 and any(resumed.rows.tobytes() in rows for rows in clips)
  heard = replace(SCORE, opening=last_target(take, msgspec.structs.replace(prompt, bpm=97)))
  assert not bank.clips(heard.opening) and as_asked(take, MusicOptions(), heard).opening == SCORE.opening


def test_the_bank_is_played_again_once_a_steered_adapter_is_taken_off(bank):
  sim = Simulation(run_config(score=SCORE), rtf=3, paced=True, bank=bank).run(1)
  sim.scheduler.ready = msgspec.structs.replace(sim.scheduler.ready, adapters=("lofi",))
  steer(sim, adapter="lofi")
  steer(sim, adapter="none")
  assert steer(sim, state=WILD) < 2 and sim.run(3).status.state == WILD


def test_idle_work_ends_even_if_the_bank_is_too_small_to_hold_it(cache, monkeypatch):
  monkeypatch.setenv("ACE_TINY_BANK_GB", "0.012")  # two clips
  monkeypatch.setattr("composer.daemon.banking.IDLE_S", 20.0)
  sim = Simulation(run_config(score=SCORE), rtf=0.02, paced=True, bank=Bank(SCORE, "tones")).run(8)
  assert 2 <= len(sim.events.of(events.Banked)) <= 3 and not sim.scheduler.requests.pending


def test_a_slow_worker_rests_while_the_bank_cannot_store_its_music(bank):
  bank.folder.max_bytes = 0
  sim = Simulation(run_config(score=SCORE), rtf=1.2, paced=True, bank=bank).run(45)
  assert bank.error and not sim.scheduler.requests.pending and not sim.status.fallback_loops


def test_states_that_grow_in_idle_time_take_the_tempo_and_key_of_what_has_played(cache, monkeypatch):
  bank = Bank(SCORE, "tones")
  monkeypatch.setattr(bank, "tempo_and_key", lambda: (97, "D minor") if bank.added else (None, None))
  sim = Simulation(run_config(score=SCORE), rtf=0.1, paced=True, bank=bank).run(5)
  prompt = next(request.prompt for request in sim.requests if request.prompt.caption == WILD)
  assert (prompt.bpm, prompt.keyscale) == (97, "D minor")


def test_a_resumed_run_waits_for_its_own_music_unless_it_is_steered_to_a_banked_state(bank):
  resumed = Resumed(bank.read(bank.clips(SCORE.opening)[0]).rows[:300], bank.geometry, bank.provenance)
  sim = Simulation(run_config(score=SCORE, resumed=resumed), bank=bank)
  sim.scheduler.act()
  assert not sim.scheduler.offer
  sim.steering.steer(Steer(state=WILD), 0.0)
  assert sim.scheduler.offer and sim.run(1).status.state == WILD
