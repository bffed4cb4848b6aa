"""Launches the CPU's matmuls and convolutions: direct ones, those by FFT, and either with a pointwise matmul fused on."""

from dataclasses import dataclass, field, replace

from tinygrad import Tensor

from ace_tiny.kernels.cpu import fft, jobs
from ace_tiny.kernels.cpu.launcher import Launcher
from ace_tiny.kernels.cpu.packing import PanelLayout
from ace_tiny.kernels.cpu.runtime import buffer_flags, buffer_parameters, scoped, source
from ace_tiny.kernels.plain import Fusion, Matrix, present, sizes
from ace_tiny.kernels.quantization import FORMATS, ceil_div

ROW_BLOCK_BYTES = 512 << 10  # A block of rows takes half of a usual L2 cache.
DECODING_TILE_ROWS = (1, 2, 4)  # Tiles for decoding token by token, where the others would mostly multiply padding.
AMX_TILE_ROWS = 32
MAX_FUSED_WIDTH = 256  # Wider matmuls are not held up by memory, and their blocks would be too short.

PART_SEGMENTS = 9  # of a fused FFT, whose rows then go through the pointwise matmul while they are in the cache
JOB_SEGMENTS = 36
AMX_JOB_SEGMENTS = 64
SPACER = 16  # floats between the matrices of a batch

Stage = tuple[Matrix, Fusion]


@dataclass(frozen=True)
class FftMatrix(Matrix):
  """A convolution's weights, transformed into `fft.PRODUCTS` matrices that lie one after another."""


@dataclass
class KernelText:
  """A kernel while it is put together: its buffers, its macros and the C functions that it calls."""

  ops: Launcher
  buffers: dict[str, Tensor | None]
  defines: dict[str, object] = field(default_factory=dict)
  functions: str = ""

  def add_matmul(self, name: str, stage: Stage, tile_rows: int, max_rows: int) -> None:
    """Add the function `name`_matmul, for blocks of up to `max_rows`. NAME_ARGUMENTS are its buffers after `out` and `x`."""
    matrix, fusion = stage
    layout = _layout(self.ops, stage)
    buffers = present(
      {
        "w": matrix.data,
        "block_scales" if layout.is_integer else "row_scales": matrix.scales,
        "smoothing": matrix.smoothing,
        "frequency": fusion.snake.frequency if fusion.snake else None,
        "amplitude": fusion.snake.amplitude if fusion.snake else None,
        "bias": matrix.bias,
        "gate": fusion.gate,
        "residual": fusion.residual,
      }
    )
    flags = {f"STORE_{matrix.storage.upper()}": True, "SWIGLU": fusion.swiglu, "AMX": tile_rows == AMX_TILE_ROWS}
    self.buffers |= {f"{name}_{key}": tensor for key, tensor in buffers.items()}
    self.defines[f"{name.upper()}_ARGUMENTS"] = ", ".join(f"(const void *){name}_{key}" for key in buffers)
    self.functions += scoped(
      *("staging.h", "tile.h", "matmul.h"),
      **buffer_flags(buffers) | {flag: 1 for flag, is_set in flags.items() if is_set},
      **{"OWN(part)": f"{name}_##part", "PARAMETERS": buffer_parameters(["x", *buffers])},
      **dict(N=_outputs(stage), K=matrix.inputs, TAPS=matrix.taps),
      **dict(DILATION=fusion.dilation, PADDING=fusion.padding, CROP=fusion.crop),
      **dict(MR=tile_rows, NV=layout.vectors, MC=ceil_div(max_rows, tile_rows) * tile_rows),
      **dict(PANELS=layout.panels, CHUNKS=layout.chunks, KC=layout.chunk, BLOCK=layout.block),
      **dict(GROUP=layout.group, PACKED=layout.packed, RUN=layout.run, INPUT_NORM=layout.input_norm),
      **_block_sizes(matrix.blocks),
    )

  def call(self, kernel: str, label: str, shape: tuple[int, int], launch: tuple[int, int, int], flop: int) -> Tensor:
    shared = [file for file, word in (("blocks.h", "define GGML_KIND"), ("amx.h", "define AMX")) if word in self.functions]
    functions = source(*shared) + self.functions + (source("fft.h") if kernel == "fft" else "")
    defines = self.defines | {"OFFSET": self.ops.isa.int8_offset, "SPACER": SPACER}
    return self.ops.call(kernel, label, shape, self.buffers, launch, flop, functions, **defines)


