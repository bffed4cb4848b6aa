"""How a matmul is divided between blocks, warps and iterations: by a rule, or as one of the variants that a card is timed on."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ace_tiny.kernels.gpu.packing import PANEL, loading_lanes, padded_outputs, panels_across
from ace_tiny.kernels.gpu.program import VECTOR
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, CHUNK_WORDS, TensorCore
from ace_tiny.kernels.quantization import ceil_div

ENOUGH_BLOCKS = 128  # about one for each multiprocessor of the largest cards
FUSED_OUTPUTS = 256  # Up to this many outputs, the kernel applies Snake and narrows its rows itself.
MAX_BLOCK_ROWS = 128
PIECE = 2 * VECTOR  # inputs that a thread stages at once

# For what is on its way from device memory, out of the 255 registers that a thread may have.
WEIGHT_REGISTERS = 64  # half as many beside Snake, and a quarter beside the tallest tile's sums
STAGING_REGISTERS = 32  # half as many beside the tallest tile's sums

MIN_VARIANT_ROWS = 128  # Fewer rows wait for their weights, however they are tiled.
SMALL_RESULT = 512 * 3072  # With no more sums than this, a large card has too few warps to hide its latency.

ResultSize = Literal["small", "large"]


class Variant(NamedTuple):
  """A way to tile a transformer's matmuls. Only a split changes the order of a sum, and so the last bits of a result."""

  warp_rows: int
  max_chunks: int
  splits: int = 1
  asynchronous: bool = False


VARIANTS = {
  "tall": Variant(128, 1),  # reads the weights half as often
  "light": Variant(64, 2),  # takes half the shared memory, so that more blocks are resident
  "async": Variant(64, 2, asynchronous=True),
  "tall-async": Variant(128, 2, asynchronous=True),
  "split": Variant(64, 2, splits=2),  # has twice the warps, each on half of the depth
  "split-async": Variant(64, 2, splits=2, asynchronous=True),
}


@dataclass(frozen=True)
class MatmulShape:
  """All that a matmul's code depends on. `outputs` counts the matrix's rows, which for SwiGLU is twice the result's columns."""

  rows: int
  outputs: int
  taps: int
  inputs: int
  padding: int = 0
  dilation: int = 1
  crop: int = 0
  int8: bool = False
  swiglu: bool = False
  narrows: bool = False  # x is FP32, and the kernel applies Snake and rounds it. Otherwise it is in the operand type.
  narrow_result: bool = False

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
  def flop(self) -> int:
    return 2 * self.result[0] * self.outputs * self.taps * self.inputs

  @property
  def result_size(self) -> ResultSize:
    """Each size has its own best variant."""
    return "small" if self.result[0] * self.outputs <= SMALL_RESULT else "large"


def should_narrow(outputs: int, inputs: int) -> bool:
  """Whether a kernel had better take FP32 rows. Each block across the outputs repeats the Snake and the rounding, so with many
  of them one pass beforehand is cheaper, and halves what they read."""
  return outputs <= FUSED_OUTPUTS and inputs % CHUNK == 0


