"""Packs weights into the panels that the CPU matmul reads, and smooths outliers for INT8 arithmetic."""

from dataclasses import dataclass

import numpy as np

from ace_tiny.kernels.cpu.runtime import Isa
from ace_tiny.kernels.quantization import Array, Storage, ceil_div, padded

INT8_BLOCK = 128  # inputs that share a scale in INT8 arithmetic
CHUNK_BYTES = 4096  # of one staged row; a longer row is multiplied in several chunks

SAMPLED_ROWS = 256
MIN_WEIGHT_RMS = 0.01  # of the median column
# Up to here a channel's level follows the caption, so one calibration cannot know it.
MIN_INPUT_RMS = 3.0  # times the median channel


@dataclass(frozen=True)
class PanelLayout:
  """How a packed matrix is divided into panels of outputs and chunks of inputs."""

  vectors: int  # in a panel
  columns: int  # outputs in a panel
  panels: int
  chunks: int
  chunk: int  # inputs in a chunk
  block: int  # inputs staged at a time
  group: int  # consecutive inputs stored side by side
  packed: int  # inputs that one dot instruction takes for each lane: 1 in FP32, 2 in BF16 and 4 in INT8


def panel_layout(isa: Isa, outputs: int, inputs: int, storage: Storage, packed: int, swiglu: bool, whole: int = 1) -> PanelLayout:
  """Choose the panels and chunks of a matrix. A chunk is a multiple of `whole`, a power of two."""
  block = INT8_BLOCK if packed == 4 else isa.lanes
  # SwiGLU needs finished sums, so it cannot gather them in its output chunk by chunk.
  chunks = 1 if swiglu else ceil_div(inputs * 4 // packed, CHUNK_BYTES)
  if swiglu:
    vectors = isa.matmul_tile[1]
    panels = ceil_div(outputs // 2, vectors // 2 * isa.lanes)
  else:
    vectors = min(isa.matmul_tile[1], ceil_div(outputs, isa.lanes))
    panels = ceil_div(outputs, vectors * isa.lanes)
  chunk = ceil_div(inputs, chunks * max(block, whole)) * max(block, whole)
  return PanelLayout(vectors, vectors * isa.lanes, panels, chunks, chunk, block, 2 if storage == "bf16" else packed, packed)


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
