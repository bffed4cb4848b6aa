"""Guards the cache of downloaded and seeded weights: one writer at a time, room on the disk, and detecting damaged files."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
from safetensors import SafetensorError, safe_open

from ace_tiny.errors import Failure
from ace_tiny.system.cache import read_entry, write_entry
from ace_tiny.system.files import weights_folder
from ace_tiny.system.locks import Lock

log = logging.getLogger(__name__)

DISK_ADVICE = "Free some space, or set ACE_TINY_CACHE to a folder on another disk."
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
    raise Failure(f"Cannot write {folder}: {error.strerror}. {DISK_ADVICE}") from error


def hold(user: object, folders: Iterable[Path]) -> None:
  """Keep `models remove` from these folders for as long as `user` lives, since it reads its weights only when it needs them."""
  for folder in set(folders):
    with contextlib.suppress(OSError, Failure):  # A cache that cannot be written cannot be removed from.
      if any(folder.is_relative_to(weights_folder(name)) for name in ("hub", "seeded")):
        weakref.finalize(user, Lock(folder, shared=True).close)


def partial_path(path: Path) -> Path:
  return path.with_name(f"{path.name}.partial")


def marked_files(folder: Path) -> list[Path]:
  """The files that were downloaded to this folder, or are on their way."""
  whole = [path.name.removeprefix(".").removesuffix(".digest") for path in folder.glob(".?*.digest")]
  return [folder / name for name in sorted({*whole, *(path.stem for path in folder.glob("?*.partial"))})]


def files_of(path: Path) -> list[Path]:
  """What there is of a downloaded file: itself, its partial download and its mark."""
  return [each for each in (path, partial_path(path), _digest_path(path)) if os.path.lexists(each)]


def mark_intact(path: Path) -> None:
  """Record the size and the beginning of a complete file, for `is_intact`."""
  write_entry(_digest_path(path), _digest(path))


def is_intact(path: Path) -> bool:
  """Whether the file is there, and still has the size and the beginning that it had when it was marked."""
  if not path.exists():
    return False
  digest = read_entry(_digest_path(path))
  return _is_well_formed(path) if digest is None else digest == _digest(path)


def is_complete(folder: Path) -> bool:
  """Whether a folder that was written in one piece has files, and none of them has been damaged or deleted since."""
  files = set[Path]()
  for each, _, names in os.walk(folder):
    files |= {*marked_files(Path(each)), *(Path(each, name) for name in names if not name.startswith("."))}
  return bool(files) and all(map(is_intact, files))


def _is_well_formed(path: Path) -> bool:
  """All that can be known of a file with no mark. Each of these formats shows when it is cut off."""
  try:
    match path.suffix:
      case ".safetensors":
        with contextlib.suppress(MemoryError):  # That is no damage, and loading it tells the cure.
          safe_open(path, "numpy")
      case ".json":
        json.loads(path.read_bytes())
      case ".pt":
        zipfile.ZipFile(path).close()
  except (SafetensorError, ValueError, zipfile.BadZipFile):
    return False
  return True


def _digest_path(path: Path) -> Path:
  return path.with_name(f".{path.name}.digest")


def _digest(path: Path) -> bytes:
  with path.open("rb") as file:
    return hashlib.sha256(b"%d %b" % (path.stat().st_size, file.read(CHECKED_BYTES))).digest()


def require_space(folder: Path, needed_bytes: int) -> None:
  if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes:
    raise Failure(
      f"The weights need {needed_bytes / 1e9:.1f} GB in {folder}, which has {free_bytes / 1e9:.1f} GB free. {DISK_ADVICE}"
    )
