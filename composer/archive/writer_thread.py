"""Runs encoding and disk writes in the background, so that neither the audio thread nor the daemon waits for them."""

import logging
import queue
import threading
from collections.abc import Callable

from ace_tiny.errors import Failure

log = logging.getLogger(__name__)


class WriterThread:
  """Runs jobs in order, from a bounded queue. After one fails it runs no more, so what is stored has no holes.

  With `max_jobs` waiting, a paced caller goes on: those jobs are still run, and no more are taken. Any other caller slows
  down to the disk's speed.
  `on_stop` is told why the writer has stopped, on whichever thread finds out.
  """

  def __init__(self, *, max_jobs: int, paced: bool, on_stop: Callable[[str], None]):
    self._max_jobs = max_jobs
    self._paced = paced
    self._on_stop = on_stop
    self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue(0 if paced else max_jobs)
    self.error: str | None = None  # why it has stopped
    self._thread = threading.Thread(target=self._run_jobs, name="writer", daemon=True)
    self._thread.start()

  @property
  def backlog(self) -> int:
    """How many jobs are waiting."""
    return self._jobs.qsize()

  def submit(self, job: Callable[[], object]) -> None:
    if self._paced and not self.error and self.backlog >= self._max_jobs:
      self._stop("The disk does not keep up.")
    if not self.error:
      self._jobs.put(job)

  def close(self) -> None:
    """Wait for the jobs that are queued."""
    self._jobs.put(None)
    self._thread.join()

  def _run_jobs(self) -> None:
    try:
      while job := self._jobs.get():
        job()
      return
    except OSError as error:
      self._stop(f"{error.strerror or error}. Check that the disk has room.")
    except Failure as error:
      self._stop(str(error))
    except Exception as error:
      log.exception("A write failed.")
      self._stop(f"A write failed: {error!r}.")

    while self._jobs.get():  # If the queue stayed full, an unpaced caller would wait for ever.
      pass

  def _stop(self, reason: str) -> None:
    if not self.error:
      self.error = reason
      self._on_stop(reason)
