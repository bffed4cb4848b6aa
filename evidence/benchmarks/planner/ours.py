"""Our side of the race."""

import numpy as np

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import watched
from ace_tiny.units import Floats
from evidence.benchmarks.planner import workload


class PlannerRunner:
  def __init__(self, choice: ModelChoice, name: str):
    planner, self._ops = Planner(locate_planner(choice, name), choice), open_kernels(choice.precision, choice.kernels)
    self._tokens, self._network = planner.tokens, planner.network(watched(None, None))

  def describe(self) -> dict[str, str | int]:
    sizes = {"threads": internals.cpu_threads(), "device_bytes": memory.resident_bytes()}
    return {"device": internals.target(), "precision": self._ops.precision, "kernels": self._ops.name, **sizes}

  def run(self, rows: int, count: int) -> workload.Run:
    network, codes = self._network, self._tokens.codes

    def step(token: int) -> Floats:
      return np.stack(list(network.extend({row: [token] for row in range(rows)}, codes, lambda: None).values()))

    network.start([workload.PROMPT_TOKENS + count] * rows)
    network.extend(dict(enumerate(workload.prompts(rows, self._tokens.text))), codes, lambda: None)
    return workload.timed(step, codes, count)
