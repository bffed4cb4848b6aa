"""Convolutions along time, each recast as one matmul with taps over channels-last rows."""

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels.plain import Fusion, Kernels, Matrix, Snake
from ace_tiny.kernels.quantization import Array


class Conv1d:
  """A dilated convolution that keeps the length. `weight` is [out, in, size], with an odd size."""

  def __init__(self, ops: Kernels, weight: Array, bias: Array | None, dilation: int = 1):
    self.ops = ops
    self.matrix = ops.matrix(weight.transpose(0, 2, 1), bias)
    self.dilation = dilation

  def __call__(self, x: Tensor, snake: Snake | None = None, residual: Tensor | None = None) -> Tensor:
    """residual + conv(snake(x))"""
    return self.ops.matmul(x, *self._operands(snake, residual))

  def then(self, pointwise: "Conv1d", x: Tensor, snakes: tuple[Snake, Snake]) -> Tensor:
    """x + pointwise(snake(conv(snake(x))))"""
    return self.ops.two_matmuls(x, self._operands(snakes[0], None), pointwise._operands(snakes[1], x))

  def _operands(self, snake: Snake | None, residual: Tensor | None) -> tuple[Matrix, Fusion]:
    return self.matrix, Fusion(snake, self.matrix.taps // 2 * self.dilation, self.dilation, residual=residual)


class Downsample:
  """A convolution of stride s, size 2s and padding s/2. With s samples laid in each row, it has two taps."""

  def __init__(self, ops: Kernels, weight: Array, bias: Array):
    outputs, _, size = weight.shape
    self.ops = ops
    self.matrix = ops.matrix(weight.transpose(0, 2, 1).reshape(outputs, 2, -1), bias)
    self.stride = size // 2

  def __call__(self, x: Tensor, snake: Snake) -> Tensor:
    # Snake leaves zeros alone, so it may come after the padding.
    rows = x.pad((0, 0, self.stride // 2, self.stride // 2)).reshape(-1, self.matrix.inputs)
    tiled = Snake(snake.frequency.repeat(self.stride), snake.amplitude.repeat(self.stride))
    return self.ops.matmul(rows, self.matrix, Fusion(tiled))


class Upsample:
  """A transposed convolution of stride s, size 2s and padding s/2. `weight` is [in, out, 2s].

  Each output sample draws on two input samples, so this is two taps that write s samples a row. The textbook form inserts
  zeros between the samples and multiplies those too: s times the work, or more.
  """

  def __init__(self, ops: Kernels, weight: Array, bias: Array):
    inputs, self.channels, size = weight.shape
    by_tap = weight.reshape(inputs, self.channels, 2, size // 2)[:, :, ::-1].transpose(3, 1, 2, 0)
    taps = np.empty(by_tap.shape, weight.dtype)
    for channel in range(self.channels):  # One channel stays in the cache while it is transposed, and the whole does not.
      taps[:, channel] = by_tap[:, channel]
    self.ops = ops
    self.matrix = ops.matrix(taps.reshape(-1, 2, inputs), np.tile(bias, size // 2))

  def __call__(self, x: Tensor, snake: Snake) -> Tensor:
    return self.ops.matmul(x, self.matrix, Fusion(snake, padding=1, crop=self.matrix.outputs // 2)).reshape(-1, self.channels)
