"""Our side of the race. Each stage is given what the peer's was, so their outputs can be compared."""

import time

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals
from ace_tiny.units import Floats
from evidence.benchmarks.continuation.workload import SEED


class StageRunner:
  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self._engine = Engine(checkpoint, choice)

  def describe(self) -> dict[str, str | int]:
    return {**self._engine.provenance(), "threads": internals.cpu_threads()}

  def run(self, condition: Floats, their_latents: Floats) -> dict[str, tuple[float, Floats]]:
    engine, frames = self._engine, len(their_latents)
    engine.warm([frames], len(condition))
    start = time.perf_counter()
    latents = engine.compose(condition, frames, SEED)
    sampled = time.perf_counter()
    pcm = np.concatenate(list(engine.decode(their_latents)))
    return {"sampler": (sampled - start, latents), "decoder": (time.perf_counter() - sampled, pcm)}
