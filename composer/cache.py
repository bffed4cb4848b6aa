"""Cache entries named by their content's recipe, of which only the most recently used are kept."""

import contextlib
import hashlib
from pathlib import Path

import msgspec

from device.cache import read_entry, write_entry
from device.storage import cache_folder


class Shelf:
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
