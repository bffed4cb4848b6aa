"""What Stable Audio 3 brings to the shared sampler: its noise, its schedule and its guidance."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from ace_tiny.kernels.quantization import ceil_div
from ace_tiny.sampling.noise import FAR_STRIDE, Noise
from ace_tiny.sampling.sampler import TINY, Velocity
from ace_tiny.units import LATENT_CHANNELS, Floats

Length = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class WideNoise(Noise):
  """Noise with any number of channels. The official noise depends on PyTorch's device, so no seed can mean the same there."""

  channels: int = LATENT_CHANNELS
  stride: ClassVar[int] = FAR_STRIDE

  def draw(self, frames: int, number: int = 0) -> Floats:
    values = super().draw(ceil_div(frames * self.channels, LATENT_CHANNELS), number)
    return values.ravel()[: frames * self.channels].reshape(frames, self.channels)


class LogSnrSchedule(msgspec.Struct, frozen=True, tag="logsnr"):
  """Steps that are even in the log of the signal-to-noise ratio. They start lower by `rate` for each doubling of the length."""

  anchor_length: Length = 2000
  anchor_logsnr: float = -6.2
  rate: float = 1.0
  logsnr_end: float = 2.0


class ShiftedSchedule(msgspec.Struct, frozen=True, tag="full"):
  """Even steps, shifted towards noise by a factor whose log grows with the length."""

  base_shift: float = 0.5
  max_shift: float = 1.15
  min_length: Length = 256
  max_length: Length = 4096
  use_sine: bool = False

  def __post_init__(self) -> None:
    if self.use_sine:
      raise ValueError("use_sine is not supported")


Schedule = LogSnrSchedule | ShiftedSchedule


def linspace(start: float, stop: float, count: int) -> Floats:
  """Even steps as PyTorch rounds them: the step is in FP32, and each half counts from its own end."""
  i, step = np.arange(count), float(np.float32(stop - start) / np.float32(count - 1))
  return np.where(i < count // 2, start + step * i, stop - step * i[::-1]).astype(np.float32)


def schedule(options: Schedule, steps: int, frames: int) -> list[float]:
  """The time at which each step starts, and then 0. The DiT sees a time's last bit, so this rounds as the official code does."""
  even, one = linspace(1, 0, steps + 1)[1:-1], np.float32(1)
  if isinstance(options, LogSnrSchedule):
    start = np.float32(options.anchor_logsnr - options.rate * math.log2(frames / options.anchor_length))
    end = np.float32(options.logsnr_end)
    times = one / (one + np.exp(end - even * (end - start), dtype=np.float64).astype(np.float32))
  else:
    share = np.interp(frames, (options.min_length, options.max_length), (0, 1))
    factor = np.float32(math.exp(-options.base_shift - (options.max_shift - options.base_shift) * share))
    times = one - factor / (factor + (one / (one - even) - one))
  return [1.0, *times.tolist(), 0.0]


def guided(conditioned: Velocity, null: Velocity, scale: float) -> Velocity:
  """Projected guidance: the clean estimate is pushed away from the null condition's, but only at right angles to itself."""

  def velocity(x: Floats, t: float) -> Floats:
    v = conditioned(x, t)
    push, clean = (v - null(x, t)).astype(np.float64), (x - t * v).astype(np.float64)
    push -= np.vdot(push, clean) / max(float(np.vdot(clean, clean)), TINY) * clean
    return v + (scale - 1) * push.astype(np.float32)

  return velocity
