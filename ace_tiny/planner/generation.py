"""Generates tokens: classifier-free guidance, temperature, top-k and top-p sampling, and the loop that decodes a batch.

Sampling happens on the host, so a seed draws the same numbers on every device.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

import numpy as np

from ace_tiny.errors import Failure, Setting
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.planner.qwen3 import PlannerNetwork

Result = TypeVar("Result")
# A reply in progress. It yields the tokens to append, is sent the logits that follow them, and returns its result.
Reply: TypeAlias = Generator[list[int], Floats, Result]


@dataclass(frozen=True)
class TokenSampler:
  """Draws a token from logits."""

  temperature: float  # 0 takes the likeliest token
  top_k: int  # 0 is off
  top_p: float  # 0 and 1 are off
  rng: np.random.Generator

  def __call__(self, logits: Floats) -> int:
    """An index into `logits`. Those that are minus infinity are never drawn."""
    sums = np.cumsum(self._weights(logits), dtype=np.float64)
    return int(np.searchsorted(sums, self.rng.random() * sums[-1], side="right"))

  def _weights(self, logits: Floats) -> Floats:
    """In proportion to each token's probability. Top-p keeps the token that crosses it, and both cuts keep ties."""
    with np.errstate(over="ignore"):
      weights: Floats = np.exp((logits - logits.max()) / np.float32(max(self.temperature, 1e-30)))
    nucleus = 0 < self.top_p < 1
    if not (nucleus or self.top_k):
      return weights
    ranked = np.sort(weights)[::-1][: self.top_k or None]
    sums = np.cumsum(ranked, dtype=np.float64)
    cutoff = ranked[np.searchsorted(sums, self.top_p * sums[-1]) if nucleus else -1]
    return np.where(weights >= cutoff, weights, np.float32(0))


@dataclass(frozen=True)
class Completion(Generic[Result]):
  """A prompt, and the reply that is to be generated for it."""

  prompts: Sequence[list[int]]  # its own, and for guidance the null prompt
  reply: Reply[Result]
  max_tokens: int


def guided(logits: Sequence[Floats] | Floats, scale: float) -> Floats:
  """Classifier-free guidance of the first row away from the second, the null prompt's. A single row stays as it is."""
  conditional, null = logits[0], logits[-1]
  return null + np.float32(scale) * (conditional - null) if len(logits) > 1 else conditional


def complete(
  network: "PlannerNetwork", completions: Sequence[Completion[Result]], head: range, scale: float, on_pass: Callable[[int], None]
) -> list[Result]:
  """Generates all the replies at once, so that they share every pass over the weights.

  The replies are sent the logits of the tokens in `head`. `on_pass` is told how many tokens the longest has drawn.
  """
  sequences = [(i, prompt) for i, completion in enumerate(completions) for prompt in completion.prompts]
  network.start([len(prompt) + completions[i].max_tokens for i, prompt in sequences])
  pending: dict[int, list[int]] = {}  # what each unfinished reply appends next
  results: dict[int, Result] = {}

  def resume(i: int, logits: Floats | None) -> None:
    try:
      pending[i] = next(completions[i].reply) if logits is None else completions[i].reply.send(logits)
    except StopIteration as end:
      results[i] = end.value
      pending.pop(i, None)

  for i in range(len(completions)):
    resume(i, None)  # A reply whose every field is given ends here.

  drawn = 0
  while pending:
    appended = {s: ([] if drawn else prompt) + pending[i] for s, (i, prompt) in enumerate(sequences) if i in pending}
    rows = network.extend(appended, head, lambda done=drawn: on_pass(done))  # type: ignore[misc]
    for i in list(pending):
      logits = guided([row for s, row in rows.items() if sequences[s][0] == i], scale)
      if not np.isfinite(logits).all():
        raise Failure(
          "The planner gave non-finite logits. Try ", Setting("precision", "fp32"), ", or download its weights again."
        )
      resume(i, logits)
    drawn += 1
    on_pass(drawn)
  return [results[i] for i in range(len(completions))]
