"""One run, from starting the other two processes to seeing them gone."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.child_process import ChildProcess
from ace_tiny.system.clock import awake_s
from ace_tiny.system.heap import give_back_sections
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.backends.base import BackendSpec
from composer.daemon.clocks import ASSUMED_RTF, RealClock, VirtualClock
from composer.daemon.control_server import ControlThread
from composer.daemon.drive_scoring import DriveScorer
from composer.daemon.run_config import RunConfig
from composer.daemon.scheduler import Scheduler
from composer.daemon.steering import Steering
from composer.daemon.supervisor import RemoteWorker, WorkerSupervisor
from composer.drive.feeds import Feed, LiveFeed
from composer.music.gesture_sounds import VOICES, synthesise
from composer.protocol.addresses import IPC, control_address, runtime_folder
from composer.protocol.control import MAX_COMMAND_BYTES, Ask, Command, Reply, Sense, Status, Steer, Steered
from composer.protocol.renderer import Controls, Duck, FromRenderer, Position, ToRenderer
from composer.protocol.sockets import AddressInUse, Peer, Server, wait
from composer.protocol.wire import Refused
from composer.renderer.spec import Destination, RendererSpec
from composer.status import StatusTracker
from composer.worker.deadlines import Deadlines

TICK_S = 0.05
INTERRUPT_FADE_S = 1.0
RENDERER_SILENCE_S = 30.0
RELEASE_WITHIN_S = 15.0  # An output that takes no sound cannot fade.
LOG_POSITION_EVERY_S = 5.0
MOST_FAILURES = 5  # in a row, when there is no listener to keep trying for

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SessionSetup:
  """Where a run's work is done, and where its sound goes."""

  worker: BackendSpec | RemoteWorker
  destination: Destination
  assumed_rtf: float = ASSUMED_RTF
  charges_faults: bool = False  # Then a lost worker costs its real time on the virtual clock, and so changes the sound.
  control: str | None = None
  on_control: Callable[[str], None] = lambda _: None  # told the control socket's address, once that listens
  on_status: Callable[[Status], None] = lambda _: None  # told each status that is published, and the last
  feed: Feed | None = None  # of a drive. Without one, a paced run still takes readings from its clients.
  warm_up: Path | bytes | None = None  # an audio file, or its content
  deadlines: Deadlines = field(default_factory=Deadlines)
  listeners: tuple[events.Listener, ...] = ()
  archive_error: Callable[[], str | None] = lambda: None  # why the listener that keeps an archive has stopped


