"""Packs weights in the order of the tensor cores' fragments, so that a warp loads them straight into its registers.

A panel is 32 outputs, and belongs to one warp. Its weights lie as [chunk of inputs, tap, vector, lane, 16 bytes].
"""

import functools

import numpy as np

from ace_tiny.kernels.gpu.program import INT8_BIAS, INT8_ORDER, VECTOR
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, TensorCore
from ace_tiny.kernels.quantization import Array, padded

PANEL = 32


def panels_across(core: TensorCore, outputs: int) -> int:
  """The panels of one block. Warps that are left over divide its rows."""
  return min(core.warps, 1 << ((outputs - 1) // PANEL).bit_length())


def padded_outputs(core: TensorCore, outputs: int) -> int:
  return outputs + -outputs % (PANEL * panels_across(core, outputs))


def loading_lanes(core: TensorCore) -> int:
  """RDNA 3 wants the same operand in both halves of a warp. It is stored once."""
  return core.left.line.shares * core.left.depth.shares


def own_outputs(core: TensorCore) -> dict[int, int]:
  """The output in each line of a panel whose sums a lane holds. Lines count from `row.first`, outputs from 4 * `row.share`.

  They come in fours, and neighbouring lanes hold neighbouring fours, so that results are stored as whole vectors.
  """
  lines = [tile + row for tile in range(0, PANEL, core.row.size) for row in core.row.own]
  return {line: i // VECTOR * VECTOR * core.row.shares + i % VECTOR for i, line in enumerate(lines)}


def by_output(core: TensorCore, values: Array, swiglu: bool) -> Array:
  """Padded to whole blocks. For SwiGLU each gate comes next to its partner, so that one lane holds both."""
  if swiglu:
    values = np.stack(np.split(values, 2), axis=1).reshape(values.shape)
  return padded(values, 0, padded_outputs(core, len(values)))


def pack(core: TensorCore, weight: Array, swiglu: bool) -> Array:
  """[outputs, taps, inputs] of 8 or 16 bits, as words."""
  _, taps, inputs = weight.shape
  weight = padded(by_output(core, weight, swiglu), 2, inputs + -inputs % CHUNK)
  squares = weight.reshape(len(weight) // PANEL, PANEL, taps, -1, CHUNK).transpose(0, 3, 2, 1, 4).reshape(-1, PANEL * CHUNK)
  packed = squares.take(square_order(core, weight.itemsize), axis=1)
  if weight.itemsize == 1:
    packed = packed.view(np.uint8) ^ np.uint8(INT8_BIAS)
  return packed.view(np.uint32).ravel()


@functools.cache
def square_order(core: TensorCore, itemsize: int) -> Array:
  """Where in a square of [PANEL, CHUNK] each packed value comes from. A lane's values go by tile, instruction and element."""
  outputs = {
    core.row.first(lane) + line: VECTOR * core.row.share(lane) + output
    for lane in range(core.lanes)
    for line, output in own_outputs(core).items()
  }

  def fragments(lane: int, tile: int) -> list[list[int]]:
    line, depth = core.left.line.first(lane), core.left.depth.first(lane)
    return core.left.fragments(lambda offset: range(outputs[tile + line + offset] * CHUNK + depth, PANEL * CHUNK))

  order = np.array([[fragments(lane, tile) for tile in range(0, PANEL, core.row.size)] for lane in range(loading_lanes(core))])
  if itemsize == 1:
    order = order.reshape(len(order), -1, 4)[..., INT8_ORDER]
  return order.reshape(len(order), -1, 4 * VECTOR // itemsize).transpose(1, 0, 2).ravel()
