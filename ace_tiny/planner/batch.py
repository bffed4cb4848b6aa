"""Several replies written at once, each perhaps guided away from a null prompt. They share every pass over the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

import numpy as np

from ace_tiny.errors import Failure
from ace_tiny.planner.constrained_decoding import Reply, Result
from ace_tiny.planner.sampling import guided
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.planner.qwen3 import PlannerNetwork


@dataclass(frozen=True)
class Completion(Generic[Result]):
  prompts: Sequence[list[int]]  # its own, and for guidance the null prompt
  reply: Reply[Result]
  most_tokens: int


def write(
  network: "PlannerNetwork", jobs: Sequence[Completion[Result]], head: range, scale: float, told: Callable[[int], None]
) -> list[Result]:
  """`told` is called after each pass with the number of tokens that the longest reply has drawn."""
  sequences = [(i, prompt) for i, job in enumerate(jobs) for prompt in job.prompts]
  network.start([len(prompt) + jobs[i].most_tokens for i, prompt in sequences])
  results: dict[int, Result] = {}
  waiting: dict[int, list[int]] = {}

  def resume(i: int, logits: Floats | None) -> None:
    try:
      waiting[i] = next(jobs[i].reply) if logits is None else jobs[i].reply.send(logits)
    except StopIteration as end:
      results[i] = end.value
      waiting.pop(i, None)

  for i in range(len(jobs)):
    resume(i, None)
  drawn = 0
  while waiting:
    appended = {s: ([] if drawn else prompt) + waiting[i] for s, (i, prompt) in enumerate(sequences) if i in waiting}
    logits = network.extend(appended, head, lambda done=drawn: told(done))  # type: ignore[misc]
    for i in list(waiting):
      own, *null = (row for s, row in logits.items() if sequences[s][0] == i)
      if not np.isfinite(mixed := guided(own, null[0], scale) if null else own).all():
        raise Failure("The planner gave non-finite logits. Try --precision fp32, or download its weights again.")
      resume(i, mixed)
    told(drawn := drawn + 1)
  return [results[i] for i in range(len(jobs))]
