"""Random weights whose activations stay in range. Plain `0.02 n` decodes to silence, and unit gains to a peak of 500.

n is standard normal. A seed gives the same bytes on every machine: only PCG64's raw bits are drawn, which NumPy promises
not to change, and the VAE is calibrated in FP64, whose rounding is lost in BF16.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ace_tiny.checkpoint.config import VaeConfig
from ace_tiny.checkpoint.tensor_shapes import Shapes, vae_shapes
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, LATENT_CHANNELS

Bfloats = NDArray[Any]
Signal = NDArray[np.float64]  # [channels, time]

BLOCK = 1 << 20
CALIBRATION_FRAMES = 16
PEAK = 0.5
LOGIT_DEVIATION = 2


@functools.cache
def _quantiles() -> NDArray[np.float64]:
  return np.array([NormalDist().inv_cdf((i + 0.5) / 2**16) for i in range(2**16)])


def _blocks(name: str, count: int, seed: int, mean: float, deviation: float) -> Iterator[Bfloats]:
  """Sixteen random bits pick a quantile that is already scaled and rounded: several times quicker than drawing normals."""
  table = (mean + deviation * _quantiles()).astype(ml_dtypes.bfloat16).view(np.uint16)
  bits = np.random.PCG64([seed, zlib.crc32(name.encode())])
  for start in range(0, count, BLOCK):
    size = min(BLOCK, count - start)
    yield table.take(bits.random_raw(-(-size // 4)).view(np.uint16)[:size]).view(ml_dtypes.bfloat16)


def _draw(name: str, shape: tuple[int, ...], seed: int, mean: float, deviation: float) -> Bfloats:
  return np.concatenate(list(_blocks(name, math.prod(shape), seed, mean, deviation))).reshape(shape)


def transformer(shapes: Shapes, seed: int) -> Iterator[Bfloats]:
  for name, shape in shapes.items():
    yield from _blocks(name, math.prod(shape), seed, *_transformer_spread(name, shape))


def planner(shapes: Shapes, seed: int) -> Iterator[Bfloats]:
  """Its table is also its head, so it is scaled to give logits that leave the sampler a choice."""
  (table, (tokens, width)), *layers = shapes.items()
  yield from _blocks(table, tokens * width, seed, 0, LOGIT_DEVIATION / math.sqrt(width))
  yield from transformer(dict(layers), seed)


def _transformer_spread(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
  """The mean and deviation of a tensor."""
  if name.endswith(".bias"):
    return 0, 0.15
  if name.endswith("scale_shift_table"):
    return 0, 0.35
  if not name.endswith(".weight"):  # special tokens and the null condition
    return 0, 1
  if len(shape) == 1:
    return 1.3 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1, 0.25
  if name == "embed_tokens.weight":
    return 0, 0.5
  fan_in = shape[0] if name == "decoder.proj_out.1.weight" else math.prod(shape[1:])  # That one is stored transposed.
  return 0, (0.6 if "time_proj" in name or "linear_2" in name else 0.9 if "proj_out" in name else 1) / math.sqrt(fan_in)


def vae(config: VaeConfig, seed: int) -> Iterator[Bfloats]:
  spreads = {"alpha": (-0.2, 0.35), "beta": (0.4, 0.35), "weight_g": (0, 0.25), "weight_v": (0, 0.1), "bias": (0, 0.1)}
  weights = {name: _draw(name, shape, seed, *spreads[name.rpartition(".")[2]]) for name, shape in vae_shapes(config).items()}
  calibration = _Calibration(weights)
  calibration.decode(_draw("latents", (LATENT_CHANNELS, CALIBRATION_FRAMES), seed, 0, 1.45).astype(np.float64), config)
  calibration.encode(_draw("audio", (CHANNELS, CALIBRATION_FRAMES * FRAME_SAMPLES), seed, 0, 0.2).astype(np.float64), config)
  yield from weights.values()


class _Calibration:
  """Runs the VAE once, and as it goes sets each convolution's gain and bias so that its output is centred and in scale."""

  def __init__(self, weights: dict[str, Bfloats]):
    self.weights = weights

  def decode(self, x: Signal, config: VaeConfig) -> None:
    x = self._conv("decoder.conv1", x)
    for i, stride in enumerate(reversed(config.downsampling_ratios)):
      block = f"decoder.block.{i}"
      x = self._units(block, self._upsample(f"{block}.conv_t1", self._snake(f"{block}.snake1", x), stride))
    x = self._snake("decoder.snake1", x)
    # The last convolution has no bias, so its weights are made blind to the mean of its input.
    v = self._get("decoder.conv2.weight_v")
    mean = np.broadcast_to(x.mean(axis=1)[:, None], v.shape[1:])
    self._set("decoder.conv2.weight_v", v - np.einsum("oik,ik->o", v, mean)[:, None, None] * mean / np.sum(mean**2))
    self._scale("decoder.conv2", PEAK / np.abs(self._correlate("decoder.conv2", x)).max())

  def encode(self, x: Signal, config: VaeConfig) -> None:
    x = self._conv("encoder.conv1", x)
    for i, stride in enumerate(config.downsampling_ratios):
      block = f"encoder.block.{i}"
      x = self._conv(f"{block}.conv1", self._snake(f"{block}.snake1", self._units(block, x)), stride=stride)
    self._conv("encoder.conv2", self._snake("encoder.snake1", x))

  def _units(self, block: str, x: Signal) -> Signal:
    for i, dilation in enumerate((1, 3, 9), 1):
      unit = f"{block}.res_unit{i}"
      y = self._conv(f"{unit}.conv1", self._snake(f"{unit}.snake1", x), dilation=dilation)
      x = x + self._conv(f"{unit}.conv2", self._snake(f"{unit}.snake2", y), deviation=0.45)
    return x

  def _snake(self, name: str, x: Signal) -> Signal:
    alpha, beta = (np.exp(self._get(f"{name}.{part}")[0]) for part in ("alpha", "beta"))
    return np.asarray(x + np.sin(alpha * x) ** 2 / beta)

  def _conv(self, name: str, x: Signal, stride: int = 1, dilation: int = 1, deviation: float = 1) -> Signal:
    return self._normalise(name, self._correlate(name, x, stride, dilation), deviation)

  def _correlate(self, name: str, x: Signal, stride: int = 1, dilation: int = 1) -> Signal:
    pad = (dilation * (self.weights[f"{name}.weight_v"].shape[2] - 1) + 1 - stride) // 2
    padded = np.pad(x, ((0, 0), (pad, pad)))
    return np.asarray(
      sum(tap @ padded[:, k * dilation :][:, : x.shape[1] : stride].copy() for k, tap in enumerate(self._taps(name)))
    )

  def _upsample(self, name: str, x: Signal, stride: int) -> Signal:
    length = x.shape[1] * stride
    y = np.zeros((len(self.weights[f"{name}.bias"]), length + stride))
    for k, tap in enumerate(self._taps(name)):
      y[:, k : k + length : stride] += tap.T @ x
    return self._normalise(name, y[:, stride // 2 : -stride // 2], 1)

  def _taps(self, name: str) -> Iterator[NDArray[np.float64]]:
    """The weight-normed kernel, one tap at a time. Until `_scale`, `weight_g` holds its logarithm."""
    v = self.weights[f"{name}.weight_v"]
    norm = np.array([np.linalg.norm(row.astype(np.float64)) for row in v])
    gain = np.exp(self._get(f"{name}.weight_g")).ravel() / norm
    return (gain[:, None] * v[:, :, k].astype(np.float64) for k in range(v.shape[2]))

  def _normalise(self, name: str, y: Signal, deviation: float) -> Signal:
    mean = y.mean(axis=1, keepdims=True)
    scale = deviation / (y - mean).std()
    self._scale(name, scale)
    self._set(f"{name}.bias", -scale * mean.ravel())
    return np.asarray(scale * (y - mean))

  def _scale(self, name: str, scale: float) -> None:
    self._set(f"{name}.weight_g", scale * np.exp(self._get(f"{name}.weight_g")))

  def _get(self, name: str) -> NDArray[np.float64]:
    return self.weights[name].astype(np.float64)

  def _set(self, name: str, value: NDArray[np.float64]) -> None:
    self.weights[name] = value.astype(ml_dtypes.bfloat16)
