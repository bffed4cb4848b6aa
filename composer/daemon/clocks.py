"""The two clocks of a run, which decide when the scheduler hears of each event: real time, or a model of the worker's speed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ace_tiny.system.clock import awake_s
from ace_tiny.units import SAMPLE_RATE
from composer.daemon.drive_scoring import DriveScorer
from composer.daemon.scheduler import Scheduler
from composer.daemon.steering import Steering
from composer.daemon.supervisor import Delivered
from composer.music.requests import PendingRequest
from composer.protocol.renderer import Advance, Position
from composer.protocol.worker import Compose, Preview, Ready, Section, Timing

ASSUMED_RTF = 0.77
MAX_STEP_S = 1.0
MIN_STEP_S = 0.001


@dataclass
class RealClock:
  """The clock of a paced run. The scheduler hears of everything as it comes."""

  _began_s: float = field(default_factory=awake_s)

  def now_s(self) -> float:
    return awake_s() - self._began_s

  def step(
    self,
    scheduler: Scheduler,
    drive: DriveScorer,
    delivered: list[Delivered],
    position: Position,
    steering: Steering | None = None,
  ) -> None:
    """Pass on what the worker has `delivered` and the renderer's `position`, and let the scheduler act."""
    scheduler.on_position(position)
    drive.act()  # before a section is checked, which takes a moment
    for message in delivered:
      if isinstance(message, Ready):
        scheduler.on_ready(message)
      elif isinstance(message, Section):
        scheduler.on_section(message)
      elif isinstance(message, Preview):
        scheduler.on_preview(message)
      else:
        scheduler.on_lost()
    if steering:
      steering.tick(position.latency_s)
    scheduler.act()


@dataclass
class VirtualClock:
  """The clock of an unpaced run. A section takes `rtf` times its new length, however long it really takes.

  Time moves only once the worker and the renderer have caught up with it, so the sound depends on nothing but the inputs.
  The renderer still works while the worker does.
  """

  rtf: float
  fault_clock: Callable[[], float] = lambda: 0.0  # A request whose worker is lost also takes the outage's time on this clock.
  _now_s: float = 0.0
  _played_s: float = 0.0  # how far the renderer has been told to play
  _timed: Compose | None = None  # the request that the next two are about, on the fault clock
  _sent_s: float = 0.0
  _outage_s: float = 0.0
  _result: Section | None = None  # held back until it is due

  def now_s(self) -> float:
    return self._now_s

  def step(
    self,
    scheduler: Scheduler,
    drive: DriveScorer,
    delivered: list[Delivered],
    position: Position,
    steering: Steering | None = None,
  ) -> None:
    """Move time on, until it has to wait for the worker or the renderer."""
    self._note_request(scheduler)
    for message in delivered:
      if isinstance(message, Ready):
        scheduler.on_ready(msgspec.structs.replace(message, prepare_s=0.0))
        self._outage_s = 0.0 if self._result else self.fault_clock() - self._sent_s
      elif isinstance(message, Section):
        self._result = message
    if position.played < self._until_sample and not position.ended:
      return

    scheduler.on_position(position)
    while scheduler.ready and not scheduler.offer and position.played >= self._until_sample and not position.ended:
      if (pending := scheduler.requests.pending) and self._now_s >= self._due_s(scheduler):
        if not self._result or self._result.serial != pending.request.serial:
          return
        scheduler.on_section(self._result, Timing(self._compose_s(scheduler, pending)))
        self._result = None
        continue
      drive.act()
      if steering:
        steering.tick(position.latency_s)
      scheduler.act()
      self._note_request(scheduler)
      if scheduler.state.fading or scheduler.offer:
        return
      self._advance(scheduler, drive)

  @property
  def _until_sample(self) -> int:
    return round(self._played_s * SAMPLE_RATE)

  def _advance(self, scheduler: Scheduler, drive: DriveScorer) -> None:
    """Move on to the next result or drive event."""
    next_s = min(self._now_s + MAX_STEP_S, self._due_s(scheduler))
    if scheduler.state.playing:
      next_s = min(next_s, self._now_s + max(drive.next_s - self._played_s, MIN_STEP_S))
      self._played_s += next_s - self._now_s
      scheduler.to_renderer(Advance(self._until_sample))
    self._now_s = next_s

  def _note_request(self, scheduler: Scheduler) -> None:
    request = scheduler.requests.pending.request if scheduler.requests.pending else None
    if request is not self._timed:
      self._timed = request
      self._sent_s = self.fault_clock()
      self._outage_s = 0.0

  def _compose_s(self, scheduler: Scheduler, pending: PendingRequest) -> float:
    return self.rtf * pending.plan.new_frames * scheduler.geometry.frame_s

  def _due_s(self, scheduler: Scheduler) -> float:
    pending = scheduler.requests.pending
    return pending.sent_s + self._outage_s + self._compose_s(scheduler, pending) if pending else math.inf
