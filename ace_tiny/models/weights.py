"""Loads weights from a checkpoint onto the device, one tensor at a time, with an adapter merged in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.adapters import Adapter
from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.kernels.plain import Kernels, Matrix
from ace_tiny.kernels.precision import Precision
from ace_tiny.kernels.quantization import Array, Blocks


@dataclass(frozen=True)
class Weights:
  """The tensors under one prefix. `weights / "mlp"` goes a level down."""

  files: TensorFiles
  ops: Kernels
  prefix: str = ""
  input_rms: Mapping[str, Array] = field(default_factory=dict)  # by the name of a matmul's first layer, from calibration
  adapter: Adapter | None = None

  def __truediv__(self, name: str | int) -> Self:
    return replace(self, prefix=f"{self.prefix}{name}.")

  def __contains__(self, name: str) -> bool:
    return self.prefix + name in self.files.shapes

  def at(self, precision: Precision) -> Self:
    return replace(self, ops=self.ops.at(precision))

  def array(self, name: str) -> Array:
    stored = self.files.read(self.prefix + name)
    return self.adapter.merged(self.prefix + name, stored) if self.adapter else stored

  def floats(self, name: str) -> Tensor:
    return self.ops.floats(self.array(name))

  def weight_normed(self) -> Array:
    """A convolution's g v / |v|, with the norm over all axes but the first."""
    v, g = (self.array(name).astype(np.float32) for name in ("weight_v", "weight_g"))
    v *= g / np.sqrt(np.einsum("ijk,ijk->i", v, v, dtype=np.float64)).astype(np.float32)[:, None, None]
    return v

  def linear(self, name: str) -> Matrix:
    bias = self.array(f"{name}.bias") if f"{name}.bias" in self else None
    if blocks := self._blocks(f"{name}.weight"):
      return self.ops.block_matrix([blocks], bias)
    return self._matrix(name, self.array(f"{name}.weight"), bias, False)

  def joined(self, *names: str, swiglu: bool = False) -> Matrix:
    """Several bias-free layers that read the same input, as one matmul."""
    parts = [blocks for name in names if (blocks := self._blocks(f"{name}.weight"))]
    if len(parts) == len(names) and not (swiglu and parts[0].kind != parts[1].kind):
      return self.ops.block_matrix(parts, swiglu=swiglu)
    return self._matrix(names[0], np.concatenate([self.array(f"{name}.weight") for name in names]), None, swiglu)

  def rearranged(self, name: str, outputs: Array, swiglu: bool = False) -> Matrix:
    """These outputs of a linear layer, in this order."""
    bias = self.array(f"{name}.bias")[outputs] if f"{name}.bias" in self else None
    return self._matrix(name, self.array(f"{name}.weight")[outputs], bias, swiglu)

  def table(self, name: str, rows: slice) -> Matrix:
    """Some rows of an embedding table, as a head."""
    blocks = self._blocks(name)
    return self.ops.block_matrix([blocks[rows]]) if blocks else self.ops.matrix(self.array(name)[rows])

  def _blocks(self, name: str) -> Blocks | None:
    """A quantised matrix, if it is to stay so. One that an adapter changes is rounded again, to Q8_0."""
    if not (self.ops.reads_blocks and self.files.is_blocks(self.prefix + name)):
      return None
    return Blocks.of(self.array(name)) if self._is_adapted(name) else self.files.blocks(self.prefix + name)

  def _is_adapted(self, name: str) -> bool:
    return self.adapter is not None and self.prefix + name in self.adapter.deltas

  def _matrix(self, name: str, weight: Array, bias: Array | None, swiglu: bool) -> Matrix:
    return self.ops.matrix(weight, bias, swiglu=swiglu, input_rms=self.input_rms.get(self.prefix + name))
