"""Runs the scheduler for `composer.stream`: in the caller's own process, with a clock that stands still.

The back end takes the worker's place and the mixer the renderer's, and a section is composed when it is asked for.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE, Floats
from composer import events
from composer.backends.base import Backend, prepare_backend
from composer.daemon.run_config import RunConfig
from composer.daemon.scheduler import Scheduler
from composer.music.score import MusicTarget, Score
from composer.protocol.worker import Section, Timing
from composer.renderer.mixer import Mixer

HELD_SAMPLES = 3 * SAMPLE_RATE  # stay unplayed, so that the next section can start earlier after a rejection


def sections(backend: Backend, prompts: Iterable[Prompt], seed: int) -> Iterator[Floats]:
  """Yield the levelled sound of a section for each prompt, and then a fade."""
  prompts = iter(prompts)
  if (first := next(prompts, None)) is None:
    return
  config = RunConfig(score=Score(MusicTarget(first)), seed=seed)
  mixer = Mixer()
  scheduler = Scheduler(config, events.EventLog(lambda: 0.0, []), lambda _: None, mixer.take)
  scheduler.on_ready(prepare_backend(backend, config.hello(paced=False), lambda _: None))
  for prompt in itertools.chain([first], prompts):
    scheduler.targets.append(MusicTarget(prompt))
    _compose_section(scheduler, backend, mixer)
    scheduler.start_if_buffered()
    yield from _play(mixer, held_samples=HELD_SAMPLES)
    scheduler.on_position(mixer.position())
  mixer.play_out()
  yield from _play(mixer, held_samples=0)


def _compose_section(scheduler: Scheduler, backend: Backend, mixer: Mixer) -> None:
  """Compose until a section is accepted."""
  while True:
    scheduler.act()
    assert scheduler.requests.pending
    request = scheduler.requests.pending.request
    state, pcm = backend.compose(request, lambda _: None)
    scheduler.on_section(Section(serial=request.serial, state=state, pcm=pcm, timing=Timing(0.0)))
    scheduler.on_position(mixer.position())
    if not scheduler.requests.rejections:
      return
    scheduler.requests.require_retries_left()


def _play(mixer: Mixer, held_samples: int) -> Iterator[Floats]:
  """Yield all that is queued but the last `held_samples` in one piece, or nothing if there is none."""
  until_sample = mixer.position().queued - held_samples
  blocks = []
  while mixer.sounding and mixer.played < until_sample:
    blocks.append(mixer.block())
  if blocks:
    yield np.concatenate(blocks)
