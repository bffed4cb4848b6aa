"""Cached results that can be made again. Each is stored with a checksum, so one that is cut or garbled counts as absent."""

import functools
import logging
import zlib
from collections.abc import Callable
from pathlib import Path

from device.storage import replacing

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
