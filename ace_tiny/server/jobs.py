"""The job queue, the model process that runs its jobs, and the jobs that have ended.

Memory holds only the state of each job: all that is large lies in its folder.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
from aiohttp import web

from ace_tiny.errors import Failure
from ace_tiny.server.messages import CANCEL_FILE, INPUTS, RESULTS, JobKind, JobProgress, JobResult, ServerSettings, as_client_term
from ace_tiny.system.child_process import GRACE_S, KILLED, ChildProcess, ProcessSupervisor
from ace_tiny.system.streams import stream_reader

CANCEL_GRACE_S = 5.0  # to reach its next step, and so keep its weights
STALL_S = 1800.0  # with no step and no log line: longer than any load or compilation
MAX_LINE_BYTES = 1 << 20

MAX_WAITING = 64  # uploads under way included
MAX_WAITING_BYTES = 2 << 30
MAX_KEPT = 64  # results, and as many jobs that failed or were cancelled
MAX_KEPT_BYTES = 2 << 30  # The newest result is kept whatever its size.
RETRY_AFTER_S = 10

JobStatus = Literal["running", "done", "failed", "cancelled"]  # As in ace-server, a job that waits is running.

log = logging.getLogger(__name__)


class ModelProcess:
  """Sends one job at a time to the process that runs `executor.py`.

  That is started when a job needs it, and replaced if it dies, hangs or will not stop.
  """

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
      cause = "was killed, most likely for lack of memory" if code == KILLED else f"ended with code {code}"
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
  assert pipe
  return await stream_reader(pipe, MAX_LINE_BYTES)


@dataclass(eq=False)
class Job:
  """The state of one POST of work, from its upload until it is evicted."""

  kind: JobKind
  folder: Path
  size_bytes: int  # of its inputs, and once it is done of its results
  status: JobStatus = "running"
  progress: JobProgress = field(default=JobProgress("queued"))
  result: JobResult = field(default=JobResult())
  parser_warnings: list[str] = field(default_factory=list)
  keep: "Callable[[Job, JobResult], JobResult] | None" = None  # stores a good result, in a thread, before the job is done

  @property
  def id(self) -> str:
    return self.folder.name

  @property
  def error(self) -> str:
    """Why the job failed, in the client's terms, or else empty."""
    return Failure(*self.result.error).worded(as_client_term)

  @property
  def warnings(self) -> list[str]:
    return list(dict.fromkeys([*self.parser_warnings, *self.result.warnings]))

  def with_warnings(self, answer: dict[str, Any]) -> dict[str, Any]:
    return answer | ({"warnings": self.warnings} if self.warnings else {})


@dataclass
class JobQueue:
  """Runs jobs in order on one model process, and keeps the newest results."""

  root: Path  # Each job has a folder in it.
  process: ModelProcess
  keep_loaded: bool

  def __post_init__(self) -> None:
    self._by_id: dict[str, Job] = {}
    self._uploading: set[Job] = set()
    self._waiting: deque[Job] = deque()
    self._running: Job | None = None
    self._done: deque[Job] = deque()
    self._unfinished: deque[Job] = deque()  # failed or cancelled
    self._has_evicted = False
    self._arrival = asyncio.Event()

  @contextlib.contextmanager
  def reserve(self, kind: JobKind, size_bytes: int, id: str | None = None) -> Iterator[Job]:
    """Reserve room for a new job, which is queued if the block ends well. So a full queue refuses before any upload."""
    ahead = [*self._uploading, *self._waiting]
    if len(ahead) >= MAX_WAITING or size_bytes + sum(job.size_bytes for job in ahead) > MAX_WAITING_BYTES:
      raise web.HTTPServiceUnavailable(
        text=f"The queue is full: it takes {MAX_WAITING} jobs or {MAX_WAITING_BYTES >> 30} GB. Wait, or cancel some.",
        headers={"Retry-After": str(RETRY_AFTER_S)},
      )

    job = Job(kind, self.root / (id or secrets.token_hex(8)), size_bytes)
    self._uploading.add(job)
    try:
      (job.folder / INPUTS).mkdir(parents=True)
      yield job
      job.size_bytes = _folder_bytes(job.folder / INPUTS)
    except BaseException:
      shutil.rmtree(job.folder, ignore_errors=True)
      raise
    finally:
      self._uploading.remove(job)

    self._by_id[job.id] = job
    self._waiting.append(job)
    self._arrival.set()
    log.info("Job %s is queued (/%s).", job.id, kind)

  def get(self, id: str) -> Job | None:
    """The job of this id, if any. One that is still being uploaded is answered with 409."""
    if any(job.id == id for job in self._uploading):
      raise web.HTTPConflict(text="The job is still arriving. Ask again in a moment.")
    return self._by_id.get(id)

  def find(self, id: str) -> Job:
    """The job of this id. An unknown one is answered with 404."""
    if (job := self.get(id)) is None:
      also = ", and has dropped its oldest to make room" if self._has_evicted else ""
      raise web.HTTPNotFound(text=f"The server has no such job. It forgets its jobs when it restarts{also}. Send it again.")
    return job

  def describe(self, job: Job) -> dict[str, Any]:
    """The answer to `GET /job`."""
    details: dict[JobStatus, dict[str, Any]] = {
      "running": msgspec.structs.asdict(job.progress),
      "done": {"files": job.result.files} | ({} if job.result.takes is None else {"takes": job.result.takes}),
      "failed": {"error": job.error},
      "cancelled": {},
    }
    position = {"ahead": self._waiting.index(job) + bool(self._running)} if job in self._waiting else {}
    return job.with_warnings({"status": job.status, **details[job.status], **position})

  def cancel(self, job: Job) -> None:
    if job.status != "running":
      return
    if job is self._running:
      self.process.cancel(job.folder)
    else:
      self._waiting.remove(job)
      shutil.rmtree(job.folder, ignore_errors=True)
    self._end(job, "cancelled")

  async def work(self) -> None:
    """Run jobs as they arrive, until this task is cancelled."""
    try:
      while await self._arrival.wait():
        self._arrival.clear()
        while self._waiting:
          await self._run(self._waiting.popleft())
        if not self.keep_loaded:
          await self.process.end()
    finally:
      await self.process.end()

  async def _run(self, job: Job) -> None:
    self._running = job
    job.progress = JobProgress("starting")
    result = await self.process.run(job.folder, lambda progress: setattr(job, "progress", progress))
    if job.keep and job.status == "running" and not result.error:
      job.progress = JobProgress("saving")
      result = await asyncio.to_thread(job.keep, job, result)
    self._running = None

    if job.status == "running":
      job.result = result
      job.size_bytes = _folder_bytes(job.folder / RESULTS)
      self._end(job, "failed" if result.error else "done")
    shutil.rmtree(job.folder / INPUTS if job.status == "done" else job.folder, ignore_errors=True)

  def _end(self, job: Job, status: JobStatus) -> None:
    job.status = status
    log.info("Job %s: %s.%s", job.id, status, job.error and f" {job.error}")

    (self._done if status == "done" else self._unfinished).append(job)
    if len(self._unfinished) > MAX_KEPT:
      self._evict(self._unfinished.popleft())
    while len(self._done) > (MAX_KEPT if sum(kept.size_bytes for kept in self._done) <= MAX_KEPT_BYTES else 1):
      self._evict(self._done.popleft())

  def _evict(self, job: Job) -> None:
    del self._by_id[job.id]
    shutil.rmtree(job.folder, ignore_errors=True)
    self._has_evicted = True


def _folder_bytes(folder: Path) -> int:
  return sum(path.stat().st_size for path in folder.glob("*"))
