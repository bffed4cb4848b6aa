"""The precisions and kernel choices that a user may select. Imports nothing heavy, so that `--help` stays quick.

A new precision gets its name and its row here, its rounding in `quantization.round_weights`, and then its kernels.
"""

from typing import Literal, NamedTuple

Precision = Literal["auto", "fp32", "fp16", "bf16", "int16", "int8-storage", "int8"]
KernelChoice = Literal["auto", "tuned", "plain"]


class PrecisionInfo(NamedTuple):
  """What a precision costs in memory and in accuracy."""

  weight_bytes: int | None  # None keeps weights in the type of their file
  max_error: float  # the relative RMSE by which tuned kernels may differ from the plain ones


PRECISIONS = {
  "fp32": PrecisionInfo(None, 1e-4),
  "fp16": PrecisionInfo(2, 3e-3),
  "bf16": PrecisionInfo(2, 2e-2),
  "int16": PrecisionInfo(2, 3e-3),
  "int8-storage": PrecisionInfo(1, 3e-3),
  "int8": PrecisionInfo(1, 3e-2),
}
SMALLEST: Precision = "int8-storage"  # what `auto` falls back to, where memory is short
INT8_PRECISIONS = ("int8", "int8-storage")
INTEGER_PRECISIONS = ("int16", *INT8_PRECISIONS)
