"""The cache's folders, private temporary folders, and atomic writes that never cost the user an earlier file."""

import contextlib
import fcntl
import filecmp
import functools
import itertools
import logging
import os
import re
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from ace_tiny.errors import BadInput, Failure

JOBS_PREFIX = "ace-tiny-jobs-"
LOCK = "lock"
# A shell in the background, which removes the folder "$0" once its input closes. The kernel closes that when the server dies.
REMOVE_AT_END = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'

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
  folder = _temporary_cache(private_folder(Path(tempfile.gettempdir()), "TMPDIR")) / name
  folder.mkdir(parents=True, exist_ok=True)
  return folder


@functools.cache
def _temporary_cache(private: Path) -> Path:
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
  tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=name).close()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
  """Write atomically: yield a scratch path with the same extension, which replaces `path` only if the block succeeds."""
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
  """Where a track's request is saved: `song.flac.json`, because `song.json` may well be the input."""
  return path.with_name(f"{path.name}.json")


def is_moved_aside(path: Path) -> bool:
  """Whether `move_aside` gave the file its name."""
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


@contextlib.contextmanager
def jobs_folder() -> Iterator[Path]:
  """A private folder for the server's uploads and results, which is removed however the process ends."""
  _remove_abandoned()
  with (
    tempfile.TemporaryDirectory(prefix=JOBS_PREFIX, ignore_cleanup_errors=True) as name,
    (unnamed := Path(name, f"new-{LOCK}")).open("w") as lock,
    subprocess.Popen(
      ["/bin/sh", "-c", REMOVE_AT_END, name],
      stdin=subprocess.PIPE,
      stdout=subprocess.DEVNULL,
      stderr=subprocess.DEVNULL,
      start_new_session=True,
    ) as launcher,
  ):
    launcher.wait()
    fcntl.flock(lock, fcntl.LOCK_EX)
    unnamed.rename(Path(name, LOCK))  # Only now, or a server that starts beside this one could find it unlocked.
    yield Path(name)


def _remove_abandoned() -> None:
  """A power cut, or a kill of every process at once, leaves a folder whose lock nobody holds."""
  for folder in Path(tempfile.gettempdir()).glob(f"{JOBS_PREFIX}*"):
    with contextlib.suppress(OSError):
      if folder.lstat().st_uid == os.getuid():
        with (folder / LOCK).open("r+") as lock:
          fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
          shutil.rmtree(folder)
