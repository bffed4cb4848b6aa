"""The backward pass of each operation: in plain tinygrad, and tuned for the CPU and for tensor cores.

Each method takes the gradient of an operation's result, and gives that of its inputs. The tuned classes transpose the packed
weights, so that their heavy matmuls run on the tuned forward kernel.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from ace_tiny.kernels import internals
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.packing import PanelLayout
from ace_tiny.kernels.cpu.runtime import buffer_flags, buffer_parameters, source
from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.gpu.packing import PANEL, padded_outputs, square_order
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, TensorCore, tensor_core
from ace_tiny.kernels.plain import MASKED, Kernels, Matrix, attention_mask, present, sizes
from ace_tiny.kernels.quantization import Storage, ceil_div

BLOCK_ROWS, BLOCK_COLUMNS = 96, 512  # of one job of the CPU's `matmul`
VECTORS = 2  # across a tile of sums
BITS = (PANEL * CHUNK).bit_length() - 1  # of a place in a square of the GPU's packed weights


@dataclass(frozen=True)
class SwigluOrder:
  """The order of a stored SwiGLU matrix's outputs: `run` gates, the values that they multiply, and so on. Zeros pad it."""

  width: int  # of the result
  run: int

  @property
  def runs(self) -> int:
    return ceil_div(self.width, self.run)

  def stored(self, plain: Tensor) -> Tensor:
    """Rows of all the gates and then all the values, in this order."""
    halves = plain.reshape(len(plain), 2, self.width).pad((0, self.runs * self.run - self.width))
    return halves.reshape(len(plain), 2, self.runs, self.run).transpose(1, 2).flatten(1)

  def plain(self, stored: Tensor) -> Tensor:
    """The inverse of `stored`."""
    return stored.reshape(len(stored), self.runs, 2, self.run).transpose(1, 2).flatten(2)[..., : self.width].flatten(1)

  def activated(self, stored: Tensor) -> Tensor:
    """silu(gates) * values"""
    gates, values = (stored.reshape(len(stored), self.runs, 2, self.run)[:, :, i] for i in range(2))
    return (gates.silu() * values).flatten(1)[:, : self.width]


