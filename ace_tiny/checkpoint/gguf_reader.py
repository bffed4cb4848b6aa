"""Reads a network from acestep.cpp's GGUF file, which also holds its config, and its tokenizer or silence latent.

The header is parsed here because the gguf package's reader makes arrays of each of Qwen's 300,000 strings, which takes seconds.
"""

import contextlib
import math
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ace_tiny.checkpoint.published import PLANNER, split_name
from ace_tiny.checkpoint.tensors import FLOAT_TYPES, TensorEntry
from ace_tiny.checkpoint.vocabulary import Vocabulary
from ace_tiny.errors import BadInput
from ace_tiny.kernels.quantization import FORMATS
from ace_tiny.units import LATENT_CHANNELS, Floats

ARCHITECTURE = "general.architecture"
CONFIG = "acestep.config_json"
SILENCE = "silence_latent"
TOKENS, MERGES = "tokenizer.ggml.tokens", "tokenizer.ggml.merges"
TYPE_NAMES = {0: "F32", 1: "F16", 30: "BF16"} | {blocks.ggml_type: name for name, blocks in FORMATS.items()}
STRING, ARRAY = 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
MAX_COUNT = 1 << 20  # of keys, tensors or the items of a list
MAX_HEADER_BYTES = 64 << 20


class _Header:
  """Parses a GGUF header in order, within limits, so that a damaged file cannot exhaust memory."""

  def __init__(self, data: mmap.mmap):
    self._data = data
    self.offset = 0
    if self._take(4) != b"GGUF" or self.number("I") not in (2, 3):
      raise ValueError("it does not begin as GGUF version 2 or 3 does")
    self._tensors, self._keys = self._count(), self._count()

  def _take(self, size: int) -> bytes:
    start, self.offset = self.offset, self.offset + size
    if self.offset > min(len(self._data), MAX_HEADER_BYTES):
      raise ValueError("its header is cut off")
    return self._data[start : self.offset]

  def number(self, code: str) -> Any:
    return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

  def _count(self) -> range:
    if (count := self.number("Q")) > MAX_COUNT:
      raise ValueError(f"it claims a list of {count:,}")
    return range(count)

  def _string(self) -> str:
    return self._take(int.from_bytes(self._take(8), "little")).decode()

  def _value(self, kind: int) -> Any:
    if kind == STRING:
      return self._string()
    if kind not in NUMBERS:
      raise ValueError(f"it has a value of type {kind}")
    return self.number(NUMBERS[kind])

  def metadata(self) -> Iterator[tuple[str, Any]]:
    for _ in self._keys:
      key = self._string()
      kind = self.number("I")
      item = self.number("I") if kind == ARRAY else kind
      yield key, [self._value(item) for _ in self._count()] if kind == ARRAY else self._value(kind)

  def tensors(self) -> Iterator[tuple[str, tuple[int, ...], int, int]]:
    """Each name, shape, type and offset. They follow the metadata."""
    for _ in self._tensors:
      name = self._string()
      sizes = [self.number("Q") for _ in range(self.number("I"))]
      yield name, tuple(reversed(sizes)) or (1,), self.number("I"), self.number("Q")


@contextlib.contextmanager
def _header(path: Path) -> Iterator[_Header]:
  try:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
      yield _Header(data)
  except (OSError, ValueError) as error:
    raise BadInput(f"Cannot read {path} as GGUF: {error}. Copy or download it again.") from error


def architecture(path: Path) -> object:
  """The architecture that a GGUF file declares. It is the first key, so this is quick."""
  with _header(path) as header:
    return next((value for key, value in header.metadata() if key == ARCHITECTURE), None)


class GgufFile:
  """The `WeightStore` of a GGUF file."""

  def __init__(self, path: Path):
    self.path = self.config_path = path
    self.name = split_name(path.name)[0]
    with _header(path) as header:
      self._metadata = dict(header.metadata())
      tensors = list(header.tensors())
      alignment = self._metadata.get("general.alignment", 32)
      if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("its alignment is no positive number")
      start = header.offset + -header.offset % alignment
      self._entries = {name: self._entry(name, shape, kind, start + offset) for name, shape, kind, offset in tensors}
    if not isinstance(config := self._metadata.get(CONFIG), str):
      raise BadInput(f"{path} has no {CONFIG}, so acestep.cpp did not write it. Use its files, or `ace-tiny quantize`.")
    self.config_json = config.encode()

  def _entry(self, name: str, shape: tuple[int, ...], kind: int, offset: int) -> TensorEntry:
    if kind not in TYPE_NAMES:
      raise BadInput(
        f"In {self.path}, {name} has ggml's type {kind}, which ace-tiny does not read. Use BF16, Q8_0, Q6_K, Q5_K_M or Q4_K_M."
      )
    entry = TensorEntry(self.path, offset, shape, TYPE_NAMES[kind])
    if entry.dtype in FORMATS and shape[-1] % FORMATS[entry.dtype].values:
      raise ValueError(f"the rows of {name} are not whole blocks")
    dtype, stored = entry.layout()
    if offset + dtype.itemsize * math.prod(stored) > self.path.stat().st_size:
      raise ValueError(f"it is cut off at {name}")
    return entry

  def files(self) -> list[Path]:
    return [self.path]

  def entries(self) -> dict[str, TensorEntry]:
    return {name: entry for name, entry in self._entries.items() if name != SILENCE}

  def silence(self) -> Floats:
    entry = self._entries.get(SILENCE)
    if not entry or entry.shape[1:] != (LATENT_CHANNELS,) or entry.dtype not in FLOAT_TYPES:
      raise BadInput(f"{self.path} has no silence latent. Convert it again, with silence_latent.pt beside the weights.")
    return entry.mapped().astype(np.float32)

  def vocabulary(self) -> Vocabulary:
    tokens, merges = self._metadata.get(TOKENS), self._metadata.get(MERGES)
    if not isinstance(tokens, list) or not isinstance(merges, list):
      raise BadInput(f"{self.path} has no tokenizer. Convert it again, with vocab.json and merges.txt beside the weights.")
    return Vocabulary.implied(tokens, merges, codes=self._metadata.get(ARCHITECTURE) == PLANNER.architecture)
