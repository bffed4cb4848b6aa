"""What both sides are timed on: audio codes after a prompt, with the guidance and the sampling that go with them."""

import time
from collections.abc import Callable

import numpy as np

from ace_tiny.planner.sampling import TokenSampler, guided
from ace_tiny.request import Request
from ace_tiny.units import Floats

PROMPT_TOKENS = 192
Run = tuple[float, Floats]  # seconds, and the last logits


def prompts(rows: int, text: range) -> list[list[int]]:
  """Of one length, so that transformers has no padding to mask."""
  return [np.random.default_rng(row).choice(len(text), PROMPT_TOKENS).tolist() for row in range(rows)]


def timed(step: Callable[[int], Floats], codes: range, count: int) -> Run:
  """`step` appends a token to each row and gives the codes' logits. Both sides append the same, whatever they draw."""
  usual = Request()
  sampler, start = (
    TokenSampler(usual.lm_temperature, usual.lm_top_k, usual.lm_top_p, np.random.default_rng(0)),
    time.perf_counter(),
  )
  for token in codes[:count]:
    own, *null = logits = step(token)
    sampler(guided(own, null[0], usual.lm_cfg_scale) if null else own)
  return time.perf_counter() - start, logits
