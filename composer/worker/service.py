"""Answers a daemon's requests with a back end, and exits if that hangs.

The main thread computes. A second thread owns the socket, so the worker answers pings even in the middle of a step.
"""

import logging
import math
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from ace_tiny.checkpoint import tokenizer
from ace_tiny.errors import BadInput, Failure, as_flag
from ace_tiny.system.clock import awake_s
from ace_tiny.system.logs import WarningCollector, collect_warnings
from ace_tiny.system.machine import peak_host_bytes
from ace_tiny.system.usb_cards import DeviceHung, DeviceLost
from ace_tiny.units import CHANNELS, Floats
from composer.backends.base import Backend, BackendSpec, Stage, prepare_backend
from composer.protocol.sockets import Server, Wakeup
from composer.protocol.wire import Message, Refused
from composer.protocol.worker import (
  Bye,
  Cancel,
  Compose,
  Geometry,
  Heartbeat,
  Hello,
  Ping,
  Preview,
  Ready,
  Section,
  Timing,
  ToWorker,
)
from composer.worker.yielding import is_locked

HUNG = 3  # the exit code of a worker that missed its own deadline
LOST = 4  # and of one whose device has gone
CLAIM_S = 5.0  # A daemon that has been quiet for longer has lost its claim on the worker.
YIELD_POLL_S = 0.005
SENT_WARNINGS = (  # by logger
  *(tokenizer.__name__, "ace_tiny.checkpoint.sa3.tokenizer"),
  *("composer.backends.ace", "composer.backends.sa3", "composer.backends.adapter_library"),
)

log = logging.getLogger(__name__)


class Deadlines(msgspec.Struct, frozen=True, kw_only=True):
  """How long a worker may go without a sign of progress. Slow is fine; only standing still is not."""

  silence_s: float = 20.0  # with no answer at all: it is frozen, or its link is down
  loading_s: float = 900.0  # reading weights, or compiling one shape
  preparing_s: float = 300.0  # one pass of an encoder, and any step before a whole section has been timed
  min_step_s: float = 15.0
  step_factor: float = 8.0  # times the longest step so far
  first_back_off_s: float = 0.25  # before a lost worker is replaced. It doubles with each failure in a row.
  max_back_off_s: float = 30.0


class StageTimer:
  """Times the stages of a request, and tells when one has made no progress for too long."""

  def __init__(self, deadlines: Deadlines, clock: Callable[[], float] = awake_s):
    self._deadlines = deadlines
    self._clock = clock
    self._running: tuple[Stage, float] | None = None  # One attribute, because another thread reads it.
    self._spent_s: dict[Stage, float] = defaultdict(float)
    self._step_s = self._longest_step_s = 0.0

  def begin(self, stage: Stage) -> None:
    """Call at each step, also within one stage."""
    self._record_lap()
    self._running = stage, self._clock()

  def so_far(self) -> Timing:
    """The request's timing up to the last `begin`."""
    return Timing(self._spent_s["composing"], self._spent_s["preparing"], self._step_s)

  def stop(self, *, whole: bool) -> Timing:
    """End a request. Only a whole section has shown every kind of step, so only that one tightens the deadline."""
    self._record_lap()
    timing = self.so_far()
    if whole:
      self._longest_step_s = max(self._longest_step_s, self._step_s)

    self._running = None
    self._spent_s.clear()
    self._step_s = 0.0
    return timing

  def overdue(self) -> str | None:
    """The missed deadline in words, if there is one."""
    if (running := self._running) is None:
      return None
    stage, since_s = running
    allowed_s = self._deadlines.loading_s if stage == "loading" else self._deadlines.preparing_s
    if stage == "composing" and self._longest_step_s:
      allowed_s = max(self._deadlines.min_step_s, self._deadlines.step_factor * self._longest_step_s)
    return f"no progress for {allowed_s:.0f} s while {stage}" if self._clock() - since_s > allowed_s else None

  def _record_lap(self) -> None:
    if self._running:
      stage, since_s = self._running
      lap_s = self._clock() - since_s
      self._spent_s[stage] += lap_s
      if stage == "composing":
        self._step_s = max(self._step_s, lap_s)


