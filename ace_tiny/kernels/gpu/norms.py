"""The RMS norm of rows and of heads, each as one kernel that reads its input once and writes what the next matmul takes.

A few neighbouring threads share a row or a head, and hold it in their registers while they add up its squares.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType

from ace_tiny.kernels.gpu.program import THREADS, VECTOR, DeviceMemory, KernelBuilder, Result, Values, at_most
from ace_tiny.kernels.quantization import ceil_div

MAX_LANES = 64  # threads that share a row
MAX_VALUES = 128  # that a thread holds


def lanes_for(width: int) -> int:
  """The threads that share `width` values in whole vectors."""
  return math.gcd(width // VECTOR, MAX_LANES)


@dataclass(frozen=True)
class NormShape:
  """All that a norm's code depends on."""

  rows: int
  width: int
  epsilon: float
  shifted: bool
  dtype: DType  # of the result

  @property
  def is_supported(self) -> bool:
    return self.width % VECTOR == 0 and self.width <= MAX_VALUES * lanes_for(self.width)


class HeadsPart(NamedTuple):
  """Neighbouring heads of a row that are treated alike, and make one result."""

  heads: int
  normed: bool
  rotated: bool


@dataclass(frozen=True)
class HeadsShape:
  """All that the code of `split_heads` depends on."""

  rows: int
  size: int
  parts: tuple[HeadsPart, ...]
  epsilon: float
  dtype: DType  # of the results

  @property
  def heads(self) -> int:
    return sum(part.heads for part in self.parts)

  @property
  def shares(self) -> int:
    """Between how many sets of threads a row is divided. Each takes its share of every part, so all run the same code."""
    return math.gcd(*(part.heads for part in self.parts))

  @property
  def is_supported(self) -> bool:
    held = self.heads // self.shares * self.size
    return self.size % (2 * VECTOR) == 0 and held <= MAX_VALUES * lanes_for(self.size // 2)


def rms_norm(shape: NormShape) -> UOp:
  """Build the kernel. Its arguments are the result, x, the gain and, if there is one, the shift."""
  lanes = lanes_for(shape.width)
  program = KernelBuilder(ceil_div(shape.rows * lanes, THREADS))
  result = Result(program, shape.dtype, shape.rows * shape.width, VECTOR)
  x, gain = program.argument(dtypes.float, shape.rows * shape.width), program.argument(dtypes.float, shape.width)
  shift = program.argument(dtypes.float, shape.width) if shape.shifted else None

  row, columns = _share_of(program, lanes, shape.width)
  start = at_most(row, shape.rows - 1) * shape.width
  vectors = [x.load(start + column) for column in columns]
  [scale] = _inverse_rms(program, lanes, [vectors], shape.epsilon)
  for column, values in zip(columns, vectors, strict=True):
    values = [value * scale * factor for value, factor in zip(values, gain.load(column), strict=True)]
    values = list(map(UOp.add, values, shift.load(column))) if shift else values
    result.store(start + column, values, row < shape.rows)
  return program.finish(f"norm_{shape.rows}x{shape.width}")


def split_heads(shape: HeadsShape) -> UOp:
  """Build the kernel. Its arguments are each part's result, x, each normed part's gain and, if any is rotated, the rope."""
  rows, size, shares = shape.rows, shape.size, shape.shares
  lanes = lanes_for(size // 2)
  program = KernelBuilder(ceil_div(rows * shares * lanes, THREADS))
  results = [Result(program, shape.dtype, part.heads * rows * size, VECTOR) for part in shape.parts]
  x = program.argument(dtypes.float, rows * shape.heads * size)
  gains = [program.argument(dtypes.float, size) if part.normed else None for part in shape.parts]
  rope = program.argument(dtypes.float, rows * size) if any(part.rotated for part in shape.parts) else None

  # A thread holds some of a head's first half, and the values of the second half that they are rotated with.
  unit, columns = _share_of(program, lanes, size // 2)
  columns += [column + size // 2 for column in columns]
  row, share = at_most(unit // shares, rows - 1), unit % shares

  def load(memory: DeviceMemory, start: UOp | int) -> Values:
    return [value for column in columns for value in memory.load(column + start)]

  heads, first = [], 0  # each as (the number of its part, its number in that part, its values)
  for number, part in enumerate(shape.parts):
    for head in (share + i for i in range(0, part.heads, shares)):
      heads.append((number, head, load(x, (row * shape.heads + head + first) * size)))
    first += part.heads
  factors = [load(gain, 0) if gain else [] for gain in gains]
  angles = load(rope, row * size) if rope else []
  scales = iter(_inverse_rms(program, lanes, [[values] for number, _, values in heads if gains[number]], shape.epsilon))

  for number, head, values in heads:
    if gains[number]:
      scale = next(scales)
      values = [value * scale * factor for value, factor in zip(values, factors[number], strict=True)]
    values = _rotated(values, angles) if shape.parts[number].rotated else values
    for at, column in zip(range(0, len(values), VECTOR), columns, strict=True):
      results[number].store((head * rows + row) * size + column, values[at : at + VECTOR], unit < rows * shares)
  return program.finish(f"heads_{rows}x{shape.heads}x{size}")


def _share_of(program: KernelBuilder, lanes: int, width: int) -> tuple[UOp, Values]:
  """The number of this thread's set of `lanes` threads, and the first column of each of its vectors."""
  columns = [program.thread % lanes * VECTOR + at for at in range(0, width, lanes * VECTOR)]
  return program.block * (THREADS // lanes) + program.thread // lanes, columns


def _inverse_rms(program: KernelBuilder, lanes: int, rows: list[list[Values]], epsilon: float) -> Values:
  """Of each row, given the vectors of it that this thread holds. The threads of a set all add in the same order."""
  if not rows:
    return []
  partial = program.shared(dtypes.float, len(rows) * THREADS)
  for i, vectors in enumerate(rows):
    partial.store(program.thread + i * THREADS, [_sum([value * value for vector in vectors for value in vector])])
  program.barrier()
  width = lanes * sum(map(len, rows[0]))
  totals = [_sum(partial.load(program.thread // lanes * lanes + i * THREADS, lanes)) for i in range(len(rows))]
  return [(total * (1 / width) + epsilon).sqrt().reciprocal() for total in totals]


def _sum(values: Values) -> UOp:
  return functools.reduce(operator.add, values)


def _rotated(values: Values, angles: Values) -> Values:
  half = len(values) // 2
  pairs = list(zip(values[:half], values[half:], angles[:half], angles[half:], strict=True))
  return [a * cos - b * sin for a, b, cos, sin in pairs] + [b * cos + a * sin for a, b, cos, sin in pairs]
