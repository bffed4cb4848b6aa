"""Reads a network in the hub's layout: a folder with a config and safetensors, whole or sharded."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from ace_tiny.checkpoint.config import read_config
from ace_tiny.checkpoint.published import SILENCE_FILE
from ace_tiny.checkpoint.tensors import TensorEntry
from ace_tiny.checkpoint.vocabulary import Vocabulary, read_vocabulary
from ace_tiny.errors import BadInput
from ace_tiny.units import LATENT_CHANNELS, Floats

INT8_FORMAT = {"format": "ace-tiny int8", "version": "1"}
STEMS = ("model", "diffusion_pytorch_model")
MAX_SILENCE_BYTES = 64 << 20


class ShardIndex(msgspec.Struct):
  """A `*.safetensors.index.json`: the shard that holds each tensor."""

  weight_map: dict[str, str]


class SafetensorsFolder:
  """The `WeightStore` of a folder."""

  def __init__(self, path: Path, config_name: str = "config.json"):
    self.path = path
    self.name = path.name
    self.config_path = path / config_name
    try:
      self.config_json = self.config_path.read_bytes()
    except OSError as error:
      raise BadInput(f"Cannot read {self.config_path}: {error.strerror}. Copy or download the checkpoint again.") from error

  def files(self) -> list[Path]:
    for stem in STEMS:
      if (whole := self.path / f"{stem}.safetensors").exists():
        return [whole]
      if (index := self.path / f"{stem}.safetensors.index.json").exists():
        return [self.path / Path(name).name for name in sorted(set(read_config(index, ShardIndex).weight_map.values()))]
    raise BadInput(f"{self.path} holds no model.safetensors, whole or sharded. Copy or download the checkpoint again.")

  def entries(self) -> dict[str, TensorEntry]:
    found: dict[str, TensorEntry] = {}
    for entries in map(_entries, self.files()):
      if twice := sorted(found.keys() & entries.keys()):
        raise BadInput(f"In {self.path}, {twice[0]} is in two shards. Take all of them from the same published checkpoint.")
      found |= entries
    return found

  def silence(self) -> Floats:
    """[frames, 64]. The file is a zip around raw floats of shape [1, 64, frames], so its pickle is never opened."""
    path = self.path / SILENCE_FILE
    try:
      with zipfile.ZipFile(path) as archive:
        [entry] = [entry for entry in archive.infolist() if entry.filename.endswith("/data/0")]
        if not 0 < entry.file_size <= MAX_SILENCE_BYTES:
          raise ValueError(f"it holds {entry.file_size:,} bytes")
        return np.frombuffer(archive.read(entry), "<f4").reshape(LATENT_CHANNELS, -1).T.copy()
    except (OSError, ValueError, zipfile.BadZipFile) as error:
      raise BadInput(f"Cannot read the silence latent {path}: {error}. Copy or download it again.") from error

  def vocabulary(self) -> Vocabulary:
    return read_vocabulary(self.path / "tokenizer.json")


def _entries(path: Path) -> dict[str, TensorEntry]:
  """The library checks the file. Its reads copy, which doubles the time to load, so the offsets are taken from the header."""
  with open_tensors(path) as checked, path.open("rb") as file:
    metadata = checked.metadata() or {}
    if metadata.get("format") == INT8_FORMAT["format"] and metadata.get("version") != INT8_FORMAT["version"]:
      raise BadInput(
        f"{path} is version {metadata.get('version')} of the INT8 format, which is newer than this. Upgrade ace-tiny."
      )
    header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
    return {
      name: TensorEntry(path, file.tell() + header[name]["data_offsets"][0], tuple(header[name]["shape"]), header[name]["dtype"])
      for name in checked.offset_keys()
    }


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
  """Open a safetensors file. A fault in it, also within the block, becomes BadInput."""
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
