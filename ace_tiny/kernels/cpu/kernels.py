"""The operations of `Kernels`, as calls of the C kernels in source/."""

import timeit
from dataclasses import replace
from typing import Self

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.cpu import fft
from ace_tiny.kernels.cpu.jobs import target_jobs
from ace_tiny.kernels.cpu.launcher import Launcher
from ace_tiny.kernels.cpu.matmul import FftMatrix, can_fuse, matmuls
from ace_tiny.kernels.cpu.packing import PanelLayout, integer_weights, pack, smoothing_factors
from ace_tiny.kernels.cpu.runtime import source
from ace_tiny.kernels.plain import UNLIMITED, Fusion, Matrix, sizes
from ace_tiny.kernels.precision import INT8_PRECISIONS, Precision
from ace_tiny.kernels.quantization import FORMATS, Array, Blocks, Storage, ceil_div, padded, round_weights

INTEGER_STORAGE: dict[Precision, Storage] = {"int8": "int8", "int16": "int16"}  # The precisions that multiply integers.

PEAK_ROUNDS = 1_000_000
PEAK_REPEATS = 10


class CpuKernels(Launcher):
  """The tuned operations for a CPU. A length is a launch argument, so a new one compiles nothing."""

  name = "tuned"

  def _resolve(self, precision: Precision) -> Precision:
    fastest: Precision = "bf16" if self.isa.bf16_dot else "fp32"
    return fastest if precision == "auto" else precision

  def fallback(self) -> Self | None:
    return type(self)(self.precision, self.graphs, replace(self.isa, matrix_unit=None)) if self.isa.matrix_unit else None

  def at_16_bits(self) -> Self:
    return self.at("bf16" if self.isa.bf16_dot else "int16" if self.isa.int16_dot else "fp16")

  def bucket(self, rows: int, step: int) -> int:
    return rows  # These kernels take their length at launch.

  def tensor(self, array: Array) -> Tensor:
    return internals.cpu_tensor(array)

  def matrix(self, weight: Array, bias: Array | None = None, *, swiglu: bool = False, input_rms: Array | None = None) -> Matrix:
    weight = weight.reshape(len(weight), -1, weight.shape[-1])
    outputs, taps, inputs = weight.shape
    by_fft = self.precision not in INT8_PRECISIONS and fft.is_faster_by_fft(outputs, taps, inputs, self.isa.lanes)
    weight = fft.transformed(weight) if by_fft else weight

    integers = INTEGER_STORAGE.get(self.precision)
    data, storage, scales = (weight, integers, None) if integers else round_weights(weight, self.precision)
    layout = self.layout(outputs, inputs, storage, swiglu)
    data = padded(data, 2, layout.chunks * layout.chunk)

    def upload(by_output: Array, layout: PanelLayout) -> Tensor:
      panels = pack(by_output, layout, swiglu)
      return self.tensor(np.moveaxis(panels, 2, 0) if by_fft else panels)

    smoothing = None if input_rms is None or self.precision != "int8" else smoothing_factors(weight, input_rms)
    units = None if scales is None else upload(scales[:, None, None], replace(layout, chunks=1))
    if integers:
      factors = None if smoothing is None else padded(1 / smoothing, 0, data.shape[2])
      data, scales = integer_weights(data, layout, factors, self.isa.int8_offset)
      units = upload(scales.reshape(*data.shape[:2], -1), layout)

    groups = np.ascontiguousarray(data).view(f"u{layout.group * data.itemsize}") if layout.group > 1 else data
    kind = FftMatrix if by_fft else Matrix
    return kind(upload(groups, layout), storage, outputs, taps, inputs, self._optional(bias), units, self._optional(smoothing))

  @property
  def reads_blocks(self) -> bool:
    return super().reads_blocks and self.precision not in INTEGER_STORAGE

  def _block_matrix(self, blocks: Blocks, bias: Array | None, swiglu: bool) -> Matrix:
    outputs, inputs = blocks.shape
    _, values, size, _ = FORMATS[blocks.kind]
    storage: Storage = "bf16" if self._dot_inputs == 2 else "f32"
    layout = self.layout(outputs, inputs, storage, swiglu, blocks.kind)
    words = padded(blocks.data.view(np.uint16)[:, None], 2, layout.chunks * layout.chunk // values * size // 2)
    return Matrix(self.tensor(pack(words, layout, swiglu)), storage, outputs, 1, inputs, self._optional(bias), blocks=blocks.kind)

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    return matmuls(self, x_TK, (matrix, fusion))

  def two_matmuls(self, x_TK: Tensor, first: tuple[Matrix, Fusion], second: tuple[Matrix, Fusion]) -> Tensor:
    if not can_fuse(first[0]) or self.precision in INT8_PRECISIONS:
      return super().two_matmuls(x_TK, first, second)
    return matmuls(self, x_TK, first, second)

  def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    rows, width = sizes(x)
    inputs = {"x": x, "gain": gain, "shift": shift}
    return self.call("norm", f"{width}", (rows, width), inputs, self.row_jobs(rows), 0, WIDTH=width, EPSILON=epsilon)

  def tanh_norm(self, x_TW: Tensor, terms_3W: Tensor) -> Tensor:
    rows, width = sizes(x_TW)
    return self.call("tanh", f"{width}", (rows, width), {"x": x_TW, "terms": terms_3W}, self.row_jobs(rows), 0, WIDTH=width)

  def heads(
    self, x: Tensor, which: range, size: int, gain: Tensor | None = None, epsilon: float = 0, rope: Tensor | None = None
  ) -> Tensor:
    rows, width = sizes(x)
    inputs = {"x": x, "gain": gain, "rope": rope}
    defines = dict(HEAD=size, HEADS=len(which), FIRST=which.start, ALL_HEADS=width // size, EPSILON=epsilon)
    return self.call("heads", f"{len(which)}x{size}", (len(which), rows, size), inputs, self.row_jobs(rows), 0, **defines)

  def attention(
    self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int = UNLIMITED, ahead: int = UNLIMITED
  ) -> Tensor:
    (heads, rows, size), (groups, key_rows, _), sequences = sizes(q_HTD), sizes(k_GSD), len(length)
    queries, keys = rows // sequences, key_rows // sequences
    tile_rows, vectors = self.isa.attention_tile
    return self.call(
      "attention",
      f"{heads}x{size}",
      (rows, heads * size),
      {"q": q_HTD, "k": k_GSD, "v": v_GSD, "length": length},
      (groups * sequences * ceil_div(queries, vectors * self.isa.lanes), queries, keys),
      4 * heads * rows * min(keys, behind + ahead + 1) * size,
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
    inputs = {"q": q_HTD, "k": k_GTD, "v": v_GTD, "spans": spans_T2, "cache": cache[0]}
    launch = groups * min(rows, ceil_div(target_jobs(self.threads), groups)), rows, cells
    defines = dict(HEAD=size, GROUPS=groups, SHARING=heads // groups, VALUE_BYTES=self.cached_bytes)
    return self.call("cached", f"{heads}x{size}", (rows, heads * size), inputs, launch, 0, **defines)

  def row_jobs(self, rows: int) -> tuple[int, int, int]:
    """The launch sizes of a kernel that works row by row."""
    return min(target_jobs(self.threads), ceil_div(rows, 16)), rows, 1


def peak_flops(ops: CpuKernels) -> float:
  """Measure the FLOP/s of all cores when nothing waits for memory: the ceiling against which a kernel is judged.

  It uses the instructions with which `ops` multiplies, apart from AMX.
  """
  isa = ops.isa
  jobs = 4 * ops.threads
  layout = ops.layout(isa.lanes, isa.lanes, INTEGER_STORAGE.get(ops.precision, "f32"), swiglu=False)
  flags = {"INT16": ops.precision == "int16", "NARROW": layout.is_narrow, "I8MM": layout.group == 8}
  sums = isa.matmul_tile[0] * isa.matmul_tile[1]
  text = source(
    *("vectors.h", "dots.h", "peak.c"),
    **dict(NAME="peak", BUFFERS="float *out, const float *x", LANES=isa.lanes, OFFSET=isa.int8_offset),
    **dict(PACKED=layout.packed, SUMS=sums, ROUNDS=PEAK_ROUNDS),
    **{flag: 1 for flag, is_set in flags.items() if is_set},
  )
  x = ops.floats(np.ones(isa.lanes))
  run = ops.capture(lambda: internals.call_c("peak", text, (jobs, isa.lanes), [x], (jobs, 1, 1), 0).realize())
  best_s = min(timeit.repeat(run, number=1, repeat=PEAK_REPEATS))
  return 2 * jobs * PEAK_ROUNDS * sums * isa.lanes * layout.group / best_s
