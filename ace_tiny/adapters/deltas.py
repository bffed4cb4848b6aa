"""What an adapter does to one weight matrix W of shape [outputs, inputs], at strength s."""

from dataclasses import dataclass

import numpy as np

from ace_tiny.units import Floats

DORA_EPSILON = 2**-7  # LyCORIS adds BF16's, in which these are trained.


@dataclass(frozen=True)
class Lora:
  """W + s · gain · up · down"""

  down: Floats
  up: Floats
  gain: float

  @property
  def shape(self) -> tuple[int, int]:
    return len(self.up), self.down.shape[1]

  def merged(self, weight: Floats, strength: float) -> Floats:
    weight += (np.float32(strength * self.gain) * self.up) @ self.down
    return weight


@dataclass(frozen=True)
class Dora:
  """W + s · (V − W), where V is W + gain · up · down with each row brought to the length of its magnitude."""

  lora: Lora
  magnitudes: Floats

  @property
  def shape(self) -> tuple[int, int]:
    return self.lora.shape

  def merged(self, weight: Floats, strength: float) -> Floats:
    adapted = self.lora.merged(weight.copy(), 1)
    lengths = np.linalg.norm(adapted, axis=1, keepdims=True)
    adapted *= strength * self.magnitudes.reshape(-1, 1) / np.where(lengths, lengths, 1)
    weight *= 1 - strength
    weight += adapted
    return weight


@dataclass(frozen=True)
class Lokr:
  """W + s · gain · (w1 ⊗ w2). With `magnitudes` (DoRA), s instead moves each row's length towards its magnitude."""

  w1: Floats
  w2: Floats
  gain: float
  magnitudes: Floats | None

  @property
  def shape(self) -> tuple[int, int]:
    return len(self.w1) * len(self.w2), self.w1.shape[1] * self.w2.shape[1]

  def merged(self, weight: Floats, strength: float) -> Floats:
    weight += np.kron(np.float32(self.gain * (strength if self.magnitudes is None else 1)) * self.w1, self.w2)
    if self.magnitudes is not None:
      lengths = np.linalg.norm(weight, axis=1, keepdims=True) + DORA_EPSILON
      weight *= strength * self.magnitudes.reshape(-1, 1) / lengths + 1 - strength
    return weight


Delta = Lora | Dora | Lokr
