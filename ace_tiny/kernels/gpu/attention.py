"""Flash attention: softmax(q k' / sqrt(size)) v with a running maximum and sum, so that no score reaches device memory.

A block takes some queries of one head, 16 to a warp, and walks over the tiles of keys within their reach. Keys and values are
staged in shared memory. So are the scores, which is how lanes learn each other's maxima without a maker's own shuffle.
"""

import functools
from dataclasses import dataclass

from tinygrad import UOp, dtypes

from ace_tiny.kernels.gpu.program import (
  LOG2_E,
  THREADS,
  VECTOR,
  KernelBuilder,
  Result,
  Values,
  at_least,
  at_most,
  floats,
  halves,
  integer,
  packed,
)
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, CHUNK_WORDS, Fragments, Sums, TensorCore
from ace_tiny.kernels.internals import Half
from ace_tiny.kernels.plain import MASKED, UNLIMITED

HEAD_SIZES = (32, 64, 96, 128)
WARP_QUERIES = 16
TILE_KEYS = CHUNK
FENCED_TILES = 4  # of values. Left alone, a compiler reads them all ahead, into every register that there is.
ONES = {dtypes.half: 0x3C003C00, dtypes.bfloat16: 0x3F803F80}
SCORES_STRIDE = TILE_KEYS + VECTOR  # A query's scores, then the maximum of each lane that holds some.


@dataclass(frozen=True)
class AttentionShape:
  """All that an attention kernel's code depends on."""

  heads: int
  groups: int
  queries: int
  keys: int
  size: int
  behind: int
  ahead: int
  sequences: int = 1  # one after another in the rows, each with that many queries and keys, and a length of its own


def attention(core: TensorCore, shape: AttentionShape) -> UOp:
  """Build the kernel. Its arguments are the result, which is in the operand type too, q, k, v and the length."""
  # Queries are the rows. They go on the side of the matmul where fewer lanes share one, since those must agree on its maximum.
  return _Attention(core if core.column.shares <= core.row.shares else core.transposed(), shape).build()


