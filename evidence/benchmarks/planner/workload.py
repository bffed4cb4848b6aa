"""The work that is timed: decoding audio codes after a prompt, with the guidance and the sampling that go with it."""

from collections.abc import Callable

import numpy as np

from ace_tiny.planner.generation import TokenSampler, guided
from ace_tiny.request import Request
from ace_tiny.units import Floats
from evidence.benchmarks.harness import TimedRun, timed

PROMPT_TOKENS = 192


def prompts(sequences: int, text: range) -> list[list[int]]:
  """Seeded prompts of one length, so that transformers has no padding to mask."""
  return [np.random.default_rng(seed).choice(len(text), PROMPT_TOKENS).tolist() for seed in range(sequences)]


def time_decoding(step: Callable[[int], Floats], tokens: range) -> TimedRun:
  """Times one step and one draw for each token. `step` appends it to every sequence, and returns the logits of the codes.

  The tokens are the same whatever is drawn, so the last logits of two implementations can be compared.
  """
  defaults = Request()
  sampler = TokenSampler(defaults.lm_temperature, defaults.lm_top_k, defaults.lm_top_p, np.random.default_rng(0))

  def decode() -> Floats:
    for token in tokens:
      logits = step(token)
      sampler(guided(logits, defaults.lm_cfg_scale))
    return logits

  return timed(decode)
