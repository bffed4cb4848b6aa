"""Runs the daemon's loop, from starting the worker and the renderer to seeing them gone."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import msgspec

from ace_tiny.errors import BadInput, Failure, Setting, as_flag
from ace_tiny.system.clock import awake_s
from ace_tiny.system.heap import limit_heap_growth
from composer import events
from composer.archive.writer import EventWriter
from composer.backends.base import BackendSpec
from composer.bank.store import Bank
from composer.daemon.banking import Banking
from composer.daemon.clocks import ASSUMED_RTF, RealClock, VirtualClock
from composer.daemon.control_server import ControlThread
from composer.daemon.drive_scoring import DriveScorer
from composer.daemon.renderer_link import RendererLink
from composer.daemon.run_config import RunConfig
from composer.daemon.scheduler import Scheduler
from composer.daemon.steering import Steering
from composer.daemon.supervisor import RemoteWorker, WorkerSupervisor
from composer.drive.event_feeds import Feed, LiveFeed
from composer.music.gesture_sounds import VOICES, synthesise
from composer.phases import Phase, Trigger
from composer.protocol.control import MAX_COMMAND_BYTES, Ask, Command, Reply, Status
from composer.protocol.renderer import Position
from composer.protocol.sockets import IPC, AddressInUse, Server, control_address, runtime_folder
from composer.protocol.wire import Refused
from composer.renderer.spec import Destination
from composer.status import StatusTracker
from composer.worker.service import Deadlines

TICK_S = 0.05
INTERRUPT_FADE_S = 1.0
LOG_POSITION_EVERY_S = 5.0
MAX_WORKER_FAILURES = 5  # in a row, when there is no listener to keep trying for

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SessionSetup:
  """A run's worker, output and listeners. A paced destination runs on the real clock, and any other on the virtual one."""

  worker: BackendSpec | RemoteWorker
  destination: Destination
  assumed_rtf: float = ASSUMED_RTF
  charges_faults: bool = False  # Then a lost worker costs its real time on the virtual clock, and so changes the sound.
  control: str | None = None
  on_control: Callable[[str], None] = lambda _: None  # told the control socket's address, once that listens
  on_status: Callable[[Status], None] = lambda _: None  # told each status that is published, and the last
  feed: Feed | None = None  # of a drive. Without one, a paced run still takes readings from its clients.
  warm_up: Path | bytes | None = None  # an audio file, or its content
  bank: Bank | None = None  # What it holds changes from run to run, and so does the sound.
  deadlines: Deadlines = field(default_factory=Deadlines)
  listeners: tuple[events.Listener, ...] = ()
  archive_error: Callable[[], str | None] = lambda: None  # why the listener that keeps an archive has stopped

  def with_archive(self, writer: EventWriter) -> Self:
    """A setup whose events go to `writer`, and whose sound the renderer stores beside them."""
    destination = msgspec.structs.replace(self.destination, archive=writer.paths)
    return replace(self, destination=destination, listeners=(*self.listeners, writer), archive_error=lambda: writer.error)


