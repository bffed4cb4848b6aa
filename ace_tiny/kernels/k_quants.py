"""Quantizes to ggml's Q4_K, Q5_K and Q6_K, in NumPy.

A block of 256 weights is groups of 32 or 16. Each group has a step, and in Q4_K and Q5_K an offset, which are small integers
times an FP16 unit of the block. The search is for the least squared error of what is stored, so it ends among those integers.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import Floats

Bytes = NDArray[np.uint8]

BLOCK_VALUES = 256
MAX_MULTIPLE = 63  # of a unit, in Q4_K and Q5_K
TINY = np.float32(1e-30)
SMALLEST_UNIT = np.finfo(np.float16).smallest_subnormal
# The grids to start from: how many steps the least and the greatest weight lie beyond the first and the last level.
OVERHANGS = tuple(product((-0.6, -0.25, 0.1, 0.45), repeat=2))
PEAK_LEVELS = (*np.linspace(32.6, 28.4, 15).tolist(), -31.3, -31, -30.7)  # where Q6_K tries to put a group's largest weight

# V values of a group, G groups of a block, B blocks. Blocks are last, so that every sum runs along whole rows.


def quantize(blocks_BV: Floats, kind: str) -> Bytes:
  """The bytes of each block of 256 weights."""
  return _q6_k(blocks_BV) if kind == "Q6_K" else _q4_or_q5_k(blocks_BV, bits=int(kind[1]))


def _q4_or_q5_k(blocks_BV: Floats, bits: int) -> Bytes:
  """A weight is step * level - offset."""
  x_VGB, top = _grouped(blocks_BV, 32), 2**bits - 1
  low_GB = np.minimum(x_VGB.min(axis=0), 0)
  range_GB = x_VGB.max(axis=0) - low_GB
  sum_GB = x_VGB.sum(axis=0)

  def fitted(below: float, above: float) -> tuple[Floats, ...]:
    """The line through the weights by least squares, at the levels that they take on this grid."""
    step_GB = range_GB / np.float32(top + below + above)
    levels_VGB = _levels(x_VGB - (low_GB + below * step_GB), step_GB, 0, top)
    total, squares, products = levels_VGB.sum(axis=0), _dot(levels_VGB, levels_VGB), _dot(levels_VGB, x_VGB)
    spread = np.maximum(32 * squares - total * total, 1)
    offset_GB = np.maximum((total * products - squares * sum_GB) / spread, 0)
    offset_GB = np.where(range_GB > 0, offset_GB, -low_GB)
    step_GB = (products + offset_GB * total) / np.maximum(squares, 1)
    return offset_GB * (32 * offset_GB + 2 * sum_GB) - step_GB * step_GB * squares, step_GB, offset_GB, total / 32

  step_GB, offset_GB, mean_level_GB = _least(fitted(*overhang) for overhang in OVERHANGS)
  step_unit_B, offset_unit_B = (_unit(each.max(axis=0) / MAX_MULTIPLE) for each in (step_GB, offset_GB))

  def stored(step_up: int, offset_up: int) -> tuple[Floats, ...]:
    """Rounding the step moves the levels, and the offset takes up their mean move."""
    steps_GB = np.clip(np.floor(step_GB / step_unit_B) + step_up, 0, MAX_MULTIPLE)
    wanted_GB = offset_GB + (steps_GB * step_unit_B - step_GB) * mean_level_GB
    offsets_GB = np.clip(np.floor(wanted_GB / offset_unit_B) + offset_up, 0, MAX_MULTIPLE)
    return _error(x_VGB + offsets_GB * offset_unit_B, steps_GB * step_unit_B, 0, top), steps_GB, offsets_GB

  steps_GB, offsets_GB = _least(stored(*up) for up in product((0, 1), repeat=2))
  levels_GVB = _levels(x_VGB + offsets_GB * offset_unit_B, steps_GB * step_unit_B, 0, top).astype(np.uint8).swapaxes(0, 1)

  (steps, last_steps), (offsets, last_offsets) = (np.split(each.astype(np.uint8), 2) for each in (steps_GB, offsets_GB))
  multiples = steps | last_steps >> 4 << 6, offsets | last_offsets >> 4 << 6, last_steps & 15 | last_offsets << 4
  fifth_bits = [_packed(levels_GVB[None] >> 4, 1)] if bits == 5 else []
  nibbles = _packed(levels_GVB.reshape(4, 2, 32, -1) & 15, 4)
  return _joined(_half_bytes(step_unit_B), _half_bytes(offset_unit_B), *multiples, *fifth_bits, nibbles)


def _q6_k(blocks_BV: Floats) -> Bytes:
  """A weight is step * level, for levels from -32 to 31. A step's sign chooses the side that has the one more."""
  x_VGB = _grouped(blocks_BV, 16)
  peak_GB = _largest(x_VGB)
  largest_B = _largest(peak_GB)
  unit_B = np.copysign(_unit(np.divide(np.abs(largest_B), 128 * 31, dtype=np.float32)), largest_B)

  def stored(level: float) -> tuple[Floats, ...]:
    steps_GB = np.clip(np.rint(peak_GB / (-level * unit_B)), -128, 127)
    return _error(x_VGB, steps_GB * unit_B, -32, 31), steps_GB

  [steps_GB] = _least(map(stored, PEAK_LEVELS))
  levels = (_levels(x_VGB, steps_GB * unit_B, -32, 31) + 32).astype(np.uint8).swapaxes(0, 1)
  nibbles, high_bits = _packed(levels.reshape(2, 2, 64, -1) & 15, 4), _packed(levels.reshape(2, 4, 32, -1) >> 4, 2)
  return _joined(nibbles, high_bits, steps_GB.astype(np.int8).view(np.uint8), _half_bytes(unit_B))


