"""Files and folders that only this user can open: by their mode on POSIX, and by their access list on Windows."""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ace_tiny.errors import Failure
from ace_tiny.system.locks import Lock

if sys.platform == "win32":
  from ace_tiny.system import windows

JOBS_PREFIX = "ace-tiny-jobs-"
LOCKED = "locked"  # A folder that has this file and whose lock is free has lost its server.
# Removes a folder once its input closes, which the system does when the server dies. On POSIX it leaves the server's family.
REMOVE_AT_END = """
import os, shutil, sys, time
if hasattr(os, "fork") and os.fork():
  sys.exit()
sys.stdin.read()
for _ in range(50):  # On Windows a file cannot go until the model process has.
  shutil.rmtree(sys.argv[1], ignore_errors=True)
  if not os.path.exists(sys.argv[1]):
    break
  time.sleep(0.1)
"""


def private_folder(parent: Path, setting: str) -> Path:
  """This user's own folder in one that others may share, which the environment variable `setting` names."""
  if sys.platform == "win32":
    folder = parent / f"ace-tiny-{windows.user_sid().rpartition('-')[2]}"
  else:
    folder = parent / f"ace-tiny-{os.getuid()}"
  try:
    with contextlib.suppress(FileExistsError):
      _make_folder(folder)
    is_own = stat.S_ISDIR(folder.lstat().st_mode) and is_private(folder)
  except OSError as error:
    raise Failure(f"Cannot make the folder {folder}: {error.strerror}. Set {setting} to a writable folder.") from error
  if not is_own:
    raise Failure(f"Others can open {folder}, which must be yours alone. Remove it, or set {setting} to a private folder.")
  return folder


def _make_folder(folder: Path) -> None:
  if sys.platform == "win32":
    windows.make_private_folder(folder)
  else:
    folder.mkdir(0o700)


def is_private(path: Path) -> bool:
  """Whether it is this user's, and closed to the others."""
  if sys.platform == "win32":
    return windows.is_private(path)
  found = path.lstat()
  return found.st_uid == os.getuid() and not found.st_mode & 0o077


def create_private(path: Path) -> BinaryIO:
  """A new file for a secret, open for writing. It must not exist yet."""
  if sys.platform == "win32":
    return os.fdopen(windows.create_private_file(path), "wb")
  return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


@contextlib.contextmanager
def jobs_folder() -> Iterator[Path]:
  """A private folder for the server's uploads and results, which is removed however the process ends."""
  _remove_abandoned()
  folder = Path(tempfile.gettempdir(), f"{JOBS_PREFIX}{os.urandom(8).hex()}")
  with contextlib.ExitStack() as stack:
    _make_folder(folder)
    remover = subprocess.Popen(
      [sys.executable, "-I", "-S", "-c", REMOVE_AT_END, folder],
      stdin=subprocess.PIPE,
      stdout=subprocess.DEVNULL,
      stderr=subprocess.DEVNULL,
      start_new_session=True,
      creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # A console of its own, so it outlives the server's.
    )
    stack.enter_context(remover)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    if sys.platform != "win32":
      remover.wait()
    stack.enter_context(Lock(folder))
    (folder / LOCKED).touch()
    yield folder


def _remove_abandoned() -> None:
  """A power cut, or a kill of every process at once, leaves a folder whose lock nobody holds."""
  for folder in Path(tempfile.gettempdir()).glob(f"{JOBS_PREFIX}*"):
    with contextlib.suppress(OSError):
      if is_private(folder) and (folder / LOCKED).exists():
        Lock(folder, wait=False).close()
        shutil.rmtree(folder)
