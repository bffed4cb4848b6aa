"""The tensor-core matmul: how it is tiled, and its kernel with all that is fused around it.

result[t, n] = sum over tap and k of weight[n, tap, k] * x[t + tap * dilation - padding, k]

Weights are the tensor cores' left operand, and go from device memory straight to registers: no other warp needs that panel.
Rows of x are the right operand. All warps and taps need them, so they are staged in shared memory, once, with the taps' halo.

A warp takes one panel of outputs and some rows. A square is a panel's weights for one chunk of inputs and one tap.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tinygrad import UOp, dtypes

from ace_tiny.kernels.gpu.packing import PANEL, loading_lanes, own_outputs, padded_outputs, panels_across
from ace_tiny.kernels.gpu.program import (
  THREADS,
  VECTOR,
  KernelBuilder,
  Values,
  at_least,
  at_most,
  floats,
  halves,
  integer,
  packed,
  silu,
  widened,
)
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, CHUNK_WORDS, Fragments, Sums, TensorCore
from ace_tiny.kernels.plain import apply_snake, saturating_cast
from ace_tiny.kernels.quantization import ceil_div

ENOUGH_BLOCKS = 128  # about one for each multiprocessor of the largest cards
FUSED_OUTPUTS = 256  # Up to this many outputs, the kernel applies Snake and narrows its rows itself.
MAX_BLOCK_ROWS = 128
PIECE = 2 * VECTOR  # inputs that a thread stages at once
PASS_ROWS = THREADS * PIECE // CHUNK  # rows that a block stages at once

# For what is on its way from device memory, out of the 255 registers that a thread may have.
WEIGHT_REGISTERS = 64  # half as many beside the tallest tile's sums, or beside Snake
STAGING_REGISTERS = 32

READS_AHEAD = 2  # of shared memory, which hides its latency across a fence
RESIDUAL_BATCH = 8  # vectors loaded before the first is needed


@dataclass(frozen=True)
class MatmulShape:
  """All that a matmul's code depends on. `outputs` counts the matrix's rows, which for SwiGLU is twice the result's columns."""

  rows: int
  outputs: int
  taps: int
  inputs: int
  padding: int
  dilation: int
  crop: int
  int8: bool
  swiglu: bool

  @property
  def halo(self) -> int:
    return (self.taps - 1) * self.dilation

  @property
  def result(self) -> tuple[int, int]:
    """Rows and columns, before the crop."""
    return self.rows + 2 * self.padding - self.halo, self.outputs // 2 if self.swiglu else self.outputs

  @property
  def chunks(self) -> int:
    return ceil_div(self.inputs, CHUNK)

  @property
  def narrows(self) -> bool:
    """Whether the kernel takes FP32 rows, and applies Snake itself. Each block across the outputs repeats that work, so with
    many of them one pass beforehand is cheaper, and halves what they read."""
    return self.outputs <= FUSED_OUTPUTS and self.inputs % CHUNK == 0


