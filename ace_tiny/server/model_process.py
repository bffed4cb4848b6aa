"""Sends jobs to the model process, which is started when a job needs it and replaced if it dies, hangs or will not stop."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import IO

import msgspec

from ace_tiny.server.messages import CANCEL_FILE, JobProgress, JobResult, ServerSettings
from ace_tiny.system.child_process import GRACE_S, ChildProcess, ProcessSupervisor

CANCEL_GRACE_S = 5.0  # to reach its next step, and so keep its weights
STALL_S = 1800.0  # with no step and no log line: longer than any load or compilation
MAX_LINE_BYTES = 1 << 20

log = logging.getLogger(__name__)


class ModelProcess:
  """The server's end of the process that runs `executor.py`. It takes one job at a time."""

  def __init__(self, settings: ServerSettings, module: str = "ace_tiny.server.executor"):
    self._settings = settings
    self._supervisor = ProcessSupervisor(module, piped=True)
    self._deadline: asyncio.Timeout | None = None
    self._cancelling = False

  async def run(self, folder: Path, on_progress: Callable[[JobProgress], None]) -> JobResult:
    """Run the job in `folder`. If the process is lost, that job fails and no other."""
    self._cancelling = False
    try:
      async with asyncio.timeout(STALL_S) as self._deadline:
        child = await self._running_child()
        child.send_line(os.fsencode(folder))
        while (line := await self._reports.readline()).endswith(b"\n"):
          report: JobProgress | JobResult = msgspec.json.decode(line, type=JobProgress | JobResult)
          if isinstance(report, JobResult):
            return report
          self._allow(STALL_S)
          on_progress(report)
        while (code := child.exit_code) is None:
          await asyncio.sleep(0.01)
      cause = "was killed, most likely for lack of memory" if code == -signal.SIGKILL else f"ended with code {code}"
    except TimeoutError:
      cause = f"stood still for {STALL_S:g} s"
      log.warning("Ending the model process, which %s.", "did not stop for a cancel" if self._cancelling else cause)
    except OSError as error:
      cause = f"could not start: {error.strerror}"
    finally:
      self._deadline = None

    await self.end()
    return JobResult(error=(f"The model process {cause}. See the server's log, and send the job again.",))

  def cancel(self, folder: Path) -> None:
    """Ask the running job to stop. `run` then returns within CANCEL_GRACE_S, and the time that `end` takes."""
    with contextlib.suppress(OSError):  # On a full disk, the deadline still stops it.
      (folder / CANCEL_FILE).touch()
    self._allow(CANCEL_GRACE_S)
    self._cancelling = True

  async def end(self) -> None:
    """End the process, which gives back all of its memory, and wait for its last log lines."""
    if self._supervisor.child:
      await asyncio.to_thread(self._supervisor.end, GRACE_S)
      await asyncio.wait([self._log_relay], timeout=GRACE_S)

  async def _running_child(self) -> ChildProcess:
    if self._supervisor.child and self._supervisor.is_running:
      return self._supervisor.child
    child = self._supervisor.start(self._settings)
    self._log_relay = asyncio.create_task(self._relay_log(child))
    self._reports = await _stream_reader(child.stdout)
    return child

  async def _relay_log(self, child: ChildProcess) -> None:
    stderr = await _stream_reader(child.stderr)
    while text := await stderr.read(1 << 16):
      self._allow(STALL_S)
      for line in filter(None, text.decode(errors="replace").splitlines()):
        log.info("%s", line)

  def _allow(self, seconds: float) -> None:
    """Move the running job's deadline, unless a cancel has fixed it."""
    if self._deadline and not (self._cancelling or self._deadline.expired()):
      self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)


async def _stream_reader(pipe: IO[bytes] | None) -> asyncio.StreamReader:
  """The pipe closes itself once the child is gone."""
  reader = asyncio.StreamReader(MAX_LINE_BYTES)
  await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
  return reader
