"""Predicts how fast this machine composes, in a few seconds and without the model's weights.

It times one layer of the DiT and the last block of the decoder, with random weights in their real shapes.
"""

import math
import timeit
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
from tinygrad import Device, Tensor

from ace_tiny.checkpoint.config import DitConfig, VaeConfig
from ace_tiny.checkpoint.tensor_shapes import Shapes, dit_shapes, vae_shapes
from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.engine.codec import FINE_FRAMES, vae_kernels
from ace_tiny.engine.denoiser import TOKENS_STEP
from ace_tiny.kernels import autotune, memory
from ace_tiny.kernels.cpu import fft
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.plain import Kernels
from ace_tiny.kernels.quantization import BFLOAT16, Array
from ace_tiny.models.ace.dit import Dit
from ace_tiny.models.ace.vae import DecoderBlock
from ace_tiny.models.layers import Positions
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.sampler import Sampling
from ace_tiny.system import machine
from ace_tiny.system.cache import FileCache
from ace_tiny.units import FRAME_RATE, FRAME_SAMPLES

CONDITION_ROWS = 128  # about those of an instrumental
DECODED_FRAMES = 16
DECODER_OVERLAP = FINE_FRAMES / (FINE_FRAMES - 2)
REPEATS = 3


class Workload(NamedTuple):
  """One section of music: the frames that the DiT works on, and how many of them are new and get decoded."""

  window_frames: int
  new_frames: int


class RandomTensors(TensorFiles):
  """Small random values in the shapes of a network's tensors."""

  def __init__(self, shapes: Shapes):
    self.shapes = shapes
    self._values = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(BFLOAT16)

  def is_blocks(self, name: str) -> bool:
    return False

  def read(self, name: str) -> Array:
    return np.resize(self._values, self.shapes[name])


def predicted_rtf(
  ops: Kernels, dit: DitConfig, vae: VaeConfig, sampling: Sampling, workload: Workload, *, fresh: bool = False
) -> float:
  """Seconds of computing for each second of new music. The times are cached, and `fresh` measures them again."""

  def measure() -> tuple[float, float]:
    return _forward_s(ops, dit, workload.window_frames), _decode_s(vae_kernels(ops), vae)

  forward_s, frame_s = cached_times(ops, (dit_shapes(dit), vae, workload.window_frames), measure, fresh)
  forwards = sampling.steps * (2 if sampling.guidance > 1 else 1)
  return (forwards * forward_s / workload.new_frames + frame_s) * FRAME_RATE


def cached_times(ops: Kernels, work: object, measure: Callable[[], tuple[float, float]], fresh: bool) -> tuple[float, float]:
  """The times of one evaluation of a DiT and of decoding one frame, for the sizes that `work` holds.

  Times from a busy machine serve only while it is busy, or one bad moment would cost every later run its precision.
  """
  cache = FileCache("speeds")
  key = autotune.version(), ops.name, ops.precision, getattr(ops, "threads", 0), work
  if fresh or not (times := cache.find((key, "idle"))):
    busy = machine.is_busy()
    if fresh or not (busy and (times := cache.find((key, "busy")))):
      times = msgspec.json.encode(measure())
      memory.collect_garbage()
      cache.keep((key, "busy" if busy or machine.is_busy() else "idle"), times)
  return msgspec.json.decode(times, type=tuple[float, float])


def _forward_s(ops: Kernels, config: DitConfig, frames: int) -> float:
  """The time of one evaluation of the DiT."""
  return best_s(ops, *dit_layer(ops, config, frames)) * config.num_hidden_layers


def dit_layer(ops: Kernels, config: DitConfig, frames: int) -> tuple[Callable[[Tensor], Tensor], Tensor]:
  """One layer with random weights, and an input for it."""
  one_layer = msgspec.structs.replace(config, num_hidden_layers=1)
  dit = Dit(Weights(RandomTensors(dit_shapes(one_layer)), ops) / "decoder", one_layer)
  rows = ops.bucket(-(-frames // config.patch_size), TOKENS_STEP)
  [kv] = dit.project_kv(normal(ops, CONDITION_ROWS, config.condition_width))
  time, positions = dit.time(1, 1), Positions.of(ops, config, rows, rows)
  length = ops.tensor(np.array([CONDITION_ROWS], np.int32))
  return lambda h: dit.layers[0](h, time, positions, kv, length), normal(ops, rows, config.hidden_size)


def _last_block(config: VaeConfig) -> str:
  return f"decoder.block.{len(config.downsampling_ratios) - 1}."


def decoder_block(ops: Kernels, config: VaeConfig) -> tuple[Callable[[Tensor], Tensor], Tensor]:
  """The decoder's last block with random weights, and an input for it."""
  shapes, prefix = vae_shapes(config), _last_block(config)
  x = normal(ops, DECODED_FRAMES * FRAME_SAMPLES // config.downsampling_ratios[0], shapes[f"{prefix}conv_t1.weight_v"][0])
  return DecoderBlock(Weights(RandomTensors(shapes), ops, prefix)), x


def _decode_s(ops: Kernels, config: VaeConfig) -> float:
  """The time of decoding one frame. The other blocks are taken to multiply as fast as the last."""
  shapes, prefix = vae_shapes(config), _last_block(config)
  rows, multiplies = 1, {}
  for name, shape in shapes.items():  # in the order in which they run
    if name.startswith("decoder.") and name.endswith("weight_v"):
      by_fft = isinstance(ops, CpuKernels) and fft.is_faster_by_fft(shape[0], shape[2], shape[1], ops.isa.lanes)
      multiplies[name] = rows * math.prod(shape[:2]) * (fft.PRODUCTS / fft.HOP if by_fft else shape[2])
      rows *= shape[2] // 2 if "conv_t1" in name else 1
  share = sum(count for name, count in multiplies.items() if name.startswith(prefix)) / sum(multiplies.values())
  return best_s(ops, *decoder_block(ops, config)) / DECODED_FRAMES / share * DECODER_OVERLAP


def normal(ops: Kernels, *shape: int) -> Tensor:
  return ops.floats(np.random.default_rng(0).standard_normal(shape, np.float32))


def best_s(ops: Kernels, function: Callable[[Tensor], Tensor], x: Tensor) -> float:
  captured = ops.capture(lambda x: function(x).contiguous().realize())

  def run() -> None:
    captured(x)
    Device.default.synchronize()

  with ops.warmup():
    run()
  return min(timeit.repeat(run, number=1, repeat=REPEATS))
