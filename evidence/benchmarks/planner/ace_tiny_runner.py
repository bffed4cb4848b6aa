"""Runs the planner benchmark in ace-tiny."""

import numpy as np

from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import no_progress
from ace_tiny.units import Floats
from evidence.benchmarks.harness import TimedRun
from evidence.benchmarks.planner import workload


class PlannerRunner:
  """Decodes through the planner's own network and KV cache."""

  def __init__(self, choice: ModelChoice, name: str):
    self._planner = Planner(locate_planner(choice, name), choice)
    self._ops = open_kernels(choice.precision, choice.kernels)
    self._network = self._planner.network(no_progress)

  def describe(self) -> dict[str, str | int]:
    return {
      "device": internals.target(),
      "precision": self._ops.precision,
      "kernels": self._ops.name,
      "threads": internals.cpu_threads(),
      "device_bytes": memory.resident_bytes(),
    }

  def run(self, sequences: int, count: int) -> TimedRun:
    """Reads the prompts, and then times `count` tokens."""
    tokens = self._planner.tokens

    def step(token: int) -> Floats:
      logits = self._network.extend({sequence: [token] for sequence in range(sequences)}, tokens.codes, lambda: None)
      return np.stack(list(logits.values()))

    self._network.start([workload.PROMPT_TOKENS + count] * sequences)
    self._network.extend(dict(enumerate(workload.prompts(sequences, tokens.text))), tokens.codes, lambda: None)
    return workload.time_decoding(step, tokens.codes[:count])
