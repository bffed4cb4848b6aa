"""Runs the tasks of tagging, preparing and training, one process at a time, in turns with the Studio's model.

The two never hold weights together, so neither can take the memory or the card that the other was counting on. The Studio goes
first: a run saves its step and ends, and starts again from there once the Studio has been idle for a while. A resumed run gives
the same bytes as an unbroken one, so a pause costs only time.
"""

import asyncio
import contextlib
import logging
import subprocess
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import msgspec

from ace_tiny.server.jobs import MAX_LINE_BYTES, ModelProcess
from ace_tiny.server.messages import JobProgress, JobResult, ServerSettings
from ace_tiny.server.training.messages import PAUSE, STOP, Guess, Outcome, Report, TaskProgress, TaskSpec
from ace_tiny.system.child_process import GRACE_S, KILLED, ChildProcess
from ace_tiny.system.streams import stream_reader

WORKER = "ace_tiny.server.training.worker"
STUDIO_IDLE_S = 30.0  # long enough to hear a take and ask for the next
LOOK_EVERY_S = 0.5  # for the end of that wait, or of a live piece
STOP_GRACE_S = 600.0  # to reach the next layer and save: longer than any load or compilation
SHUTDOWN_GRACE_S = 60.0
LOG_LINES = 200
MAX_LOG_LINE_CHARACTERS = 2000

Request = Literal["stop", "pause"]

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Task:
  """A piece of work, from its request until another on the same folder replaces it."""

  spec: TaskSpec
  on_guess: Callable[[Guess], Awaitable[None]] | None = None
  on_end: Callable[[Outcome], Awaitable[None]] | None = None
  progress: TaskProgress | None = None  # while a process works on it
  step: int | None = None  # the last that it reported
  has_paused: bool = False
  asked: Request | None = None  # of its process
  outcome: Outcome | None = None
  lines: deque[str] = field(default_factory=lambda: deque(maxlen=LOG_LINES))
  _times: list[tuple[int, float]] = field(default_factory=list)  # when this process ended its first step, and its latest
  _steps: int = 0

  def begin(self) -> None:
    self.progress, self.step, self.asked, self._times = TaskProgress("starting"), None, None, []

  def advance(self, progress: TaskProgress, now_s: float) -> None:
    self.progress = progress
    if progress.stage == "training":
      if self.step is not None and progress.done > self.step:
        self._times[1:] = [(progress.done, now_s)]
      self.step, self._steps = progress.done, progress.total

  @property
  def left_s(self) -> float | None:
    """At the pace so far, checkpoints and previews included. The first step is left out, since it compiles the kernels."""
    if len(self._times) < 2 or not self.progress:
      return None
    (first, first_s), (last, last_s) = self._times
    return (self._steps - last) * (last_s - first_s) / (last - first)


