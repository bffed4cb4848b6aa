"""Chooses Stable Audio 3's precision for a live run on a CPU, by ACE-Step's rule and after the same trial."""

import functools
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.checkpoint.sa3.tokenizer import prompt_text
from ace_tiny.engine import auto_precision
from ace_tiny.engine.auto_precision import PROMPT, SEED, BaseTrial, choose_among
from ace_tiny.engine.sa3.denoiser import Condition, build_context
from ace_tiny.engine.sa3.engine import StableAudioEngine
from ace_tiny.engine.sa3.speed import predicted_rtf
from ace_tiny.engine.speed import Workload
from ace_tiny.kernels.plain import Kernels
from ace_tiny.kernels.precision import Precision
from ace_tiny.units import Floats

MAX_RTF = 0.5  # This is the model for a machine that has other work, and for quick steering.

FRAMES = 86  # 8 s
PREFIX_FRAMES = 28
DURATION_S = 180


def candidates(ops: Kernels) -> list[Precision]:
  """The file is in FP32, and the official model rounds it to FP16 on a GPU. That is the most exact here too."""
  precisions = auto_precision.candidates(ops)
  return ["fp16", *precisions[1:]] if len(precisions) > 1 else precisions


def choose(checkpoint: StableAudioCheckpoint, choice: ModelChoice, workload: Workload, progress: Callable[[], None]) -> Precision:
  """The precision for a paced run. What the user named stands, and so does "auto" where there is nothing to choose from."""
  if choice.precision != "auto":
    return choice.precision
  default = StableAudioEngine(checkpoint, choice)
  return choose_among(
    candidates(default.ops),
    choice,
    lambda ops: predicted_rtf(ops, checkpoint.config, workload),
    lambda precision: StableAudioEngine(checkpoint, replace(choice, precision=precision)).require_memory(),
    lambda reference: Trial(default, reference, progress),
    progress,
    MAX_RTF,
  )


class Trial(BaseTrial[StableAudioEngine]):
  """The trial of a precision on Stable Audio 3."""

  def __init__(self, engine: StableAudioEngine, reference: Precision, progress: Callable[[], None]):
    load = functools.partial(StableAudioEngine, engine.checkpoint)
    super().__init__(load, engine.choice, engine.provenance(), engine.config.sampling, reference, progress)

  @functools.cached_property
  def _condition(self) -> Condition:
    return self._run(self._reference, lambda engine: engine.condition(prompt_text(PROMPT), DURATION_S))

  def _compose(self, precision: Precision, to_continue: Floats | None) -> tuple[Floats, Floats, Floats]:
    condition = self._condition

    def compose(engine: StableAudioEngine) -> tuple[Floats, Floats, Floats]:
      sample = functools.partial(engine.compose, condition, sampling=self._sampling, on_step=lambda *_: self._progress())
      window, noise = engine.window(FRAMES), engine.noise(SEED)
      velocity = engine.denoiser.velocities(build_context(window.source, window.kept), [condition])[0](noise.draw(FRAMES), 1.0)
      latents = sample(window, noise)
      prefix = (latents if to_continue is None else to_continue)[:PREFIX_FRAMES]
      return velocity, latents, sample(engine.window(FRAMES, prefix), engine.noise(SEED + 1))[PREFIX_FRAMES:]

    return self._run(precision, compose)

  def _decode(self, precision: Precision, latents: Floats) -> Floats:
    return self._run(precision, lambda engine: np.concatenate(list(engine.codec.decode(latents, 0, PREFIX_FRAMES))))
