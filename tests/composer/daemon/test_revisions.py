"""Revisions, blends, adapters and timed moves in whole runs on the virtual clock."""

import msgspec
import pytest

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer import events
from composer.music.intensity import IntensityMap, Level
from composer.music.score import MusicTarget, Score
from composer.protocol.control import Steer
from composer.protocol.worker import Preview, Revision, Timing
from evidence.soak.tone_backend import ToneBackend
from tests.composer.rig import CALM, RATE, WILD, Simulation, click, first_heard_s, run_config

REVISION = Revision(window_frames=384, prefix_frames=50, guard_frames=75, preview_frames=44, noise_small=0.5, noise_large=0.9)


class Revising(ToneBackend):
  geometry = msgspec.structs.replace(ToneBackend.geometry, revision=REVISION, blends=True)

  def adapters(self):
    return ("Lo-Fi",)


def playing(rtf=0.02):
  return Simulation(run_config(), Revising(), rtf=rtf, paced=True).run(4)


def steer(sim, **changes):
  return sim.steering.steer(Steer(**changes), latency_s=0.0).heard_in_s


def test_a_new_caption_revises_the_queued_music_and_is_heard_in_the_time_that_was_measured():
  sim = playing()
  steer(sim, caption="first")
  asked_s = sim.run(8).mixer.played / RATE
  queued = sim.spliced("state")
  promised_s = steer(sim, caption=WILD)
  request, start = sim.requests[-1], sim.events.of(events.Requested)[-1].start_frame
  assert (request.draft == queued[start : start + 334]).all() and request.noise == 0.9
  assert promised_s == pytest.approx(259 / 25 * 0.02, abs=0.04)
  assert first_heard_s(sim.run(22).pcm, WILD) - asked_s == pytest.approx(promised_s, abs=0.1)
  assert click(sim.pcm) < 0.02 and not (sim.status.late_splices or sim.status.fallback_loops)


@pytest.mark.parametrize("fails", [False, True])
def test_a_preview_is_heard_at_once_and_the_draft_goes_on_if_the_rest_never_comes(fails):
  sim = playing()
  asked_s = sim.mixer.played / RATE
  steer(sim, caption=WILD)
  request = sim.requests[-1]
  pcm = sim.backend.compose(request, lambda _: None)[1][24 * 1920 :][: 44 * 1920]
  sim.scheduler.on_preview(Preview(serial=request.serial, pcm=pcm, timing=Timing(0.0)))
  sim.clock.rtf = 100 if fails else 0.1
  after = sim.run(asked_s + 4).pcm[round(asked_s * RATE) :]
  assert first_heard_s(after, WILD) < 0.2 and click(sim.pcm) < 0.02
  assert first_heard_s(after[2 * RATE :], CALM if fails else WILD) == 0


def test_a_new_tempo_is_cut_in_and_so_is_a_caption_on_a_worker_too_slow_to_follow_a_revision():
  for sim, change in ((playing(), {"bpm": 140}), (playing(rtf=0.4), {"caption": WILD})):
    steer(sim, **change)
    assert sim.requests[-1].draft is None and sim.events.of(events.Requested)[-1].t_s == sim.clock.now_s()


def test_a_move_to_a_caption_blends_over_to_it_steadily_and_never_drains_the_buffer():
  sim = playing(rtf=0.04)
  steer(sim, caption=WILD, over_s=16)
  weights = [sim.run(second).status.weight for second in range(6, 20, 2)]
  assert weights == sorted(weights) and weights == pytest.approx([step / 8 for step in range(1, 8)], abs=0.15)
  revisions = [request for request in sim.requests if request.draft is not None]
  assert len(revisions) > 10 and all(request.blend.caption == WILD and request.noise < 0.7 for request in revisions)
  status = sim.run(24).status
  assert (status.caption, status.blend, status.fallback_loops) == (WILD, None, 0) and status.min_buffer_s > 2


def test_an_adapter_is_chosen_by_a_name_that_the_worker_offers():
  sim = playing()
  for bad in ({"adapter": "/etc/passwd"}, {"adapter_scale": 0.5}, {"adapter": "none", "adapter_scale": 0.5}):
    with pytest.raises(BadInput, match="adapter"):
      steer(sim, **bad)
  steer(sim, adapter="lofi", adapter_scale=0.5)
  steer(sim.run(5), caption=WILD)
  assert (sim.requests[-1].adapter, sim.requests[-1].adapter_scale, sim.status.adapter) == ("Lo-Fi", 0.5, "Lo-Fi")


def test_an_intensity_that_changes_the_state_ends_a_blend_that_was_moving():
  states = {name: (MusicTarget(Prompt(name), "plain", name), None) for name in (CALM, WILD)}
  levels = IntensityMap((Level(threshold=0, state=CALM), Level(threshold=0.5, state=WILD)))
  for intensity in ({}, {"over_s": 1}):
    sim = Simulation(run_config(score=Score(states[CALM][0], states=states, intensity=levels)), Revising(), 0.02, paced=True)
    steer(sim.run(2), caption="other", over_s=4)
    steer(sim, intensity=1.0, **intensity)
    assert (sim.run(8).status.state, sim.status.blend) == (WILD, None) and not sim.events.of(events.Warned)


def test_one_stalled_revision_does_not_rule_out_all_later_ones():
  sim = playing()
  steer(sim, caption="first")
  sim.clock.rtf = 0.9
  sim.run(14).clock.rtf = 0.02
  steer(sim.run(32), caption=WILD)
  assert sim.requests[-1].draft is not None


def test_a_change_is_not_called_heard_while_the_run_is_paused():
  """A quick cut begins by rewriting the last second, which lies behind the listener."""
  sim = playing()
  steer(sim, paused=True)
  steer(sim.run(5), caption=WILD)
  assert sim.run(7).status.caption == CALM and sim.scheduler.coming().text == WILD
  assert sim.events.of(events.Spliced)[-1].caption == WILD
  steer(sim, paused=False)
  assert sim.run(8).status.caption == WILD and sim.scheduler.coming() is None
