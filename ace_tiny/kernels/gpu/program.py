"""Builds a GPU kernel statement by statement. Arithmetic is on scalar UOps, and a Python loop is an unrolled one.

16-bit and 8-bit values travel packed in 32-bit words, which every back end loads in vectors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType

from ace_tiny.kernels import autotune, internals
from ace_tiny.kernels.internals import Half
from ace_tiny.kernels.plain import saturating_cast

THREADS = 128  # in a block, unless it says otherwise
VECTOR = 4  # 32-bit values in the widest load or store
LOG2_E = math.log2(math.e)
INT8_BIAS = 128
INT8_ORDER = (0, 2, 1, 3)  # which of four levels each byte of a word holds

Values = list[UOp]

_programs: dict[str, UOp] = {}


class KernelBuilder:
  """Collects a kernel's statements. Loads, stores, barriers and tensor-core matmuls run in the order of their writing."""

  def __init__(self, blocks: int, threads: int = THREADS):
    self._statements: Values = []
    self._arguments = 0
    self.block = self.emit(UOp.special(blocks, "gidx0", dtypes.int))
    self.thread = self.emit(UOp.special(threads, "lidx0", dtypes.int))

  def emit(self, statement: UOp) -> UOp:
    self._statements.append(statement)
    return statement

  def emit_unique(self, statement: UOp) -> UOp:
    """Equal UOps are one object, so a tag tells this load, store or barrier from the same one at another time."""
    return self.emit(statement.rtag(len(self._statements)))

  def argument(self, dtype: DType, size: int) -> "DeviceMemory":
    """Declare the kernel's next buffer argument."""
    self._arguments += 1
    return DeviceMemory(self, self.emit(internals.buffer("GLOBAL", self._arguments - 1, dtype, size)))

  def shared(self, dtype: DType, size: int) -> "DeviceMemory":
    """Declare a buffer in the block's shared memory."""
    return DeviceMemory(self, self.emit(internals.buffer("LOCAL", len(self._statements), dtype, size)))

  def barrier(self) -> None:
    self.emit_unique(internals.barrier())

  def fence(self) -> None:
    """Loads written before it are to be started before it. It costs next to nothing, and orders nothing between warps."""
    self.emit_unique(internals.fence())

  def start_copies(self, shared: "DeviceMemory", source: "DeviceMemory", places: Sequence[tuple[UOp, UOp]]) -> None:
    """Start a batch of vectors on their way to shared memory, past the registers. Each place is (to, from)."""
    for to, start in places:
      addresses = internals.address(shared.buffer, to, VECTOR), internals.address(source.buffer, start, VECTOR)
      self.emit_unique(internals.async_copy(*addresses))
    self.emit_unique(internals.end_of_copies())

  def await_copies(self, pending: int) -> None:
    """Wait for all of this thread's batches but the last `pending`. Other threads see them only after a barrier."""
    self.emit_unique(internals.await_copies(pending))

  def loop(self, count: UOp | int, state: list[Values], body: Callable[[UOp, list[Values]], list[Values]]) -> list[Values]:
    """`state = body(i, state)` for each i below `count`. The state lives in registers, and `body` must compute all of it anew."""
    registers = [self._registers(part) for part in state]
    index = self.emit(UOp.range(count, len(self._statements), dtype=dtypes.int))
    # Every new value is computed before any register is overwritten.
    new = [[self.emit(value) for value in part] for part in body(index, [memory.load_all() for memory in registers])]
    for memory, part in zip(registers, new, strict=True):
      memory.store(integer(0), part, width=1)
    self.emit(self._statements[-1].end(index))
    return [memory.load_all() for memory in registers]

  def zeros(self, count: int) -> Values:
    """Sums to start from. They are not constants, since the renderer takes a matmul of nothing else for a pointer."""
    return self._registers(floats(0, 1)).load_all() * count

  def _registers(self, values: Values) -> "DeviceMemory":
    memory = DeviceMemory(self, internals.buffer("REG", len(self._statements), values[0].dtype, len(values)))
    self._statements.insert(0, memory.buffer)  # LLVM keeps in registers only what is declared before the first branch.
    memory.store(integer(0), values, width=1)
    return memory

  def finish(self, name: str, flop: int = 0) -> UOp:
    return internals.gpu_program(name, self._statements, flop)


