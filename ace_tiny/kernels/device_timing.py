"""Times the device that DEV names for `device_trial`, on an MLP of the DiT's sizes and a convolution of the VAE's.

It prints a `Timing`, or fails if the result is wrong.
"""

import sys
import timeit

import msgspec
import numpy as np
from tinygrad import Device, Tensor

from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.convolution import Conv1d
from ace_tiny.kernels.device_trial import Timing
from ace_tiny.kernels.devices import open_device, open_kernels
from ace_tiny.kernels.quantization import BFLOAT16

TOKENS, WIDTH, HIDDEN = 256, 2048, 6144
SAMPLES, CHANNELS, TAPS = 32768, 128, 7
MAX_ERROR = 5e-2  # It lets INT8 through. A faulty driver is far off.
REPEATS = 3


def time_device() -> Timing:
  """The CPU runs at its fastest precision, as a live run would. A card that beats only a slower one would cost the live run."""
  ops = open_kernels("int8" if open_device() == "CPU" else "auto")
  free_bytes = memory.free_bytes()
  rng = np.random.default_rng(0)

  def normal(*shape: int, fan_in: int = 1) -> np.ndarray:
    return (rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)).astype(BFLOAT16)

  x, up, down = normal(TOKENS, WIDTH), normal(HIDDEN, WIDTH, fan_in=WIDTH), normal(WIDTH, HIDDEN, fan_in=HIDDEN)
  sound, taps = normal(SAMPLES, CHANNELS), normal(CHANNELS, CHANNELS, TAPS, fan_in=TAPS * CHANNELS)
  matrices, conv = (ops.matrix(up), ops.matrix(down)), Conv1d(ops.at_16_bits(), taps, None)

  @ops.capture
  def compute(x: Tensor, sound: Tensor) -> tuple[Tensor, Tensor]:
    hidden = ops.linear(x, matrices[0]).contiguous()
    return ops.linear(hidden, matrices[1]).contiguous().realize(), conv(sound).contiguous().realize()

  x, up, down, sound, taps = (array.astype(np.float32) for array in (x, up, down, sound, taps))
  inputs = ops.floats(x), ops.floats(sound)
  mlp, convolved = (result.numpy() for result in compute(*inputs))
  for got, want in ((mlp[-1], down @ (up @ x[-1])), (convolved[TAPS // 2], np.einsum("oit,ti->o", taps, sound[:TAPS]))):
    if not np.linalg.norm(got - want) <= MAX_ERROR * np.linalg.norm(want):
      sys.exit(f"{internals.target()} computes a wrong result.")

  def run() -> None:
    compute(*inputs)
    Device.default.synchronize()

  return Timing(internals.target(), min(timeit.repeat(run, number=1, repeat=REPEATS)), free_bytes)


if __name__ == "__main__":
  print(msgspec.json.encode(time_device()).decode())
