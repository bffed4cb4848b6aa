"""The starting noise: what PyTorch's CUDA `randn` gives in BF16, so a seed means what it means in the official model."""

import math
from dataclasses import dataclass
from typing import ClassVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import LATENT_CHANNELS, Floats

WORD = 0xFFFFFFFF
FAR_STRIDE = 1 << 40  # between the seeds of a track's draws, so that neighbouring seeds share none of them

Retakes = tuple[tuple[int, float], ...]  # the seed and variance of each, the oldest first. A variance of 1 is a right angle.


@dataclass(frozen=True)
class Noise:
  """All the noise of one track. Each retake turns it towards that of another seed, by an angle, so its variance stays 1."""

  seed: int = 0
  retakes: Retakes = ()
  stride: ClassVar[int] = 1  # acestep.cpp's

  def draw(self, frames: int, number: int = 0) -> Floats:
    """Draw 0 is the starting noise. A solver that adds noise takes the next ones."""
    noise = philox_noise(self.seed + number * self.stride, frames)
    for seed, variance in self.retakes:
      angle = variance * math.pi / 2
      stride = self.stride if variance == 1 else FAR_STRIDE  # A mix of near seeds would bring the same noise in two steps.
      noise = math.cos(angle) * noise + math.sin(angle) * philox_noise(seed + number * stride, frames)
    return noise


def philox_noise(seed: int, frames: int, rounded: bool = True) -> Floats:
  """Philox4x32-10 on the counter (0, 0, element, 0), then Box-Muller on its first two words."""
  c2: NDArray[np.integer] = np.arange(frames * LATENT_CHANNELS, dtype=np.uint64)
  c0 = c1 = c3 = np.zeros_like(c2)
  k0, k1 = seed & WORD, seed >> 32 & WORD
  for _ in range(10):
    p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
    c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & WORD, (p0 >> 32) ^ c3 ^ k1, p0 & WORD
    k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
  u, v = ((word.astype(np.float32) + np.float32(0.5)) * np.float32(2**-32) for word in (c0, c1))
  # Each function runs in FP64 and is rounded once: NumPy's FP32 versions differ in the last bit between processors.
  radius = np.sqrt(-2 * np.log(u, dtype=np.float64).astype(np.float32))
  noise = radius * np.sin(v * np.float32(2 * np.pi), dtype=np.float64).astype(np.float32)
  return (noise.astype(ml_dtypes.bfloat16) if rounded else noise).astype(np.float32).reshape(frames, LATENT_CHANNELS)
