"""Keeps the daemon connected to a worker: pings it, has a lost one replaced, and resends the request in flight.

Starting, killing and the back-off are `ProcessSupervisor`'s. This file adds the worker's protocol.
"""

import os
import signal
from dataclasses import dataclass

import msgspec

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system import usb_cards
from ace_tiny.system.child_process import START_PATIENCE, ProcessSupervisor
from ace_tiny.system.clock import awake_s
from composer import events
from composer.backends.base import BackendSpec
from composer.protocol.sockets import CurveKey, Peer
from composer.protocol.wire import Refused
from composer.protocol.worker import Bye, Cancel, Compose, FromWorker, Heartbeat, Hello, Ping, Preview, Ready, Section, same_model
from composer.worker.service import HUNG, LOST, Deadlines, WorkerSpec

PING_EVERY_S = 0.5
MAX_HANGS_WITH_GRAPHS = 2  # After that, workers launch their kernels one by one.

Delivered = Ready | Preview | Section | events.WorkerLost


@dataclass(frozen=True)
class RemoteWorker:
  """A worker that someone else started."""

  address: str
  key: CurveKey | None = None


class WorkerSupervisor:
  """The daemon's end of a child or remote worker. It keeps real time, even in a run on the virtual clock."""

  def __init__(
    self,
    worker: BackendSpec | RemoteWorker,
    own_address: str,
    hello: Hello,
    log: events.EventLog,
    deadlines: Deadlines,
  ):
    self._worker = worker
    self._hello = hello
    self._log = log
    self._deadlines = deadlines
    self._endpoint = worker if isinstance(worker, RemoteWorker) else RemoteWorker(own_address)
    self._identity = os.urandom(8).hex().encode()
    self._process = ProcessSupervisor(
      "composer.worker", first_back_off_s=deadlines.first_back_off_s, max_back_off_s=deadlines.max_back_off_s
    )
    self.link: Peer | None = None
    self._request: Compose | None = None
    self._first_ready: Ready | None = None
    # The USB card that a worker has used, as DEV spells it. While it is away a new worker must fail, and not settle on the CPU.
    self._card: str | None = None
    self._ready = self._ever_heard = self._is_starting = False
    self._delivered: list[Delivered] = []
    self._began_s = self._pinged_s = awake_s()
    self._unanswered_pings = self._hangs = 0  # Pings are counted, not timed, so a daemon that was busy blames nobody.

  @property
  def failures(self) -> int:
    """How many workers were lost since the last section."""
    return self._process.failures

  def submit(self, request: Compose) -> None:
    """Send a request now, or once a worker is ready. It replaces any other in flight."""
    self._request = request
    if self.link and self._ready:
      self.link.send(request)

  def cancel(self) -> None:
    """Abandon the request in flight. A worker that cannot is left to finish, and its answer is ignored."""
    request, self._request = self._request, None
    if request and self.link and self._ready and self._first_ready and self._first_ready.cancels:
      self.link.send(Cancel(request.serial))

  def poll(self, *, has_listener: bool = False) -> list[Delivered]:
    """Do what is due, and return what the worker has delivered, and its loss.

    A first worker that cannot start ends the run, unless banked music already `has_listener`: a card may get its power late.
    A card that has been open is awaited either way.
    """
    if self.link is None:
      if self._process.may_start:
        self._start()
      return []

    self._delivered = []
    for message in list(self.link.receive()):
      if self.link:
        self._handle(message, has_listener)

    code = self._process.child.exit_code if self._process.child else None
    if self.link and code is not None:
      if code == LOST:
        self._keep_to_card()
      died = f"was killed by {signal.strsignal(-code)!r}" if code < 0 else f"exited with code {code}"
      self._lose({HUNG: "hung", LOST: "lost its device"}.get(code, died), hung=code == HUNG)
    elif self.link and awake_s() - self._pinged_s >= PING_EVERY_S:
      if self._first_ready is None and self._process.child and usb_cards.has_card_open(self._process.child.pid):
        self._keep_to_card()
      self._ping(self.link)
    return self._delivered

  def close(self) -> None:
    if self.link:
      self.link.send(Bye())
      self.link.close(0 if self._process.child else 200)
    self._process.end()

  def _start(self) -> None:
    if isinstance(backend := self._worker, BackendSpec):
      if self._hangs >= MAX_HANGS_WITH_GRAPHS:
        backend = msgspec.structs.replace(backend, choice=msgspec.structs.replace(backend.choice, graphs=False))
      env = {"DEV": self._card} if self._card else {}
      self._connect()  # first, so that the child finds any port file that this writes
      child = self._process.start(WorkerSpec(self._endpoint.address, backend, self._deadlines), env)
      self._is_starting = True
      self._log.add(events.WorkerStarted(child.pid, backend.choice.graphs))
    else:
      self._connect()

  def _connect(self) -> None:
    self.link = Peer(self._endpoint.address, FromWorker, self._endpoint.key, self._identity)
    self.link.send(self._hello)

  def _keep_to_card(self) -> None:
    """For a worker that is on a USB card, and may not live to name it in its Ready."""
    self._card = self._card or os.environ.get("DEV") or usb_cards.TARGET

  @property
  def _awaiting(self) -> int | None:
    """The serial number of the reply that is due. That of a Hello is 0."""
    if not self._ready:
      return 0
    return self._request.serial if self._request else None

  def _ping(self, link: Peer) -> None:
    silence_s = self._deadlines.silence_s * (START_PATIENCE if self._is_starting else 1)
    if self._unanswered_pings * PING_EVERY_S < silence_s:
      self._pinged_s = awake_s()
      self._unanswered_pings += 1
      link.send(Ping(self._awaiting))
    elif self._process.child or self._ever_heard:
      self._lose(f"did not answer for {silence_s:g} s", hung=True)
    else:
      raise Failure(
        f"No worker answers at {self._endpoint.address}. "
        "Start one with `ace-tiny worker --bind`, and give both the same key, or none."
      )

  def _handle(self, message: FromWorker, has_listener: bool) -> None:
    self._unanswered_pings = 0
    self._ever_heard, self._is_starting = True, False
    for text in message.warnings if isinstance(message, Ready | Section) else ():
      self._log.add(events.Warned(text))

    match message:
      case Heartbeat(awaiting, lost=True) if awaiting == self._awaiting:
        self._lose("has restarted, or its link dropped")
      case Refused(text, bad_input):
        if self._first_ready is None and (bad_input or not (has_listener or self._card)):
          raise BadInput(text) if bad_input else Failure(text)
        self._lose(f"refused a request ({text})")
      case Ready() if not self._ready:
        self._on_ready(message)
        self._delivered.append(message)
      case Preview() if self._request and message.serial == self._request.serial:
        self._delivered.append(message)
      case Section() if self._request and message.serial == self._request.serial:
        self._request = None
        self._process.failures = 0
        self._delivered.append(message)

  def _on_ready(self, ready: Ready) -> None:
    first = self._first_ready = self._first_ready or ready
    if ready.geometry != first.geometry or not same_model(ready.provenance, first.provenance):
      raise Failure("The worker came back with another model, which cannot go on from this music. Start `play` again.")
    self._ready = True
    device = ready.provenance.get("device", "")
    self._card = device if usb_cards.is_usb(device) else None
    # The next worker must not keep the music waiting for a planner whose answer is known.
    self._hello = msgspec.structs.replace(self._hello, prompt=ready.planned or self._hello.prompt, planner_seed=None)
    self._log.add(events.WorkerReady(geometry=ready.geometry, provenance=ready.provenance, after_s=awake_s() - self._began_s))
    if self._request:
      self.submit(self._request)

  def _lose(self, reason: str, *, hung: bool = False) -> None:
    assert self.link
    self.link.close(0)
    self.link = None
    self._process.fail()
    self._ready = False
    self._unanswered_pings = 0
    self._hangs += hung

    lost = events.WorkerLost(reason)
    self._log.add(lost)
    self._delivered.append(lost)