# Searching


def _grouped(blocks_BV: Floats, values: int) -> Floats:
  return np.ascontiguousarray(blocks_BV.reshape(len(blocks_BV), -1, values).T, np.float32)


def _largest(x: Floats) -> Floats:
  """The value of the largest magnitude along the first axis."""
  low, high = x.min(axis=0), x.max(axis=0)
  return np.asarray(np.where(-low > high, low, high))


def _unit(wanted: Floats) -> Floats:
  """The next FP16 up, so that the largest multiple reaches."""
  half = wanted.astype(np.float16)
  half = np.where(half < wanted, np.nextafter(half, np.float16(np.inf)), half)
  return np.asarray(np.maximum(half, SMALLEST_UNIT), np.float32)


def _levels(x_VGB: Floats, step_GB: Floats, low: int, high: int) -> Floats:
  levels_VGB: Floats = x_VGB * np.divide(1, step_GB, out=np.zeros_like(step_GB), where=np.abs(step_GB) > TINY)
  return np.rint(levels_VGB, out=levels_VGB).clip(low, high, out=levels_VGB)


def _error(x_VGB: Floats, step_GB: Floats, low: int, high: int) -> Floats:
  misses_VGB = _levels(x_VGB, step_GB, low, high)
  misses_VGB *= step_GB
  misses_VGB -= x_VGB
  return _dot(misses_VGB, misses_VGB)


def _dot(a_VGB: Floats, b_VGB: Floats) -> Floats:
  return np.asarray(np.einsum("vgb,vgb->gb", a_VGB, b_VGB))


def _least(candidates: Iterable[tuple[Floats, ...]]) -> list[Floats]:
  """Each candidate is an error and then some values. For each group, the values of the one with the least error."""
  errors, *values = map(np.stack, zip(*candidates, strict=True))
  best = errors.argmin(axis=0)[None]
  return [np.take_along_axis(each, best, axis=0)[0] for each in values]


# Packing


def _packed(fields: NDArray[Any], bits: int) -> Bytes:
  """Bytes [runs * length, B] from fields [runs, fields of a byte, length, B], the first in the lowest bits."""
  shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None, None]
  return np.asarray(np.bitwise_or.reduce(fields << shifts, axis=1).reshape(-1, fields.shape[-1]))


def _half_bytes(unit_B: Floats) -> Bytes:
  return unit_B.astype("<f2").view(np.uint8).reshape(-1, 2).T


def _joined(*parts: NDArray[Any]) -> Bytes:
  return np.concatenate(parts).T
