"""A thread that waits for the disk, so that the music does not."""

import fcntl
import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from composer.archive.layout import Place
from device.errors import Failure

log = logging.getLogger(__name__)


class Scribe:
  """Does its jobs in order. After one fails it does no more, so what is stored has no holes.

  It holds a shared lock on the folder, which tells another `play` that the archive is in use.
  """

  def __init__(self, place: Place, what: str, *, most_jobs: int, paced: bool):
    self._place, self._what, self._most_jobs, self._paced = place, what, most_jobs, paced
    self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue(0 if paced else most_jobs)
    self.error: str | None = None  # why it has stopped
    self._lock = os.open(place.folder, os.O_RDONLY)
    fcntl.flock(self._lock, fcntl.LOCK_SH)
    self._thread = threading.Thread(target=self._work, daemon=True)
    self._thread.start()

  def do(self, job: Callable[[], None]) -> None:
    """A paced run never waits here. Any other slows down to the disk's speed."""
    if self._paced and not self.error and self._jobs.qsize() >= self._most_jobs:
      self._stop("The disk does not keep up.")
    if not self.error:
      self._jobs.put(job)

  def close(self) -> None:
    self._jobs.put(None)
    self._thread.join()
    os.close(self._lock)

  def _work(self) -> None:
    while job := self._jobs.get():
      try:
        if not self.error:
          job()
      except OSError as error:
        self._stop(f"{error.strerror or error}. Check that the disk has room.")
      except Failure as error:
        self._stop(str(error))

  def _stop(self, reason: str) -> None:
    self.error = reason
    log.warning("The archive %s stores no more %s, and the music goes on. %s", self._place.folder, self._what, reason)


def settle(path: Path) -> None:
  """Put a file and its name on the disk itself, before the log speaks of them."""
  for part in (path, path.parent):
    descriptor = os.open(part, os.O_RDONLY)
    try:
      os.fsync(descriptor)
    finally:
      os.close(descriptor)
