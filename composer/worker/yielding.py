"""Lets a more important process have the device, by holding a lock on a file.

The worker only looks at the lock and never keeps it, so the other process does not wait for the music.
"""

import fcntl
import os

from ace_tiny.errors import BadInput


def is_locked(path: str) -> bool:
  """Whether another process holds an exclusive `flock` on the file, which need not exist yet."""
  try:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
      fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
      os.close(descriptor)
  except BlockingIOError:
    return True
  except FileNotFoundError:
    pass
  except OSError as error:
    raise BadInput(f"Cannot look at the lock on {path}: {error.strerror}. Give --yield-to a file that you can read.") from error
  return False
