"""Measures the RMS of each input of each of the DiT's matmuls, which INT8 arithmetic needs before it quantises the weights.

The DiT runs in FP32 on a few seconds of noise, one layer resident at a time. The result is cached for these weights.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from tinygrad import Tensor

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.engine.dit_input import build_context
from ace_tiny.kernels import memory
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.plain import Fusion, Matrix
from ace_tiny.kernels.precision import Precision
from ace_tiny.kernels.quantization import Array
from ace_tiny.models.ace.dit import Dit, DitLayer
from ace_tiny.models.layers import Positions
from ace_tiny.models.weights import Weights
from ace_tiny.prompt import Prompt
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.system.cache import cached
from ace_tiny.system.files import cache_folder
from ace_tiny.units import Floats

log = logging.getLogger(__name__)

PROMPT = Prompt(
  "a jazz trio with brushed drums, upright bass and a breathy singer", "[Verse]\nSlow rain on the old roof", "en", 96
)
FRAMES = 128
TIMES = (1.0, 0.75, 0.3)  # the first, a middle and the last step of the turbo schedule
SEED = 0xCA11B


class _MeasuringKernels(CpuKernels):
  """Adds up the squares of each matmul's inputs, in the array that `sums` holds for its matrix."""

  reads_blocks = False

  def __init__(self, precision: Precision):
    super().__init__(precision)
    self.sums: dict[int, Array] = {}

  def capture(self, function: Any) -> Any:
    return function  # Its matmuls are read as they run.

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    if id(matrix) in self.sums:
      self.sums[id(matrix)] += np.square(x_TK.numpy()).mean(0)
    return super().matmul(x_TK, matrix, fusion)


@dataclass(frozen=True)
class MeasuredWeights(Weights):
  """Gives each matrix that it loads an array of sums, and keeps that in `squares` under the matrix's name."""

  squares: dict[str, Array] = field(default_factory=dict)

  def _matrix(self, name: str, weight: Array, bias: Array | None, swiglu: bool) -> Matrix:
    assert isinstance(self.ops, _MeasuringKernels)
    matrix = super()._matrix(name, weight, bias, swiglu)
    self.squares[self.prefix + name] = self.ops.sums[id(matrix)] = np.zeros(matrix.inputs, np.float32)
    return matrix

  def levels(self) -> dict[str, Array]:
    return {name: np.sqrt(squares) for name, squares in self.squares.items()}


def measured_weights(files: TensorFiles, precision: Precision = "fp32") -> MeasuredWeights:
  return MeasuredWeights(files, _MeasuringKernels(precision))


def input_rms(checkpoint: Checkpoint, condition: Callable[[Prompt], Floats]) -> dict[str, Array]:
  """The levels of ACE-Step's DiT."""
  return cached_levels(checkpoint.fingerprint, lambda: _measure(checkpoint, condition(PROMPT)))


def cached_levels(fingerprint: str, measure: Callable[[], dict[str, Array]]) -> dict[str, Array]:
  """The levels by matrix name. They are right in proportion within each matmul, which is all that matters."""

  def measured() -> bytes:
    log.info("Calibrating INT8 for these weights, once.")
    levels = measure()
    memory.collect_garbage()
    return safetensors.numpy.save(levels)

  return safetensors.numpy.load(cached(cache_folder("calibration") / f"{fingerprint}.v1", measured))


def _measure(checkpoint: Checkpoint, condition: Floats) -> dict[str, Array]:
  config = checkpoint.dit.config
  ops = CpuKernels("fp32")
  outer = Dit(Weights(checkpoint.dit, ops) / "decoder", msgspec.structs.replace(config, num_hidden_layers=0))
  silence = np.resize(checkpoint.silence, (FRAMES, checkpoint.silence.shape[1]))
  context = ops.floats(build_context(silence))
  hidden = [outer.patches(ops.floats(philox_noise(SEED + i, FRAMES)), context).realize() for i in range(len(TIMES))]
  times = [outer.time(t, t) for t in TIMES]
  positions = Positions.of(ops, config, len(hidden[0]), len(hidden[0]))
  embedded = ops.linear(ops.floats(condition), outer.condition_embedder).realize()
  rows = ops.tensor(np.array([len(condition)], np.int32))

  layers = measured_weights(checkpoint.dit) / "decoder" / "layers"
  for i in range(config.num_hidden_layers):
    layer = DitLayer(layers / i, config, config.window(i))
    kv = layer.cross_attn.project_kv(embedded)
    hidden = [layer(h, time, positions, kv, rows).realize() for h, time in zip(hidden, times, strict=True)]
  return layers.levels()
