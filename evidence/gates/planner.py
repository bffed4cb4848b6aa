"""The planner's case: a prompt read in bulk, and then one token at a time through the KV cache."""

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import has_planner, locate_planner
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import watched
from ace_tiny.units import Floats


def why_not(choice: ModelChoice) -> str | None:
  if not has_planner(choice):
    return "the checkpoint has no planner"
  return "it has limits only for weights that are not quantised" if locate_planner(choice).has_blocks else None


def logits(choice: ModelChoice, prompt: list[int], continuation: list[int]) -> Floats:
  """After the prompt, and after each further token. A shorter sequence runs beside it, as the null prompt does in guidance."""
  part = locate_planner(choice)
  network, head = Planner(part, replace(choice, precision="fp32")).network(watched(None, None)), range(part.config.vocab_size)
  network.start([len(prompt) + len(continuation)] * 2)
  steps = [{0: prompt[:3], 1: prompt}, *({0: [token], 1: [token]} for token in continuation)]
  return np.stack([network.extend(step, head, lambda: None)[1] for step in steps])
