"""The parts that Stable Audio 3's DiT and autoencoder share: gated feed-forward blocks, and partly rotated heads."""

import math

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor

from ace_tiny.kernels.quantization import Array
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

# T rows, W model width, D head size


class PartialRope:
  """Rotary positions on only the first values of each head, of which value i pairs with value i + len(inv_freq).

  The kernels rotate whole heads, pairing i with i + D/2. A score is the same for any order of a head's values, so those of the
  queries and keys are put in an order that pairs them rightly, and the others are turned by an angle of zero.
  """

  def __init__(self, inv_freq: Array, size: int):
    pairs = len(inv_freq)
    self._frequencies = np.pad(inv_freq.astype(np.float32), (0, size // 2 - pairs))
    rotated, others = np.arange(2 * pairs).reshape(2, -1), np.arange(2 * pairs, size).reshape(2, -1)
    self.order = np.hstack([rotated, others]).ravel()

  def table(self, positions: Array) -> Floats:
    """[T, D]: for each position, the cosines and then the sines."""
    angles = np.outer(positions.astype(np.float32), self._frequencies)
    return np.hstack([np.cos(angles), np.sin(angles)])

  def rows(self, part: int, width: int) -> NDArray[np.int64]:
    """The rows of a fused projection that make one of its parts of `width`, with each head's in this order."""
    return np.arange(part * width, (part + 1) * width).reshape(-1, len(self.order))[:, self.order].ravel()


class FeedForward:
  """Weights: ff.*. The second half of a projection gates the first, through SiLU or else a sine."""

  def __init__(self, w: Weights, sinusoidal: bool):
    self.ops, self.sinusoidal = w.ops, sinusoidal
    outputs = len(w.array("ff.0.proj.bias"))
    self.proj = w.rearranged("ff.0.proj", np.roll(np.arange(outputs), outputs // 2), swiglu=not sinusoidal)
    self.out = w.linear("ff.2")

  def __call__(self, x_TW: Tensor, *, onto: Tensor, gate: Tensor | None = None) -> Tensor:
    if self.sinusoidal:
      gates, values = self.ops.linear(x_TW, self.proj).chunk(2, dim=1)
      hidden = values * (math.pi * gates).sin()
    else:
      hidden = self.ops.swiglu(x_TW, self.proj)
    return self.ops.linear(hidden, self.out, gate=gate, residual=onto)


def difference(mixed: list[Tensor]) -> Tensor:
  """Differential attention is the result of one attention less that of a second, on the same values."""
  return mixed[0] if len(mixed) == 1 else mixed[0].float() - mixed[1].float()
