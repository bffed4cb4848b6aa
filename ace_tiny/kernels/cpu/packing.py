"""Packs weights into the panels that the CPU matmul reads, and rounds and smooths them for integer arithmetic."""

from dataclasses import dataclass

import numpy as np

from ace_tiny.kernels.cpu.runtime import Isa
from ace_tiny.kernels.quantization import Array, Storage, ceil_div, int8_units, integer_levels, padded, peaks

INT8_BLOCK = 128  # inputs that share a scale in INT8 arithmetic
MAX_INT16_BLOCK = 512
CHUNK_BYTES = 4096  # of one staged row; a longer row is multiplied in several chunks
AMX_INPUTS = 32  # of BF16, in a row of one of its registers

# An integer sum cannot overflow, since it is at most the norm of its inputs times that of its weights. These are the two limits,
# in levels. Their product leaves room for rounding, which adds up to half a level to each value.
INT16_NORMS = 32750, 65400  # of a block, whose sum has 32 bits
NARROW_NORMS = 160, 200  # of the 8 values that one sum of 16 bits takes, on x86 without VNNI
NARROW_RUN = 4  # words, of which each gives two values to each half of a word of sums
NARROW_HALVES = np.eye(2, dtype=np.float32)[np.arange(4 * NARROW_RUN) // 2 % 2]

SAMPLED_ROWS = 256
MIN_WEIGHT_RMS = 0.01  # of the median column
# Up to here a channel's level follows the caption, so one calibration cannot know it.
MIN_INPUT_RMS = 3.0  # times the median channel


@dataclass(frozen=True)
class PanelLayout:
  """How a packed matrix is divided into panels of outputs and chunks of inputs, and what its arithmetic is."""

  vectors: int  # in a panel
  columns: int  # outputs in a panel
  panels: int
  chunks: int
  chunk: int  # inputs in a chunk
  block: int  # inputs staged at a time; in integers they share a scale
  group: int  # consecutive inputs stored side by side
  packed: int  # inputs that one dot instruction takes for each lane: 1 in FP32, 2 in BF16 and INT16, and 4 in INT8
  is_integer: bool
  is_narrow: bool  # INT8 with sums of 16 bits
  fits_amx: bool

  @property
  def run(self) -> int:
    """The words of a row that one integer sum takes."""
    return NARROW_RUN if self.is_narrow else self.block // self.packed

  @property
  def input_norm(self) -> int:
    """The largest norm of the inputs of one integer sum, in levels."""
    return NARROW_NORMS[0] if self.is_narrow else INT16_NORMS[0]


def panel_layout(isa: Isa, outputs: int, inputs: int, storage: Storage, packed: int, swiglu: bool, whole: int = 1) -> PanelLayout:
  """Choose the panels and chunks of a matrix. A chunk is a multiple of `whole`, a power of two."""
  # SwiGLU needs finished sums, so it cannot gather them in its output chunk by chunk.
  chunks = 1 if swiglu else ceil_div(inputs * 4 // packed, CHUNK_BYTES)
  if swiglu:
    vectors = isa.matmul_tile[1]
    panels = ceil_div(outputs // 2, vectors // 2 * isa.lanes)
  else:
    vectors = min(isa.matmul_tile[1], ceil_div(outputs, isa.lanes))
    panels = ceil_div(outputs, vectors * isa.lanes)

  has_amx = isa.matrix_unit == "AMX" and packed > 1 and storage != "int16"
  block = INT8_BLOCK if packed == 4 else isa.lanes
  if storage == "int16":
    block = ceil_div(inputs, chunks * ceil_div(inputs, chunks * MAX_INT16_BLOCK) * isa.lanes) * isa.lanes
  multiple = max(block, whole, AMX_INPUTS if has_amx else 1)
  chunk = ceil_div(inputs, chunks * multiple) * multiple

  group = 8 if packed == 4 and isa.matrix_unit == "i8mm" else 2 if storage == "bf16" else packed
  arithmetic = packed == 4 or storage == "int16", packed == 4 and isa.int16_dot and not isa.int8_dot, has_amx and vectors % 2 == 0
  return PanelLayout(vectors, vectors * isa.lanes, panels, chunks, chunk, block, group, packed, *arithmetic)


def integer_weights(weight: Array, layout: PanelLayout, factors: Array | None, offset: int) -> tuple[Array, Array]:
  """The levels of weight * factors for integer arithmetic, and what one is worth in each block."""

  def int16_units(blocks: Array) -> Array:
    norms = np.sqrt(np.einsum("...i,...i", blocks, blocks))
    return np.asarray(np.maximum(norms / np.float32(INT16_NORMS[1]), peaks(blocks) / np.float32(32767)))

  def narrow_units(blocks: Array) -> Array:
    squares = np.square(blocks).reshape(-1, 4 * NARROW_RUN) @ NARROW_HALVES
    norms = np.sqrt(squares.reshape(*blocks.shape[:2], -1).max(-1))
    return np.asarray(np.maximum(norms / np.float32(NARROW_NORMS[1]), int8_units(blocks)))

  if layout.packed == 2:
    return integer_levels(weight, layout.block, factors, int16_units, np.int16)
  levels, scales = integer_levels(weight, layout.block, factors, narrow_units if layout.is_narrow else int8_units)
  return np.bitwise_xor(levels.view(np.uint8), np.uint8(offset), out=levels.view(np.uint8)), scales


def pack(by_output: Array, layout: PanelLayout, swiglu: bool) -> Array:
  """[outputs, taps, whole chunks of groups] as [chunks, panels, taps, groups, halves, columns of a half], without a copy.

  For SwiGLU a panel has two halves: gates, and the outputs that they multiply. Otherwise it has one.
  """
  halves = 1 + swiglu
  _, taps, groups = by_output.shape
  whole_panels = padded(by_output.reshape(halves, -1, taps, groups), 1, layout.panels * layout.columns // halves)
  panels = whole_panels.reshape(halves, layout.panels, layout.columns // halves, taps, layout.chunks, -1)
  return panels.transpose(4, 1, 3, 5, 0, 2)


def smoothing_factors(weight: Array, input_rms: Array) -> Array:
  """The factor s for each input that gives it the size of its weights, which minimizes the two rounding errors together.

  Trained transformers have a few channels a hundred times louder than the rest, which would take all the levels of their block.
  Multiplying an input by s and dividing its weights by s changes nothing but the rounding.
  """
  sample = weight[:: max(1, len(weight) // SAMPLED_ROWS)].astype(np.float32)
  weights = np.sqrt((sample**2).mean((0, 1)))
  weights = np.maximum(weights, MIN_WEIGHT_RMS * np.median(weights) + 1e-20)
  inputs = np.maximum(input_rms, MIN_INPUT_RMS * np.median(input_rms) + 1e-20)
  return np.asarray(np.sqrt(weights / inputs), np.float32)
