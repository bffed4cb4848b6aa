"""The server's hold on the model process: started when a job needs it, and replaced if it dies, hangs or will not stop."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from ace_tiny.server.messages import CANCEL_FILE, JobProgress, JobResult, ServerSettings

CANCEL_GRACE_S = 5.0  # to reach its next step, and so keep its weights
TERM_GRACE_S = 3.0  # SIGKILL during the trial of the tuned kernels would count against them.
STALL_S = 1800.0  # with no step and no word: longer than any load or compilation
MOST_LINE_BYTES = 1 << 20

log = logging.getLogger(__name__)


def worker_command(settings: ServerSettings) -> list[str]:
  """-P keeps the user's folder off the import path."""
  return [sys.executable, "-P", "-m", "ace_tiny.server.executor", msgspec.json.encode(settings).decode()]


class ModelProcess:
  def __init__(self, command: Sequence[str]):
    self._command = command
    self._process: asyncio.subprocess.Process | None = None
    self._deadline: asyncio.Timeout | None = None
    self._cancelling = False

  async def run(self, folder: Path, on_step: Callable[[JobProgress], None]) -> JobResult:
    self._cancelling = False
    try:
      async with asyncio.timeout(STALL_S) as self._deadline:
        process = await self._started()
        assert process.stdin and process.stdout
        process.stdin.write(os.fsencode(folder) + b"\n")
        while (line := await process.stdout.readline()).endswith(b"\n"):
          if isinstance(report := msgspec.json.decode(line, type=JobProgress | JobResult), JobResult):
            return report
          self._heard()
          on_step(report)
        code = await process.wait()
      cause = "was killed, most likely for lack of memory" if code == -signal.SIGKILL else f"ended with code {code}"
    except TimeoutError:
      cause = f"stood still for {STALL_S:g} s"
      log.warning("Ending the model process, which %s.", "did not stop for a cancel" if self._cancelling else cause)
    except OSError as error:
      cause = f"could not start: {error.strerror}"
    finally:
      self._deadline = None
    await self.end()
    return JobResult(error=f"The model process {cause}. See the server's log, and send the job again.")

  def cancel(self, folder: Path) -> None:
    """`run` then returns within the two graces."""
    with contextlib.suppress(OSError):  # On a full disk, the deadline still stops it.
      (folder / CANCEL_FILE).touch()
    self._allow(CANCEL_GRACE_S)
    self._cancelling = True

  async def end(self) -> None:
    """With any compiler that it started. All of its memory comes back."""
    if (process := self._process) is None:
      return
    for number in (signal.SIGTERM, signal.SIGKILL):
      if self._relay.done():  # Its number may be another's by now.
        break
      with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
      with contextlib.suppress(TimeoutError):  # A process stuck in a driver outlasts even SIGKILL.
        await asyncio.wait_for(asyncio.shield(self._relay), TERM_GRACE_S)
    assert process.stdin
    process.stdin.close()
    self._process = None

  async def _started(self) -> asyncio.subprocess.Process:
    if self._process and self._process.returncode is not None:
      await self.end()
    if self._process is None:
      pipe = asyncio.subprocess.PIPE
      self._process = await asyncio.create_subprocess_exec(
        *self._command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, limit=MOST_LINE_BYTES
      )
      self._relay = asyncio.create_task(self._relay_log(self._process))
    return self._process

  async def _relay_log(self, process: asyncio.subprocess.Process) -> None:
    """Until the process is gone."""
    assert process.stderr
    while text := await process.stderr.read(1 << 16):
      self._heard()
      for line in filter(None, text.decode(errors="replace").splitlines()):
        log.info("%s", line)
    await process.wait()

  def _heard(self) -> None:
    self._allow(STALL_S)

  def _allow(self, seconds: float) -> None:
    if self._deadline and not (self._cancelling or self._deadline.expired()):
      self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)
