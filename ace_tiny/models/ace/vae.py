"""The Oobleck autoencoder between audio and latents. Rows are time and columns are channels throughout."""

import math

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.config import VaeConfig
from ace_tiny.kernels.convolution import Conv1d, Downsample, Upsample
from ace_tiny.kernels.plain import Snake
from ace_tiny.models.weights import Weights
from ace_tiny.units import FRAME_SAMPLES

DILATIONS = (1, 3, 9)
UNITS_REACH = 3 * sum(DILATIONS)  # rows that a block's three residual units see each way


def _conv(w: Weights, dilation: int = 1) -> Conv1d:
  return Conv1d(w.ops, w.weight_normed(), w.array("bias") if "bias" in w else None, dilation)


def _snake(w: Weights) -> Snake:
  """x + sin(alpha x)^2 / beta. The checkpoint holds their logarithms."""
  alpha, beta = (np.exp(w.array(name).astype(np.float32).ravel()) for name in ("alpha", "beta"))
  return Snake(w.ops.floats(alpha), w.ops.floats(1 / (beta + 1e-9)))


class ResidualUnit:
  """x + conv2(snake(conv1(snake(x)))), of which the first convolution is dilated."""

  def __init__(self, w: Weights, dilation: int):
    self.snake1, self.conv1 = _snake(w / "snake1"), _conv(w / "conv1", dilation)
    self.snake2, self.conv2 = _snake(w / "snake2"), _conv(w / "conv2")

  def __call__(self, x: Tensor) -> Tensor:
    return self.conv1.then(self.conv2, x, (self.snake1, self.snake2))


def _residual_units(w: Weights) -> list[ResidualUnit]:
  return [ResidualUnit(w / f"res_unit{i}", dilation) for i, dilation in enumerate(DILATIONS, 1)]


class DecoderBlock:
  """A transposed convolution that upsamples, and then three residual units."""

  def __init__(self, w: Weights):
    self.snake1, self.conv_t1 = _snake(w / "snake1"), Upsample(w.ops, (w / "conv_t1").weight_normed(), w.array("conv_t1.bias"))
    self.res_units = _residual_units(w)

  def __call__(self, x: Tensor) -> Tensor:
    return self.conv_t1(x, self.snake1).sequential([*self.res_units])


class EncoderBlock:
  """Three residual units, and then a strided convolution that downsamples."""

  def __init__(self, w: Weights):
    self.res_units = _residual_units(w)
    self.snake1, self.conv1 = _snake(w / "snake1"), Downsample(w.ops, (w / "conv1").weight_normed(), w.array("conv1.bias"))

  def __call__(self, x: Tensor) -> Tensor:
    return self.conv1(x.sequential([*self.res_units]), self.snake1)


class VaeDecoder:
  """From latents to PCM, in two halves that each have their own window.

  The coarse half sees far and is cheap; the fine half is the reverse.
  """

  def __init__(self, w: Weights, config: VaeConfig):
    strides = config.downsampling_ratios[::-1]
    self.conv1 = _conv(w / "conv1")
    self.block = [DecoderBlock(w / "block" / i) for i in range(len(strides))]
    self.snake1, self.conv2 = _snake(w / "snake1"), _conv(w / "conv2")

    self.coarse_rate = strides[0]  # rows a frame between the halves
    reaches = [0.5 / math.prod(strides[:i]) + UNITS_REACH / math.prod(strides[: i + 1]) for i in range(len(strides))]
    self.coarse_reach_frames = math.ceil(3 + reaches[0])
    self.fine_reach_frames = math.ceil(sum(reaches[1:]) + 3 / FRAME_SAMPLES)

  def coarse(self, latents: Tensor) -> Tensor:
    return self.block[0](self.conv1(latents))

  def fine(self, x: Tensor) -> Tensor:
    return self.conv2(x.sequential([*self.block[1:]]), self.snake1)


class VaeEncoder:
  """From PCM to the posterior of each frame."""

  def __init__(self, w: Weights, config: VaeConfig):
    strides = config.downsampling_ratios
    self.conv1 = _conv(w / "conv1")
    self.block = [EncoderBlock(w / "block" / i) for i in range(len(strides))]
    self.snake1, self.conv2 = _snake(w / "snake1"), _conv(w / "conv2")

    samples = 3 + sum((UNITS_REACH + stride / 2) * math.prod(strides[:i]) for i, stride in enumerate(strides))
    self.reach_frames = math.ceil(samples / FRAME_SAMPLES + 1)

  def __call__(self, pcm: Tensor) -> Tensor:
    """For each frame 64 means, and then 64 scales whose softplus is the deviation."""
    return self.conv2(self.conv1(pcm).sequential([*self.block]), self.snake1)