class WorkerSpec(msgspec.Struct, frozen=True):
  """What a daemon tells the worker that it starts."""

  address: str
  backend: BackendSpec
  deadlines: Deadlines


class RequestCancelled(Exception):
  """The daemon has replaced or abandoned the request that is being composed."""


@dataclass(frozen=True, eq=False)
class WorkerJob:
  """A request, and the daemon that awaits its reply."""

  peer: bytes | None  # None when the worker warms up unasked
  request: Hello | Compose

  @property
  def serial(self) -> int:
    return self.request.serial if isinstance(self.request, Compose) else 0


class WorkerService:
  """Serves one daemon at a time, and of its requests only the newest."""

  def __init__(self, server: Server, load: Callable[[], Backend], deadlines: Deadlines, yield_to: str | None = None):
    """No step starts while another process holds a lock on the file `yield_to`."""
    self._server = server
    self._yield_to = yield_to
    self._load = load
    self._timer = StageTimer(deadlines)
    self._backend: Backend | None = None
    self._current: WorkerJob | None = None  # The newest request. Any other is cancelled, so a burst collapses to its last.
    self._arrival = threading.Event()
    self._replies: queue.SimpleQueue[tuple[WorkerJob, Message]] = queue.SimpleQueue()
    self._wakeup = Wakeup()
    self._closing = False
    self._owner: bytes | None = None
    self._owner_heard_s = 0.0

  def run(self, warm_up: Hello | None = None) -> None:
    """Serve until interrupted."""
    # A cut prompt or a missing adapter is told with the next reply and not logged here, since the listener may be elsewhere.
    with collect_warnings(*SENT_WARNINGS, also_log=False) as warnings:
      listener = threading.Thread(target=self._listen, args=[warnings], daemon=True)
      listener.start()
      try:
        if warm_up:
          self._compute(WorkerJob(None, warm_up))
          log.info("The worker is ready at %s.", self._server.address)
        answered = None
        while True:
          self._arrival.wait(0.25)  # On Windows a signal does not end a wait.
          self._arrival.clear()
          if (job := self._current) and job is not answered:
            self._answer(job)
            answered = job
      finally:
        self._closing = True
        self._wakeup.set()
        listener.join()

  def _answer(self, job: WorkerJob) -> None:
    try:
      reply = self._compute(job)
    except RequestCancelled:
      self._timer.stop(whole=False)
      return
    except DeviceLost as error:
      log.error("%s", error)
      os._exit(HUNG if isinstance(error, DeviceHung) else LOST)  # Only a new process can open the device again.
    except Failure as error:
      self._timer.stop(whole=False)
      reply = Refused(error.worded(as_flag), isinstance(error, BadInput))
    self._reply(job, reply)

  def _reply(self, job: WorkerJob, reply: Message) -> None:
    self._replies.put((job, reply))
    self._wakeup.set()

  def _compute(self, job: WorkerJob) -> Message:
    def progress(stage: Stage) -> None:
      while not (isinstance(job.request, Compose) and self._current is not job):
        self._timer.begin(stage)  # Waiting for the lock counts as work, so the daemon plans for it, and never as a hang.
        if not (self._yield_to and is_locked(self._yield_to)):
          return
        time.sleep(YIELD_POLL_S)
      raise RequestCancelled

    progress("loading")
    backend = self._backend = self._backend or self._load()
    _validate(job.request, backend.geometry)
    if isinstance(job.request, Hello):
      ready = prepare_backend(backend, job.request, progress)
      return msgspec.structs.replace(ready, prepare_s=self._timer.stop(whole=False).prepare_s, cancels=True)

    if job.request.preview_frames and (pcm := backend.preview(job.request, progress)) is not None:
      self._timer.begin("composing")
      self._reply(job, Preview(serial=job.serial, pcm=pcm, timing=self._timer.so_far()))
    state, pcm = backend.compose(job.request, progress)
    timing = self._timer.stop(whole=True)
    peak_bytes = peak_host_bytes()
    return Section(
      serial=job.serial, state=state, pcm=pcm, timing=timing, peak_host_bytes=peak_bytes, device_bytes=backend.device_bytes()
    )

  def _listen(self, warnings: WarningCollector) -> None:
    while not self._closing:
      self._wakeup.wait([self._server.socket], 0.25)
      while not self._replies.empty():
        job, reply = self._replies.get()
        if job is self._current and job.peer:
          if isinstance(reply, Ready | Section):
            reply = msgspec.structs.replace(reply, warnings=warnings.take(as_flag))
          self._server.send(job.peer, reply)
          if not isinstance(reply, Preview):
            self._current = None

      for peer, message in self._server.receive():
        self._handle(peer, message)
      if stall := self._timer.overdue():
        log.error("The worker made %s, and gives up.", stall)
        os._exit(HUNG)  # A hung device would hang the clean-up too.

  def _handle(self, peer: bytes, message: ToWorker) -> None:
    now_s = awake_s()
    if isinstance(message, Hello) and (self._owner is None or now_s - self._owner_heard_s > CLAIM_S):
      self._owner = peer
    owns = peer == self._owner
    if owns:
      self._owner_heard_s = now_s

    match message:
      case Ping(awaiting):
        serial = self._current.serial if self._current else None
        self._server.send(peer, Heartbeat(awaiting, lost=not owns or awaiting not in (None, serial)))
      case Hello() | Compose() if owns:
        self._current = WorkerJob(peer, message)
        self._arrival.set()
      case Hello():
        self._server.send(peer, Refused("The worker is serving another `play`. Stop that one, or start another worker.", False))
      case Compose():
        self._server.send(peer, Heartbeat(message.serial, lost=True))
      case Cancel(cancelled) if owns and self._current and self._current.serial == cancelled != 0:
        self._current = None
      case Bye() if owns:
        self._owner = self._current = None


