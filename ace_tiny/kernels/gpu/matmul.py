"""The tensor-core matmul, with all that is fused around it, and two of them in one kernel.

result[t, n] = sum over tap and k of weight[n, tap, k] * x[t + tap * dilation - padding, k]

Weights are the tensor cores' left operand, and go from device memory straight to registers: no other warp needs that panel.
Rows of x are the right operand. All warps and taps need them, so they are staged in shared memory, once, with the taps' halo.

A warp takes one panel of outputs and some rows. A square is a panel's weights for one chunk of inputs and one tap.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from tinygrad import UOp, dtypes

from ace_tiny.kernels.gpu.packing import PANEL, loading_lanes, own_outputs, padded_outputs
from ace_tiny.kernels.gpu.program import (
  VECTOR,
  DeviceMemory,
  KernelBuilder,
  Result,
  Values,
  at_least,
  at_most,
  floats,
  halves,
  integer,
  narrow_words,
  silu,
  widened,
)
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, CHUNK_WORDS, Fragments, Sums
from ace_tiny.kernels.gpu.tiling import MAX_BLOCK_ROWS, PIECE, Tiling
from ace_tiny.kernels.plain import apply_snake

READS_AHEAD = 2  # of shared memory, which hides its latency across a fence
RESIDUAL_BATCH = 8  # vectors loaded before the first is needed

# The names of a matmul's further arguments, in their order. Any of: frequency and amplitude, of a Snake on x; scales, bias, gate
# and residual; next_frequency and next_amplitude, of a Snake on the result.
Extras = tuple[str, ...]
Write = Callable[[UOp, UOp, Values], None]  # takes a row of the block, a column of the result, and the values from there


def matmul(tiling: Tiling, extras: Extras) -> UOp:
  """Build the kernel. Its arguments are the result, x, the weights and the extras."""
  return _kernel([(tiling, extras)])


def two_matmuls(first: tuple[Tiling, Extras], second: tuple[Tiling, Extras]) -> UOp:
  """Build a kernel in which the first result stays in shared memory. It takes the second's weights and extras last."""
  return _kernel([first, second])


def _kernel(parts: list[tuple[Tiling, Extras]]) -> UOp:
  tiling, last = parts[0][0], parts[-1][0].shape
  program = KernelBuilder(math.prod(tiling.grid), tiling.splits * tiling.split_threads)
  rows, columns = last.result
  dtype = tiling.core.dtype if last.narrow_result else dtypes.float
  result = Result(program, dtype, rows * columns - 2 * last.crop, _store_width(parts[-1][0]))
  x = program.argument(dtypes.float if tiling.shape.narrows else dtypes.uint32, tiling.shape.rows * _row_size(tiling))
  staged = program.shared(dtypes.uint32, max(tiling.shared_words for tiling, _ in parts))
  matmuls = [_Matmul(program, tiling, extras, x, staged) for tiling, extras in parts]

  for before, after in itertools.pairwise(matmuls):
    sums = before.sums()
    program.barrier()  # The new rows take the place of the old ones.
    before.epilogue(sums, after.write_resident)

  def write(row: UOp, column: UOp, values: Values) -> None:
    index = (matmuls[-1].first_row + row) * columns + column
    result.store(index - last.crop, values, (column < columns) & (index >= last.crop) & (index < rows * columns - last.crop))

  matmuls[-1].epilogue(matmuls[-1].sums(), write)
  shapes = [tiling.shape for tiling, _ in parts]
  name = "_".join(f"{shape.rows}x{shape.outputs}x{shape.taps}x{shape.inputs}" for shape in shapes)
  return program.finish(f"matmul_{name}", sum(shape.flop for shape in shapes))


def _row_size(tiling: Tiling) -> int:
  return tiling.shape.chunks * (CHUNK if tiling.shape.narrows else CHUNK_WORDS)


