"""Quantizes and pads weights in NumPy: FP16, BF16, integer levels and ggml's block formats. Does not import tinygrad."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ace_tiny.errors import BadInput, Setting
from ace_tiny.kernels import k_quants
from ace_tiny.kernels.precision import INT8_PRECISIONS, Precision

Array = NDArray[Any]
Storage = Literal["f32", "f16", "bf16", "int16", "int8"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_INFINITY_BITS = 0x7C00
SLICE_VALUES = 1 << 17  # A slice of this many stays in cache through the several passes that it takes.
K_SLICE_VALUES = 1 << 18  # K-quants take many short steps, between which the threads would wait for the GIL.
ROUNDING_THREADS = 2  # More would wait for the GIL.


class BlockFormat(NamedTuple):
  """One of ggml's block quantization formats."""

  ggml_type: int
  values: int  # in a block, which lies within one row
  size: int  # of a block, in bytes
  error: float  # the relative RMSE that rounding leaves in normally distributed weights: a step over the root of 12


FORMATS = {
  "Q8_0": BlockFormat(8, 32, 34, 0.006),
  "Q4_K": BlockFormat(12, 256, 144, 0.08),
  "Q5_K": BlockFormat(13, 256, 176, 0.04),
  "Q6_K": BlockFormat(14, 256, 210, 0.02),
}


@dataclass(frozen=True)
class Blocks:
  """A matrix in a ggml block format. It stays in these bytes on the device, and is dequantized as a matmul reads it."""

  kind: str  # one of FORMATS
  data: Array  # bytes, [rows, those of a row]

  @staticmethod
  def of(weight: Array, kind: str = "Q8_0") -> "Blocks":
    """Quantize. Q8_0 is bit for bit as ggml does it."""
    rows = weight.reshape(-1, weight.shape[-1])
    if kind == "Q8_0":
      import gguf  # It takes a fifth of a second to import.

      return Blocks(kind, gguf.quantize(rows, gguf.GGMLQuantizationType.Q8_0))

    blocks = rows.reshape(-1, FORMATS[kind].values)
    slices = np.array_split(blocks, ceil_div(blocks.size, K_SLICE_VALUES))
    with ThreadPoolExecutor(ROUNDING_THREADS) as threads:
      parts = list(threads.map(lambda part: k_quants.quantize(part.astype(np.float32), kind), slices))
    return Blocks(kind, np.concatenate(parts).reshape(len(rows), -1))

  @property
  def shape(self) -> tuple[int, int]:
    return len(self.data), self.data.shape[1] // FORMATS[self.kind].size * FORMATS[self.kind].values

  def __getitem__(self, rows: slice | Array) -> "Blocks":
    return Blocks(self.kind, self.data[rows])

  def widened(self) -> Array:
    """Dequantize to FP32."""
    import gguf

    return np.asarray(gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.kind]))


def round_weights(weight: Array, precision: Precision) -> tuple[Array, Storage, Array | None]:
  """Round to a precision: the array to keep (BF16 as its bits), its type, and for INT8 each row's scale. FP32 never rounds."""
  if precision in INT8_PRECISIONS:
    levels, scales = integer_levels(weight, weight[0].size)
    return levels, "int8", scales.ravel()
  if precision == "fp16":
    return _to_fp16(weight), "f16", None
  if precision == "bf16" or weight.dtype == BFLOAT16:
    return weight.astype(BFLOAT16, copy=False).view(np.uint16), "bf16", None
  return (weight, "f16", None) if weight.dtype == np.float16 else (weight.astype(np.float32, copy=False), "f32", None)


def _to_fp16(weight: Array) -> Array:
  with np.errstate(over="ignore", invalid="ignore"):
    if weight.dtype == BFLOAT16:  # Looking up each bit pattern is several times quicker than converting it.
      halves = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).astype(np.float16)[weight.view(np.uint16)]
    else:
      halves = weight.astype(np.float16)
  if (halves.view(np.uint16) & 0x7FFF).max() >= HALF_INFINITY_BITS:
    raise BadInput("This model has weights too large for FP16. Use ", Setting("precision", "bf16"), " or fp32.")
  return np.asarray(halves)


def peaks(blocks: Array) -> Array:
  """The largest magnitude along the last axis. Magnitudes order as their bits do, and integers compare several times quicker."""
  return np.asarray((blocks.view(np.int32) & 0x7FFFFFFF).max(-1).view(np.float32))


def int8_units(blocks: Array) -> Array:
  return np.asarray(np.maximum(peaks(blocks), np.float32(1e-30)) / np.float32(127))


def integer_levels(
  weight: Array, block: int, factors: Array | None = None, units: Callable[[Array], Array] = int8_units, dtype: type = np.int8
) -> tuple[Array, Array]:
  """Symmetric levels of weight * factors, and as [rows, blocks] what one level is worth in each block of each row."""
  levels: Array = np.empty(weight.shape, dtype)
  scales = np.empty((len(weight), weight[0].size // block), np.float32)
  step = max(1, SLICE_VALUES // weight[0].size)

  def round_rows(rows: slice) -> None:
    values = weight[rows].astype(np.float32, order="C")
    if factors is not None:
      values *= factors
    blocks = values.reshape(len(values), -1, block)
    scales[rows] = np.maximum(units(blocks), np.float32(1e-35))
    blocks /= scales[rows, :, None]
    levels[rows] = np.rint(values, out=values)

  with ThreadPoolExecutor(ROUNDING_THREADS) as threads:
    list(threads.map(round_rows, (slice(start, start + step) for start in range(0, len(weight), step))))
  return levels, scales


def ceil_div(a: int, b: int) -> int:
  return -(-a // b)


def padded(array: Array, axis: int, size: int) -> Array:
  """Zero-pad the end of one axis to `size`."""
  widths = [(0, size - array.shape[axis] if i == axis else 0) for i in range(array.ndim)]
  return array if array.shape[axis] == size else np.pad(array, widths)