class Session:
  def __init__(self, brief: RunConfig, setup: SessionSetup):
    self._brief, self._setup, self._paced = brief, setup, setup.destination.paced
    fault_clock = awake_s if setup.charges_faults else None
    self._clock = RealClock() if self._paced else VirtualClock(setup.assumed_rtf, self._to_renderer, fault_clock)
    self._summary = StatusTracker()
    self._log = events.EventLog(self._clock.now_s, [self._summary, *setup.listeners])
    self._conductor = Scheduler(brief, self._log, lambda request: self._supervisor.submit(request), self._to_renderer)
    self._steering = Steering(brief.score, self._conductor, self._log, self._to_renderer, self._paced)
    self._feed = setup.feed or LiveFeed(clock=awake_s)
    self._director = DriveScorer(self._feed, self._conductor, self._log, self._to_renderer)
    self._position, self._logged = Position(), (0.0, Position())
    self._interrupted = False
    self._failure: Failure | None = None
    self._archive_error: str | None = None
    self._heard_s, self._released_s, self._ducked_until_s = awake_s(), 0.0, 0.0

  def interrupt(self) -> None:
    """End with a short fade. Safe in a signal handler, or from another thread."""
    self._interrupted = True

  def status(self) -> Status:
    """The one account of the run's state, which `status`, the page and the report all give."""
    self._summary(events.Heard(self._position))  # fresher than the log keeps
    if (status := self._summary.status()).phase == "ended":
      return status
    duck_s = max(0.0, self._ducked_until_s - status.seconds)
    return msgspec.structs.replace(status, coming=self._steering.coming(self._position.latency_s), duck_s=duck_s)

  def run(self, on_tick: Callable[[Status], None] = lambda _: None) -> Status:
    """Play to the end. A failure before the first sound is raised; after it, the sound is kept and the status tells."""
    give_back_sections()
    with contextlib.ExitStack() as stack:
      self._open(stack)
      try:
        while not self._position.ended:
          self._tick()
          on_tick(self._publish())
      except Failure as failure:
        self._failure = self._failure or failure
    if self._position.error:
      self._failure = Failure(f"{self._position.error} {self._failure or ''}".strip())
    self._log_archive_error()
    self._log.add(events.Heard(self._position))
    self._log.add(events.Ended(str(self._failure) if self._failure else None))
    status = self._publish()
    if self._failure and not self._position.played:
      raise self._failure
    return status

  def _publish(self) -> Status:
    status = self._control.status = self.status()
    self._setup.on_status(status)
    return status

  def _open(self, stack: contextlib.ExitStack) -> None:
    brief, setup = self._brief, self._setup
    server = stack.enter_context(_control_server(setup.control))
    self._control = stack.enter_context(contextlib.closing(ControlThread(server)))
    setup.on_control(server.address)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="run-", dir=runtime_folder()))
    self._warm_up_copy = Path(folder, "warm-up")
    lyrics, modelled_rtf = brief.score.opening.prompt.lyrics, None if self._paced else setup.assumed_rtf
    wish = events.TargetRecord.of(brief.score.opening)
    self._log.add(
      events.Began(seed=brief.seed, modelled_rtf=modelled_rtf, lyrics=lyrics, lyrics_from_s=brief.lyrics_from_s, wish=wish)
    )
    self._publish()
    spec = RendererSpec(
      address=f"{IPC}{folder}/renderer",
      destination=setup.destination,
      total_samples=brief.total_samples,
      warm_up=self._warm_up_file() if self._paced else None,
    )
    self._renderer = ChildProcess("composer.renderer", spec, keeps_stdout=True)
    stack.callback(self._renderer.end, grace_s=5.0)
    self._link = Peer(spec.address, FromRenderer)
    stack.callback(self._link.close, 0)
    self._to_renderer(Controls())  # It answers whoever spoke last.
    if brief.resumed and brief.resumed.levels != Steer():
      self._steering.steer(brief.resumed.levels, latency_s=0.0)
    hello = brief.hello(self._paced)
    self._supervisor = WorkerSupervisor(setup.worker, f"{IPC}{folder}/worker", hello, self._log, setup.deadlines)
    stack.callback(self._supervisor.close)
    if self._paced:  # Made on first use, a stinger would come late.
      for voice in VOICES.values():
        synthesise(voice)

  def _warm_up_file(self) -> str | None:
    if not isinstance(warm_up := self._setup.warm_up, bytes):
      return str(warm_up) if warm_up else None
    with contextlib.suppress(OSError):  # The music needs no warm-up sound.
      self._warm_up_copy.write_bytes(warm_up)
      return str(self._warm_up_copy)
    return None

  def _tick(self) -> None:
    conductor, worker = self._conductor, self._supervisor.link
    sources = [self._link.socket, self._control.arrival.descriptor]
    if self._control.arrival.descriptor in wait(
      [*sources, worker.socket] if worker and not conductor.released else sources, TICK_S
    ):
      self._control.arrival.hush()
    self._hear_renderer()
    try:
      self._clock.drive(conductor, self._director, [] if conductor.released else self._supervisor.poll(), self._position)
      self._require_hope()
    except Failure as failure:
      self._failure, self._interrupted = failure, True
    if self._interrupted:
      self._interrupted = False
      conductor.release(INTERRUPT_FADE_S)
    # A command waits the moment that the renderer takes to answer a splice, so that it meets a settled timeline.
    for command in () if conductor.offer else self._control.commands():
      reply = self._answer(command)
      self._publish()  # first, so that whoever has the reply finds the command in the status
      self._control.reply(reply)
    self._log_position()
    self._log_archive_error()

  def _hear_renderer(self) -> None:
    gone, now_s = self._renderer.exit_code is not None, awake_s()
    for message in self._link.receive():
      if isinstance(message, Refused):
        raise Failure(f"The renderer refused a message. {message.message}")
      if not self._position.played:  # The renderer has read it, and a daemon that is killed could not remove it.
        self._warm_up_copy.unlink(missing_ok=True)
      self._position, self._heard_s, gone = message, now_s, False
    if gone and not wait([self._link.socket], 1.0):
      raise Failure(f"The renderer ended with code {self._renderer.exit_code}, so the sound stopped. Start `play` again.")
    if now_s - self._heard_s > RENDERER_SILENCE_S:
      raise Failure(f"The renderer has not answered for {RENDERER_SILENCE_S:g} s. Start `play` again.")
    if self._conductor.released:
      self._released_s = self._released_s or now_s
      if now_s - self._released_s > RELEASE_WITHIN_S:
        raise Failure("The output takes no more sound, so the music could not fade. Check what reads it.")

  def _require_hope(self) -> None:
    if self._conductor.released or (self._paced and self._conductor.playing):
      return
    if self._supervisor.failures >= MOST_FAILURES:
      raise Failure(f"The worker failed {MOST_FAILURES} times in a row. Run `ace-tiny doctor`, or try --kernels plain.")
    self._conductor.require_hope()

  def _answer(self, command: Command) -> Reply:
    try:
      if isinstance(command, Ask):
        return self.status()
      if isinstance(command, Steer):
        return self._steering.steer(command, self._position.latency_s)
      if isinstance(command, Sense):
        return self._sense(command)
      return self._steering.stop(command)
    except BadInput as error:
      return Refused(str(error))

  def _sense(self, command: Sense) -> Steered:
    if not (self._paced and isinstance(self._feed, LiveFeed)):
      raise BadInput("Only a paced `play` takes a live drive. Play with --realtime, or to a speaker.")
    self._feed.take(command.reading)
    return Steered(None)

  def _log_position(self) -> None:
    (then_s, then), now = self._logged, self._position
    counted = (now.fallback_loops, now.underruns) != (then.fallback_loops, then.underruns)
    if counted or self._clock.now_s() - then_s >= LOG_POSITION_EVERY_S:
      self._logged = self._clock.now_s(), now
      self._log.add(events.Heard(now))

  def _log_archive_error(self) -> None:
    if not self._archive_error and (error := self._setup.archive_error()):
      self._archive_error = error
      self._log.add(events.ArchiveStopped(error))

  def _to_renderer(self, message: ToRenderer) -> None:
    if isinstance(message, Duck):
      self._ducked_until_s = self._position.played / SAMPLE_RATE + message.duration_s
    if not self._link.send(message, within_s=RENDERER_SILENCE_S):
      raise Failure("The renderer takes no more messages. Start `play` again.")


def _control_server(address: str | None) -> Server:
  try:
    return Server(control_address(address), Command, max_bytes=MAX_COMMAND_BYTES)
  except AddressInUse:
    if address:
      raise
    own = f"{control_address()}-{os.getpid()}"
    log.info("Another `play` is running. To steer this one, give --control %s", own)
    return Server(own, Command, max_bytes=MAX_COMMAND_BYTES)