def _validate(request: Hello | Compose, geometry: Geometry) -> None:
  """A request may come from anywhere, and a bad one must not take the worker down."""
  if isinstance(request, Hello):
    arrays = {"reference": (request.reference, CHANNELS, geometry.frame_samples, np.inf)}
  else:
    _validate_window(request, geometry)
    if request.blend and not geometry.blends:
      raise BadInput("This back end cannot blend prompts. Send one alone.")
    if not math.isfinite(request.adapter_scale or 0):
      raise BadInput(f"An adapter's scale of {request.adapter_scale} is not a finite number. Use 1 for its full effect.")
    min_frames = 1 if request.opening else geometry.lag_frames + 1
    arrays = {
      "prefix": (request.prefix, geometry.state_width, min_frames, geometry.prefix_frames),
      "draft": (request.draft, geometry.state_width, 1, request.window_frames - _rows(request.prefix)),
      "source": (request.source, CHANNELS, geometry.frame_samples, geometry.prefix_frames * geometry.frame_samples),
    }

  for name, (array, width, min_rows, max_rows) in arrays.items():
    if array is not None and not (array.shape[1] == width and min_rows <= len(array) <= max_rows and np.isfinite(array).all()):
      raise BadInput(f"The {name} has the shape {array.shape}. It must have {min_rows} to {max_rows} finite rows of {width}.")


def _validate_window(request: Compose, geometry: Geometry) -> None:
  windows, max_guard, max_preview = (*geometry.window_frames, *geometry.long_window_frames), geometry.guard_frames, 0
  if request.draft is not None:
    if not (revision := geometry.revision):
      raise BadInput("This back end cannot revise a draft. Leave the draft out.")
    if request.prefix is None or request.source is not None or request.opening or request.final:
      raise BadInput("A revision needs a prefix, and can have no source and be no opening or final section.")
    windows, max_guard, max_preview = (revision.window_frames,), revision.guard_frames, revision.preview_frames

  if request.window_frames not in windows:
    raise BadInput(f"A window of {request.window_frames} frames is not one of {windows}.")
  if request.guard_frames > max_guard:
    raise BadInput(f"A guard of {request.guard_frames} frames is too long. Use at most {max_guard}.")
  max_preview = max(0, min(max_preview, request.kept_frames - _rows(request.prefix)))
  if request.preview_frames > max_preview:
    raise BadInput(f"A preview of {request.preview_frames} frames is too long. Use at most {max_preview}.")


def _rows(array: Floats | None) -> int:
  return 0 if array is None else len(array)
