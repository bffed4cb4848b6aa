"""Two ways for time to pass. Both drive the same conductor."""

import math
from collections.abc import Callable

import msgspec

from ace_tiny.system.clock import awake_s
from ace_tiny.units import SAMPLE_RATE
from composer.daemon.drive_scoring import DriveScorer
from composer.daemon.scheduler import PendingRequest, Scheduler
from composer.daemon.supervisor import Delivered
from composer.protocol.renderer import Advance, Position, ToRenderer
from composer.protocol.worker import Ready, Section, Timing

ASSUMED_RTF = 0.77
STEP_S, LEAST_STEP_S = 1.0, 0.001


class RealClock:
  def __init__(self) -> None:
    self._began_s = awake_s()

  def now_s(self) -> float:
    return awake_s() - self._began_s

  def drive(self, conductor: Scheduler, director: DriveScorer, delivered: list[Delivered], position: Position) -> None:
    conductor.on_position(position)
    director.act()  # before a section is reviewed, which takes a moment
    for message in delivered:
      if isinstance(message, Ready):
        conductor.on_ready(message)
      elif isinstance(message, Section):
        conductor.on_section(message)
      else:
        conductor.on_lost()
    conductor.act()


class VirtualClock:
  """A section takes `rtf` times its new length, however long it really takes, and time moves only when all is settled.

  So the sound depends on nothing but the inputs. The renderer still works while the worker does.
  With a `fault_clock`, a section whose worker is lost also takes all the time on that clock until a new one is ready.
  """

  def __init__(self, rtf: float, to_renderer: Callable[[ToRenderer], None], fault_clock: Callable[[], float] | None = None):
    self._rtf, self._to_renderer, self._fault_clock = rtf, to_renderer, fault_clock or (lambda: 0.0)
    self._job: PendingRequest | None = None
    self._job_sent_s = self._outage_s = 0.0  # on the fault clock
    self._now_s = self._played_s = 0.0
    self._until_sample = 0
    self._held: Section | None = None

  def now_s(self) -> float:
    return self._now_s

  def drive(self, conductor: Scheduler, director: DriveScorer, delivered: list[Delivered], position: Position) -> None:
    self._note_job(conductor)
    for message in delivered:
      if isinstance(message, Ready):
        conductor.on_ready(msgspec.structs.replace(message, prepare_s=0.0))
        self._outage_s = 0.0 if self._held else self._fault_clock() - self._job_sent_s
      elif isinstance(message, Section):
        self._held = message
    if position.played < self._until_sample and not position.ended:
      return
    conductor.on_position(position)
    while conductor.ready and not conductor.offer and position.played >= self._until_sample and not position.ended:
      job = conductor.job
      if job and self._now_s >= self._due_s(conductor, job):
        if not self._held or self._held.serial != job.request.serial:
          return
        conductor.on_section(self._held, Timing(self._compose_s(conductor, job)))
        self._held = None
        continue
      director.act()
      conductor.act()
      self._note_job(conductor)
      if conductor.released:
        return
      next_s = min(self._now_s + STEP_S, self._due_s(conductor, conductor.job) if conductor.job else math.inf)
      if conductor.playing:
        next_s = min(next_s, self._now_s + max(director.next_s - self._played_s, LEAST_STEP_S))
        self._played_s += next_s - self._now_s
        self._until_sample = round(self._played_s * SAMPLE_RATE)
        self._to_renderer(Advance(self._until_sample))
      self._now_s = next_s

  def _note_job(self, conductor: Scheduler) -> None:
    if conductor.job is not self._job:
      self._job, self._job_sent_s, self._outage_s = conductor.job, self._fault_clock(), 0.0

  def _compose_s(self, conductor: Scheduler, job: PendingRequest) -> float:
    assert conductor.ready
    return self._rtf * job.plan.new_frames * conductor.ready.geometry.frame_s

  def _due_s(self, conductor: Scheduler, job: PendingRequest) -> float:
    return job.sent_s + self._outage_s + self._compose_s(conductor, job)
