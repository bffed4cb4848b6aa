"""Caches on disk the results that can be computed again.

Each entry is stored with a checksum, so one that is cut or garbled counts as absent.
"""

import contextlib
import functools
import hashlib
import logging
import os
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from ace_tiny.system.cache_limits import note_written
from ace_tiny.system.files import cache_folder, replacing

log = logging.getLogger(__name__)


def read_entry(path: Path) -> bytes | None:
  """The entry's content, or None if it is absent or damaged. Reading it counts as a use, which keeps it in a full cache."""
  with contextlib.suppress(OSError):
    os.utime(path)
  try:
    return zlib.decompress(path.read_bytes())
  except (OSError, zlib.error):
    return None


def write_entry(path: Path, data: bytes) -> None:
  """Store an entry. A failure is only a warning, since it costs no more than the time to compute the entry again."""
  try:
    with replacing(path) as scratch:
      size_bytes = scratch.write_bytes(zlib.compress(data, 1))
    note_written(path, size_bytes)
  except OSError as error:
    _warn_unwritten(path.parent, error.strerror)


def cached(path: Path, compute: Callable[[], bytes]) -> bytes:
  """The entry at `path`, which is computed and stored if it is not there."""
  if (data := read_entry(path)) is None:
    data = compute()
    write_entry(path, data)
  return data


@functools.cache
def _warn_unwritten(folder: Path, cause: str) -> None:
  log.warning("Cannot write to the cache in %s: %s. Make room, or set ACE_TINY_CACHE to another folder.", folder, cause)


class FileCache:
  """One of `cache_limits.CACHES`, by key. A key is anything that msgspec encodes, and may hold arrays."""

  def __init__(self, name: str):
    self._folder = cache_folder(name)

  def find(self, key: object) -> bytes | None:
    """The content stored under `key`, or None."""
    return read_entry(self._path(key))

  def keep(self, key: object, content: bytes) -> None:
    write_entry(self._path(key), content)

  def _path(self, key: object) -> Path:
    encoded = msgspec.msgpack.encode(key, enc_hook=lambda array: array.tobytes(), order="deterministic")
    return self._folder / hashlib.sha256(encoded).hexdigest()[:32]
