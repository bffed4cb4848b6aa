"""What every way to store one network must tell."""

from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from ace_tiny.checkpoint.vocabulary import Vocabulary
from ace_tiny.errors import Failure
from ace_tiny.kernels.ggml_blocks import FORMATS
from ace_tiny.units import Floats

FLOAT_TYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
TYPES = FLOAT_TYPES | {"I8": np.dtype(np.int8)}


class TensorEntry(msgspec.Struct, frozen=True):
  path: Path
  offset: int
  shape: tuple[int, ...]
  dtype: str  # one of TYPES or FORMATS, unless the file is to be refused

  def layout(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """How it lies in the file. Blocks are rows of bytes."""
    if blocks := FORMATS.get(self.dtype):
      return np.dtype(np.uint8), (*self.shape[:-1], self.shape[-1] // blocks.values * blocks.size)
    return TYPES[self.dtype], self.shape

  def mapped(self) -> NDArray[Any]:
    """Read-only. Its pages are read as they are used, and go when the array does."""
    dtype, shape = self.layout()
    try:
      return np.asarray(np.memmap(self.path, dtype, "r", self.offset, shape))
    except (OSError, ValueError) as error:
      raise Failure(f"{self.path} changed or went away while in use: {error}. Restore it and start again.") from error


class WeightStore(Protocol):
  path: Path
  name: str  # the checkpoint's, such as acestep-v15-turbo
  config_path: Path
  config_json: bytes

  def files(self) -> list[Path]: ...
  def entries(self) -> dict[str, TensorEntry]: ...
  def silence(self) -> Floats: ...
  def vocabulary(self) -> Vocabulary: ...