@dataclass(frozen=True)
class DeviceMemory:
  """A buffer in global memory, shared memory or registers.

  Consecutive values move `width` at a time, or all at once if they are fewer. The index must be a multiple of that.
  """

  program: KernelBuilder
  buffer: UOp

  def load(self, index: UOp, count: int = VECTOR, width: int = VECTOR) -> Values:
    width = min(width, count)
    values = []
    for at in range(0, count, width):
      loaded = self.program.emit_unique(internals.address(self.buffer, index + at, width).load())
      values += [loaded] if width == 1 else [loaded.index(i) for i in range(width)]
    return values

  def load_all(self) -> Values:
    return self.load(integer(0), self.buffer.max_numel(), width=1)

  def store(self, index: UOp, values: Sequence[UOp], width: int = VECTOR, only_if: UOp | None = None) -> None:
    width = min(width, len(values))
    only_if = None if only_if is None or only_if.vmin else only_if
    for at in range(0, len(values), width):
      address = internals.address(self.buffer, index + at, width)
      self.program.emit_unique(address.store(internals.vector(values[at : at + width]), only_if))


class Result:
  """Declares the kernel's next argument as a buffer of FP32 or 16-bit floats, which takes FP32 values `width` at a time."""

  def __init__(self, program: KernelBuilder, dtype: DType, size: int, width: int):
    self._dtype = dtype
    self._in_words = dtype.itemsize == 2 and width % 2 == 0
    stored = dtypes.uint32 if self._in_words else dtypes.uint16 if dtype.itemsize == 2 else dtype
    self._memory = program.argument(stored, size // 2 if self._in_words else size)

  def store(self, index: UOp, values: Values, only_if: UOp) -> None:
    if self._in_words:
      index, values = index >> 1, narrow_words(values, self._dtype)
    elif self._dtype.itemsize == 2:
      values = [saturating_cast(x, self._dtype).bitcast(dtypes.uint16) for x in values]
    self._memory.store(index, values, only_if=only_if)


def cached_program(build: Callable[..., UOp], *arguments: object) -> UOp:
  """`build(*arguments)`, which takes a second or two, once for each device and version of the source."""
  key = f"{internals.target()} {autotune.version()} {build.__name__} {arguments}"
  if key not in _programs:
    _programs[key] = internals.cached_gpu_program(key, lambda: build(*arguments))
  return _programs[key]


def integer(value: int) -> UOp:
  return cast(UOp, UOp.const(value, dtypes.int))


def floats(value: float, count: int) -> Values:
  return [UOp.const(value, dtypes.float)] * count


def at_most(value: UOp, limit: UOp | int) -> UOp:
  """No code where the limit cannot be passed, so that neighbouring addresses still share a register."""
  within = value <= limit
  return value if within.vmin else within.where(value, limit)


def at_least(value: UOp, limit: int) -> UOp:
  return value if value.vmin >= limit else value.maximum(limit)


def halves(words: Sequence[UOp]) -> list[Half]:
  """The 16-bit halves of each word, low one first."""
  return [Half(word, shift) for word in words for shift in (0, 16)]


def packed(values: Sequence[UOp]) -> Values:
  """16-bit floats as words."""
  bits = [x.bitcast(dtypes.uint16).cast(dtypes.uint32) for x in values]
  return [low | high << 16 for low, high in zip(bits[::2], bits[1::2], strict=True)]


def narrow_words(values: Sequence[UOp], dtype: DType) -> Values:
  """FP32 values rounded to a 16-bit type, as words."""
  return packed([saturating_cast(x, dtype) for x in values])


def widened(words: Sequence[UOp]) -> Values:
  """Biased INT8 levels as words of FP16. The bits 0x6400 | b mean 1024 + b, which spares the slow conversion from an integer."""
  offset = -(1024.0 + INT8_BIAS)
  pairs = [pair & 0x00FF00FF | 0x64006400 for word in words for pair in (word, word >> 8)]
  if internals.has_packed_add():
    return [internals.packed_add(pair, offset) for pair in pairs]
  return packed([half.value(dtypes.half) + offset for half in halves(pairs)])


def silu(x: UOp) -> UOp:
  return x * (1 + (x * -LOG2_E).exp2()).reciprocal()
