"""Lets a more important process have the device, by holding a lock on a file.

The worker only looks at the lock and never keeps it, so the other process does not wait for the music.
"""

from pathlib import Path

from ace_tiny.errors import BadInput
from ace_tiny.system import locks


def is_locked(path: str) -> bool:
  """Whether another process holds an exclusive lock on the file, which need not exist yet."""
  try:
    return locks.is_locked(Path(path))
  except FileNotFoundError:
    return False
  except OSError as error:
    raise BadInput(f"Cannot look at the lock on {path}: {error.strerror}. Give --yield-to a file that you can read.") from error