class _Attention:
  """Writes the statements of one attention kernel."""

  def __init__(self, core: TensorCore, shape: AttentionShape):
    self.core = core
    self.shape = shape
    self.words = shape.size // 2
    self.block_queries = core.warps * WARP_QUERIES
    down = -(-shape.queries // self.block_queries)
    self.program = program = KernelBuilder(shape.heads * shape.sequences * down)
    self.head, self.first_query = program.block // (shape.sequences * down), program.block % down * self.block_queries
    self.sequence = program.block // down % shape.sequences if shape.sequences > 1 else integer(0)
    rows, key_rows = shape.sequences * shape.queries, shape.sequences * shape.keys

    self.result = Result(program, core.dtype, rows * shape.heads * shape.size, core.column.width)
    self.q = program.argument(dtypes.uint32, shape.heads * rows * self.words)
    self.k, self.v = (program.argument(dtypes.uint32, shape.groups * key_rows * self.words) for _ in "kv")
    self.length = at_most(program.argument(dtypes.int, shape.sequences).load(self.sequence, 1)[0], shape.keys)
    self.staged_k = program.shared(dtypes.uint32, shape.size * core.right.stride)  # [chunk of the head, key]
    self.staged_v = program.shared(dtypes.uint32, shape.size * core.right.stride)  # [place in the head], a line of keys
    self.scores = program.shared(dtypes.float, self.block_queries * SCORES_STRIDE)

    self.lane, self.warp_query = program.thread % core.lanes, program.thread // core.lanes * WARP_QUERIES
    # On every core a lane's lines of the left operand are also its rows of the sums.
    self.own_query = self.warp_query + core.row.first(self.lane)
    self.own_line = core.right.start(self.lane)
    self.query_tiles = range(0, WARP_QUERIES, core.row.size)
    self.queries = [tile + row for tile in self.query_tiles for row in core.row.own]  # from own_query
    # One more tile of columns, where every value is 1, sums the weights.
    self.tiles = [(query, column) for query in self.query_tiles for column in range(0, shape.size + 1, core.column.size)]
    self.v_words = VECTOR if shape.size % 64 == 0 else VECTOR // 2  # as many as leave each thread the same share

  def build(self) -> UOp:
    shape, core = self.shape, self.core
    start = at_least(self.first_query - shape.behind, 0)
    stop = at_most(self.first_query + self.block_queries + shape.ahead, self.length)
    tiles = (at_least(stop - start, 1) + (TILE_KEYS - 1)) // TILE_KEYS  # At least one, so that padding's rows are finite.
    q = self._load_queries()
    keys, values = self._load_keys(start), self._load_values(start)
    self._stage_keys(keys)

    def tile(number: UOp, state: list[Values]) -> list[Values]:
      values, maxima, *sums = state
      key = start + number * TILE_KEYS
      # Keys are written after the second barrier and read after the first. Values and scores are the other way round.
      self.program.barrier()
      self._stage_values(values)
      keys, values = self._load_keys(key + TILE_KEYS), self._load_values(key + TILE_KEYS)
      self.program.fence()
      self._score(q, key)
      self.program.barrier()
      mixed = self._mix(maxima, sums)
      self._stage_keys(keys)
      return [values, *mixed]

    state = [values, floats(MASKED, len(self.queries)), *(floats(0, core.elements) for _ in self.tiles)]
    self._store_result(dict(zip(self.tiles, self.program.loop(tiles, state, tile)[2:], strict=True)))
    rows = shape.sequences * shape.queries
    flop = 4 * shape.heads * rows * min(shape.keys, shape.behind + shape.ahead + 1) * shape.size
    return self.program.finish(f"attention_{shape.heads}x{rows}x{shape.keys}x{shape.size}", flop)

  # Loading and staging. Rows past an end read the last one: they are masked or not stored, and need no branch.

  def _load_queries(self) -> dict[tuple[int, int], Fragments]:
    """Fragments by (tile of queries, chunk of the head)."""
    left = self.core.left
    first = (self.head * self.shape.sequences + self.sequence) * self.shape.queries

    def run_of(tile: int, chunk: int, line: int) -> list[Half]:
      query = first + at_most(self.first_query + self.own_query + (tile + line), self.shape.queries - 1)
      return left.load_run(self.q, query * self.words + left.depth.first(self.lane) // 2 + chunk * CHUNK_WORDS)

    chunks = range(self.shape.size // CHUNK)
    return {
      (tile, chunk): left.fragments(functools.partial(run_of, tile, chunk)) for tile in self.query_tiles for chunk in chunks
    }

  def _start_of(self, key: UOp) -> UOp:
    group = self.head // (self.shape.heads // self.shape.groups)
    return ((group * self.shape.sequences + self.sequence) * self.shape.keys + at_most(key, self.length - 1)) * self.words

  def _load_keys(self, first: UOp) -> list[Values]:
    """A block loads a chunk of each key at once."""
    index = self._start_of(first + self.program.thread // 4) + self.program.thread % 4 * VECTOR
    return [self.k.load(index + at) for at in range(0, self.words, CHUNK_WORDS)]

  def _stage_keys(self, chunks: list[Values]) -> None:
    stride = self.core.right.stride
    start = self.program.thread // 4 * stride + self.program.thread % 4 * VECTOR
    for chunk, words in enumerate(chunks):
      self.staged_k.store(start + chunk * TILE_KEYS * stride, words)

  def _value_pieces(self) -> tuple[UOp, UOp, range]:
    """A thread stages one pair of keys: that pair, its first word of their values, and the pieces' offsets from there."""
    pair, piece = self.program.thread % CHUNK_WORDS, self.program.thread // CHUNK_WORDS
    return pair, piece * self.v_words, range(0, self.words, THREADS // CHUNK_WORDS * self.v_words)

  def _load_values(self, first: UOp) -> Values:
    """Those of the even key, then those of the odd one."""
    pair, word, pieces = self._value_pieces()
    starts = [self._start_of(first + pair * 2 + odd) + word for odd in range(2)]
    return [value for start in starts for at in pieces for value in self.v.load(start + at, self.v_words)]

  def _stage_values(self, words: Values) -> None:
    """Transposed, since the second matmul sums over keys: a word of two places of one key becomes one place of two keys."""
    pair, word, pieces = self._value_pieces()
    stride = self.core.right.stride
    places = [2 * (at + i) for at in pieces for i in range(self.v_words)]
    for place, even, odd in zip(places, words, words[len(places) :], strict=False):
      self.staged_v.store(word * (2 * stride) + pair + place * stride, [even & 0xFFFF | odd << 16])
      self.staged_v.store(word * (2 * stride) + pair + (place + 1) * stride, [even >> 16 | odd & 0xFFFF0000])

  # One tile of keys

  def _score(self, q: dict[tuple[int, int], Fragments], first_key: UOp) -> None:
    """Leave the masked scores, in powers of two, in shared memory."""
    core, shape, right = self.core, self.shape, self.core.right
    key_tiles = range(0, TILE_KEYS, core.column.size)
    sums = {(query, key): self.program.zeros(core.elements) for query in self.query_tiles for key in key_tiles}
    for chunk in range(shape.size // CHUNK):
      for key in key_tiles:
        k = right.read(self.staged_k, self.own_line + (chunk * TILE_KEYS + key) * right.stride)
        for query in self.query_tiles:
          sums[query, key] = core.multiply(self.program, q[query, chunk], k, sums[query, key])

    own_key = core.column.first(self.lane)
    remaining = self.length - first_key - own_key
    gap = first_key + own_key - self.first_query - self.own_query
    for query, row in core.by_row(sums).items():
      for key, score in row.items():
        seen = remaining > key
        if min(shape.behind, shape.ahead) < UNLIMITED:
          seen &= (gap >= query - key - shape.behind) & (gap <= query - key + shape.ahead)
        row[key] = seen.where(score * (LOG2_E * shape.size**-0.5), MASKED)
      start = (self.own_query + query) * SCORES_STRIDE
      for key, scores in core.column.vectors(row):
        self.scores.store(start + own_key + key, scores)
      self.scores.store(start + core.column.share(self.lane) + TILE_KEYS, [functools.reduce(UOp.maximum, row.values())])

  def _mix(self, maxima: Values, sums: list[Values]) -> list[Values]:
    """The new maxima, and then the new sums. While a query has seen no key its sums are of no use, and its first key scales
    them to exactly nothing."""
    core, left, right = self.core, self.core.left, self.core.right
    new_maxima, rescale, weights = {}, {}, {}
    for query, old in zip(self.queries, maxima, strict=True):
      start = (self.own_query + query) * SCORES_STRIDE
      new_maxima[query] = new = functools.reduce(UOp.maximum, self.scores.load(start + TILE_KEYS, core.column.shares), old)
      rescale[query] = (old - new).exp2()
      scores = self.scores.load(start + left.depth.first(self.lane), left.run)
      weights[query] = halves(packed([(score - new).exp2().cast(core.dtype) for score in scores]))

    @functools.cache
    def values(column: int) -> Fragments:
      if column == self.shape.size:
        return right.fragments(lambda _: halves([UOp.const(ONES[core.dtype], dtypes.uint32)] * right.run))
      return right.read(self.staged_v, self.own_line + column * right.stride)

    mixed = []
    for (query, column), part in zip(self.tiles, sums, strict=True):
      rescaled = [value * rescale[query + row] for value, row in zip(part, core.row.offsets, strict=True)]
      p = left.fragments({line: weights[query + line] for line in left.line.own}.__getitem__)
      mixed.append(core.multiply(self.program, p, values(column), rescaled))
      if len(mixed) % FENCED_TILES == 0:
        self.program.fence()
    return [list(new_maxima.values()), *mixed]

  def _store_result(self, sums: Sums) -> None:
    shape = self.shape
    for offset, row in self.core.by_row(sums).items():
      query = self.first_query + self.own_query + offset
      scale = row[shape.size].reciprocal()
      start = ((self.sequence * shape.queries + query) * shape.heads + self.head) * shape.size + self.core.column.first(self.lane)
      for column, values in self.core.column.vectors(row):
        if column < shape.size:
          self.result.store(start + column, [value * scale for value in values], query < shape.queries)
