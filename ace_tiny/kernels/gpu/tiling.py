"""A matmul's sizes, and how it is divided between blocks, warps and turns of its loop.

A warp takes one panel of outputs and some rows. A square is a panel's weights for one chunk of inputs and one tap.
"""

from dataclasses import dataclass, replace

from ace_tiny.kernels.gpu.packing import PANEL, loading_lanes, padded_outputs, panels_across
from ace_tiny.kernels.gpu.program import THREADS, VECTOR
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, CHUNK_WORDS, Core

ENOUGH_BLOCKS = 128  # about one for each multiprocessor of the largest cards
FUSED_OUTPUTS = 256
TALLEST = 128  # rows of a block
PIECE = 2 * VECTOR  # inputs that a thread stages at once
PASS_ROWS = THREADS * PIECE // CHUNK  # rows that a block stages at once

# For what is on its way from device memory, out of the 255 registers that a thread may have.
WEIGHT_REGISTERS = 64  # half as many beside the tallest tile's sums, or beside Snake
STAGING_REGISTERS = 32


@dataclass(frozen=True)
class Shape:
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
    return -(-self.inputs // CHUNK)

  @property
  def narrows(self) -> bool:
    """Whether the kernel takes FP32 rows, and applies Snake itself. Each block across the outputs repeats that work, so with
    many of them one pass beforehand is cheaper, and halves what they read."""
    return self.outputs <= FUSED_OUTPUTS and self.inputs % CHUNK == 0


@dataclass(frozen=True)
class Tiling:
  core: Core
  shape: Shape
  warp_rows: int
  turn_chunks: int = 1  # staged between two barriers

  @property
  def panels(self) -> int:
    """Of a block."""
    return panels_across(self.core, self.shape.outputs)

  @property
  def block_rows(self) -> int:
    return self.warp_rows * self.core.warps // self.panels

  @property
  def grid(self) -> tuple[int, int]:
    """Blocks down the rows, and across the outputs."""
    return -(-self.shape.result[0] // self.block_rows), padded_outputs(self.core, self.shape.outputs) // (PANEL * self.panels)

  @property
  def turns(self) -> int:
    return self.shape.chunks // self.turn_chunks

  @property
  def passes(self) -> int:
    return -(-(self.block_rows + self.shape.halo) // PASS_ROWS)

  @property
  def chunk_words(self) -> int:
    """Of shared memory."""
    return self.passes * PASS_ROWS * self.core.right.stride

  @property
  def shared_words(self) -> int:
    """Two turns: one is read while the next is written."""
    return 2 * self.turn_chunks * self.chunk_words

  @property
  def square_words(self) -> int:
    return PANEL * CHUNK_WORDS // (2 if self.shape.int8 else 1)

  @property
  def squares(self) -> int:
    """Of a turn."""
    return self.turn_chunks * self.shape.taps

  @property
  def squares_ahead(self) -> int:
    """How many squares before its use a square is loaded."""
    registers = WEIGHT_REGISTERS // 2 if self.warp_rows == TALLEST or self.shape.narrows else WEIGHT_REGISTERS
    return min(self.squares, registers * loading_lanes(self.core) // (PANEL * CHUNK_WORDS))


def tiling(core: Core, shape: Shape, shared_bytes: int) -> Tiling:
  """The tallest tile that still fills the card, since each block reads all its panels' weights. Then the longest turn."""
  # Only NVIDIA's cores (16 by 8) outrun their memory enough to be worth 128 sums a thread, and those leave no room to narrow.
  tallest = TALLEST if core.row.size > core.column.size and not shape.narrows else TALLEST // 2
  options = [Tiling(core, shape, rows) for rows in (128, 64, 32, 16) if rows <= tallest]
  options = [option for option in options if option.block_rows <= TALLEST and 4 * option.shared_words <= shared_bytes]
  if not options:
    raise ValueError(f"Taps that span {shape.halo} rows do not fit in shared memory. Use the plain kernels.")
  chosen = next((option for option in options if option.grid[0] * option.grid[1] >= ENOUGH_BLOCKS), options[-1])

  chunk_registers = chosen.passes * (PIECE if shape.narrows else VECTOR)
  most = min(STAGING_REGISTERS // chunk_registers, shared_bytes // (4 * chosen.shared_words), 4 // shape.taps)
  return replace(chosen, turn_chunks=next((n for n in (4, 2) if n <= most and shape.chunks % n == 0), 1))
