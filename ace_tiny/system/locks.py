"""Shared and exclusive locks on files and folders, which the system lets go of when their process dies.

A lock that needs neither sharing nor a folder is a `filelock.FileLock`.
"""

import contextlib
import os
import sys
from pathlib import Path

if sys.platform == "win32":
  from ace_tiny.system import windows
else:
  import fcntl


class Lock(contextlib.AbstractContextManager["Lock"]):
  """Holds a lock until it is closed. It stops only others who ask for it, and the holder may replace the file.

  Windows cannot lock a folder or replace an open file, so there the lock is on a hidden file in the folder or beside the file.
  """

  def __init__(self, path: Path, *, shared: bool = False, wait: bool = True):
    """A file that is not there is created. Without `wait`, a lock that another holds raises BlockingIOError."""
    if sys.platform == "win32":
      path = path / ".lock" if path.is_dir() else path.with_name(f".{path.name}.lock")
    while True:
      with contextlib.ExitStack() as undo:
        self._descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
        undo.callback(os.close, self._descriptor)
        _lock(self._descriptor, shared=shared, wait=wait)
        if sys.platform == "win32" or os.path.samestat(os.fstat(self._descriptor), path.stat()):  # or else it was replaced
          undo.pop_all()
          return

  def share(self) -> None:
    """Turn an exclusive lock into a shared one."""
    _lock(self._descriptor, shared=True, wait=True)
    if sys.platform == "win32":
      windows.unlock(self._descriptor)

  def close(self) -> None:
    _unlock_and_close(self._descriptor)

  def __exit__(self, *raised: object) -> None:
    self.close()


def is_locked(path: Path) -> bool:
  """Whether another program holds an exclusive lock on this very file: by `flock`, or on Windows by `LockFileEx`."""
  descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))  # Opening a FIFO would wait.
  try:
    _lock(descriptor, shared=True, wait=False)
  except BlockingIOError:
    return True
  finally:
    _unlock_and_close(descriptor)
  return False


def _lock(descriptor: int, *, shared: bool, wait: bool) -> None:
  if sys.platform == "win32":
    windows.lock(descriptor, shared=shared, wait=wait)
  else:
    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))


def _unlock_and_close(descriptor: int) -> None:
  if sys.platform == "win32":  # It may take its time over the locks of a closed file.
    with contextlib.suppress(OSError):
      windows.unlock(descriptor)
  os.close(descriptor)
