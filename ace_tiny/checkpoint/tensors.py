"""Validates one network's tensors against the expected names and shapes, and reads them one at a time from any file format."""

import math
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from ace_tiny.checkpoint.published import MINIATURE_FOLDER, UNTRAINED_MARKER
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.checkpoint.vocabulary import Vocabulary
from ace_tiny.errors import BadInput, Failure
from ace_tiny.kernels.quantization import BFLOAT16, FORMATS, Array, Blocks
from ace_tiny.units import Floats

SCALE = "_scale"  # An INT8 matrix has a tensor of this suffix beside it: what one level is worth in each row.
WRAPPER = "model."  # Some planners have it before every name.

FLOAT_TYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": BFLOAT16}
TYPES = FLOAT_TYPES | {"I8": np.dtype(np.int8)}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class TensorEntry(msgspec.Struct, frozen=True):
  """Where one tensor lies in a file, and its shape and type."""

  path: Path
  offset: int
  shape: tuple[int, ...]
  dtype: str  # one of TYPES or FORMATS, unless the file is to be refused

  def layout(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The NumPy type and shape of its bytes in the file. Blocks are rows of bytes."""
    if blocks := FORMATS.get(self.dtype):
      return np.dtype(np.uint8), (*self.shape[:-1], self.shape[-1] // blocks.values * blocks.size)
    return TYPES[self.dtype], self.shape

  def mapped(self) -> Array:
    """Memory-map it, read-only. Its pages are read as they are used, and go when the array does."""
    dtype, shape = self.layout()
    try:
      return np.asarray(np.memmap(self.path, dtype, "r", self.offset, shape))
    except (OSError, ValueError) as error:
      raise Failure(f"{self.path} changed or went away while in use: {error}. Restore it and start again.") from error


class WeightStore(Protocol):
  """One network in one file format. This is all that a reader of a new format implements."""

  path: Path
  name: str  # the checkpoint's, such as acestep-v15-turbo
  config_path: Path
  config_json: bytes

  def files(self) -> list[Path]: ...
  def entries(self) -> dict[str, TensorEntry]: ...
  def silence(self) -> Floats: ...
  def vocabulary(self) -> Vocabulary: ...


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
  """Without leading ones, which ggml's quantizer drops."""
  return tuple(dropwhile(lambda size: size == 1, shape))


class TensorFiles:
  """One network's tensors. Opening reads only the headers, and refuses files that do not hold exactly the expected ones."""

  def __init__(self, store: WeightStore, expected: Shapes):
    self.store = store
    self.name = store.name
    self.shapes = expected
    self.files = store.files()
    self.folder = self.files[0].parent
    self._entries = {name.removeprefix(WRAPPER): entry for name, entry in store.entries().items()}
    scales: Shapes = {
      name + SCALE: shape[:1] for name, shape in expected.items() if len(shape) == 2 and name + SCALE in self._entries
    }
    self.is_int8 = bool(scales)
    self.block_formats = {FORMATS[entry.dtype] for entry in self._entries.values() if entry.dtype in FORMATS}
    self.has_blocks = bool(self.block_formats)
    self._validate(expected | scales, scales)

  def _validate(self, expected: Shapes, scales: Shapes) -> None:
    """Refuse any tensor that is unexpected, missing or malformed, and give the others their leading ones back."""
    faults = []
    for name, entry in self._entries.items():
      types = ["I8"] if name + SCALE in scales else [*FLOAT_TYPES, *FORMATS]
      if name not in expected:
        faults.append(f"{name} is unexpected")
      elif squeezed(entry.shape) != squeezed(expected[name]):
        faults.append(f"{name} has shape {list(entry.shape)}, not {list(expected[name])}")
      elif entry.dtype not in types:
        faults.append(f"{name} is {entry.dtype}, not one of {', '.join(types)}")
      else:
        self._entries[name] = msgspec.structs.replace(entry, shape=expected[name])
    faults += [f"{name} is missing" for name in expected if name not in self._entries]

    if faults:
      more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
      raise BadInput(
        f"The weights in {self.store.path} do not match its config: {'; '.join(faults[:3])}{more}. "
        "Take both from the same published checkpoint."
      )

  @property
  def is_seeded(self) -> bool:
    """Whether the weights are untrained."""
    return (self.folder / UNTRAINED_MARKER).exists() or self.folder.parent.samefile(MINIATURE_FOLDER)

  def exact_bytes(self, name: str) -> int:
    """The size of the tensor where it is not rounded: its blocks, or else what `read` gives."""
    dtype, shape = self._entries[name].layout()
    return math.prod(shape) * (4 if name + SCALE in self._entries else dtype.itemsize)

  def is_blocks(self, name: str) -> bool:
    return self._entries[name].dtype in FORMATS

  def blocks(self, name: str) -> Blocks | None:
    """The tensor as it is stored, if that is in blocks."""
    if not self.is_blocks(name):
      return None
    data = self._entries[name].mapped()
    return Blocks(self._entries[name].dtype, data.reshape(-1, data.shape[-1]))

  def read(self, name: str) -> Array:
    """The tensor in its stored type, or in FP32 if that is blocks or INT8. Rounding INT8 again gives back the same levels."""
    if blocks := self.blocks(name):
      return blocks.widened().reshape(self.shapes[name])
    if scales := self._entries.get(name + SCALE):
      return np.asarray(self._entries[name].mapped() * scales.mapped().astype(np.float32)[:, None])
    return self._entries[name].mapped()

  def rows(self, name: str, ids: Sequence[int]) -> Floats:
    """Some rows of an embedding table, without dequantizing the rest of it."""
    blocks = self.blocks(name)
    return blocks[np.array(ids)].widened() if blocks else self.read(name)[list(ids)].astype(np.float32)
