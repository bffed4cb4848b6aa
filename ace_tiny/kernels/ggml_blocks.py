"""Weights in ggml's block formats. They stay in those bytes on the device, and are widened as a matmul reads them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ace_tiny.kernels.rounding import Array


class BlockFormat(NamedTuple):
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
  kind: str  # one of FORMATS
  data: Array  # bytes, [rows, those of a row]

  @staticmethod
  def of(weight: Array) -> "Blocks":
    """Rounded to Q8_0, bit for bit as ggml does it."""
    import gguf  # It takes a fifth of a second to import.

    return Blocks("Q8_0", gguf.quantize(weight.reshape(-1, weight.shape[-1]), gguf.GGMLQuantizationType.Q8_0))

  @property
  def shape(self) -> tuple[int, int]:
    return len(self.data), self.data.shape[1] // FORMATS[self.kind].size * FORMATS[self.kind].values

  def __getitem__(self, rows: slice | Array) -> "Blocks":
    return Blocks(self.kind, self.data[rows])

  def widened(self) -> Array:
    import gguf

    return np.asarray(gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.kind]))