class TaskQueue:
  """Tagging and preparing are short and someone waits for them, so they go before a run, and pause it as the Studio does."""

  def __init__(self, settings: ServerSettings, module: str = WORKER):
    self.studio = TurnTakingModelProcess(settings, self)
    self.is_live: Callable[[], bool] = lambda: False  # whether a take plays on without end, with a model of its own
    self._module = module
    self._latest: dict[Path, Task] = {}
    self._waiting: list[Task] = []
    self._running: Task | None = None
    self._child: ChildProcess | None = None
    self._kill_timer: asyncio.TimerHandle | None = None
    self._studio_turns = 0  # that have begun and not ended
    self._not_before_s = 0.0
    self._changed = asyncio.Event()
    self._idle = asyncio.Event()
    self._idle.set()

  def all(self) -> list[Task]:
    return list(self._latest.values())

  def latest(self, folder: Path) -> Task | None:
    return self._latest.get(folder)

  def active(self, folder: Path) -> Task | None:
    task = self.latest(folder)
    return task if task and not task.outcome else None

  def forget(self, folder: Path) -> None:
    self._latest.pop(folder, None)

  def describe(self, task: Task) -> dict[str, Any]:
    if task.outcome:
      state: str = task.outcome.state
    elif task is self._running:
      state = {None: "running", "stop": "stopping", "pause": "pausing"}[task.asked]
    else:
      state = "paused" if task.has_paused else "queued"
    progress = msgspec.structs.asdict(task.progress) if task.progress else {}
    behind = self._ahead() if task in self._waiting else None
    return {"kind": task.spec.kind, "state": state, "step": task.step, "left_s": task.left_s, "behind": behind, **progress}

  def _ahead(self) -> str | None:
    """What the waiting tasks wait for."""
    if self._running:
      return self._running.spec.kind
    if self.is_live():
      return "live"
    return "studio" if self._studio_turns or time.monotonic() < self._not_before_s else None

  def submit(self, task: Task) -> None:
    self._latest[Path(task.spec.folder)] = task
    self._waiting.append(task)
    if task.spec.kind != "train" and self._running and self._running.spec.kind == "train":
      self._ask("pause")
    self.hurry()

  def hurry(self) -> None:
    """Wait no longer for the Studio's next job."""
    self._not_before_s = 0
    self._changed.set()

  def stop(self, task: Task) -> None:
    if task is self._running:
      self._ask("stop")
    elif task in self._waiting:
      self._waiting.remove(task)
      task.outcome = Outcome("stopped")

  @contextlib.asynccontextmanager
  async def studio_turn(self, on_wait: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
    """No task has a process inside this block."""
    self._studio_turns += 1
    try:
      if self._running:
        on_wait()
        self._ask("pause")
      await self._idle.wait()
      yield
    finally:
      self._studio_turns -= 1
      self._not_before_s = time.monotonic() + STUDIO_IDLE_S
      self._changed.set()

  @contextlib.asynccontextmanager
  async def working(self) -> AsyncIterator[None]:
    """Runs tasks as they arrive. At the end a run is given time to save its step."""
    work = asyncio.create_task(self._work())
    try:
      yield
    finally:
      self._waiting.clear()
      if self._running:
        log.info("Stopping the work on %s, which saves its step first.", Path(self._running.spec.folder).name)
        self._ask("stop", SHUTDOWN_GRACE_S)
      await self._idle.wait()
      work.cancel()

  def _ask(self, request: Request, grace_s: float = STOP_GRACE_S) -> None:
    """Asks the running task to end. A pause never takes the place of a stop."""
    assert self._running
    if self._running.asked != "stop":
      self._running.asked = request
    if self._child:
      self._child.send_line(STOP if self._running.asked == "stop" else PAUSE)
      if self._kill_timer:
        self._kill_timer.cancel()
      self._kill_timer = asyncio.get_running_loop().call_later(grace_s, self._child.kill)

  async def _work(self) -> None:
    while True:
      self._changed.clear()
      if self._waiting and not (self._studio_turns or self.is_live()) and time.monotonic() >= self._not_before_s:
        await self._run(min(self._waiting, key=lambda task: task.spec.kind == "train"))
      else:
        with contextlib.suppress(TimeoutError):
          await asyncio.wait_for(self._changed.wait(), LOOK_EVERY_S if self._waiting else None)

  async def _run(self, task: Task) -> None:
    self._waiting.remove(task)
    self._running = task
    self._idle.clear()
    task.begin()
    try:
      await self.studio.end()
      outcome = Outcome("stopped") if task.asked else await self._run_process(task)
      if task.on_end:
        await task.on_end(outcome)
    except Exception as error:  # Such as a full disk. The next task may fare better.
      log.warning("The work on %s failed: %s", Path(task.spec.folder).name, error)
      outcome = Outcome("failed", f"The work failed: {error}. Try again.")

    self._running, task.progress = None, None
    self._idle.set()
    if outcome.state == "stopped" and task.asked == "pause":
      task.has_paused = True
      self._waiting.insert(0, task)
    else:
      task.outcome = outcome

  async def _run_process(self, task: Task) -> Outcome:
    self._child = child = ChildProcess(self._module, task.spec, piped=True)
    relay = asyncio.create_task(self._relay_log(task, child))
    outcome = None
    try:
      async for line in _lines(child.stdout):
        match report := msgspec.json.decode(line, type=Report):
          case TaskProgress():
            task.advance(report, time.monotonic())
          case Guess() if task.on_guess:
            await task.on_guess(report)
          case Outcome():
            outcome = report
      await asyncio.wait([relay], timeout=GRACE_S)
    finally:
      self._child = None
      if self._kill_timer:
        self._kill_timer.cancel()
      await asyncio.to_thread(_end, child)

    cause = "was killed, most likely for lack of memory" if child.exit_code == KILLED else f"ended with code {child.exit_code}"
    return outcome or (
      Outcome("stopped") if task.asked else Outcome("failed", f"The process {cause}. See the log, and try again.")
    )

  async def _relay_log(self, task: Task, child: ChildProcess) -> None:
    async for line in _lines(child.stderr):
      task.lines.append(line.decode(errors="replace").rstrip()[:MAX_LOG_LINE_CHARACTERS])
      log.info("%s: %s", Path(task.spec.folder).name, task.lines[-1])


def _end(child: ChildProcess) -> None:
  """Lets it exit by itself first, so that its exit code is its own."""
  with contextlib.suppress(subprocess.TimeoutExpired):
    child.wait(GRACE_S)
  child.end(GRACE_S)


async def _lines(pipe: IO[bytes] | None) -> AsyncIterator[bytes]:
  """Whole lines, until the pipe closes."""
  assert pipe
  reader = await stream_reader(pipe, MAX_LINE_BYTES)
  while (line := await reader.readline()).endswith(b"\n"):
    yield line


class TurnTakingModelProcess(ModelProcess):
  """The Studio's model process, each of whose jobs first waits for the running task to pause."""

  def __init__(self, settings: ServerSettings, tasks: TaskQueue):
    super().__init__(settings)
    self._tasks = tasks

  async def run(self, folder: Path, on_progress: Callable[[JobProgress], None]) -> JobResult:
    async with self._tasks.studio_turn(lambda: on_progress(JobProgress("pausing training"))):
      return await super().run(folder, on_progress)
