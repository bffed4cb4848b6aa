"""The cache's folders, and atomic writes that never cost the user an earlier file."""

import contextlib
import filecmp
import functools
import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import tenacity

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.private_files import private_folder

if sys.platform == "darwin":
  import fcntl

IN_USE_WAIT_S = 2.0  # A virus scanner or another reader keeps a file open for a moment.

log = logging.getLogger(__name__)


def weights_folder(name: str) -> Path:
  """A folder of the user's cache, made on first use. It may be read-only, as in an image that was filled beforehand."""
  folder = Path(os.environ.get("ACE_TINY_CACHE") or platformdirs.user_cache_path("ace-tiny", False)).expanduser() / name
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
  folder = _temporary_cache(private_folder(Path(tempfile.gettempdir()), "TMPDIR")) / name
  folder.mkdir(parents=True, exist_ok=True)
  return folder


@functools.cache
def _temporary_cache(private: Path) -> Path:
  log.warning("The cache cannot be written, so %s stands in for it. Set ACE_TINY_CACHE to a writable folder.", private / "cache")
  return private / "cache"


def require_writable(path: Path) -> None:
  """Refuse an output file that cannot be written, before the long work that would fill it."""
  try:
    if path.exists() and not path.is_file():
      raise BadInput(f"Cannot write {path}: it is {'a folder' if path.is_dir() else 'a pipe or a device'}. Name a file.")
    if not path.parent.is_dir():
      raise BadInput(f"Cannot write {path}: there is no folder {path.parent}. Make it, or name another place.")
    _try_creating(path.parent, path.name)
  except OSError as error:
    raise BadInput(f"Cannot write {path}: {error.strerror}. Name another place.") from error


def require_folder(folder: Path) -> None:
  """Refuse a folder of outputs that cannot be written in. It need not exist yet, and is not made."""
  try:
    existing = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    _try_creating(existing, "" if existing == folder else max(folder.absolute().relative_to(existing).parts, key=len))
  except OSError as error:
    raise BadInput(f"Cannot write in the folder {folder}: {error.strerror}. Name another place.") from error


def _try_creating(folder: Path, name: str) -> None:
  """Create and remove a file with a name as long as `replacing` uses.

  Permissions alone miss an overlong name, and mean nothing to root.
  """
  probe = folder / f".{os.urandom(4).hex()}{name}"  # On Windows `tempfile` takes a refusal for a clash, and tries for hours.
  probe.touch(exist_ok=False)
  probe.unlink()


def rename(source: Path, target: Path) -> None:
  """Rename a file over any other, or a folder. Windows refuses while either is open, so there it waits a moment."""
  if sys.platform == "win32":
    retrying = tenacity.Retrying(
      retry=tenacity.retry_if_exception_type(PermissionError),
      wait=tenacity.wait_exponential(0.005, max=0.2),
      stop=tenacity.stop_after_delay(IN_USE_WAIT_S),
      reraise=True,
    )
    retrying(source.replace, target)
  else:
    source.replace(target)


def sync_to_disk(path: Path) -> None:
  """Flush a file and its name to the disk. Windows flushes only what is open for writing, and no folder."""
  for part, mode in [(path, os.O_RDWR)] if sys.platform == "win32" else [(path, os.O_RDONLY), (path.parent, os.O_RDONLY)]:
    descriptor = os.open(part, mode)
    try:
      os.fsync(descriptor)
      if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        with contextlib.suppress(OSError):  # Not every file system has this.
          fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
      os.close(descriptor)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
  """As `os.pread`, which Windows lacks. There, no other thread may use the descriptor meanwhile."""
  if sys.platform == "win32":
    with _seeking(descriptor, offset):
      return os.read(descriptor, size)
  return os.pread(descriptor, size, offset)


def write_at(descriptor: int, data: bytes, offset: int) -> int:
  """As `os.pwrite`, with the limit of `read_at`."""
  if sys.platform == "win32":
    with _seeking(descriptor, offset):
      return os.write(descriptor, data)
  return os.pwrite(descriptor, data, offset)


@contextlib.contextmanager
def _seeking(descriptor: int, offset: int) -> Iterator[None]:
  position = os.lseek(descriptor, 0, os.SEEK_CUR)
  os.lseek(descriptor, offset, os.SEEK_SET)
  try:
    yield
  finally:
    os.lseek(descriptor, position, os.SEEK_SET)


def link(path: Path, target: Path) -> None:
  """Make `path` stand for a file or a folder. A symbolic link needs a privilege on Windows, so there it is another kind."""
  if sys.platform != "win32":
    path.symlink_to(target)
  elif target.is_dir():
    import _winapi

    _winapi.CreateJunction(str(target.resolve()), str(path))
  else:
    try:
      path.hardlink_to(target.resolve())
    except OSError:  # It is on another disk.
      shutil.copyfile(target, path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
  """Write atomically: yield a scratch path with the same extension, which replaces `path` only if the block succeeds."""
  scratch = path.with_name(f".{os.getpid()}.{path.name}")
  try:
    yield scratch
    rename(scratch, path)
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
        _make_way(path, scratch)
  except OSError as error:
    raise Failure(f"Cannot write {path}: {error.strerror}. Make room, or name another place.") from error


def _make_way(path: Path, scratch: Path) -> None:
  """On Windows a file that a player has open cannot be moved. The new one is then kept under another name."""
  try:
    move_aside(path)
  except PermissionError as error:
    rename(scratch, kept := _free_name(path, "new"))
    raise Failure(f"Cannot replace {path}: {error.strerror}. The new file is {kept}. Close what has the old one open.") from error


def _free_name(path: Path, label: str) -> Path:
  names = (path.with_stem(f"{path.stem}.{label}-{number}") for number in itertools.count(1))
  return next(name for name in names if not os.path.lexists(name) and not os.path.lexists(sidecar_path(name)))


def sidecar_path(path: Path) -> Path:
  """Where a track's request is saved: `song.flac.json`, because `song.json` may well be the input."""
  return path.with_name(f"{path.name}.json")


def is_moved_aside(path: Path) -> bool:
  """Whether `move_aside` gave the file its name."""
  return bool(re.search(r"\.old-\d+$", path.stem))


def move_aside(path: Path) -> None:
  """Rename `song.flac` to the first free one of `song.old-1.flac`, `song.old-2.flac` and so on. Its sidecar goes with it."""
  if not (path.is_file() and path.stat().st_size):  # An empty file is what `mktemp` leaves for a program to fill.
    return
  rename(path, aside := _free_name(path, "old"))
  log.info("Moved the earlier %s to %s.", path, aside)
  if os.path.lexists(sidecar_path(path)):
    rename(sidecar_path(path), sidecar_path(aside))
