"""The conductor and the mixer in the caller's own process, with no clock: a section is composed when it is asked for."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE, Floats
from composer import events
from composer.backends.base import Backend, prepared
from composer.daemon.run_config import RunConfig
from composer.daemon.scheduler import Scheduler
from composer.music.score import MusicTarget, Score
from composer.protocol.renderer import Advance, ToRenderer
from composer.protocol.worker import Section, Timing
from composer.renderer.mixer import Mixer

HELD_SAMPLES = 3 * SAMPLE_RATE  # stay unplayed, so that the next section can start earlier after a rejection


def sections(backend: Backend, prompts: Iterable[Prompt], seed: int) -> Iterator[Floats]:
  """The levelled sound of a section for each prompt, and then a fade."""
  if (first := next(prompts := iter(prompts), None)) is None:
    return
  brief = RunConfig(score=Score(MusicTarget(first)), seed=seed)
  mixer = Mixer()

  def to_mixer(message: ToRenderer) -> None:
    assert not isinstance(message, Advance)
    mixer.take(message)

  conductor = Scheduler(brief, events.EventLog(lambda: 0.0, []), lambda _: None, to_mixer)
  conductor.on_ready(prepared(backend, brief.hello(paced=False), lambda _: None))
  for prompt in itertools.chain([first], prompts):
    conductor.append(MusicTarget(prompt))
    while True:
      conductor.act()
      assert conductor.job
      state, pcm = backend.compose(request := conductor.job.request, lambda _: None)
      conductor.on_section(Section(serial=request.serial, state=state, pcm=pcm, timing=Timing(0.0)), Timing(0.0))
      conductor.on_position(mixer.position())
      if not conductor.rejections:
        break
      conductor.require_hope()
    conductor.start_if_buffered()
    if blocks := list(_blocks(mixer, mixer.position().queued - HELD_SAMPLES)):
      yield np.concatenate(blocks)
    conductor.on_position(mixer.position())
  mixer.play_out()
  if blocks := list(_blocks(mixer, mixer.position().queued)):
    yield np.concatenate(blocks)


def _blocks(mixer: Mixer, until_sample: int) -> Iterator[Floats]:
  while mixer.sounding and mixer.played < until_sample:
    yield mixer.block()
