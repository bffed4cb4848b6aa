"""Runs the Stable Audio 3 benchmark in ace-tiny."""

import numpy as np

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.engine.sa3.denoiser import Condition
from ace_tiny.engine.sa3.engine import StableAudioEngine
from ace_tiny.kernels import internals, memory
from evidence.benchmarks.continuation.workload import Continuation
from evidence.benchmarks.harness import TimedRun, timed
from evidence.benchmarks.sa3.workload import DURATION_S, SectionInputs


class StableAudioRunner:
  """Composes and decodes through the engine, as the back end does."""

  def __init__(self, checkpoint: StableAudioCheckpoint, choice: ModelChoice):
    self._engine = StableAudioEngine(checkpoint, choice)
    self._inputs = SectionInputs(checkpoint.config)
    self._engine.warm(self._inputs.frames)

  def describe(self) -> dict[str, str | int]:
    return {**self._engine.provenance(), "threads": internals.cpu_threads(), "device_bytes": memory.resident_bytes()}

  def run(self) -> TimedRun:
    return timed(self._continuation)

  def _continuation(self) -> Continuation:
    engine, inputs = self._engine, self._inputs
    condition = Condition(inputs.condition, inputs.condition[-1], DURATION_S)
    latents = engine.compose(condition, engine.window(inputs.frames, inputs.prefix), inputs.noise)[: inputs.heard_frames]
    pcm = np.concatenate(list(engine.codec.decode(latents, inputs.decoded.start, inputs.decoded.stop)))
    return Continuation(latents[len(inputs.prefix) :], pcm)