# T rows, S keys, K inputs, N outputs, M stored outputs, H heads, G key heads, D head size
@dataclass
class Backward:
  """The backward passes in plain tinygrad."""

  ops: Kernels

  def matmul(
    self, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False, onto: Tensor | None = None
  ) -> Tensor:
    """onto + a b, for factors that change. Either may be transposed first."""
    y = self._dot(a.T if transpose_a else a, b.T if transpose_b else b)
    return y if onto is None else y + onto

  def _dot(self, a: Tensor, b: Tensor) -> Tensor:
    a, b = (self.ops.narrowed(x).contiguous() for x in (a, b))
    return a.matmul(b, dtype=dtypes.float).contiguous()

  # Frozen matrices, in floating point and of one tap

  def transposed(self, matrix: Matrix, swiglu: bool) -> Tensor:
    """The weights as `linear` reads them. It is as large as the matrix, so keep it only while it is used."""
    return matrix.data.permute(2, 1, 0).contiguous()

  def linear(self, dy_TN: Tensor, matrix: Matrix, transposed: Tensor) -> Tensor:
    return self.ops.linear(dy_TN, Matrix(transposed, matrix.storage, matrix.inputs, 1, sizes(dy_TN)[1]))

  # SwiGLU, taken apart. The fused kernel keeps neither the gates nor the values that they multiply.

  def swiglu_order(self, matrix: Matrix) -> SwigluOrder:
    return SwigluOrder(matrix.outputs // 2, matrix.outputs // 2)

  def unfused(self, x_TK: Tensor, matrix: Matrix) -> Tensor:
    """The gates and the values, in the matrix's `swiglu_order`."""
    return self.ops.linear(x_TK, matrix)

  def swiglu(self, dy_TN: Tensor, unfused_TM: Tensor, order: SwigluOrder) -> Tensor:
    return order.activated(unfused_TM).gradient(unfused_TM, gradient=dy_TN)[0]

  # Norms and attention

  def rms_norm(self, dy: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return Kernels.rms_norm(self.ops, x, gain, epsilon).gradient(x, gradient=dy)[0]

  def heads(
    self, dy_HTD: Tensor, x: Tensor, which: range, size: int, gain: Tensor | None, epsilon: float, rope: Tensor | None
  ) -> Tensor:
    """Zero in the columns of the other heads."""
    return Kernels.heads(self.ops.at("fp32"), x, which, size, gain, epsilon, rope).gradient(x, gradient=dy_HTD)[0]

  def attention(
    self, dy: Tensor, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int, ahead: int
  ) -> tuple[Tensor, Tensor, Tensor]:
    """Written out, because the matmuls of tinygrad's own gradient would miss the tensor cores."""
    (heads, queries, size), (groups, keys, _) = sizes(q_HTD), sizes(k_GSD)
    seen = attention_mask(range(queries), keys, length, behind, ahead)
    q = q_HTD.reshape(groups, -1, size)
    dy = dy.reshape(queries, heads, size).transpose(0, 1).reshape(groups, -1, size)
    scores = self._dot(q, k_GSD.transpose(1, 2)).reshape(heads, queries, keys) * size**-0.5
    weights = seen.where(scores, MASKED).softmax(-1).reshape(groups, -1, keys).contiguous()
    d_weights = self._dot(dy, v_GSD.transpose(1, 2))
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * size**-0.5
    dq_HTD = self._dot(d_scores, k_GSD).reshape(heads, queries, size)
    return dq_HTD, self._dot(d_scores.transpose(1, 2), q), self._dot(weights.transpose(1, 2), dy)

  def attention_bytes(self, heads: int, queries: int, keys: int, size: int) -> int:
    """The scratch memory of `attention`."""
    return 5 * 4 * heads * queries * keys


class _UnfusedKernels(CpuKernels):
  """Reads a SwiGLU matrix as a plain one, whose outputs are in the order of its panels."""

  def layout(self, outputs: int, inputs: int, storage: Storage, swiglu: bool, *rest: Any) -> PanelLayout:
    return super().layout(outputs, inputs, storage, True, *rest)


class CpuBackward(Backward):
  """The backward passes as calls of the C kernels in cpu/source/backward/."""

  ops: CpuKernels

  def matmul(
    self, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False, onto: Tensor | None = None
  ) -> Tensor:
    rows, depth = sizes(a)[:: -1 if transpose_a else 1]
    columns = sizes(b)[0 if transpose_b else 1]
    steps = (1, rows) if transpose_a else (depth, 1)
    shape = self.ops.tensor(np.array([depth, *steps, transpose_b], np.int32))
    jobs = ceil_div(rows, BLOCK_ROWS) * ceil_div(columns, BLOCK_COLUMNS)
    inputs = {"a": a, "b": b, "shape": shape, "onto": onto}
    return self._call("matmul", (rows, columns), inputs, (jobs, rows, columns), MC=BLOCK_ROWS, NC=BLOCK_COLUMNS)

  def _layout_of(self, matrix: Matrix, swiglu: bool) -> tuple[PanelLayout, int]:
    """The matrix's layout, and how many outputs it has. SwiGLU's padding lies among them, so it counts."""
    layout = self.ops.layout(matrix.outputs, matrix.inputs, matrix.storage, swiglu)
    return layout, layout.panels * layout.columns if swiglu else matrix.outputs

  def transposed(self, matrix: Matrix, swiglu: bool) -> Tensor:
    old, outputs = self._layout_of(matrix, swiglu)
    new = self.ops.layout(matrix.inputs, outputs, matrix.storage, False)
    value_bytes = 4 if matrix.storage == "f32" else 2
    shape = self.ops.tensor(np.array([(p.chunks, p.chunk, p.panels, p.columns) for p in (old, new)], np.int32))
    words = new.chunks * new.chunk * new.panels * new.columns * value_bytes // 4
    inputs = {"w": matrix.data, "shape": shape}
    return self._call("transpose", (words,), inputs, (new.panels, 1, 1), GROUP=old.group, VALUE_BYTES=value_bytes)

  def swiglu_order(self, matrix: Matrix) -> SwigluOrder:
    return SwigluOrder(matrix.outputs // 2, self._layout_of(matrix, True)[0].columns // 2)

  def unfused(self, x_TK: Tensor, matrix: Matrix) -> Tensor:
    outputs = self._layout_of(matrix, True)[1]
    return _UnfusedKernels(self.ops.precision, isa=self.ops.isa).linear(x_TK, replace(matrix, outputs=outputs))

  def swiglu(self, dy_TN: Tensor, unfused_TM: Tensor, order: SwigluOrder) -> Tensor:
    inputs = {"dy": dy_TN, "factors": unfused_TM}
    defines = dict(WIDTH=order.width, PANELS=order.runs, HALF=order.run)
    return self._call("swiglu", sizes(unfused_TM), inputs, self.ops.row_jobs(len(dy_TN)), **defines)

  def rms_norm(self, dy: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return self.heads(dy, x, range(1), sizes(x)[1], gain, epsilon, None)

  def heads(
    self, dy_HTD: Tensor, x: Tensor, which: range, size: int, gain: Tensor | None, epsilon: float, rope: Tensor | None
  ) -> Tensor:
    rows, width = sizes(x)
    inputs = {"dy": dy_HTD, "x": x, "gain": gain, "rope": rope}
    defines = dict(HEAD=size, HEADS=len(which), FIRST=which.start, ALL_HEADS=width // size, EPSILON=epsilon)
    return self._call("heads", (rows, width), inputs, self.ops.row_jobs(rows), **defines)

  def attention(
    self, dy: Tensor, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int, ahead: int
  ) -> tuple[Tensor, Tensor, Tensor]:
    (heads, queries, size), (groups, keys, _) = sizes(q_HTD), sizes(k_GSD)
    inputs = {"dy": dy, "q": q_HTD, "k": k_GSD, "v": v_GSD, "shape": length}
    defines = dict(HEAD=size, HEADS=heads, SHARING=heads // groups, BEHIND=behind, AHEAD=ahead)
    rows = self._call("attention", (heads, queries + 2 * keys, size), inputs, (heads, queries, keys), **defines)
    dq_HTD, *by_head = rows.split([queries, keys, keys], dim=1)
    dk_GSD, dv_GSD = (gradient.reshape(groups, -1, keys, size).sum(1) for gradient in by_head)
    return dq_HTD, dk_GSD, dv_GSD

  def attention_bytes(self, heads: int, queries: int, keys: int, size: int) -> int:
    return 4 * heads * (queries + 2 * keys) * size

  def _call(
    self,
    kernel: str,
    shape: tuple[int, ...],
    inputs: Mapping[str, Tensor | None],
    launch: tuple[int, int, int],
    **defines: object,
  ) -> Tensor:
    """Sizes that vary from matrix to matrix travel in the input `shape`, so that one compilation serves them all."""
    given = present(inputs)
    defines |= buffer_flags(given) | {"NAME": f"backward_{kernel}", "BUFFERS": buffer_parameters(given)}
    text = source(
      "vectors.h", f"backward/{kernel}.c", **defines, LANES=self.ops.isa.lanes, MR=self.ops.isa.attention_tile[0], NV=VECTORS
    )
    return internals.call_c(f"backward_{kernel}", text, shape, list(given.values()), launch, 0)


class GpuBackward(Backward):
  """The backward passes for matrices that are packed for tensor cores."""

  def transposed(self, matrix: Matrix, swiglu: bool) -> Tensor:
    return transpose_packed(tensor_core(self.ops.operand), matrix)

  def swiglu_order(self, matrix: Matrix) -> SwigluOrder:
    return SwigluOrder(matrix.outputs // 2, 1)


def transpose_packed(core: TensorCore, matrix: Matrix) -> Tensor:
  """Transpose a matrix that is packed for tensor cores.

  Packing only shuffles the bits of a value's place in its square, and so does transposing it. One permutation does both.
  """
  meanings = [int(square_order(core, 2)[1 << bit]).bit_length() - 1 for bit in reversed(range(BITS))]
  axes = [meanings.index((meaning + BITS // 2) % BITS) for meaning in meanings]
  chunks = ceil_div(matrix.inputs, CHUNK)
  squares = matrix.data.bitcast(dtypes.uint16).reshape(-1, chunks, *[2] * BITS)[: ceil_div(matrix.outputs, PANEL)]
  swapped = squares.permute(1, 0, *(2 + axis for axis in axes)).reshape(chunks, -1)
  panels = padded_outputs(core, matrix.inputs) // PANEL
  return swapped.pad((0, 0, 0, panels - chunks)).flatten().bitcast(dtypes.uint32).contiguous()


def backward_of(ops: Kernels) -> Backward:
  """The backward passes that read these kernels' packed weights."""
  if isinstance(ops, CpuKernels):
    return CpuBackward(ops)
  return GpuBackward(ops) if isinstance(ops, GpuKernels) and ops.operand != dtypes.float else Backward(ops)
