import itertools

import numpy as np
import pytest

from ace_tiny.errors import Failure
from ace_tiny.prompt import Prompt
from composer.daemon.in_process import sections
from evidence.soak.tone_backend import ToneBackend
from tests.composer.rig import CALM, RATE, WILD, Simulation, click, faulty, first_heard_s, levels_db, run_config


def test_it_makes_the_samples_that_play_makes():
  streamed = np.concatenate(list(itertools.islice(sections(ToneBackend(), itertools.repeat(Prompt(CALM)), seed=7), 4)))
  assert len(streamed) > 100 * RATE
  assert np.array_equal(streamed, Simulation(run_config(role="auto")).run(120).pcm[: len(streamed)])


def test_each_prompt_is_taken_when_its_section_is_asked_for_and_cuts_into_no_other():
  prompts = iter([Prompt(CALM), Prompt(WILD), Prompt(CALM)])
  first, second = itertools.islice(sections(ToneBackend(), prompts, seed=1), 2)
  assert next(prompts).caption == CALM
  assert first_heard_s(np.concatenate([first, second]), f"{WILD}, verse, steady groove, medium energy") == pytest.approx(
    30, abs=0.1
  )


def test_silence_is_cut_off_or_tried_again_and_the_stream_ends_in_a_fade(tmp_path):
  pcm = np.concatenate(list(sections(faulty({2: ["fade"], 3: ["silence"]}, tmp_path).load(), [Prompt(CALM)] * 3, seed=4)))
  assert len(pcm) > 70 * RATE and levels_db(pcm[: -2 * RATE]).min() > -25 and click(pcm) < 0.02 and not pcm[-1].any()


def test_no_prompt_gives_no_sound_and_a_model_that_stays_silent_is_a_failure():
  assert not list(sections(ToneBackend(), [], seed=0))
  with pytest.raises(Failure, match="unfit"):
    next(sections(ToneBackend(level=0), [Prompt(CALM)], seed=0))