class Session:
  """Connects a scheduler to its clock, its worker, its renderer and its control socket, for one run."""

  def __init__(self, config: RunConfig, setup: SessionSetup):
    self._setup = setup
    self._paced = setup.destination.paced
    fault_clock = awake_s if setup.charges_faults else lambda: 0.0
    self._clock = RealClock() if self._paced else VirtualClock(setup.assumed_rtf, fault_clock)
    self._tracker = StatusTracker()
    self._log = events.EventLog(self._clock.now_s, [self._tracker, *setup.listeners])
    self._renderer = RendererLink()

    self._bank_thread = ThreadPoolExecutor(1, "bank")
    banking = Banking(setup.bank, config.seed, self._bank_thread if self._paced else None) if setup.bank else None
    self._scheduler = Scheduler(
      config,
      self._log,
      lambda request: self._supervisor.submit(request),
      self._renderer.send,
      paced=self._paced,
      banking=banking,
      cancel=lambda: self._supervisor.cancel(),
    )
    feed = setup.feed or LiveFeed()
    self._steering = Steering(self._scheduler, feed, self._paced, wall_clock=time.time if self._paced else None)
    self._drive = DriveScorer(self._scheduler, feed)

    self._interrupted = False
    self._failure: Failure | None = None
    self._logged_position = events.Heard(Position())
    self._logged_archive_error: str | None = None

  def interrupt(self) -> None:
    """End with a short fade. Safe in a signal handler, or from another thread."""
    self._interrupted = True

  def status(self) -> Status:
    """The one account of the run's state, which `status`, the page and the report all give."""
    self._tracker(events.Heard(self._renderer.position))  # fresher than the log keeps
    status = self._tracker.status()
    if self._scheduler.state.phase is Phase.ENDED:
      return status
    return msgspec.structs.replace(
      status,
      coming=self._steering.coming(self._renderer.position.latency_s),
      queue=self._steering.playlist.names,
      adapters=self._scheduler.ready.adapters if self._scheduler.ready else (),
      duck_s=max(0.0, self._renderer.ducked_until_s - status.seconds),
    )

  def run(self, on_tick: Callable[[Status], None] = lambda _: None) -> Status:
    """Play to the end. A failure before the first sound is raised; after it, the sound is kept and the status tells."""
    limit_heap_growth()
    with contextlib.ExitStack() as stack:
      self._open(stack)
      try:
        while not self._renderer.position.ended:
          self._tick()
          on_tick(self._publish())
      except Failure as failure:
        self._failure = self._failure or failure
    return self._end()

  def _open(self, stack: contextlib.ExitStack) -> None:
    """Open the control socket and start the other two processes, until `stack` closes."""
    config = self._scheduler.config
    stack.enter_context(self._bank_thread)
    server = stack.enter_context(_control_server(self._setup.control))
    self._control = stack.enter_context(contextlib.closing(ControlThread(server)))
    self._setup.on_control(server.address)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="run-", dir=runtime_folder()))

    self._log.add(
      events.Began(
        seed=config.seed,
        modelled_rtf=None if self._paced else self._setup.assumed_rtf,
        lyrics=config.score.opening.prompt.lyrics,
        lyrics_from_s=config.lyrics_from_s,
        target=events.TargetRecord.of(config.score.opening),
      )
    )
    self._publish()

    self._renderer.start(stack, folder, self._setup.destination, config.total_samples, self._setup.warm_up)
    self._steering.resume()
    hello = config.hello(self._paced)
    self._supervisor = WorkerSupervisor(self._setup.worker, f"{IPC}{folder}/worker", hello, self._log, self._setup.deadlines)
    stack.callback(self._supervisor.close)
    if self._paced:  # Made on first use, a stinger would come late.
      for voice in VOICES.values():
        synthesise(voice)

  def _tick(self) -> None:
    """Wait for something to happen, pass it to the scheduler, and answer the clients."""
    state = self._scheduler.state
    sources = [self._renderer.peer.socket]
    if self._supervisor.link and not state.fading:
      sources.append(self._supervisor.link.socket)
    self._control.arrival.wait(sources, TICK_S)

    self._renderer.receive(fading=state.fading)
    try:
      delivered = [] if state.fading else self._supervisor.poll(has_listener=self._paced and state.playing)
      self._clock.step(self._scheduler, self._drive, delivered, self._renderer.position, self._steering)
      self._require_retries_left()
    except Failure as failure:
      self._failure = failure
      self.interrupt()
    if self._interrupted:
      self._interrupted = False
      self._scheduler.fade_out(INTERRUPT_FADE_S)

    # A command waits the moment that the renderer takes to answer a splice, so that the timeline that it meets is known.
    for _ in range(self._control.waiting):
      if self._scheduler.offer:
        break
      reply = self._answer(self._control.next_command())
      self._publish()  # first, so that whoever has the reply finds the command in the status
      self._control.reply(reply)
    self._log_position()
    self._log_archive_error()

  def _end(self) -> Status:
    position = self._renderer.position
    failure = self._failure
    if position.error:
      failure = Failure(position.error, " ", *failure.parts) if failure else Failure(position.error)
    self._scheduler.state.fire(Trigger.END)
    self._log_archive_error()
    self._log.add(events.Heard(position))
    self._log.add(events.Ended(failure.worded(as_flag) if failure else None))

    status = self._publish()
    if failure and not position.played:
      raise failure
    return status

  def _publish(self) -> Status:
    status = self._control.status = self.status()
    self._setup.on_status(status)
    return status

  def _require_retries_left(self) -> None:
    """Give up after too many failures in a row, unless someone is already listening."""
    if self._scheduler.state.fading or (self._paced and self._scheduler.state.playing):
      return
    if self._supervisor.failures >= MAX_WORKER_FAILURES:
      cause = f"The worker failed {MAX_WORKER_FAILURES} times in a row."
      raise Failure(f"{cause} Run `ace-tiny doctor`, or try ", Setting("kernels", "plain"), ".")
    self._scheduler.requests.require_retries_left()

  def _answer(self, command: Command) -> Reply:
    try:
      return self.status() if isinstance(command, Ask) else self._steering.answer(command, self._renderer.position.latency_s)
    except BadInput as error:
      return Refused(error.worded(as_flag))

  def _log_position(self) -> None:
    now = events.Heard(self._renderer.position, t_s=self._clock.now_s())
    last = self._logged_position
    counted = (now.position.fallback_loops, now.position.underruns) != (last.position.fallback_loops, last.position.underruns)
    if counted or now.t_s - last.t_s >= LOG_POSITION_EVERY_S:
      self._logged_position = now
      self._log.add(now)

  def _log_archive_error(self) -> None:
    if not self._logged_archive_error and (error := self._setup.archive_error()):
      self._logged_archive_error = error
      self._log.add(events.ArchiveStopped(error))


def _control_server(address: str | None) -> Server:
  """If the default address is taken, a second `play` gets one of its own."""
  try:
    return Server(control_address(address), Command, max_bytes=MAX_COMMAND_BYTES)
  except AddressInUse:
    if address:
      raise
    own = f"{control_address()}-{os.getpid()}"
    log.info("Another `play` is running. To steer this one, give --control %s", own)
    return Server(own, Command, max_bytes=MAX_COMMAND_BYTES)
