"""The operations of `Kernels`, as calls of the C kernels in source/."""

import timeit
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.cpu.packing import INT8_BLOCK, PanelLayout, pack, panel_layout, smoothing_factors
from ace_tiny.kernels.cpu.runtime import Isa, buffer_flags, buffer_parameters, native_isa, scoped, source
from ace_tiny.kernels.plain import UNLIMITED, Fusion, Kernels, Matrix, present, sizes
from ace_tiny.kernels.precision import INT8_PRECISIONS, Precision
from ace_tiny.kernels.quantization import FORMATS, Array, Blocks, Storage, ceil_div, int8_levels, padded, round_weights

ROW_BLOCK_BYTES = 512 << 10  # A block of rows takes half of a usual L2 cache.
JOBS_PER_THREAD = 2  # More would even out a lost core better, but each job stages its rows again.
MIN_BLOCK_ROWS = 96  # Under this, the weights cannot come from memory as fast as they are used.
DECODING_TILE_ROWS = (1, 2, 4)  # Tiles for decoding token by token, where the others would mostly multiply padding.
MAX_FUSED_WIDTH = 256  # Wider matmuls are not held up by memory, and their blocks would be too short.

PEAK_ROUNDS = 1_000_000
PEAK_REPEATS = 10


class CpuKernels(Kernels):
  """The tuned operations for a CPU. A length is a launch argument, so a new one compiles nothing."""

  name = "tuned"

  def __init__(self, precision: Precision = "auto", graphs: bool = True, isa: Isa | None = None):
    self.isa = isa or native_isa()
    self.threads = internals.cpu_threads()
    super().__init__(precision, graphs)

  def _resolve(self, precision: Precision) -> Precision:
    fastest: Precision = "bf16" if self.isa.bf16_dot else "fp32"
    return fastest if precision == "auto" else precision

  def bucket(self, rows: int, step: int) -> int:
    return rows  # These kernels take their length at launch.

  def tensor(self, array: Array) -> Tensor:
    return internals.cpu_tensor(array)

  def layout(self, outputs: int, inputs: int, storage: Storage, swiglu: bool, blocks: str | None = None) -> PanelLayout:
    """How a matrix of these sizes is packed at this precision."""
    return panel_layout(self.isa, outputs, inputs, storage, self._dot_inputs, swiglu, FORMATS[blocks].values if blocks else 1)

  @property
  def _dot_inputs(self) -> int:
    """The inputs that one dot-product instruction takes for each lane."""
    return 4 if self.precision == "int8" else 2 if self.precision == "bf16" and self.isa.bf16_dot else 1

  def matrix(self, weight: Array, bias: Array | None = None, *, swiglu: bool = False, input_rms: Array | None = None) -> Matrix:
    weight = weight.reshape(len(weight), -1, weight.shape[-1])
    outputs, taps, inputs = weight.shape
    data, storage, scales = (weight, "int8", None) if self.precision == "int8" else round_weights(weight, self.precision)
    layout = self.layout(outputs, inputs, storage, swiglu)
    data = padded(data, 2, layout.chunks * layout.chunk)

    smoothing = None
    if layout.packed == 4:
      smoothing = None if input_rms is None else smoothing_factors(weight, input_rms)
      factors = None if smoothing is None else padded(1 / smoothing, 0, data.shape[2])
      levels, scales = int8_levels(data, INT8_BLOCK, factors)
      data = levels.view(np.uint8) ^ np.uint8(self.isa.int8_offset)
      scales = pack(scales.reshape(len(data), taps, -1), layout, swiglu)
    elif scales is not None:
      scales = pack(scales[:, None, None], replace(layout, chunks=1), swiglu)

    words = np.ascontiguousarray(data).view(np.uint32) if layout.group > 1 else data
    packed = self.tensor(pack(words, layout, swiglu))
    return Matrix(packed, storage, outputs, taps, inputs, self._optional(bias), self._optional(scales), self._optional(smoothing))

  def _block_matrix(self, blocks: Blocks, bias: Array | None, swiglu: bool) -> Matrix:
    outputs, inputs = blocks.shape
    _, values, size, _ = FORMATS[blocks.kind]
    storage: Storage = "bf16" if self._dot_inputs == 2 else "f32"
    layout = self.layout(outputs, inputs, storage, swiglu, blocks.kind)
    words = padded(blocks.data.view(np.uint16)[:, None], 2, layout.chunks * layout.chunk // values * size // 2)
    return Matrix(self.tensor(pack(words, layout, swiglu)), storage, outputs, 1, inputs, self._optional(bias), blocks=blocks.kind)

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    layout = self.layout(matrix.outputs, matrix.inputs, matrix.storage, fusion.swiglu, matrix.blocks)
    return self._matmuls(x_TK, [(matrix, fusion)], layout.chunk * 4 // layout.packed + 64, layout.panels)

  def two_matmuls(self, x_TK: Tensor, first: tuple[Matrix, Fusion], second: tuple[Matrix, Fusion]) -> Tensor:
    if first[0].outputs > MAX_FUSED_WIDTH or self.precision in INT8_PRECISIONS:
      return super().two_matmuls(x_TK, first, second)
    return self._matmuls(x_TK, [first, second], 16 * max(first[0].inputs, first[0].outputs, 64), 1)

  def _matmuls(self, x_TK: Tensor, stages: list[tuple[Matrix, Fusion]], row_bytes: int, max_shares: int) -> Tensor:
    """One matmul, or two fused, as one kernel whose jobs are blocks of rows times shares of the outputs."""
    first, first_fusion = stages[0]
    last, last_fusion = stages[-1]
    rows = sizes(x_TK)[0]
    out_rows = rows + 2 * first_fusion.padding - (first.taps - 1) * first_fusion.dilation
    tile_rows = next((few for few in DECODING_TILE_ROWS if out_rows <= few), self.isa.matmul_tile[0])
    max_rows = max(1, ROW_BLOCK_BYTES // (tile_rows * row_bytes)) * tile_rows

    # Shares of one block each stage its rows again, so split the rows first.
    blocks = max(ceil_div(out_rows, max_rows), min(JOBS_PER_THREAD * self.threads, out_rows // MIN_BLOCK_ROWS))
    if blocks > self.threads:  # so that the last round of jobs has one for each thread
      blocks = ceil_div(blocks, self.threads) * self.threads
    block_rows = ceil_div(out_rows, blocks * tile_rows) * tile_rows
    blocks = ceil_div(out_rows, block_rows)
    shares = min(max_shares, ceil_div(JOBS_PER_THREAD * self.threads, blocks))

    inputs: dict[str, Tensor | None] = {"x": x_TK}
    defines: dict[str, object] = {"GROWTH": out_rows - rows, "BLOCK_ROWS": max_rows, "BETWEEN": first.outputs}
    text = source("blocks.h") if first.blocks else ""
    for name, (matrix, fusion) in zip(("first", "second"), stages, strict=False):
      buffers, function = self._matmul_function(f"{name}_matmul", matrix, fusion, tile_rows, max_rows)
      inputs |= {f"{name}_{key}": tensor for key, tensor in buffers.items()}
      defines[f"{name.upper()}_ARGUMENTS"] = ", ".join(f"(const void *){name}_{key}" for key in buffers)
      text += function
    return self._call(
      "matmul",
      "_".join(f"{matrix.outputs}x{matrix.taps}x{matrix.inputs}" for matrix, _ in stages),
      (out_rows - bool(last_fusion.crop), last.outputs // 2 if last_fusion.swiglu else last.outputs),
      inputs,
      (blocks * shares, rows, block_rows),
      sum(2 * out_rows * matrix.outputs * matrix.taps * matrix.inputs for matrix, _ in stages),
      text,
      OFFSET=self.isa.int8_offset,
      **defines,
    )

  def _matmul_function(
    self, name: str, matrix: Matrix, fusion: Fusion, tile_rows: int, max_rows: int
  ) -> tuple[dict[str, Tensor], str]:
    """A matmul as a C function, and the buffers that it takes after `out` and `x`."""
    layout = self.layout(matrix.outputs, matrix.inputs, matrix.storage, fusion.swiglu, matrix.blocks)
    buffers = present(
      {
        "w": matrix.data,
        "block_scales" if layout.packed == 4 else "row_scales": matrix.scales,
        "smoothing": matrix.smoothing,
        "frequency": fusion.snake.frequency if fusion.snake else None,
        "amplitude": fusion.snake.amplitude if fusion.snake else None,
        "bias": matrix.bias,
        "gate": fusion.gate,
        "residual": fusion.residual,
      }
    )
    outputs = matrix.outputs // 2 if fusion.swiglu else matrix.outputs
    return buffers, scoped(
      "matmul.h",
      **buffer_flags(buffers) | {f"STORE_{matrix.storage.upper()}": 1} | ({"SWIGLU": 1} if fusion.swiglu else {}),
      **dict(MATMUL=name, PARAMETERS=buffer_parameters(["x", *buffers])),
      **dict(N=outputs, K=matrix.inputs, TAPS=matrix.taps, DILATION=fusion.dilation, PADDING=fusion.padding, CROP=fusion.crop),
      **dict(MR=tile_rows, NV=layout.vectors, MC=max_rows, PANELS=layout.panels, CHUNKS=layout.chunks, KC=layout.chunk),
      **dict(BLOCK=layout.block, GROUP=layout.group, PACKED=layout.packed),
      **_block_sizes(matrix.blocks),
    )

  def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    rows, width = sizes(x)
    inputs = {"x": x, "gain": gain, "shift": shift}
    return self._call("norm", f"{width}", (rows, width), inputs, self.row_jobs(rows), 0, WIDTH=width, EPSILON=epsilon)

  def heads(
    self, x: Tensor, which: range, size: int, gain: Tensor | None = None, epsilon: float = 0, rope: Tensor | None = None
  ) -> Tensor:
    rows, width = sizes(x)
    inputs = {"x": x, "gain": gain, "rope": rope}
    defines = dict(HEAD=size, HEADS=len(which), FIRST=which.start, ALL_HEADS=width // size, EPSILON=epsilon)
    return self._call("heads", f"{len(which)}x{size}", (len(which), rows, size), inputs, self.row_jobs(rows), 0, **defines)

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
    inputs = {"q": q_HTD, "k": k_GTD, "v": v_GTD, "spans": spans_T2, "cache": cache[0]}
    launch = groups * min(rows, ceil_div(JOBS_PER_THREAD * self.threads, groups)), rows, cells
    defines = dict(HEAD=size, GROUPS=groups, SHARING=heads // groups, VALUE_BYTES=self.cached_bytes)
    return self._call("cached", f"{heads}x{size}", (rows, heads * size), inputs, launch, 0, **defines)

  def row_jobs(self, rows: int) -> tuple[int, int, int]:
    """The launch sizes of a kernel that works row by row."""
    return min(JOBS_PER_THREAD * self.threads, ceil_div(rows, 16)), rows, 1

  def _call(
    self,
    kernel: str,
    label: str,
    shape: tuple[int, ...],
    inputs: Mapping[str, Tensor | None],
    launch: tuple[int, int, int],
    flop: int,
    functions: str = "",
    /,
    **defines: object,
  ) -> Tensor:
    """Inputs that are None are left out. Each of the others becomes an argument, and a macro that says it is there."""
    given = present(inputs)
    name = f"{kernel}_{label}"
    defines |= buffer_flags(given) | {"NAME": name, "BUFFERS": buffer_parameters(given), "LANES": self.isa.lanes}
    text = source("vectors.h", "dots.h", **defines) + functions + source(f"{kernel}.c")
    return internals.call_c(name, text, shape, list(given.values()), launch, flop)


def _block_sizes(kind: str | None) -> dict[str, object]:
  return dict(GGML_KIND=kind, GGML_VALUES=FORMATS[kind].values, GGML_WORDS=FORMATS[kind].size // 2) if kind else {}


def peak_flops(ops: CpuKernels) -> float:
  """Measure the FLOP/s of all cores when nothing waits for memory: the ceiling against which a kernel is judged.

  It uses the widest instruction that this processor has for the precision of `ops`.
  """
  isa = ops.isa
  jobs = 4 * ops.threads
  packed = 4 if ops.precision == "int8" and isa.int8_dot else 2 if ops.precision == "bf16" and isa.bf16_dot else 1
  sums = isa.matmul_tile[0] * isa.matmul_tile[1]
  text = source(
    *("vectors.h", "dots.h", "peak.c"),
    **dict(NAME="peak", BUFFERS="float *out, const float *x", LANES=isa.lanes, OFFSET=isa.int8_offset),
    **dict(PACKED=packed, SUMS=sums, ROUNDS=PEAK_ROUNDS),
  )
  x = ops.floats(np.ones(isa.lanes))
  run = ops.capture(lambda: internals.call_c("peak", text, (jobs, isa.lanes), [x], (jobs, 1, 1), 0).realize())
  best_s = min(timeit.repeat(run, number=1, repeat=PEAK_REPEATS))
  return 2 * jobs * PEAK_ROUNDS * sums * isa.lanes * packed / best_s
