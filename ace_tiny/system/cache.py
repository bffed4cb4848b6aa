"""Cache entries named by their content's recipe, of which only the most recently used are kept.

Cached results that can be made again. Each is stored with a checksum, so one that is cut or garbled counts as absent.
"""

import contextlib
import functools
import hashlib
import logging
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from ace_tiny.system.files import cache_folder, replacing

log = logging.getLogger(__name__)


def read_entry(path: Path) -> bytes | None:
  try:
    return zlib.decompress(path.read_bytes())
  except (OSError, zlib.error):
    return None


def write_entry(path: Path, data: bytes) -> None:
  """A full disk costs only the time to make the entry again."""
  try:
    with replacing(path) as scratch:
      scratch.write_bytes(zlib.compress(data, 1))
  except OSError as error:
    _warn_unwritten(path.parent, error.strerror)


def cached(path: Path, compute: Callable[[], bytes]) -> bytes:
  if (data := read_entry(path)) is None:
    write_entry(path, data := compute())
  return data


@functools.cache
def _warn_unwritten(folder: Path, cause: str) -> None:
  log.warning("Cannot write to the cache in %s: %s. Make room, or set ACE_TINY_CACHE to another folder.", folder, cause)


class FileCache:
  def __init__(self, name: str, most_files: int):
    self._folder, self._most_files = cache_folder(name), most_files

  def find(self, recipe: object) -> bytes | None:
    """An entry that is cut or garbled counts as absent."""
    if (content := read_entry(path := self._path(recipe))) is not None:
      with contextlib.suppress(OSError):
        path.touch()
    return content

  def keep(self, recipe: object, content: bytes) -> None:
    write_entry(self._path(recipe), content)
    with contextlib.suppress(OSError):  # Another process may be clearing them too.
      by_age = sorted(self._folder.glob("[!.]*"), key=lambda path: -path.stat().st_mtime)
      for path in by_age[self._most_files :]:
        path.unlink()

  def _path(self, recipe: object) -> Path:
    encoded = msgspec.msgpack.encode(recipe, enc_hook=lambda array: array.tobytes(), order="deterministic")
    return self._folder / hashlib.sha256(encoded).hexdigest()[:32]