def matmuls(ops: Launcher, x_TK: Tensor, *stages: Stage) -> Tensor:
  """One matmul, or two fused, of which the second is pointwise."""
  matrix = stages[0][0]
  if not isinstance(matrix, FftMatrix):
    return _direct(ops, x_TK, stages, sizes(x_TK)[0])
  return _fused_fft(ops, x_TK, stages) if matrix.inputs <= MAX_FUSED_WIDTH else _batched_fft(ops, x_TK, *stages)


def can_fuse(first: Matrix) -> bool:
  """Whether a pointwise matmul may follow this one in the same kernel."""
  return max(first.inputs, first.outputs) <= MAX_FUSED_WIDTH


def _direct(ops: Launcher, x: Tensor, stages: tuple[Stage, ...], rows: int, items: int = 1) -> Tensor:
  """One kernel whose jobs are blocks of rows times shares of the outputs, for each of `items` matrices."""
  (first, _), (last, last_fusion) = stages[0], stages[-1]
  layout, out_rows = _layout(ops, stages[0]), _out_rows(stages[0], rows)
  tile_rows = _tile_rows(ops, stages[0], out_rows)
  if len(stages) == 1:
    row_bytes, panels, panel_outputs = layout.chunk * 4 // layout.packed + 64, layout.panels, layout.columns
  else:
    row_bytes, panels, panel_outputs = 16 * max(first.inputs, first.outputs, 64), 1, first.outputs
  max_rows = max(1, ROW_BLOCK_BYTES // (tile_rows * row_bytes)) * tile_rows
  block_rows, blocks, shares = jobs.split(out_rows, tile_rows, max_rows, panels, panel_outputs, ceil_div(ops.threads, items))

  defines = dict(GROWTH=out_rows - rows, BLOCK_ROWS=max_rows, ITEMS=items, FIRST_INPUTS=first.inputs, FIRST_OUTPUTS=first.outputs)
  text = KernelText(ops, {"x": x}, dict(defines))
  for name, stage in zip(("first", "second"), stages, strict=False):
    text.add_matmul(name, stage, _tile_rows(ops, stage, out_rows), max_rows)
  shape = (items, rows * last.outputs + SPACER) if items > 1 else (out_rows - bool(last_fusion.crop), _outputs(stages[-1]))
  return text.call("matmul", _label(stages), shape, (items * blocks * shares, rows, block_rows), items * _flop(stages, out_rows))


def _fused_fft(ops: Launcher, x_TK: Tensor, stages: tuple[Stage, ...]) -> Tensor:
  """One kernel, whose job takes some segments through the transform, the products, the inverse and any second matmul."""
  matrix, fusion = stages[0]
  rows = sizes(x_TK)[0]
  out_rows, segments = _out_rows(stages[0], rows), _segments(stages[0], rows)
  tile_rows = _tile_rows(ops, _product(matrix), JOB_SEGMENTS)
  part = max(1, PART_SEGMENTS // fusion.dilation) * fusion.dilation
  job = max(1, (AMX_JOB_SEGMENTS if tile_rows == AMX_TILE_ROWS else JOB_SEGMENTS) // part) * part

  text = _transforms(ops, x_TK, stages[0], forward=True, inverse=True)
  text.defines |= {"JOB_SEGMENTS": job, "PART_SEGMENTS": part}
  text.add_matmul("first", _product(matrix), tile_rows, job)
  for second in stages[1:]:
    text.add_matmul("second", second, _tile_rows(ops, second, part * fft.HOP), part * fft.HOP)
  flop = fft.PRODUCTS * _flop((_product(matrix),), segments) + _flop(stages[1:], out_rows)
  return text.call("fft", _label(stages), (out_rows, stages[-1][0].outputs), (ceil_div(segments, job), rows, segments), flop)


def _batched_fft(ops: Launcher, x_TK: Tensor, stage: Stage) -> Tensor:
  """Three kernels: the transform, a batch of matmuls, and the inverse."""
  matrix, _ = stage
  rows = sizes(x_TK)[0]
  segments = _segments(stage, rows)
  launch = min(segments, jobs.target_jobs(ops.threads)), rows, segments

  forward = _transforms(ops, x_TK, stage, forward=True, inverse=False)
  spectra = forward.call("fft", f"forward_{matrix.inputs}", (fft.PRODUCTS, segments * matrix.inputs + SPACER), launch, 0)
  products = _direct(ops, spectra, (_product(matrix),), segments, fft.PRODUCTS)
  inverse = _transforms(ops, products, stage, forward=False, inverse=True)
  return inverse.call("fft", f"inverse_{matrix.outputs}", (_out_rows(stage, rows), matrix.outputs), launch, 0)


def _transforms(ops: Launcher, x: Tensor, stage: Stage, *, forward: bool, inverse: bool) -> KernelText:
  """The start of a kernel that holds one of a convolution's transforms, or both."""
  matrix, fusion = stage
  assert not (fusion.swiglu or fusion.crop) and fusion.gate is None
  snake = fusion.snake if forward else None
  optional = {
    "frequency": snake.frequency if snake else None,
    "amplitude": snake.amplitude if snake else None,
    "bias": matrix.bias if inverse else None,
    "residual": fusion.residual if inverse else None,
  }
  defines: dict[str, object] = {name.upper(): 0 if tensor is None else f"fft_{name}" for name, tensor in optional.items()}
  defines |= dict(FFT_INPUTS=matrix.inputs, FFT_OUTPUTS=matrix.outputs, FFT_DILATION=fusion.dilation, FFT_PADDING=fusion.padding)
  defines |= dict(FORWARD=int(forward), INVERSE=int(inverse))
  return KernelText(ops, {"x": x} | {f"fft_{name}": tensor for name, tensor in optional.items()}, defines)


def _product(matrix: Matrix) -> Stage:
  """What each row of a transformed segment goes through."""
  return replace(matrix, taps=1, bias=None), Fusion()


def _segments(stage: Stage, rows: int) -> int:
  dilation = stage[1].dilation
  return ceil_div(_out_rows(stage, rows), fft.HOP * dilation) * dilation


def _layout(ops: Launcher, stage: Stage) -> PanelLayout:
  matrix, fusion = stage
  return ops.layout(matrix.outputs, matrix.inputs, matrix.storage, fusion.swiglu, matrix.blocks)


def _tile_rows(ops: Launcher, stage: Stage, rows: int) -> int:
  layout = _layout(ops, stage)
  few = [tile for tile in DECODING_TILE_ROWS if rows <= tile and (tile > 1 or layout.group < 8)]  # i8mm takes rows in pairs.
  return few[0] if few else AMX_TILE_ROWS if layout.fits_amx else ops.isa.matmul_tile[0]


def _out_rows(stage: Stage, rows: int) -> int:
  matrix, fusion = stage
  return rows + 2 * fusion.padding - (matrix.taps - 1) * fusion.dilation


def _outputs(stage: Stage) -> int:
  matrix, fusion = stage
  return matrix.outputs // 2 if fusion.swiglu else matrix.outputs


def _label(stages: tuple[Stage, ...]) -> str:
  return "_".join(f"{matrix.outputs}x{matrix.taps}x{matrix.inputs}" for matrix, _ in stages)


def _flop(stages: tuple[Stage, ...], rows: int) -> int:
  return sum(2 * rows * matrix.outputs * matrix.taps * matrix.inputs for matrix, _ in stages)


def _block_sizes(kind: str | None) -> dict[str, object]:
  return dict(GGML_KIND=kind, GGML_VALUES=FORMATS[kind].values, GGML_WORDS=FORMATS[kind].size // 2) if kind else {}
