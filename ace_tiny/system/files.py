"""Where cached files live, and how a file comes to exist: whole or not at all, and never at the cost of an earlier one."""

import contextlib
import filecmp
import functools
import itertools
import logging
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from ace_tiny.errors import BadInput, Failure

log = logging.getLogger(__name__)


def weights_folder(name: str) -> Path:
  """A folder of the user's cache, made on first use. It may be read-only, as in an image that was filled beforehand."""
  folder = Path(os.environ.get("ACE_TINY_CACHE") or platformdirs.user_cache_path("ace-tiny")).expanduser() / name
  try:
    folder.mkdir(parents=True, exist_ok=True)
  except OSError as error:
    raise Failure(f"Cannot make the cache folder {folder}: {error.strerror}. Set ACE_TINY_CACHE to a writable folder.") from error
  return folder


def cache_folder(name: str) -> Path:
  """A writable folder, for small files that can be made again. It is a temporary one if the user's cache is read-only."""
  with contextlib.suppress(Failure):
    if os.access(folder := weights_folder(name), os.W_OK):
      return folder
  (folder := _spare_cache(private_folder(Path(tempfile.gettempdir()), "TMPDIR")) / name).mkdir(parents=True, exist_ok=True)
  return folder


@functools.cache
def _spare_cache(private: Path) -> Path:
  log.warning("The cache cannot be written, so %s stands in for it. Set ACE_TINY_CACHE to a writable folder.", private / "cache")
  return private / "cache"


def private_folder(parent: Path, setting: str) -> Path:
  """This user's own folder in one that others may share, which the environment variable `setting` names."""
  folder = parent / f"ace-tiny-{os.getuid()}"
  try:
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
  except OSError as error:
    raise Failure(f"Cannot make the folder {folder}: {error.strerror}. Set {setting} to a writable folder.") from error
  if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
    raise Failure(f"Others can open {folder}, which must be yours alone. Remove it, or set {setting} to a private folder.")
  return folder


def require_writable(path: Path) -> None:
  """Refuse an output before the long work that would fill it."""
  try:
    if path.exists() and not path.is_file():
      raise BadInput(f"Cannot write {path}: it is {'a folder' if path.is_dir() else 'a pipe or a device'}. Name a file.")
    if not path.parent.is_dir():
      raise BadInput(f"Cannot write {path}: there is no folder {path.parent}. Make it, or name another place.")
    _try_making(path.parent, path.name)
  except OSError as error:
    raise BadInput(f"Cannot write {path}: {error.strerror}. Name another place.") from error


def require_folder(folder: Path) -> None:
  """The same for a folder of outputs. It need not be there yet, and is not made."""
  try:
    there = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    _try_making(there, "" if there == folder else max(folder.absolute().relative_to(there).parts, key=len))
  except OSError as error:
    raise BadInput(f"Cannot write in the folder {folder}: {error.strerror}. Name another place.") from error


def _try_making(folder: Path, name: str) -> None:
  """A name as long as `replacing` uses. Permissions alone miss an overlong name, and mean nothing to root."""
  tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=name).close()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
  """Yield a scratch path with the same extension, which takes the place of `path` only if the block succeeds."""
  scratch = path.with_name(f".{os.getpid()}.{path.name}")
  try:
    yield scratch
    scratch.replace(path)
  finally:
    scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
  """`replacing`, for an output that the user named. An earlier file is moved aside, unless it holds the same bytes."""
  try:
    with replacing(path) as scratch:
      yield scratch
      filecmp.clear_cache()  # It goes by size and time, which two quick writes can share.
      if not (path.is_file() and os.access(path, os.R_OK) and filecmp.cmp(scratch, path, shallow=False)):
        move_aside(path)
  except OSError as error:
    raise Failure(f"Cannot write {path}: {error.strerror}. Make room, or name another place.") from error


def sidecar_path(path: Path) -> Path:
  """`song.flac.json`, because `song.json` may well be the input."""
  return path.with_name(f"{path.name}.json")


def is_moved_aside(path: Path) -> bool:
  return bool(re.search(r"\.old-\d+$", path.stem))


def move_aside(path: Path) -> None:
  """Rename `song.flac` to the first free one of `song.old-1.flac`, `song.old-2.flac` and so on. Its sidecar goes with it."""
  if not (path.is_file() and path.stat().st_size):  # An empty file is what `mktemp` leaves for a program to fill.
    return
  names = (path.with_stem(f"{path.stem}.old-{number}") for number in itertools.count(1))
  aside = next(name for name in names if not os.path.lexists(name) and not os.path.lexists(sidecar_path(name)))
  path.rename(aside)
  log.info("Moved the earlier %s to %s.", path, aside)
  if os.path.lexists(sidecar_path(path)):
    sidecar_path(path).rename(sidecar_path(aside))
