"""Keeps a worker answering: starts it, watches it, replaces it, and sends it the same request again."""

import os
import signal
from dataclasses import dataclass

import msgspec

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.child_process import ChildProcess
from ace_tiny.system.clock import awake_s
from composer import events
from composer.backends.base import BackendSpec
from composer.protocol.addresses import CurveKey
from composer.protocol.sockets import Peer
from composer.protocol.wire import Refused
from composer.protocol.worker import Bye, Compose, FromWorker, Heartbeat, Hello, Ping, Ready, Section, same_model
from composer.worker.deadlines import Deadlines
from composer.worker.service import GRACE_S, HUNG, WorkerSpec

PING_EVERY_S = 0.5
HANGS_WITH_GRAPHS = 2


@dataclass(frozen=True)
class RemoteWorker:
  """A worker that someone else started."""

  address: str
  key: CurveKey | None = None


Delivered = Ready | Section | events.WorkerLost


class WorkerSupervisor:
  """It keeps real time, even in a run on the virtual clock."""

  def __init__(
    self,
    worker: BackendSpec | RemoteWorker,
    own_address: str,
    hello: Hello,
    log: events.EventLog,
    deadlines: Deadlines,
  ):
    self._worker, self._hello, self._log, self._deadlines = worker, hello, log, deadlines
    self._remote = worker if isinstance(worker, RemoteWorker) else RemoteWorker(own_address)
    self._name = os.urandom(8).hex().encode()
    self._child: ChildProcess | None = None
    self.link: Peer | None = None
    self._request: Compose | None = None
    self._first: Ready | None = None
    self._ready = self._ever_heard = False
    self._delivered: list[Delivered] = []
    self._began_s = self._start_at_s = self._pinged_s = awake_s()
    self._unanswered = self._hangs = 0  # Pings are counted, not timed, so a daemon that was busy blames nobody.
    self.failures = 0  # since the last section

  def submit(self, request: Compose) -> None:
    self._request = request
    if self.link and self._ready:
      self.link.send(request)

  def poll(self) -> list[Delivered]:
    """Do what is due, and return what the worker has delivered, and its loss."""
    if self.link is None:
      if awake_s() >= self._start_at_s and (self._child is None or self._child.exit_code is not None):
        self._start()  # Only once the last one is gone, and has let go of the device.
      return []
    self._delivered = []
    for message in list(self.link.receive()):
      if self.link:
        self._take(message)
    if self.link and self._child and (code := self._child.exit_code) is not None:
      died = f"was killed by {signal.strsignal(-code)!r}" if code < 0 else f"exited with code {code}"
      self._lose("hung" if code == HUNG else died, hung=code == HUNG)
    elif self.link and awake_s() - self._pinged_s >= PING_EVERY_S:
      self._ping(self.link)
    return self._delivered

  def close(self) -> None:
    if self.link:
      self.link.send(Bye())
      self.link.close(0 if self._child else 200)
    if self._child:
      self._child.end(GRACE_S)

  def _start(self) -> None:
    if isinstance(backend := self._worker, BackendSpec):
      if self._hangs >= HANGS_WITH_GRAPHS:
        backend = msgspec.structs.replace(backend, choice=msgspec.structs.replace(backend.choice, graphs=False))
      if self._child:
        self._child.end(0)
      self._child = ChildProcess("composer.worker", WorkerSpec(self._remote.address, backend, self._deadlines))
      self._log.add(events.WorkerStarted(self._child.pid, backend.choice.graphs))
    self.link = Peer(self._remote.address, FromWorker, self._remote.key, self._name)
    self.link.send(self._hello)

  @property
  def _awaiting(self) -> int | None:
    return 0 if not self._ready else self._request.serial if self._request else None

  def _ping(self, link: Peer) -> None:
    if self._unanswered * PING_EVERY_S < self._deadlines.silence_s:
      self._pinged_s, self._unanswered = awake_s(), self._unanswered + 1
      link.send(Ping(self._awaiting))
    elif self._child or self._ever_heard:
      self._lose(f"did not answer for {self._deadlines.silence_s:g} s", hung=True)
    else:
      address = self._remote.address
      raise Failure(
        f"No worker answers at {address}. Start one with `ace-tiny worker --bind`, and give both the same key, or none."
      )

  def _take(self, message: FromWorker) -> None:
    self._unanswered, self._ever_heard = 0, True
    for text in message.warnings if isinstance(message, Ready | Section) else ():
      self._log.add(events.Warned(text))
    match message:
      case Heartbeat(awaiting, lost=True) if awaiting == self._awaiting:
        self._lose("has restarted, or its link dropped")
      case Refused(text, bad_input):
        if self._first is None:
          raise BadInput(text) if bad_input else Failure(text)
        self._lose(f"refused a request ({text})")
      case Ready() if not self._ready:
        self._on_ready(message)
        self._delivered.append(message)
      case Section() if self._request and message.serial == self._request.serial:
        self._request, self.failures = None, 0
        self._delivered.append(message)

  def _on_ready(self, ready: Ready) -> None:
    first = self._first = self._first or ready
    if ready.geometry != first.geometry or not same_model(ready.provenance, first.provenance):
      raise Failure("The worker came back with another model, which cannot go on from this music. Start `play` again.")
    self._ready = True
    # The next worker must not keep the music waiting for a planner whose answer is known.
    self._hello = msgspec.structs.replace(self._hello, prompt=ready.planned or self._hello.prompt, planner_seed=None)
    self._log.add(events.WorkerReady(geometry=ready.geometry, provenance=ready.provenance, after_s=awake_s() - self._began_s))
    if self._request:
      self.submit(self._request)

  def _lose(self, reason: str, *, hung: bool = False) -> None:
    assert self.link
    self.link.close(0)
    if self._child:
      self._child.kill()  # With no SIGTERM first: a device that hangs does so in its clean-up too.
    back_off_s = min(self._deadlines.first_back_off_s * 2 ** min(self.failures, 32), self._deadlines.most_back_off_s)
    self._start_at_s = awake_s() + back_off_s
    self.link, self._ready, self._unanswered = None, False, 0
    self.failures, self._hangs = self.failures + 1, self._hangs + hung
    self._log.add(lost := events.WorkerLost(reason))
    self._delivered.append(lost)
