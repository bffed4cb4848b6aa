"""Lowered and compiled kernels on disk, a checked file for each.

tinygrad's own cache is one SQLite file. A cut in it stops every kernel, and garbled machine code in it would be run.
"""

import hashlib
import pickle
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from tinygrad import device, helpers

from device.cache import read_entry, write_entry

Value = TypeVar("Value")


def keep_kernels_in(folder: Path) -> None:
  release = version("tinygrad")

  def path(table: str, key: object) -> Path:
    return folder / hashlib.sha256(repr((release, table, key)).encode()).hexdigest()[:32]

  def get(table: str, key: object) -> Any:
    return (entry := read_entry(path(table, key))) and pickle.loads(entry)

  def put(table: str, key: object, value: Value) -> Value:
    write_entry(path(table, key), pickle.dumps(value))
    return value

  for module in (helpers, device):
    vars(module).update(diskcache_get=get, diskcache_put=put)
