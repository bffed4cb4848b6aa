"""The operations of `Kernels`, as calls of the C kernels in source/."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.cpu.isa import Isa, native
from ace_tiny.kernels.cpu.packing import INT8_BLOCK, Layout, ceil_div, layout, pack, padded, smoothing_factors
from ace_tiny.kernels.cpu.runtime import scoped, source
from ace_tiny.kernels.ggml_blocks import FORMATS, Blocks
from ace_tiny.kernels.matrix import Fusion, Matrix
from ace_tiny.kernels.plain import UNLIMITED, Kernels, sizes
from ace_tiny.kernels.precision import Precision
from ace_tiny.kernels.rounding import Array, Storage, int8_levels, stored

CACHED_BYTES = 512 << 10  # A block of rows takes half of a usual L2 cache.
JOBS_PER_THREAD = 2  # More would even out a lost core better, but each job stages its rows again.
LEAST_BLOCK_ROWS = 96  # Under this, the weights cannot come from memory as fast as they are used.
FEW_ROWS = (1, 2, 4)  # Tiles for decoding token by token, where the others would mostly multiply padding.
CHAINED_WIDTH = 256  # Wider matmuls are not held up by memory, and their blocks would be too short.
C_TYPES = {"w": "void", "length": "int", "cache": "void", "spans": "int"}


class CpuKernels(Kernels):
  name = "tuned"

  def __init__(self, precision: Precision = "auto", graphs: bool = True, isa: Isa | None = None):
    self.isa, self.threads = isa or native(), internals.cpu_threads()
    super().__init__(precision, graphs)

  def _resolve(self, precision: Precision) -> Precision:
    return precision if precision != "auto" else "bf16" if self.isa.bf16_dot else "fp32"

  def bucket(self, rows: int, step: int) -> int:
    return rows  # These kernels take their length at launch.

  def tensor(self, array: Array) -> Tensor:
    return internals.cpu_tensor(array)

  def _layout(self, outputs: int, inputs: int, storage: Storage, swiglu: bool, blocks: str | None = None) -> Layout:
    return layout(self.isa, outputs, inputs, storage, self._packed, swiglu, FORMATS[blocks].values if blocks else 1)

  @property
  def _packed(self) -> int:
    return 4 if self.precision == "int8" else 2 if self.precision == "bf16" and self.isa.bf16_dot else 1

  def matrix(self, weight: Array, bias: Array | None = None, *, swiglu: bool = False, input_rms: Array | None = None) -> Matrix:
    weight = weight.reshape(len(weight), -1, weight.shape[-1])
    outputs, taps, inputs = weight.shape
    data, storage, scales = (weight, "int8", None) if self.precision == "int8" else stored(weight, self.precision)
    plan, smoothing = self._layout(outputs, inputs, storage, swiglu), None
    data = padded(data, 2, plan.chunks * plan.chunk)
    if plan.packed == 4:
      smoothing = None if input_rms is None else smoothing_factors(weight, input_rms)
      levels, scales = int8_levels(data, INT8_BLOCK, None if smoothing is None else padded(1 / smoothing, 0, data.shape[2]))
      data, scales = (
        levels.view(np.uint8) ^ np.uint8(self.isa.int8_offset),
        pack(scales.reshape(len(data), taps, -1), plan, swiglu),
      )
    elif scales is not None:
      scales = pack(scales[:, None, None], replace(plan, chunks=1), swiglu)
    words = np.ascontiguousarray(data).view(np.uint32) if plan.group > 1 else data
    packed, optional = self.tensor(pack(words, plan, swiglu)), self._optional
    return Matrix(packed, storage, outputs, taps, inputs, optional(bias), optional(scales), optional(smoothing))

  def _block_matrix(self, blocks: Blocks, bias: Array | None, swiglu: bool) -> Matrix:
    (outputs, inputs), (_, values, size, _) = blocks.shape, FORMATS[blocks.kind]
    storage: Storage = "bf16" if self._packed == 2 else "f32"
    plan = self._layout(outputs, inputs, storage, swiglu, blocks.kind)
    words = padded(blocks.data.view(np.uint16)[:, None], 2, plan.chunks * plan.chunk // values * size // 2)
    return Matrix(self.tensor(pack(words, plan, swiglu)), storage, outputs, 1, inputs, self._optional(bias), blocks=blocks.kind)

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    plan = self._layout(matrix.outputs, matrix.inputs, matrix.storage, fusion.swiglu, matrix.blocks)
    return self._matmuls(x_TK, [(matrix, fusion)], plan.chunk * 4 // plan.packed + 64, plan.panels)

  def two_matmuls(self, x_TK: Tensor, first: tuple[Matrix, Fusion], second: tuple[Matrix, Fusion]) -> Tensor:
    if first[0].outputs > CHAINED_WIDTH or self.precision in ("int8", "int8-storage"):
      return super().two_matmuls(x_TK, first, second)
    return self._matmuls(x_TK, [first, second], 16 * max(first[0].inputs, first[0].outputs, 64), 1)

  def _matmuls(self, x_TK: Tensor, stages: list[tuple[Matrix, Fusion]], row_bytes: int, most_shares: int) -> Tensor:
    (first, opening), (last, closing), rows = stages[0], stages[-1], sizes(x_TK)[0]
    out_rows = rows + 2 * opening.padding - (first.taps - 1) * opening.dilation
    tile_rows = next((few for few in FEW_ROWS if out_rows <= few), self.isa.matmul_tile[0])
    most_rows = max(1, CACHED_BYTES // (tile_rows * row_bytes)) * tile_rows
    # Shares of one block each stage its rows again, so split the rows first.
    blocks = max(ceil_div(out_rows, most_rows), min(JOBS_PER_THREAD * self.threads, out_rows // LEAST_BLOCK_ROWS))
    if blocks > self.threads:  # so that the last round of jobs has one for each thread
      blocks = ceil_div(blocks, self.threads) * self.threads
    block_rows = ceil_div(out_rows, blocks * tile_rows) * tile_rows
    blocks = ceil_div(out_rows, block_rows)
    shares = min(most_shares, ceil_div(JOBS_PER_THREAD * self.threads, blocks))

    inputs: dict[str, Tensor | None] = {"x": x_TK}
    defines: dict[str, object] = {"GROWTH": out_rows - rows, "BLOCK_ROWS": most_rows, "BETWEEN": first.outputs}
    text = source("blocks.h") if first.blocks else ""
    for name, (matrix, fusion) in zip(("first", "second"), stages, strict=False):
      buffers, function = self._stage(f"{name}_matmul", matrix, fusion, tile_rows, most_rows)
      inputs |= {f"{name}_{key}": tensor for key, tensor in buffers.items()}
      defines[f"{name.upper()}_ARGUMENTS"] = ", ".join(f"(const void *){name}_{key}" for key in buffers)
      text += function
    return self._call(
      "matmul",
      "_".join(f"{matrix.outputs}x{matrix.taps}x{matrix.inputs}" for matrix, _ in stages),
      (out_rows - bool(closing.crop), last.outputs // 2 if closing.swiglu else last.outputs),
      inputs,
      (blocks * shares, rows, block_rows),
      sum(2 * out_rows * matrix.outputs * matrix.taps * matrix.inputs for matrix, _ in stages),
      text,
      OFFSET=self.isa.int8_offset,
      **defines,
    )

  def _stage(self, name: str, matrix: Matrix, fusion: Fusion, tile_rows: int, most_rows: int) -> tuple[dict[str, Tensor], str]:
    """A matmul as a C function, and the buffers that it takes after `out` and `x`."""
    plan, snake = self._layout(matrix.outputs, matrix.inputs, matrix.storage, fusion.swiglu, matrix.blocks), fusion.snake
    buffers = _given(
      {
        "w": matrix.data,
        "block_scales" if plan.packed == 4 else "row_scales": matrix.scales,
        "smoothing": matrix.smoothing,
        "frequency": snake.frequency if snake else None,
        "amplitude": snake.amplitude if snake else None,
        "bias": matrix.bias,
        "gate": fusion.gate,
        "residual": fusion.residual,
      }
    )
    outputs = matrix.outputs // 2 if fusion.swiglu else matrix.outputs
    return buffers, scoped(
      "matmul.h",
      **_flags(buffers) | {f"STORE_{matrix.storage.upper()}": 1} | ({"SWIGLU": 1} if fusion.swiglu else {}),
      **dict(MATMUL=name, PARAMETERS=_parameters(["x", *buffers])),
      **dict(N=outputs, K=matrix.inputs, TAPS=matrix.taps, DILATION=fusion.dilation, PADDING=fusion.padding, CROP=fusion.crop),
      **dict(MR=tile_rows, NV=plan.vectors, MC=most_rows, PANELS=plan.panels, CHUNKS=plan.chunks, KC=plan.chunk),
      **dict(BLOCK=plan.block, GROUP=plan.group, PACKED=plan.packed),
      **_block_sizes(matrix.blocks),
    )

  def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    rows, width = sizes(x)
    inputs = {"x": x, "gain": gain, "shift": shift}
    return self._call("norm", f"{width}", (rows, width), inputs, self._by_rows(rows), 0, WIDTH=width, EPSILON=epsilon)

  def heads(
    self, x: Tensor, which: range, size: int, gain: Tensor | None = None, epsilon: float = 0, rope: Tensor | None = None
  ) -> Tensor:
    rows, width = sizes(x)
    inputs, shape = {"x": x, "gain": gain, "rope": rope}, (len(which), rows, size)
    defines = dict(HEAD=size, HEADS=len(which), FIRST=which.start, ALL_HEADS=width // size, EPSILON=epsilon)
    return self._call("heads", f"{len(which)}x{size}", shape, inputs, self._by_rows(rows), 0, **defines)

  def attention(
    self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int = UNLIMITED, ahead: int = UNLIMITED
  ) -> Tensor:
    (heads, queries, size), (groups, keys, _) = sizes(q_HTD), sizes(k_GSD)
    tile_rows, vectors = self.isa.attention_tile
    return self._call(
      "attention",
      f"{heads}x{size}",
      (queries, heads * size),
      {"q": q_HTD, "k": k_GSD, "v": v_GSD, "length": length},
      (groups * ceil_div(queries, vectors * self.isa.lanes), queries, keys),
      4 * heads * queries * min(keys, behind + ahead + 1) * size,
      **dict(HEAD=size, HEADS=heads, SHARING=heads // groups, BEHIND=behind, AHEAD=ahead, MR=tile_rows, NV=vectors),
      PACKED=2 if self.precision in ("bf16", "int8") and self.isa.bf16_dot else 1,
    )

  @property
  def cached_bytes(self) -> int:
    return 4 if self.precision == "fp32" else 2

  def kv_cache(self, groups: int, cells: int, size: int) -> tuple[Tensor, ...]:
    whole_vectors = ceil_div(size, self.isa.lanes) * self.isa.lanes
    return (self.tensor(np.zeros((groups, cells, (size + whole_vectors) * self.cached_bytes), np.uint8)),)

  def cached_attention(self, q_HTD: Tensor, k_GTD: Tensor, v_GTD: Tensor, cache: tuple[Tensor, ...], spans_T2: Tensor) -> Tensor:
    (heads, rows, size), (groups, cells, _) = sizes(q_HTD), sizes(cache[0])
    inputs: dict[str, Tensor | None] = {"q": q_HTD, "k": k_GTD, "v": v_GTD, "spans": spans_T2, "cache": cache[0]}
    launch = groups * min(rows, ceil_div(JOBS_PER_THREAD * self.threads, groups)), rows, cells
    defines = dict(HEAD=size, GROUPS=groups, SHARING=heads // groups, VALUE_BYTES=self.cached_bytes)
    return self._call("cached", f"{heads}x{size}", (rows, heads * size), inputs, launch, 0, **defines)

  def _by_rows(self, rows: int) -> tuple[int, int, int]:
    return min(JOBS_PER_THREAD * self.threads, ceil_div(rows, 16)), rows, 1

  def _call(
    self,
    kernel: str,
    label: str,
    shape: tuple[int, ...],
    inputs: dict[str, Tensor | None],
    launch: tuple[int, int, int],
    flop: int,
    functions: str = "",
    /,
    **defines: object,
  ) -> Tensor:
    """Inputs that are None are left out. Each of the others becomes an argument, and a macro that says it is there."""
    given, name = _given(inputs), f"{kernel}_{label}"
    defines |= _flags(given) | {"NAME": name, "BUFFERS": _parameters(given), "LANES": self.isa.lanes}
    text = source("vectors.h", "dots.h", **defines) + functions + source(f"{kernel}.c")
    return internals.call_c(name, text, shape, list(given.values()), launch, flop)


def _block_sizes(kind: str | None) -> dict[str, object]:
  return dict(GGML_KIND=kind, GGML_VALUES=FORMATS[kind].values, GGML_WORDS=FORMATS[kind].size // 2) if kind else {}


def _given(inputs: dict[str, Tensor | None]) -> dict[str, Tensor]:
  return {name: tensor for name, tensor in inputs.items() if tensor is not None}


def _flags(names: Iterable[str]) -> dict[str, int]:
  return {f"HAS_{name.upper()}": 1 for name in names if name != "x"}


def _parameters(names: Iterable[str]) -> str:
  return ", ".join(["float *restrict out", *(f"const {C_TYPES.get(name, 'float')} *{name}" for name in names)])