@dataclass(frozen=True)
class Tiling:
  """How one matmul is divided between blocks, warps and iterations."""

  core: TensorCore
  shape: MatmulShape
  warp_rows: int
  staged_chunks: int = 1  # between two barriers

  @property
  def panels(self) -> int:
    """The panels of a block."""
    return panels_across(self.core, self.shape.outputs)

  @property
  def block_rows(self) -> int:
    return self.warp_rows * self.core.warps // self.panels

  @property
  def grid(self) -> tuple[int, int]:
    """Blocks down the rows, and across the outputs."""
    return ceil_div(self.shape.result[0], self.block_rows), ceil_div(self.shape.outputs, PANEL * self.panels)

  @property
  def iterations(self) -> int:
    return self.shape.chunks // self.staged_chunks

  @property
  def passes(self) -> int:
    """How many passes the block's threads need to stage one chunk of its rows."""
    return ceil_div(self.block_rows + self.shape.halo, PASS_ROWS)

  @property
  def chunk_words(self) -> int:
    """The shared memory that one staged chunk takes."""
    return self.passes * PASS_ROWS * self.core.right.stride

  @property
  def shared_words(self) -> int:
    """Two iterations: one is read while the next is written."""
    return 2 * self.staged_chunks * self.chunk_words

  @property
  def square_words(self) -> int:
    return PANEL * CHUNK_WORDS // (2 if self.shape.int8 else 1)

  @property
  def squares(self) -> int:
    """The squares of an iteration."""
    return self.staged_chunks * self.shape.taps

  @property
  def squares_ahead(self) -> int:
    """How many squares before its use a square is loaded."""
    registers = WEIGHT_REGISTERS // 2 if self.warp_rows == MAX_BLOCK_ROWS or self.shape.narrows else WEIGHT_REGISTERS
    return min(self.squares, registers * loading_lanes(self.core) // (PANEL * CHUNK_WORDS))


def choose_tiling(core: TensorCore, shape: MatmulShape, shared_bytes: int) -> Tiling:
  """The tallest tile that still fills the GPU, since each block reads all its panels' weights. Then the most staged chunks."""
  # Only NVIDIA's cores (16 by 8) outrun their memory enough to be worth 128 sums a thread, and those leave no room to narrow.
  tallest = MAX_BLOCK_ROWS if core.row.size > core.column.size and not shape.narrows else MAX_BLOCK_ROWS // 2
  options = [Tiling(core, shape, rows) for rows in (128, 64, 32, 16) if rows <= tallest]
  options = [option for option in options if option.block_rows <= MAX_BLOCK_ROWS and 4 * option.shared_words <= shared_bytes]
  if not options:
    raise ValueError(f"Taps that span {shape.halo} rows do not fit in shared memory. Use the plain kernels.")
  chosen = next((option for option in options if option.grid[0] * option.grid[1] >= ENOUGH_BLOCKS), options[-1])

  chunk_registers = chosen.passes * (PIECE if shape.narrows else VECTOR)
  max_chunks = min(STAGING_REGISTERS // chunk_registers, shared_bytes // (4 * chosen.shared_words), 4 // shape.taps)
  return replace(chosen, staged_chunks=next((n for n in (4, 2) if n <= max_chunks and shape.chunks % n == 0), 1))


def matmul(tiling: Tiling, extras: tuple[str, ...]) -> UOp:
  """Build the kernel.

  Its arguments are the result, x, the weights, then `extras`: any of scales, bias, gate, residual, frequency, amplitude.
  """
  return _Matmul(tiling, extras).build()


class _Matmul:
  """Writes the statements of one matmul kernel."""

  def __init__(self, tiling: Tiling, extras: tuple[str, ...]):
    self.tiling = tiling
    self.core = core = tiling.core
    self.shape = shape = tiling.shape
    rows, columns = shape.result
    down, across = tiling.grid
    outputs = padded_outputs(core, shape.outputs)
    self.program = program = KernelBuilder(down * across)
    self.panel_words = shape.chunks * shape.taps * tiling.square_words

    self.result = program.argument(dtypes.float, rows * columns - 2 * shape.crop)
    self.row_size = shape.chunks * (CHUNK if shape.narrows else CHUNK_WORDS)
    self.x = program.argument(dtypes.float if shape.narrows else dtypes.uint32, shape.rows * self.row_size)
    self.weights = program.argument(dtypes.uint32, outputs // PANEL * self.panel_words)
    sizes = {"scales": outputs, "bias": outputs, "gate": columns, "residual": rows * columns}
    self.extras = {name: program.argument(dtypes.float, sizes.get(name, shape.inputs)) for name in extras}
    self.staged = program.shared(dtypes.uint32, tiling.shared_words)

    # Blocks that start together share the larger operand, so that it is read from device memory once.
    block = program.block
    block_row, block_column = (block % down, block // down) if down <= across else (block // across, block % across)
    warp, self.lane = program.thread // core.lanes, program.thread % core.lanes
    self.first_row = block_row * tiling.block_rows
    self.warp_row = warp // tiling.panels * tiling.warp_rows
    self.panel = block_column * tiling.panels + warp % tiling.panels

    self.output_tiles, self.row_tiles = range(0, PANEL, core.row.size), range(0, tiling.warp_rows, core.column.size)
    self.tiles = list(itertools.product(self.output_tiles, self.row_tiles))

  def build(self) -> UOp:
    start = integer(0)
    rows = self._load_rows(start)
    weights = [self._load_square(start, square) for square in range(self.tiling.squares_ahead)]
    self._stage(rows, start, start)
    state = self.program.loop(
      self.tiling.iterations, [floats(0, self.core.elements) for _ in self.tiles] + weights, self._iterate
    )
    self._epilogue(dict(zip(self.tiles, state, strict=False)))

    shape = self.shape
    name = f"matmul_{shape.rows}x{shape.outputs}x{shape.taps}x{shape.inputs}"
    return self.program.finish(name, 2 * shape.result[0] * shape.outputs * shape.taps * shape.inputs)

  def _iterate(self, iteration: UOp, state: list[Values]) -> list[Values]:
    sums = dict(zip(self.tiles, state, strict=False))
    weights = state[len(self.tiles) :]
    # The last iteration loads itself again, which spares a branch.
    following = at_most(iteration + 1, self.tiling.iterations - 1)
    # The only barrier. Before it, this iteration's half of shared memory was written, and the other half was last read.
    self.program.barrier()
    rows = self._load_rows(following) if self.tiling.iterations > 1 else []
    x = _prefetched(self._read(iteration), READS_AHEAD)
    self.program.fence()
    for square in range(self.tiling.squares):
      self._multiply(sums, weights.pop(0), x)
      wraps, ahead = divmod(square + self.tiling.squares_ahead, self.tiling.squares)
      weights.append(self._load_square(following if wraps else iteration, ahead))
      self.program.fence()
    if rows:
      self._stage(rows, following, iteration + 1)
    return [*sums.values(), *weights]

  def _half(self, iteration: UOp) -> UOp:
    """Where this iteration's half of the double buffer begins."""
    return iteration % 2 * (self.tiling.shared_words // 2)

  # Loading and staging

  def _pieces(self) -> list[tuple[int, UOp, UOp]]:
    """What this thread stages in an iteration: (chunk, row of the block, first input of the chunk)."""
    row, first = self.program.thread // (CHUNK // PIECE), self.program.thread % (CHUNK // PIECE) * PIECE
    return [(chunk, row + i * PASS_ROWS, first) for chunk in range(self.tiling.staged_chunks) for i in range(self.tiling.passes)]

  def _load_rows(self, iteration: UOp) -> list[Values]:
    """A row beyond an end reads the nearest one, so that no load needs a branch."""
    per_word = 1 if self.shape.narrows else 2
    loaded = []
    for chunk, row, first in self._pieces():
      source = at_most(at_least(self.first_row + row - self.shape.padding, 0), self.shape.rows - 1)
      index = source * self.row_size + first // per_word + iteration * (self.tiling.staged_chunks * CHUNK // per_word)
      loaded.append(self.x.load(index + chunk * CHUNK // per_word, PIECE // per_word))
    return loaded

  def _stage(self, loaded: list[Values], iteration: UOp, half: UOp) -> None:
    @functools.cache
    def of_inputs(name: str, chunk: int, first: UOp) -> Values:
      return self.extras[name].load(iteration * (self.tiling.staged_chunks * CHUNK) + first + chunk * CHUNK, PIECE)

    for (chunk, row, first), values in zip(self._pieces(), loaded, strict=True):
      if "frequency" in self.extras:
        values = list(map(apply_snake, values, of_inputs("frequency", chunk, first), of_inputs("amplitude", chunk, first)))
      words = packed([saturating_cast(x, self.core.dtype) for x in values]) if self.shape.narrows else values
      if padding := self.shape.padding:
        inside = (self.first_row + row >= padding) & (self.first_row + row < self.shape.rows + padding)
        words = [inside.where(word, 0) for word in words]
      self.staged.store(self._half(half) + row * self.core.right.stride + first // 2 + chunk * self.tiling.chunk_words, words)

  def _load_square(self, iteration: UOp, square: int) -> Values:
    lanes = loading_lanes(self.core)
    size = self.tiling.square_words
    index = self.panel * self.panel_words + self.lane % lanes * VECTOR + iteration * (self.tiling.squares * size)
    return [word for at in range(0, size, lanes * VECTOR) for word in self.weights.load(index + (square * size + at))]

  # The matmul

  def _read(self, iteration: UOp) -> Iterator[Fragments]:
    """This warp's staged rows, in the order of their use."""
    tiling, right = self.tiling, self.core.right
    start = self.warp_row * right.stride + right.start(self.lane) + self._half(iteration)
    for chunk, tap, row in itertools.product(range(tiling.staged_chunks), range(self.shape.taps), self.row_tiles):
      yield right.read(self.staged, start + (chunk * tiling.chunk_words + (row + tap * self.shape.dilation) * right.stride))

  def _multiply(self, sums: Sums, square: Values, x: Iterator[Fragments]) -> None:
    left = self.core.left
    values = iter(halves(widened(square) if self.shape.int8 else square))
    weights = {tile: [[next(values) for _ in left.line.offsets] for _ in left.steps] for tile in self.output_tiles}
    for row, fragments in zip(self.row_tiles, x, strict=False):
      for tile in self.output_tiles:
        sums[tile, row] = self.core.multiply(self.program, weights[tile], fragments, sums[tile, row])

  # The epilogue

  def _epilogue(self, sums: Sums) -> None:
    lines = self.core.by_row(sums)
    values = {output: lines[line] for line, output in own_outputs(self.core).items()}  # by output and row
    first_row = self.first_row + self.warp_row + self.core.column.first(self.lane)
    for four in list(values)[::VECTOR]:
      output = self.panel * PANEL + self.core.row.share(self.lane) * VECTOR + four
      rows = {first_row + row: [values[four + i][row] for i in range(VECTOR)] for row in values[four]}
      for name, apply in ("scales", UOp.mul), ("bias", UOp.add):
        if name in self.extras:
          terms = self.extras[name].load(output)
          rows = {row: list(map(apply, part, terms)) for row, part in rows.items()}
      if self.shape.swiglu:
        output = output // 2
        rows = {row: [silu(a) * b, silu(c) * d] for row, (a, b, c, d) in rows.items()}
      count = VECTOR // 2 if self.shape.swiglu else VECTOR
      width = math.gcd(count, self.shape.result[1], self.shape.crop)
      for at in range(0, count, width):
        self._store(output + at, {row: part[at : at + width] for row, part in rows.items()}, width)

  def _store(self, column: UOp, parts: dict[UOp, Values], width: int) -> None:
    """`width` columns of several rows, through the gate and onto the residual."""
    rows, columns = self.shape.result
    crop = self.shape.crop
    nearest = at_most(column, columns - width)
    if "gate" in self.extras:
      gate = self.extras["gate"].load(nearest, width)
      parts = {row: list(map(UOp.mul, part, gate)) for row, part in parts.items()}
    for start in range(0, len(parts), RESIDUAL_BATCH):
      batch = dict(list(parts.items())[start : start + RESIDUAL_BATCH])
      if residual := self.extras.get("residual"):
        for row, part in batch.items():
          batch[row] = list(map(UOp.add, part, residual.load(at_most(row, rows - 1) * columns + nearest, width)))
      for row, part in batch.items():
        index = row * columns + column
        self.result.store(index - crop, part, only_if=(column < columns) & (index >= crop) & (index < rows * columns - crop))


def _prefetched(reads: Iterator[Fragments], count: int) -> Iterator[Fragments]:
  """The same reads, each written into the program `count` uses early."""
  early, late = itertools.tee(reads)
  next(itertools.islice(early, count, count), None)  # Skips `count` reads.
  return (fragments for fragments, _ in itertools.zip_longest(late, early))
