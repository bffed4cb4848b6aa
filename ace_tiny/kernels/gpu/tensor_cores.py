"""Which lane of a warp holds which value of a tensor-core matmul, for any maker's layout.

A matmul is taken a chunk of depth at a time, in several instructions. The order of a sum's terms is free as long as both
operands agree on it, so it is chosen to give each lane one run of neighbouring values in each of its lines. A fragment is then
a plain vector load, and needs no maker's own instruction such as ldmatrix.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tinygrad import UOp
from tinygrad.dtype import DType

from ace_tiny.kernels import internals
from ace_tiny.kernels.gpu.program import THREADS, VECTOR, DeviceMemory, KernelBuilder, Values, halves
from ace_tiny.kernels.internals import Half

CHUNK = 32  # 16-bit values
CHUNK_WORDS = CHUNK // 2

Lane = TypeVar("Lane", UOp, int)
Value = TypeVar("Value")
Fragments = list[list[Half]]  # one for each instruction of a chunk
Sums = dict[tuple[int, int], Values]  # a lane's, by the row and column where their tile begins


@dataclass(frozen=True)
class FragmentAxis:
  """One coordinate of a fragment: what each bit of the lane's number adds to it, and each bit of the element's."""

  by_lane: tuple[int, ...]
  by_element: tuple[int, ...]

  def first(self, lane: Lane) -> Lane:
    return _weighted_bits(lane, self.by_lane)

  @functools.cached_property
  def offsets(self) -> list[int]:
    """Of each element, from the lane's first."""
    return [_weighted_bits(element, self.by_element) for element in range(1 << len(self.by_element))]

  @property
  def own(self) -> list[int]:
    """The distinct offsets."""
    return sorted(set(self.offsets))

  @property
  def size(self) -> int:
    return sum(self.by_lane) + sum(self.by_element) + 1

  @property
  def shares(self) -> int:
    """Between how many lanes the coordinate's range is divided."""
    return 1 << sum(map(bool, self.by_lane))

  def share(self, lane: Lane) -> Lane:
    """Which of those this lane is."""
    return _weighted_bits(lane, [weight and 1 << sum(map(bool, self.by_lane[:bit])) for bit, weight in enumerate(self.by_lane)])

  @property
  def width(self) -> int:
    """The widest aligned vector of a lane's values that this spread allows."""
    return min(VECTOR, *(weight for weight in self.by_lane if weight))

  def vectors(self, values: dict[int, UOp]) -> list[tuple[int, Values]]:
    """A lane's values by offset, gathered into such vectors."""
    return [(offset, [values[offset + i] for i in range(self.width)]) for offset in values if offset % self.width == 0]


def _weighted_bits(number: Lane, weights: Sequence[int]) -> Lane:
  return sum(((number >> bit & 1) * weight for bit, weight in enumerate(weights) if weight), number * 0)


@dataclass(frozen=True)
class Operand:
  """Lines of one chunk each: the rows of the left operand, or the columns of the right."""

  line: FragmentAxis
  depth: FragmentAxis
  steps: range  # what each instruction of a chunk adds to the depth

  @property
  def run(self) -> int:
    """How many neighbouring values of a line a lane holds, from `depth.first`."""
    return CHUNK // self.depth.shares

  @property
  def stride(self) -> int:
    """Words from line to line in shared memory. Eight lanes read vectors at once, and must not meet in a bank: they do not if
    they cover two whole lines, and otherwise each line is padded."""
    return CHUNK_WORDS if all(self.depth.by_lane[:2]) else CHUNK_WORDS + VECTOR

  def start(self, lane: UOp) -> UOp:
    """The word of staged lines at which a lane's first run begins."""
    return self.line.first(lane) * self.stride + self.depth.first(lane) // 2

  def fragments(self, run_of: Callable[[int], Sequence[Value]]) -> list[list[Value]]:
    """A fragment for each instruction of a chunk. `run_of(offset)` is the lane's run in its line at that offset."""
    runs = {offset: run_of(offset) for offset in self.line.own}
    places = list(zip(self.line.offsets, self.depth.offsets, strict=True))
    return [[runs[line][depth + step] for line, depth in places] for step in self.steps]

  def load_run(self, memory: DeviceMemory, index: UOp) -> list[Half]:
    return halves(memory.load(index, self.run // 2))

  def read(self, shared: DeviceMemory, index: UOp) -> Fragments:
    """The fragments of a tile of staged lines. `index` is the tile's first word plus `start`."""
    return self.fragments(lambda line: self.load_run(shared, index + line * self.stride))


@dataclass(frozen=True)
class TensorCore:
  """A tensor core's layout. It computes sums[row, column] += left[row, :] . right[column, :]."""

  dtype: DType
  left: Operand
  right: Operand
  row: FragmentAxis
  column: FragmentAxis
  layout: internals.TensorCoreLayout
  swapped: bool = False

  @property
  def lanes(self) -> int:
    return 1 << len(self.row.by_lane)

  @property
  def warps(self) -> int:
    return THREADS // self.lanes

  @property
  def elements(self) -> int:
    """The sums that a lane holds."""
    return len(self.row.offsets)

  def transposed(self) -> "TensorCore":
    return replace(self, left=self.right, right=self.left, row=self.column, column=self.row, swapped=not self.swapped)

  def by_row(self, tiles: Sums) -> dict[int, dict[int, UOp]]:
    """A lane's sums by row and column, counted from its first."""
    rows: dict[int, dict[int, UOp]] = {}
    for (top, left), sums in tiles.items():
      for row, column, value in zip(self.row.offsets, self.column.offsets, sums, strict=True):
        rows.setdefault(top + row, {})[left + column] = value
    return rows

  def multiply(self, program: KernelBuilder, left: Fragments, right: Fragments, sums: Values) -> Values:
    """Add one chunk's matmul to `sums`."""
    result = internals.vector(sums)
    for a, b in zip(*((right, left) if self.swapped else (left, right)), strict=True):
      result = program.emit(self.layout.multiply(internals.fragment(a, self.dtype), internals.fragment(b, self.dtype), result))
    return [result.index(i) for i in range(len(sums))]


def tensor_core(dtype: DType) -> TensorCore:
  """The default device's, for operands of this type and FP32 sums."""
  layout = internals.tensor_core_layout(dtype)

  def spread(fragment: int, axis: str, weight: Callable[[int], int] = int) -> FragmentAxis:
    bits = layout.lane_bits[fragment], layout.element_bits[fragment]
    return FragmentAxis(*(tuple(weight(value) if name == axis else 0 for name, value in part) for part in bits))

  # From the lowest bit of a place in the chunk: depth that is within a lane in both operands, the instruction, the other depth.
  depths = spread(0, "k"), spread(1, "k")
  bits = [1 << bit for bit in range(int(math.log2(depths[0].size)))]
  across_lanes = {bit: sum(bit in depth.by_lane for depth in depths) for bit in bits}
  order = sorted(bits, key=across_lanes.__getitem__)
  count = CHUNK // depths[0].size
  places = {bit: (count if across_lanes[bit] else 1) << rank for rank, bit in enumerate(order)}
  step = 1 << list(across_lanes.values()).count(0)
  steps = range(0, count * step, step)
  left, right = (Operand(spread(i, axis), spread(i, "k", places.__getitem__), steps) for i, axis in enumerate("mn"))
  return TensorCore(dtype, left, right, spread(2, "m"), spread(2, "n"), layout)
