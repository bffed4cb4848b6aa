"""From logits to a token. It happens on the host, so a seed draws the same numbers on every device."""

from dataclasses import dataclass

import numpy as np

from ace_tiny.units import Floats


def guided(conditional: Floats, null: Floats, scale: float) -> Floats:
  return null + np.float32(scale) * (conditional - null)


@dataclass(frozen=True)
class TokenSampler:
  temperature: float  # 0 takes the likeliest token
  top_k: int  # 0 is off
  top_p: float  # 0 and 1 are off
  random: np.random.Generator

  def weights(self, logits: Floats) -> Floats:
    """In proportion to each token's chance. Top-p keeps the token that crosses it, and both cuts keep ties."""
    with np.errstate(over="ignore"):
      weights: Floats = np.exp((logits - logits.max()) / np.float32(max(self.temperature, 1e-30)))
    nucleus = 0 < self.top_p < 1
    if not (nucleus or self.top_k):
      return weights
    ranked = np.sort(weights)[::-1][: self.top_k or None]
    sums = np.cumsum(ranked, dtype=np.float64)
    least = ranked[np.searchsorted(sums, self.top_p * sums[-1]) if nucleus else -1]
    return np.where(weights >= least, weights, np.float32(0))

  def __call__(self, logits: Floats) -> int:
    """An index into `logits`. Those that are minus infinity are never drawn."""
    sums = np.cumsum(self.weights(logits), dtype=np.float64)
    return int(np.searchsorted(sums, self.random.random() * sums[-1], side="right"))
