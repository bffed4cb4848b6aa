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


def pitch(pcm):
  return np.abs(np.fft.rfft(pcm[:, 0], RATE)).argmax()


@pytest.mark.parametrize(("at_s", "heard_s"), [(1.5, 1.5), (0.7, 1.0)])
def test_a_splice_with_a_fade_is_never_late_and_keeps_its_place_on_the_timeline(at_s, heard_s):
  mixer, new = playing(tone(500, 3)), tone(307, 4)
  before = play(mixer, 1)
  mixer.take(Splice(at_sample=round(at_s * RATE), pcm=new, revision=2, loop_samples=RATE, fade_samples=1440))
  pcm = np.concatenate([before, play(mixer, 2)])
  assert np.allclose(pcm[RATE // 2 : round(heard_s * RATE)], tone(500, 3)[RATE // 2 : round(heard_s * RATE)])
  assert np.allclose(pcm[round(heard_s * RATE) + 1440 :], new[round((heard_s - at_s) * RATE) + 1440 : round((3 - at_s) * RATE)])
  assert click(pcm[RATE // 2 :]) < 0.02


def test_a_fade_between_two_takes_of_the_same_sound_cannot_be_heard():
  mixer = playing(tone(500, 3))
  mixer.take(Splice(at_sample=RATE, pcm=tone(500, 2), revision=2, loop_samples=RATE, fade_samples=1440))
  assert np.allclose(play(mixer, 2)[RATE // 2 :], tone(500, 2)[RATE // 2 :], atol=1e-5)


def test_what_was_queued_goes_on_after_a_splice_that_keeps_it():
  mixer = playing(tone(500, 4))
  mixer.take(Splice(at_sample=RATE, pcm=tone(307, 1), revision=2, loop_samples=0, fade_samples=1440, keeps_rest=True))
  pcm = play(mixer, 3)
  assert [pitch(second) for second in np.split(pcm, 3)] == [500, 307, 500]
  assert click(pcm[RATE // 2 :]) < 0.02 and mixer.position().queued == 4 * RATE


def test_a_splice_with_a_fade_does_not_wait_for_a_loop_to_end():
  mixer = playing(tone(500, 2))
  before = play(mixer, 2.2)
  mixer.take(Splice(at_sample=2 * RATE, pcm=tone(307, 3), revision=2, loop_samples=RATE, fade_samples=1440))
  after = play(mixer, 0.5)
  assert pitch(after) == 307 and click(np.concatenate([before, after])[RATE:]) < 0.02
  assert mixer.position().skipped == round(0.8 * RATE)


def test_a_timed_move_of_the_gain_is_steady_and_goes_on_through_another_command():
  mixer = playing(tone(500, 6))
  level_db = levels_db(play(mixer, 1))[-1]
  mixer.take(Controls(gain_db=-20, over_s=2))
  first = play(mixer, 1)
  mixer.take(Controls(gain_db=-20, lowpass_hz=19_999))
  levels = levels_db(np.concatenate([first, play(mixer, 2)])) - level_db
  assert levels == pytest.approx(np.maximum(-20, -0.5 - np.arange(30)), abs=0.2)
