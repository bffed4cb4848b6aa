"""One queue, and the jobs that have ended. Memory holds only their states: all that is large lies in their folders."""

import asyncio
import contextlib
import logging
import secrets
import shutil
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
from aiohttp import web

from ace_tiny.server.messages import INPUTS, RESULTS, JobProgress, JobResult, Kind
from ace_tiny.server.model_process import ModelProcess

MOST_WAITING = 64  # uploads under way included
MOST_WAITING_BYTES = 2 << 30
MOST_KEPT = 64  # results, and as many jobs that failed or were cancelled
MOST_KEPT_BYTES = 2 << 30  # The newest result is kept whatever its size.
RETRY_AFTER_S = 10

Status = Literal["running", "done", "failed", "cancelled"]  # As in ace-server, a job that waits is running.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
  kind: Kind
  folder: Path
  size_bytes: int  # of its inputs, and once it is done of its results
  without_latents: bool = False  # the older form of a result
  status: Status = "running"
  step: JobProgress = field(default=JobProgress("queued"))
  outcome: JobResult = field(default=JobResult())
  intake_warnings: list[str] = field(default_factory=list)
  ended: asyncio.Event = field(default_factory=asyncio.Event)

  @property
  def id(self) -> str:
    return self.folder.name

  @property
  def warnings(self) -> list[str]:
    return list(dict.fromkeys([*self.intake_warnings, *self.outcome.warnings]))

  def with_warnings(self, answer: dict[str, Any]) -> dict[str, Any]:
    return answer | ({"warnings": self.warnings} if self.warnings else {})


class JobQueue:
  def __init__(self, root: Path, process: ModelProcess, keep_loaded: bool):
    self._root, self._process, self._keep_loaded = root, process, keep_loaded
    self._known: dict[str, Job] = {}
    self._arriving: set[Job] = set()
    self._waiting: deque[Job] = deque()
    self._in_hand: Job | None = None
    self._done: deque[Job] = deque()
    self._given_up: deque[Job] = deque()
    self._dropped = False
    self._arrival = asyncio.Event()

  @contextlib.contextmanager
  def place(self, kind: Kind, size_bytes: int, id: str | None = None) -> Iterator[Job]:
    """A job with room in the queue, which it joins if the block ends well. So a full queue refuses before any upload."""
    ahead = [*self._arriving, *self._waiting]
    if len(ahead) >= MOST_WAITING or size_bytes + sum(job.size_bytes for job in ahead) > MOST_WAITING_BYTES:
      raise web.HTTPServiceUnavailable(
        text=f"The queue is full: it takes {MOST_WAITING} jobs or {MOST_WAITING_BYTES >> 30} GB. Wait, or cancel some.",
        headers={"Retry-After": str(RETRY_AFTER_S)},
      )
    self._arriving.add(job := Job(kind, self._root / (id or secrets.token_hex(8)), size_bytes))
    try:
      (job.folder / INPUTS).mkdir(parents=True)
      yield job
      job.size_bytes = _size(job.folder / INPUTS)
    except BaseException:
      shutil.rmtree(job.folder, ignore_errors=True)
      raise
    finally:
      self._arriving.remove(job)
    self._known[job.id] = job
    self._waiting.append(job)
    self._arrival.set()
    log.info("Job %s is queued (/%s).", job.id, kind)

  def get(self, id: str) -> Job | None:
    if any(job.id == id for job in self._arriving):
      raise web.HTTPConflict(text="The job is still arriving. Ask again in a moment.")
    return self._known.get(id)

  def find(self, id: str) -> Job:
    if (job := self.get(id)) is None:
      also = ", and has dropped its oldest to make room" if self._dropped else ""
      raise web.HTTPNotFound(text=f"The server has no such job. It forgets its jobs when it restarts{also}. Send it again.")
    return job

  def describe(self, job: Job) -> dict[str, Any]:
    details: dict[Status, dict[str, Any]] = {
      "running": msgspec.structs.asdict(job.step),
      "done": {"files": job.outcome.files},
      "failed": {"error": job.outcome.error},
      "cancelled": {},
    }
    place = {"ahead": self._waiting.index(job) + bool(self._in_hand)} if job in self._waiting else {}
    return job.with_warnings({"status": job.status, **details[job.status], **place})

  def cancel(self, job: Job) -> None:
    if job.status != "running":
      return
    if job is self._in_hand:
      self._process.cancel(job.folder)
    else:
      self._waiting.remove(job)
      shutil.rmtree(job.folder, ignore_errors=True)
    self._end(job, "cancelled")

  async def work(self) -> None:
    try:
      while await self._arrival.wait():
        self._arrival.clear()
        while self._waiting:
          await self._run(self._waiting.popleft())
        if not self._keep_loaded:
          await self._process.end()
    finally:
      await self._process.end()

  async def _run(self, job: Job) -> None:
    self._in_hand, job.step = job, JobProgress("starting")
    outcome = await self._process.run(job.folder, lambda step: setattr(job, "step", step))
    self._in_hand = None
    if job.status == "running":
      job.outcome, job.size_bytes = outcome, _size(job.folder / RESULTS)
      self._end(job, "failed" if outcome.error else "done")
    shutil.rmtree(job.folder / INPUTS if job.status == "done" else job.folder, ignore_errors=True)

  def _end(self, job: Job, status: Status) -> None:
    job.status = status
    job.ended.set()
    log.info("Job %s: %s.%s", job.id, status, f" {job.outcome.error}" if job.outcome.error else "")
    (self._done if status == "done" else self._given_up).append(job)
    if len(self._given_up) > MOST_KEPT:
      self._drop(self._given_up.popleft())
    while len(self._done) > (MOST_KEPT if sum(kept.size_bytes for kept in self._done) <= MOST_KEPT_BYTES else 1):
      self._drop(self._done.popleft())

  def _drop(self, job: Job) -> None:
    del self._known[job.id]
    shutil.rmtree(job.folder, ignore_errors=True)
    self._dropped = True


def _size(folder: Path) -> int:
  return sum(path.stat().st_size for path in folder.glob("*"))
