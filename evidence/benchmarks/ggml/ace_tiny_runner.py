"""Runs the acestep.cpp benchmark in ace-tiny."""

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals
from ace_tiny.units import Floats
from evidence.benchmarks.continuation.workload import SEED
from evidence.benchmarks.harness import TimedRun, timed


class StageRunner:
  """Times the sampler and the decoder. Each is given the input that the baseline's had, so their outputs can be compared."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self._engine = Engine(checkpoint, choice)

  def describe(self) -> dict[str, str | int]:
    return {**self._engine.provenance(), "threads": internals.cpu_threads()}

  def run(self, condition: Floats, baseline_latents: Floats) -> dict[str, TimedRun]:
    frames = len(baseline_latents)
    self._engine.warm([frames], len(condition))
    return {
      "sampler": timed(lambda: self._engine.compose(condition, frames, SEED)),
      "decoder": timed(lambda: np.concatenate(list(self._engine.decode(baseline_latents)))),
    }
