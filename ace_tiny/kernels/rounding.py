"""The roundings that make weights smaller."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import Precision

Array = NDArray[Any]
Storage = Literal["f32", "f16", "bf16", "int8"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_INFINITY_BITS = 0x7C00
SLICE_VALUES = 1 << 16  # A slice of this many stays in cache through the several passes that it takes.


def stored(weight: Array, precision: Precision) -> tuple[Array, Storage, Array | None]:
  """The array to keep (BF16 as its bits), its kind, and for INT8 the scale of each row. FP32 never rounds."""
  if precision in ("int8", "int8-storage"):
    levels, scales = int8_levels(weight, weight[0].size)
    return levels, "int8", scales.ravel()
  if precision == "fp16":
    return _halves(weight), "f16", None
  if precision == "bf16" or weight.dtype == BFLOAT16:
    return weight.astype(BFLOAT16, copy=False).view(np.uint16), "bf16", None
  return (weight, "f16", None) if weight.dtype == np.float16 else (weight.astype(np.float32, copy=False), "f32", None)


def _halves(weight: Array) -> Array:
  with np.errstate(over="ignore", invalid="ignore"):
    if weight.dtype == BFLOAT16:  # Looking up each bit pattern is several times quicker than converting it.
      halves = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).astype(np.float16)[weight.view(np.uint16)]
    else:
      halves = weight.astype(np.float16)
  if (halves.view(np.uint16) & 0x7FFF).max() >= HALF_INFINITY_BITS:
    raise BadInput("This model has weights too large for FP16. Use --precision bf16 or fp32.")
  return np.asarray(halves)


def int8_levels(weight: Array, block: int, factors: Array | None = None) -> tuple[Array, Array]:
  """Symmetric levels of weight * factors, and as [rows, blocks] what one level is worth in each block of each row."""
  levels, scales = np.empty(weight.shape, np.int8), np.empty((len(weight), weight[0].size // block), np.float32)
  step = max(1, SLICE_VALUES // weight[0].size)
  for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
    values = weight[rows].astype(np.float32, order="C")
    if factors is not None:
      values *= factors
    blocks = values.reshape(len(values), -1, block)
    scales[rows] = np.maximum(np.abs(blocks).max(-1), np.float32(1e-30)) / np.float32(127)
    blocks /= scales[rows, :, None]
    levels[rows] = np.rint(values, out=values)
  return levels, scales
