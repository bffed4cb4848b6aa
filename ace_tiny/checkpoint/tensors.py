"""One network's weights, checked against the expected names and shapes, and read one tensor at a time."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ace_tiny.checkpoint.store import FLOAT_TYPES, WeightStore
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.errors import BadInput
from ace_tiny.kernels.ggml_blocks import FORMATS, Blocks
from ace_tiny.units import Floats

SCALE = "_scale"  # An INT8 matrix has a tensor of this suffix beside it: what one level is worth in each row.
WRAPPER = "model."  # Some planners have it before every name.


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
  try:
    with _mapped(path) as file:
      yield file
  except (OSError, SafetensorError) as error:
    raise BadInput(f"Cannot read {path} as safetensors: {error}. Copy or download it again.") from error


def _mapped(path: Path) -> Any:
  try:
    return safe_open(path, "numpy")
  except MemoryError as error:
    raise BadInput(f"{path} is too large to map into memory. Check that it is the right file, or raise `ulimit -v`.") from error


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
  """Without leading ones, which ggml's quantizer drops."""
  return tuple(dropwhile(lambda size: size == 1, shape))


class TensorFiles:
  """Opening reads only the headers, and refuses files that do not hold exactly the expected tensors."""

  def __init__(self, store: WeightStore, expected: Shapes):
    self.store, self.name, self.shapes, self.files = store, store.name, expected, store.files()
    self.folder = self.files[0].parent
    self._entries = {name.removeprefix(WRAPPER): entry for name, entry in store.entries().items()}
    scales = {name + SCALE: shape[:1] for name, shape in expected.items() if len(shape) == 2 and name + SCALE in self._entries}
    self.is_int8, expected, faults = bool(scales), expected | scales, []
    self.block_formats = {FORMATS[entry.dtype] for entry in self._entries.values() if entry.dtype in FORMATS}
    self.has_blocks = bool(self.block_formats)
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
        f"The weights in {store.path} do not match its config: {'; '.join(faults[:3])}{more}. "
        "Take both from the same published checkpoint."
      )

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

  def read(self, name: str) -> NDArray[Any]:
    """The tensor in its stored type, or in FP32 if that is blocks or INT8. Rounding INT8 again gives back the same levels."""
    if blocks := self.blocks(name):
      return blocks.widened().reshape(self.shapes[name])
    if scales := self._entries.get(name + SCALE):
      widened: NDArray[Any] = self._entries[name].mapped() * scales.mapped().astype(np.float32)[:, None]
      return widened
    return self._entries[name].mapped()

  def rows(self, name: str, ids: Sequence[int]) -> Floats:
    """Of an embedding table, without widening the rest of it."""
    blocks = self.blocks(name)
    return blocks[np.array(ids)].widened() if blocks else self.read(name)[list(ids)].astype(np.float32)
