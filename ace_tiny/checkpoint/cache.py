"""What downloading and seeding share: one writer at a time, room on the disk, and telling when a file is damaged."""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from device.cache import read_entry, write_entry
from device.errors import Failure

log = logging.getLogger(__name__)

CURE = "Free some space, or set ACE_TINY_CACHE to a folder on another disk."
CHECKED_BYTES = 1 << 24  # All of a config or a tokenizer, and the header of any weights. Hashing 6 GB would delay each start.


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
  """Be the only process that writes `folder`. A disk fault inside the block becomes a one-line failure."""
  lock = filelock.FileLock(folder.with_name(f"{folder.name}.lock"))
  try:
    with contextlib.ExitStack() as held:
      try:
        held.enter_context(lock.acquire(blocking=False))
      except filelock.Timeout:
        log.info("waiting for another process to finish writing %s", folder)
        held.enter_context(lock)
      yield
  except OSError as error:
    raise Failure(f"Cannot write {folder}: {error.strerror}. {CURE}") from error


def mark_intact(path: Path) -> None:
  write_entry(_mark(path), _digest(path))


def is_intact(path: Path) -> bool:
  """Whether the file is there, and still has the size and the beginning that it had when it was marked."""
  return path.exists() and read_entry(_mark(path)) in (None, _digest(path))


def _mark(path: Path) -> Path:
  return path.with_name(f".{path.name}.digest")


def _digest(path: Path) -> bytes:
  with path.open("rb") as file:
    return hashlib.sha256(b"%d %b" % (path.stat().st_size, file.read(CHECKED_BYTES))).digest()


def require_space(folder: Path, needed_bytes: int) -> None:
  if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes:
    raise Failure(f"The weights need {needed_bytes / 1e9:.1f} GB in {folder}, which has {free_bytes / 1e9:.1f} GB free. {CURE}")