@dataclass(frozen=True)
class Tiling:
  """How one matmul is divided. Each split of a block is a set of warps that sums its own part of the depth."""

  core: TensorCore
  shape: MatmulShape
  warp_rows: int
  panels: int  # of a block
  staged_chunks: int = 1  # in an iteration
  splits: int = 1
  # How rows reach shared memory. "resident" ones are all there already, left by the matmul before this one.
  staging: Literal["registers", "async", "resident"] = "registers"

  @property
  def warps(self) -> int:
    """Of one split."""
    return max(self.core.warps, self.panels)

  @property
  def split_threads(self) -> int:
    return self.warps * self.core.lanes

  @property
  def block_rows(self) -> int:
    return self.warp_rows * self.warps // self.panels

  @property
  def grid(self) -> tuple[int, int]:
    """Blocks down the rows, and across the outputs."""
    return ceil_div(self.shape.result[0], self.block_rows), ceil_div(self.shape.outputs, PANEL * self.panels)

  @property
  def iterations(self) -> int:
    return self.shape.chunks // (self.staged_chunks * self.splits)

  @property
  def pass_rows(self) -> int:
    """The rows that a split stages at once."""
    return self.split_threads * PIECE // CHUNK

  @property
  def passes(self) -> int:
    """How many passes it needs to stage one chunk of its rows."""
    return ceil_div(self.block_rows + self.shape.halo, self.pass_rows)

  @property
  def chunk_words(self) -> int:
    """The shared memory that one staged chunk takes."""
    return (self.block_rows if self.staging == "resident" else self.passes * self.pass_rows) * self.core.right.stride

  @property
  def stages(self) -> int:
    """The iterations that shared memory holds. One is read while the others are written."""
    return {"registers": 2, "async": 3, "resident": self.iterations}[self.staging]

  @property
  def split_words(self) -> int:
    return self.stages * self.staged_chunks * self.chunk_words

  @property
  def shared_words(self) -> int:
    exchanged = self.block_rows * self.panels * PANEL if self.splits > 1 else 0  # At the end each hands over half its sums.
    resident = self.panels * self.chunk_words if self.staging == "resident" else 0  # Panels of padding write theirs too.
    return max(self.splits * self.split_words, exchanged, resident)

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
    registers = WEIGHT_REGISTERS // (4 if self.warp_rows == MAX_BLOCK_ROWS else 2 if self.shape.narrows else 1)
    return max(1, min(self.squares, registers * loading_lanes(self.core) // (PANEL * CHUNK_WORDS)))

  def fits(self, shared_bytes: int) -> bool:
    return self.block_rows <= MAX_BLOCK_ROWS and 4 * self.shared_words <= shared_bytes


def default_tiling(core: TensorCore, shape: MatmulShape, shared_bytes: int) -> Tiling:
  """The tallest tile that still fills the GPU, since each block reads all its panels' weights. Then the most staged chunks."""
  # Only NVIDIA's cores (16 by 8) outrun their memory enough to be worth 128 sums a thread, and those leave no room to narrow.
  tallest = MAX_BLOCK_ROWS if core.row.size > core.column.size and not shape.narrows else MAX_BLOCK_ROWS // 2
  options = [Tiling(core, shape, rows, panels_across(core, shape.outputs)) for rows in (128, 64, 32, 16) if rows <= tallest]
  options = [option for option in options if option.fits(shared_bytes)]
  if not options:
    raise ValueError(f"Taps that span {shape.halo} rows do not fit in shared memory. Use the plain kernels.")
  chosen = _filling(options)
  chunk_registers = chosen.passes * (PIECE if shape.narrows else VECTOR)
  registers = STAGING_REGISTERS // 2 if chosen.warp_rows == MAX_BLOCK_ROWS else STAGING_REGISTERS
  return _with_most_chunks(chosen, min(registers // chunk_registers, 4 // shape.taps), shared_bytes)


def variant_tiling(core: TensorCore, shape: MatmulShape, shared_bytes: int, variant: Variant) -> Tiling | None:
  """None where the variant does not apply or fit."""
  if shape.taps > 1 or shape.padding or shape.narrows or shape.rows < MIN_VARIANT_ROWS or shape.chunks % variant.splits:
    return None
  tiling = Tiling(core, shape, variant.warp_rows, panels_across(core, shape.outputs), splits=variant.splits)
  tiling = replace(tiling, staging="async") if variant.asynchronous else tiling
  return _with_most_chunks(tiling, variant.max_chunks, shared_bytes) if tiling.fits(shared_bytes) else None


def fused_tilings(core: TensorCore, first: MatmulShape, second: MatmulShape, shared_bytes: int) -> tuple[Tiling, Tiling] | None:
  """For two matmuls in one kernel, where a block holds whole rows of the first's result. None if it cannot."""
  if not first.narrows or first.outputs != second.outputs or second.halo or second.padding:
    return None
  panels = padded_outputs(core, first.outputs) // PANEL
  pairs = {}
  for rows in (64, 32, 16):
    pair = Tiling(core, first, rows, panels), Tiling(core, second, rows, panels, staging="resident")
    if all(tiling.fits(shared_bytes) for tiling in pair):
      pairs[pair[0]] = pair[1]
  if not pairs:
    return None
  chosen = _filling(list(pairs))
  return chosen, _with_most_chunks(pairs[chosen], 2, shared_bytes)


def _filling(options: list[Tiling]) -> Tiling:
  """The first that has enough blocks, or else the last."""
  return next((option for option in options if option.grid[0] * option.grid[1] >= ENOUGH_BLOCKS), options[-1])


def _with_most_chunks(tiling: Tiling, max_chunks: int, shared_bytes: int) -> Tiling:
  options = (
    replace(tiling, staged_chunks=n) for n in (4, 2) if n <= max_chunks and tiling.shape.chunks % (n * tiling.splits) == 0
  )
  return next((option for option in options if option.fits(shared_bytes)), tiling)
