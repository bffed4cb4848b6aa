import numpy as np
import pytest

from ace_tiny.audio.levels import LATENCY_SAMPLES
from composer.protocol.renderer import Controls, Cue, Duck, Splice, Start
from composer.renderer.mixer import Mixer
from tests.composer.rig import RATE, click, levels_db


def tone(hz, seconds, level=0.2):
  return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * RATE)) / RATE))[:, None].repeat(2, axis=1).astype(np.float32)


def play(mixer, seconds):
  return np.concatenate([mixer.block() for _ in range(round(50 * seconds))])


def playing(pcm, **options):
  mixer = Mixer(**options)
  mixer.take(Splice(at_sample=0, pcm=pcm, revision=1, loop_samples=RATE))
  mixer.take(Start())
  return mixer


@pytest.mark.parametrize(
  ("message", "change_db"),
  [(Controls(gain_db=-12), -12), (Duck(5), -15), (Controls(lowpass_hz=500), -6), (Controls(lowpass_hz=100), -28.3)],
)
def test_gain_ducking_and_the_filter_act_within_50_ms_and_do_not_click(message, change_db):
  mixer = playing(tone(500, 3))
  before = play(mixer, 1)
  mixer.take(message)
  after = play(mixer, 1)
  settled = round(0.015 * RATE) - LATENCY_SAMPLES  # A command may take 15 ms to come, and just miss a block of 20.
  assert levels_db(after[settled:], 0.01) - levels_db(before)[-1] == pytest.approx(change_db, abs=0.2)
  assert click(np.concatenate([before, after])) < 0.01


def test_a_duck_ends_by_itself():
  mixer = playing(tone(500, 3))
  mixer.take(Duck(1))
  assert np.diff(levels_db(play(mixer, 2))[[5, -1]]) == pytest.approx(15, abs=0.1)


def test_a_pause_loses_nothing():
  music = np.random.default_rng(0).standard_normal((2 * RATE, 2)).astype(np.float32)
  mixer = playing(music)
  play(mixer, 0.5)
  mixer.take(Controls(paused=True))
  assert not play(mixer, 5)[960:].any()
  mixer.take(Controls())
  assert np.array_equal(play(mixer, 0.5)[960:], music[RATE // 2 + 2 * 960 : RATE + 960])


def test_cues_stack_up_to_a_limit():
  mixer = playing(np.zeros((RATE, 2), np.float32))
  play(mixer, 0.1)
  for _ in range(100):
    mixer.take(Cue(np.ones((1000, 2), np.float32)))
  assert play(mixer, 0.1)[:, 0].tolist() == [16] * 1000 + [0] * 3800


def test_warm_up_sound_loops_from_the_first_block_and_gives_way_to_the_music():
  mixer, music = Mixer(warm_up=tone(300, 1.5, level=0.05)), tone(500, 5)
  warm = play(mixer, 4)
  mixer.take(Splice(at_sample=0, pcm=music, revision=1, loop_samples=RATE))
  mixer.take(Start())
  pcm = np.concatenate([warm, play(mixer, 3)])
  assert np.array_equal(pcm[6 * RATE :], music[2 * RATE : 3 * RATE])
  assert levels_db(pcm).min() > -24 and click(pcm) < 0.01
  assert (mixer.position().warm_up, mixer.position().fallback_loops) == (4 * RATE, 0)


def test_left_alone_it_plays_out_what_is_queued_and_fades():
  mixer = playing(tone(500, 4))
  play(mixer, 1)
  mixer.play_out()
  assert levels_db(play(mixer, 3))[[9, -1]] == pytest.approx([-17, -66], abs=3) and mixer.ended
