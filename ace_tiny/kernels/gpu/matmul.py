"""result[t, n] = sum over tap and k of weight[n, tap, k] * x[t + tap * dilation - padding, k], and what is fused around it.

Weights are the tensor cores' left operand, and go from device memory straight to registers: no other warp needs that panel.
Rows of x are the right operand. All warps and taps need them, so they are staged in shared memory, once, with the taps' halo.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from tinygrad import UOp, dtypes

from ace_tiny.kernels.gpu.packing import PANEL, loading_lanes, own_outputs, padded_outputs
from ace_tiny.kernels.gpu.program import (
  VECTOR,
  Program,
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
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, CHUNK_WORDS, Fragments, Sums
from ace_tiny.kernels.gpu.tiling import PASS_ROWS, PIECE, Tiling
from ace_tiny.kernels.plain import saturated, snaked

READS_AHEAD = 2  # of shared memory, which hides its latency across a fence
RESIDUAL_BATCH = 8  # vectors loaded before the first is needed


def matmul(tiling: Tiling, extras: tuple[str, ...]) -> UOp:
  """Its arguments are the result, x, the weights, then `extras`: any of scales, bias, gate, residual, frequency, amplitude."""
  return _Product(tiling, extras).build()


class _Product:
  def __init__(self, tiling: Tiling, extras: tuple[str, ...]):
    self.tiling, self.core, self.shape = tiling, core, shape = tiling, tiling.core, tiling.shape
    (rows, columns), (down, across), outputs = shape.result, tiling.grid, padded_outputs(core, shape.outputs)
    self.program = program = Program(down * across)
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
    shape, start = self.shape, integer(0)
    rows = self._load_rows(start)
    weights = [self._load_square(start, square) for square in range(self.tiling.squares_ahead)]
    self._stage(rows, start, start)
    state = self.program.loop(self.tiling.turns, [floats(0, self.core.elements) for _ in self.tiles] + weights, self._turn)
    self._finish(dict(zip(self.tiles, state, strict=False)))
    name = f"matmul_{shape.rows}x{shape.outputs}x{shape.taps}x{shape.inputs}"
    return self.program.finish(name, 2 * shape.result[0] * shape.outputs * shape.taps * shape.inputs)

  def _turn(self, turn: UOp, state: list[Values]) -> list[Values]:
    sums, weights = dict(zip(self.tiles, state, strict=False)), state[len(self.tiles) :]
    following = at_most(turn + 1, self.tiling.turns - 1)  # The last turn loads itself again, which spares a branch.
    # The only barrier. Before it, this turn's half of shared memory was written, and the other half was last read.
    self.program.barrier()
    rows = self._load_rows(following) if self.tiling.turns > 1 else []
    x = _ahead(self._read(turn), READS_AHEAD)
    self.program.fence()
    for square in range(self.tiling.squares):
      self._multiply(sums, weights.pop(0), x)
      wraps, ahead = divmod(square + self.tiling.squares_ahead, self.tiling.squares)
      weights.append(self._load_square(following if wraps else turn, ahead))
      self.program.fence()
    if rows:
      self._stage(rows, following, turn + 1)
    return [*sums.values(), *weights]

  def _half(self, turn: UOp) -> UOp:
    return turn % 2 * (self.tiling.shared_words // 2)

  # The way in

  def _pieces(self) -> list[tuple[int, UOp, UOp]]:
    """What this thread stages in a turn: (chunk, row of the block, first input of the chunk)."""
    row, first = self.program.thread // (CHUNK // PIECE), self.program.thread % (CHUNK // PIECE) * PIECE
    return [(chunk, row + i * PASS_ROWS, first) for chunk in range(self.tiling.turn_chunks) for i in range(self.tiling.passes)]

  def _load_rows(self, turn: UOp) -> list[Values]:
    """A row beyond an end reads the nearest one, so that no load needs a branch."""
    per_word, loaded = 1 if self.shape.narrows else 2, []
    for chunk, row, first in self._pieces():
      source = at_most(at_least(self.first_row + row - self.shape.padding, 0), self.shape.rows - 1)
      index = source * self.row_size + first // per_word + turn * (self.tiling.turn_chunks * CHUNK // per_word)
      loaded.append(self.x.load(index + chunk * CHUNK // per_word, PIECE // per_word))
    return loaded

  def _stage(self, loaded: list[Values], turn: UOp, half: UOp) -> None:
    @functools.cache
    def of_inputs(name: str, chunk: int, first: UOp) -> Values:
      return self.extras[name].load(turn * (self.tiling.turn_chunks * CHUNK) + first + chunk * CHUNK, PIECE)

    for (chunk, row, first), values in zip(self._pieces(), loaded, strict=True):
      if "frequency" in self.extras:
        values = list(map(snaked, values, of_inputs("frequency", chunk, first), of_inputs("amplitude", chunk, first)))
      words = packed([saturated(x, self.core.dtype) for x in values]) if self.shape.narrows else values
      if padding := self.shape.padding:
        inside = (self.first_row + row >= padding) & (self.first_row + row < self.shape.rows + padding)
        words = [inside.where(word, 0) for word in words]
      self.staged.store(self._half(half) + row * self.core.right.stride + first // 2 + chunk * self.tiling.chunk_words, words)

  def _load_square(self, turn: UOp, square: int) -> Values:
    lanes, size = loading_lanes(self.core), self.tiling.square_words
    index = self.panel * self.panel_words + self.lane % lanes * VECTOR + turn * (self.tiling.squares * size)
    return [word for at in range(0, size, lanes * VECTOR) for word in self.weights.load(index + (square * size + at))]

  # The matmul

  def _read(self, turn: UOp) -> Iterator[Fragments]:
    """This warp's staged rows, in the order of their use."""
    tiling, right = self.tiling, self.core.right
    start = self.warp_row * right.stride + right.start(self.lane) + self._half(turn)
    for chunk, tap, row in itertools.product(range(tiling.turn_chunks), range(self.shape.taps), self.row_tiles):
      yield right.read(self.staged, start + (chunk * tiling.chunk_words + (row + tap * self.shape.dilation) * right.stride))

  def _multiply(self, sums: Sums, square: Values, x: Iterator[Fragments]) -> None:
    left, values = self.core.left, iter(halves(widened(square) if self.shape.int8 else square))
    weights = {tile: [[next(values) for _ in left.line.offsets] for _ in left.steps] for tile in self.output_tiles}
    for row, fragments in zip(self.row_tiles, x, strict=False):
      for tile in self.output_tiles:
        sums[tile, row] = self.core.multiply(self.program, weights[tile], fragments, sums[tile, row])

  # The way out

  def _finish(self, sums: Sums) -> None:
    core, lines = self.core, self.core.by_row(sums)
    values = {output: lines[line] for line, output in own_outputs(core).items()}  # by output and row
    first_row = self.first_row + self.warp_row + core.column.first(self.lane)
    for four in list(values)[::VECTOR]:
      output = self.panel * PANEL + core.row.share(self.lane) * VECTOR + four
      rows = {first_row + row: [values[four + i][row] for i in range(VECTOR)] for row in values[four]}
      for name, apply in ("scales", UOp.mul), ("bias", UOp.add):
        if name in self.extras:
          terms = self.extras[name].load(output)
          rows = {row: list(map(apply, part, terms)) for row, part in rows.items()}
      if self.shape.swiglu:
        output, rows = output // 2, {row: [silu(a) * b, silu(c) * d] for row, (a, b, c, d) in rows.items()}
      count = VECTOR // 2 if self.shape.swiglu else VECTOR
      width = math.gcd(count, self.shape.result[1], self.shape.crop)
      for at in range(0, count, width):
        self._store(output + at, {row: part[at : at + width] for row, part in rows.items()}, width)

  def _store(self, column: UOp, parts: dict[UOp, Values], width: int) -> None:
    """`width` columns of several rows, through the gate and onto the residual."""
    (rows, columns), crop = self.shape.result, self.shape.crop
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


def _ahead(reads: Iterator[Fragments], count: int) -> Iterator[Fragments]:
  """The same reads, each written into the program `count` uses early."""
  early, late = itertools.tee(reads)
  for _ in itertools.islice(early, count):
    pass
  return (fragments for fragments, _ in itertools.zip_longest(late, early))
