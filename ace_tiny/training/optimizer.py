"""AdamW with a clipped gradient, and its schedule, with the official trainer's constants. All its state is FP32."""

import math
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels.plain import Kernels
from ace_tiny.training.loss import LayerTensors

BETAS = (0.9, 0.999)
EPSILON = 1e-8
WEIGHT_DECAY = 0.01
MAX_NORM = 1.0
WARM_UP_STEPS = 100
FIRST_SHARE, LAST_SHARE = 0.1, 0.01  # of the peak rate


def learning_rate(step: int, steps: int, peak: float) -> float:
  """Linear warm-up to `peak` over at most a tenth of the run, then cosine decay. Steps are counted from 1."""
  warm = min(WARM_UP_STEPS, steps // 10)
  done = step - 1
  if done < warm:
    return peak * (FIRST_SHARE + (1 - FIRST_SHARE) * done / warm)
  return peak * (LAST_SHARE + (1 - LAST_SHARE) * (1 + math.cos(math.pi * (done - warm) / (steps - warm))) / 2)


@dataclass(eq=False)
class AdamW:
  """Captures the update of one layer, and runs it on each. tinygrad's own would schedule hundreds of kernels as one graph."""

  ops: Kernels
  parameters: LayerTensors
  means: LayerTensors
  squares: LayerTensors
  updates: int = 0

  def __post_init__(self) -> None:
    self._row_squares = self.ops.capture(_row_squares)
    self._update = self.ops.capture(_update)

  def step(self, gradients: LayerTensors, rate: float) -> float:
    """Updates the parameters, and returns the gradients' norm before clipping. If that is not finite, nothing changes."""
    norm = math.sqrt(sum(self._row_squares(layer).numpy().sum(dtype=np.float64) for layer in gradients))
    if math.isfinite(norm):
      self.updates += 1
      clip = min(1, MAX_NORM / (norm + 1e-6))
      scalars = self.ops.floats(np.array([rate, clip, *(1 - beta**self.updates for beta in BETAS)]))
      for layer in zip(self.parameters, gradients, self.means, self.squares, strict=True):
        self._update(*layer, scalars)
    return norm


def _row_squares(gradients: list[Tensor]) -> Tensor:
  return Tensor.cat(*(gradient.square().sum(1).contiguous() for gradient in gradients)).realize()


def _update(
  parameters: list[Tensor], gradients: list[Tensor], means: list[Tensor], squares: list[Tensor], scalars: Tensor
) -> None:
  rate, clip, mean_weight, square_weight = (scalars[i] for i in range(4))
  for parameter, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
    mean.assign(BETAS[0] * mean + (1 - BETAS[0]) * clip * gradient)
    square.assign(BETAS[1] * square + (1 - BETAS[1]) * (clip * gradient).square())
    direction = mean / mean_weight / ((square / square_weight).sqrt() + EPSILON)
    parameter.assign(parameter - rate * (direction + WEIGHT_DECAY * parameter))
  Tensor.realize(*parameters, *means, *squares)
