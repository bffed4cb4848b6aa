"""The worker's timeouts, and the timer that detects a back end that has hung."""

from collections import defaultdict
from collections.abc import Callable

import msgspec

from ace_tiny.system.clock import awake_s
from composer.backends.base import Stage
from composer.protocol.worker import Timing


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

  def stop(self, *, whole: bool) -> Timing:
    """End a request. Only a whole section has shown every kind of step, so only that one tightens the deadline."""
    self._record_lap()
    timing = Timing(self._spent_s["composing"], self._spent_s["preparing"], self._step_s)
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
