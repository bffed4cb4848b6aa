"""AdamW with a clipped gradient, and its schedule, with the official trainer's constants. All its state is FP32."""

import math

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels.plain import Kernels
from ace_tiny.training.adapted_weights import Layered

BETAS, EPSILON, WEIGHT_DECAY, MAX_NORM = (0.9, 0.999), 1e-8, 0.01, 1.0
WARM_UP_STEPS, FIRST_SHARE, LAST_SHARE = 100, 0.1, 0.01


def learning_rate(step: int, steps: int, peak: float) -> float:
  """For steps counted from 1. A line up to `peak` over at most a tenth of the run, then half a cosine down."""
  warm, done = min(WARM_UP_STEPS, steps // 10), step - 1
  if done < warm:
    return peak * (FIRST_SHARE + (1 - FIRST_SHARE) * done / warm)
  return peak * (LAST_SHARE + (1 - LAST_SHARE) * (1 + math.cos(math.pi * (done - warm) / (steps - warm))) / 2)


class AdamW:
  """tinygrad's own would schedule hundreds of kernels as one graph. This captures one layer's, and runs it on each."""

  def __init__(self, ops: Kernels, parameters: Layered, means: Layered, squares: Layered, updates: int = 0):
    self._ops, self._parameters, self.means, self.squares, self.updates = ops, parameters, means, squares, updates
    self._row_squares, self._update = ops.capture(_row_squares), ops.capture(_update)

  def step(self, gradients: Layered, rate: float) -> float:
    """Return the gradients' norm before clipping. If that is not finite, nothing changes."""
    norm = math.sqrt(sum(self._row_squares(layer).numpy().sum(dtype=np.float64) for layer in gradients))
    if math.isfinite(norm):
      self.updates += 1
      numbers = self._ops.floats(np.array([rate, min(1, MAX_NORM / (norm + 1e-6)), *(1 - beta**self.updates for beta in BETAS)]))
      for layer in zip(self._parameters, gradients, self.means, self.squares, strict=True):
        self._update(*layer, numbers)
    return norm


def _row_squares(gradients: list[Tensor]) -> Tensor:
  return Tensor.cat(*(gradient.square().sum(1).contiguous() for gradient in gradients)).realize()


def _update(
  parameters: list[Tensor], gradients: list[Tensor], means: list[Tensor], squares: list[Tensor], numbers: Tensor
) -> None:
  rate, clip, mean_weight, square_weight = (numbers[i] for i in range(4))
  for parameter, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
    mean.assign(BETAS[0] * mean + (1 - BETAS[0]) * clip * gradient)
    square.assign(BETAS[1] * square + (1 - BETAS[1]) * (clip * gradient).square())
    direction = mean / mean_weight / ((square / square_weight).sqrt() + EPSILON)
    parameter.assign(parameter - rate * (direction + WEIGHT_DECAY * parameter))
  Tensor.realize(*parameters, *means, *squares)
