"""The backward pass as calls of C kernels. Its heavy matmuls run on the tuned forward kernel."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.packing import Layout, ceil_div
from ace_tiny.kernels.cpu.runtime import source
from ace_tiny.kernels.gradients.plain import Backward
from ace_tiny.kernels.matrix import Matrix
from ace_tiny.kernels.plain import sizes
from ace_tiny.kernels.rounding import Storage

BLOCK_ROWS, BLOCK_COLUMNS = 96, 512  # of one job of `matmul`
VECTORS = 2  # across a tile of sums


class _Unfused(CpuKernels):
  """Reads a SwiGLU matrix as a plain one, whose outputs are in the order of its panels."""

  def _layout(self, outputs: int, inputs: int, storage: Storage, swiglu: bool, *rest: Any) -> Layout:
    return super()._layout(outputs, inputs, storage, True, *rest)


class CpuBackward(Backward):
  ops: CpuKernels

  def matmul(self, a: Tensor, b: Tensor, *, turn_a: bool = False, turn_b: bool = False, onto: Tensor | None = None) -> Tensor:
    rows, depth = sizes(a)[:: -1 if turn_a else 1]
    columns = sizes(b)[0 if turn_b else 1]
    steps = (1, rows) if turn_a else (depth, 1)
    shape = self.ops.tensor(np.array([depth, *steps, turn_b], np.int32))
    jobs = ceil_div(rows, BLOCK_ROWS) * ceil_div(columns, BLOCK_COLUMNS)
    inputs = {"a": a, "b": b, "shape": shape, "onto": onto}
    return self._call("matmul", (rows, columns), inputs, (jobs, rows, columns), MC=BLOCK_ROWS, NC=BLOCK_COLUMNS)

  def _plan(self, matrix: Matrix, swiglu: bool) -> tuple[Layout, int]:
    """And how many outputs it has. SwiGLU's padding lies among them, so it counts."""
    plan = self.ops._layout(matrix.outputs, matrix.inputs, matrix.storage, swiglu)
    return plan, plan.panels * plan.columns if swiglu else matrix.outputs

  def transposed(self, matrix: Matrix, swiglu: bool) -> Tensor:
    old, outputs = self._plan(matrix, swiglu)
    new, value_bytes = self.ops._layout(matrix.inputs, outputs, matrix.storage, False), 4 if matrix.storage == "f32" else 2
    shape = self.ops.tensor(np.array([(p.chunks, p.chunk, p.panels, p.columns) for p in (old, new)], np.int32))
    words = new.chunks * new.chunk * new.panels * new.columns * value_bytes // 4
    inputs = {"w": matrix.data, "shape": shape}
    return self._call("transpose", (words,), inputs, (new.panels, 1, 1), GROUP=old.group, VALUE_BYTES=value_bytes)

  def swiglu(self, dy_TN: Tensor, x_TK: Tensor, matrix: Matrix, transposed: Tensor) -> Tensor:
    (plan, outputs), (rows, width) = self._plan(matrix, True), sizes(dy_TN)
    factors = _Unfused(self.ops.precision, isa=self.ops.isa).linear(x_TK, replace(matrix, outputs=outputs))
    defines = dict(WIDTH=width, PANELS=plan.panels, HALF=plan.columns // 2)
    gradient = self._call("swiglu", (rows, outputs), {"dy": dy_TN, "factors": factors}, self.ops._by_rows(rows), **defines)
    return self.linear(gradient, matrix, transposed)

  def rms_norm(self, dy: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    width = sizes(x)[1]
    return self.heads(dy, x, range(1), width, gain, epsilon, None)

  def heads(
    self, dy_HTD: Tensor, x: Tensor, which: range, size: int, gain: Tensor | None, epsilon: float, rope: Tensor | None
  ) -> Tensor:
    (rows, width), inputs = sizes(x), {"dy": dy_HTD, "x": x, "gain": gain, "rope": rope}
    defines = dict(HEAD=size, HEADS=len(which), FIRST=which.start, ALL_HEADS=width // size, EPSILON=epsilon)
    return self._call("heads", (rows, width), inputs, self.ops._by_rows(rows), **defines)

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
    given, isa = {name: tensor for name, tensor in inputs.items() if tensor is not None}, self.ops.isa
    types = {"w": "void", "shape": "int"}
    buffers = ", ".join(["float *restrict out", *(f"const {types.get(name, 'float')} *{name}" for name in given)])
    defines |= {f"HAS_{name.upper()}": 1 for name in given} | {"NAME": f"backward_{kernel}", "BUFFERS": buffers}
    text = source("vectors.h", f"backward/{kernel}.c", **defines, LANES=isa.lanes, MR=isa.attention_tile[0], NV=VECTORS)
    return internals.call_c(f"backward_{kernel}", text, shape, list(given.values()), launch, 0)
