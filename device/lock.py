"""One process owns a GPU at a time. Two would share its memory and its time, and both would miss their deadlines."""

import os
import shlex
import sys

import filelock

from device.errors import Failure
from device.storage import cache_folder


def claim(device: str) -> filelock.BaseFileLock:
  """The claim lasts while the result is kept. The system drops it when the process dies, however it dies."""
  folder = cache_folder("owners")
  lock, owner = filelock.FileLock(folder / f"{device}.lock"), folder / f"{device}.txt"
  try:
    lock.acquire(timeout=1)  # A worker that was just killed may take a moment to go.
  except filelock.Timeout as error:
    name = owner.read_text(encoding="utf-8", errors="replace") if owner.exists() else "another process"
    raise Failure(f"The {device} device is owned by {name}. Stop it first, or choose another device with DEV.") from error
  owner.write_text(f"process {os.getpid()} ({shlex.join(sys.orig_argv)[:200]})", encoding="utf-8", errors="replace")
  return lock