def _store_width(tiling: Tiling) -> int:
  shape = tiling.shape
  return math.gcd(VECTOR // 2 if shape.swiglu else VECTOR, shape.result[1], shape.crop)


class _Matmul:
  """Declares the weights and the extras of one matmul, and writes its statements."""

  def __init__(self, program: KernelBuilder, tiling: Tiling, extras: Extras, x: DeviceMemory, staged: DeviceMemory):
    self.program, self.tiling, self.x, self.staged = program, tiling, x, staged
    self.core = core = tiling.core
    self.shape = shape = tiling.shape
    rows, columns = shape.result
    outputs = padded_outputs(core, shape.outputs)
    self.panel_words = shape.chunks * shape.taps * tiling.square_words
    self.weights = program.argument(dtypes.uint32, outputs // PANEL * self.panel_words)
    sizes = {"frequency": shape.inputs, "amplitude": shape.inputs, "scales": outputs, "bias": outputs, "residual": rows * columns}
    self.extras = {name: program.argument(dtypes.float, sizes.get(name, columns)) for name in extras}

    # Blocks that start together share the larger operand, so that it is read from device memory once.
    block, (down, across) = program.block, tiling.grid
    block_row, block_column = (block % down, block // down) if down <= across else (block // across, block % across)
    self.split, self.thread = integer(0), program.thread
    if tiling.splits > 1:
      self.split, self.thread = program.thread // tiling.split_threads, program.thread % tiling.split_threads
    warp, self.lane = self.thread // core.lanes, self.thread % core.lanes
    self.staged_row, self.staged_input = self.thread // (CHUNK // PIECE), self.thread % (CHUNK // PIECE) * PIECE
    self.first_row = block_row * tiling.block_rows
    self.first_chunk = self.split * (shape.chunks // tiling.splits)
    self.warp_row = warp // tiling.panels * tiling.warp_rows
    self.panel = block_column * tiling.panels + warp % tiling.panels

    self.output_tiles, self.row_tiles = range(0, PANEL, core.row.size), range(0, tiling.warp_rows, core.column.size)
    self.tiles = list(itertools.product(self.output_tiles, self.row_tiles))

  def sums(self) -> Sums:
    """Run the main loop."""
    tiling, start = self.tiling, integer(0)
    rows = self._load_rows(start) if tiling.staging == "registers" else []
    weights = [self._load_square(start, square) for square in range(tiling.squares_ahead)]
    if tiling.staging == "registers":
      self._stage(rows, start, start)
    elif tiling.staging == "async":
      for iteration in range(tiling.stages - 1):
        self._copy_rows(integer(iteration))
    else:
      self.program.barrier()

    state = self.program.loop(tiling.iterations, [floats(0, self.core.elements) for _ in self.tiles] + weights, self._iterate)
    if tiling.staging == "async":
      self.program.await_copies(0)
    sums = dict(zip(self.tiles, state, strict=False))
    return self._joined(sums) if tiling.splits > 1 else sums

  def _iterate(self, iteration: UOp, state: list[Values]) -> list[Values]:
    tiling = self.tiling
    sums = dict(zip(self.tiles, state, strict=False))
    weights = state[len(self.tiles) :]
    # The last iteration loads itself again, which spares a branch.
    following = at_most(iteration + 1, tiling.iterations - 1)
    rows = []
    # The only barrier. Before it, this iteration's stage was written, and the stage that is written next was last read.
    if tiling.staging == "registers":
      self.program.barrier()
      rows = self._load_rows(following) if tiling.iterations > 1 else []
    elif tiling.staging == "async":
      self.program.await_copies(tiling.stages - 2)
      self.program.barrier()
      self._copy_rows(iteration + (tiling.stages - 1))
    x = _prefetched(self._read(iteration), READS_AHEAD)
    self.program.fence()
    for square in range(tiling.squares):
      self._multiply(sums, weights.pop(0), x)
      wraps, ahead = divmod(square + tiling.squares_ahead, tiling.squares)
      weights.append(self._load_square(following if wraps else iteration, ahead))
      self.program.fence()
    if rows:
      self._stage(rows, following, iteration + 1)
    return [*sums.values(), *weights]

  def _stage_start(self, iteration: UOp) -> UOp:
    """Where this iteration's rows begin in shared memory."""
    tiling = self.tiling
    return iteration % tiling.stages * (tiling.staged_chunks * tiling.chunk_words) + self.split * tiling.split_words

  # Loading and staging

  def _pieces(self) -> list[tuple[int, int]]:
    """What this thread stages in an iteration: (chunk, rows below its `staged_row`)."""
    tiling = self.tiling
    return [(chunk, i * tiling.pass_rows) for chunk in range(tiling.staged_chunks) for i in range(tiling.passes)]

  def _source(self, iteration: UOp, chunk: int, below: int) -> UOp:
    """Where a piece is in x. A row beyond an end reads the nearest one, so that no load needs a branch."""
    per_word, size = 1 if self.shape.narrows else 2, _row_size(self.tiling)
    row = self.first_row + self.staged_row - self.shape.padding
    if row.vmin + below < 0 or row.vmax + below >= self.shape.rows:  # Otherwise all pieces share one address register.
      row, below = at_most(at_least(row + below, 0), self.shape.rows - 1), 0
    index = row * size + self.staged_input // per_word + self.first_chunk * (CHUNK // per_word)
    return index + iteration * (self.tiling.staged_chunks * CHUNK // per_word) + (below * size + chunk * CHUNK // per_word)

  def _place(self, iteration: UOp, chunk: int, below: int) -> UOp:
    """Where a piece goes in shared memory."""
    stride = self.core.right.stride
    start = self.staged_row * stride + self.staged_input // 2 + self._stage_start(iteration)
    return start + (below * stride + chunk * self.tiling.chunk_words)

  def _load_rows(self, iteration: UOp) -> list[Values]:
    return [self.x.load(self._source(iteration, *piece), PIECE if self.shape.narrows else VECTOR) for piece in self._pieces()]

  def _stage(self, loaded: list[Values], iteration: UOp, stage: UOp) -> None:
    @functools.cache
    def of_inputs(name: str, chunk: int) -> Values:
      return self.extras[name].load(iteration * (self.tiling.staged_chunks * CHUNK) + self.staged_input + chunk * CHUNK, PIECE)

    for (chunk, below), values in zip(self._pieces(), loaded, strict=True):
      if "frequency" in self.extras:
        values = list(map(apply_snake, values, of_inputs("frequency", chunk), of_inputs("amplitude", chunk)))
      words = narrow_words(values, self.core.dtype) if self.shape.narrows else values
      if padding := self.shape.padding:
        row = self.first_row + self.staged_row + below
        words = [((row >= padding) & (row < self.shape.rows + padding)).where(word, 0) for word in words]
      self.staged.store(self._place(stage, chunk, below), words)

  def _copy_rows(self, iteration: UOp) -> None:
    """Start an iteration's rows on their way. Past the end it is the last one's again, so that the count of batches holds."""
    source = at_most(iteration, self.tiling.iterations - 1)
    places = [(self._place(iteration, *piece), self._source(source, *piece)) for piece in self._pieces()]
    self.program.start_copies(self.staged, self.x, places)

  def write_resident(self, row: UOp, column: UOp, values: Values) -> None:
    """Take a part of the result of the matmul before this one."""
    index = row * self.core.right.stride + column // CHUNK * self.tiling.chunk_words + column % CHUNK // 2
    self.staged.store(index, narrow_words(values, self.core.dtype))

  def _load_square(self, iteration: UOp, square: int) -> Values:
    lanes = loading_lanes(self.core)
    size = self.tiling.square_words
    index = self.panel * self.panel_words + self.lane % lanes * VECTOR + self.first_chunk * (self.shape.taps * size)
    index += iteration * (self.tiling.squares * size)
    return [word for at in range(0, size, lanes * VECTOR) for word in self.weights.load(index + (square * size + at))]

  # The matmul

  def _read(self, iteration: UOp) -> Iterator[Fragments]:
    """This warp's staged rows, in the order of their use."""
    tiling, right = self.tiling, self.core.right
    start = self.warp_row * right.stride + right.start(self.lane) + self._stage_start(iteration)
    for chunk, tap, row in itertools.product(range(tiling.staged_chunks), range(self.shape.taps), self.row_tiles):
      yield right.read(self.staged, start + (chunk * tiling.chunk_words + (row + tap * self.shape.dilation) * right.stride))

  def _multiply(self, sums: Sums, square: Values, x: Iterator[Fragments]) -> None:
    left = self.core.left
    values = iter(halves(widened(square) if self.shape.int8 else square))
    weights = {tile: [[next(values) for _ in left.line.offsets] for _ in left.steps] for tile in self.output_tiles}
    for row, fragments in zip(self.row_tiles, x, strict=False):
      for tile in self.output_tiles:
        sums[tile, row] = self.core.multiply(self.program, weights[tile], fragments, sums[tile, row])

  def _joined(self, sums: Sums) -> Sums:
    """Add up two splits. The first finishes the upper half of a warp's rows, and the second the lower half."""
    half, threads = self.tiling.warp_rows // 2, self.tiling.split_threads
    is_first = self.split < 1
    kept, given = {}, []
    for tile, row in self.tiles:
      if row < half:
        pairs = list(zip(sums[tile, row], sums[tile, row + half], strict=True))
        kept[tile, row] = [is_first.where(upper, lower) for upper, lower in pairs]
        given += [is_first.where(lower, upper).bitcast(dtypes.uint32) for upper, lower in pairs]

    starts = range(0, len(given), VECTOR)
    self.program.barrier()
    for at in starts:
      self.staged.store(self.program.thread * VECTOR + at * 2 * threads, given[at : at + VECTOR])
    self.program.barrier()
    partner = (self.program.thread + threads) % (2 * threads)
    taken = iter([word for at in starts for word in self.staged.load(partner * VECTOR + at * 2 * threads)])
    return {tile: [value + next(taken).bitcast(dtypes.float) for value in values] for tile, values in kept.items()}

  # The epilogue

  def epilogue(self, sums: Sums, write: Write) -> None:
    """Apply all that follows the sums, and hand each part of the result to `write`."""
    lines = self.core.by_row(sums)
    values = {output: lines[line] for line, output in own_outputs(self.core).items()}  # by output and row
    first_row = self.warp_row + self.split * (self.tiling.warp_rows // 2) + self.core.column.first(self.lane)
    width = _store_width(self.tiling)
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
      for at in range(0, VECTOR // 2 if self.shape.swiglu else VECTOR, width):
        self._finish(output + at, {row: part[at : at + width] for row, part in rows.items()}, width, write)

  def _finish(self, column: UOp, parts: dict[UOp, Values], width: int, write: Write) -> None:
    """`width` columns of several rows: through the gate, onto the residual, and through the next Snake."""
    rows, columns = self.shape.result
    nearest = at_most(column, columns - width)
    if "gate" in self.extras:
      gate = self.extras["gate"].load(nearest, width)
      parts = {row: list(map(UOp.mul, part, gate)) for row, part in parts.items()}
    snake = [self.extras[name].load(nearest, width) for name in ("next_frequency", "next_amplitude") if name in self.extras]
    for start in range(0, len(parts), RESIDUAL_BATCH):
      batch = dict(list(parts.items())[start : start + RESIDUAL_BATCH])
      if residual := self.extras.get("residual"):
        for row, part in batch.items():
          index = at_most(self.first_row + row, rows - 1) * columns + nearest
          batch[row] = list(map(UOp.add, part, residual.load(index, width)))
      for row, part in batch.items():
        write(row, column, list(map(apply_snake, part, *snake)) if snake else part)
      if self.tiling.warp_rows == MAX_BLOCK_ROWS:  # Its sums leave no room for the loads of a further batch.
        self.program.fence()


def _prefetched(reads: Iterator[Fragments], count: int) -> Iterator[Fragments]:
  """The same reads, each written into the program `count` uses early."""
  early, late = itertools.tee(reads)
  next(itertools.islice(early, count, count), None)  # Skips `count` reads.
  return (fragments for fragments, _ in itertools.zip_longest(late, early))
