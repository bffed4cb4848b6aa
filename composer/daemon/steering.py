"""Carries out a client's commands: `steer`, `stop`, and the readings of a live drive. A schedule and a queue use it too.

A new steering command is a field of `Steer` in composer/protocol/control.py, and a step of `Steering.steer` here. Levels and
cues go straight to the renderer. A change of the music goes to the scheduler, as the target that music/commands.py makes of it.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec

from ace_tiny.errors import BadInput, as_flag
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.daemon.scheduler import Scheduler
from composer.drive.event_feeds import Feed, LiveFeed
from composer.music.commands import MOVING_FIELDS, Change, Intensity, TimedMoves, change
from composer.music.playlist import HOLD_S, Playlist, QueuedRequest
from composer.music.roles import match_name, normalize_name
from composer.music.score import MusicTarget
from composer.protocol.control import Coming, Sense, Steer, Steered, Stop, Stopping
from composer.protocol.renderer import NOTICE_S, Controls, Cue, Duck
from composer.protocol.worker import NO_ADAPTER

AT_ONCE_S = 0.05
RENDERER_CONTROLS = ("gain_db", "lowpass_hz", "paused")  # the fields that `Steer` and `Controls` share
MOVABLE = (*MOVING_FIELDS, "caption", "state", "adapter", "gain_db", "lowpass_hz")


@dataclass
class Steering:
  """Answers the commands that change a run. One that is refused raises BadInput, and changes nothing."""

  scheduler: Scheduler
  feed: Feed
  paced: bool
  wall_clock: Callable[[], float] | None = time.time  # None takes the time of day from how much has been played.
  _controls: Controls = field(default_factory=Controls)
  _intensity: Intensity | None = None
  _moves: TimedMoves = field(default_factory=TimedMoves)
  _queued: int = 0  # requests so far
  _logged_queue: events.QueueMoved = field(default_factory=events.QueueMoved)
  playlist: Playlist = field(init=False)

  def __post_init__(self) -> None:
    config = self.scheduler.config
    schedule = config.score.schedule
    began_s = self._unix_s if config.schedule_start_s is None else config.schedule_start_s
    self.playlist = Playlist(schedule, schedule.at(began_s).start_s if schedule else None)

  def answer(self, command: Steer | Stop | Sense, latency_s: float) -> Steered | Stopping:
    """`latency_s` is the output's, which counts in the time until a change is heard."""
    match command:
      case Steer():
        return self.steer(command, latency_s)
      case Stop(outro):
        return self.scheduler.stop() if outro else self.scheduler.stop_now()
      case Sense(reading):
        if not (self.paced and isinstance(self.feed, LiveFeed)):
          raise BadInput("Only a paced `play` takes a live drive. Play with --realtime, or to a speaker.")
        self.feed.put(reading)
        return Steered(None)

  def steer(self, steer: Steer, latency_s: float, source: events.Source = "listener") -> Steered:
    scheduler = self.scheduler
    score, wanted = scheduler.config.score, scheduler.targets.wanted
    if steer.adapter is not None:
      steer = msgspec.structs.replace(steer, adapter=self._adapter_named(steer.adapter))
    moves, step = self._moves.after(steer, score, wanted, self._intensity, scheduler.played_s)
    changed = self._change(step)
    self._require_possible(steer, changed)
    if steer.queue:
      return self._enqueue(steer, latency_s)

    self._moves = moves
    if steer.queue is False:
      self.playlist.clear()
    if source == "listener" and (steer.caption or steer.state):
      self.playlist.on_steered()
    self._log_queue()
    return self._carry_out(step, changed, latency_s, source)

  def tick(self, latency_s: float) -> None:
    """Take the steps of timed moves, and follow the queue and the schedule. Call it as time passes."""
    scheduler = self.scheduler
    if scheduler.offer or scheduler.state.ending:
      return
    if step := self._moves.due(scheduler.played_s, scheduler.targets.wanted):
      self._carry_out(step, self._change(step), latency_s, "move")
    else:
      self._follow_playlist(latency_s)

  def resume(self) -> None:
    """Take over an earlier run's levels and requests, if there was one."""
    config = self.scheduler.config
    if config.resumed and config.resumed.levels != Steer():
      self.steer(config.resumed.levels, latency_s=0.0)
    for request in config.requests:
      self._add_request(request)
      self._follow_playlist(latency_s=0.0)

  def coming(self, latency_s: float) -> Coming | None:
    """The change of the music that has yet to be heard. While the run is paused, no time is promised."""
    coming = self.scheduler.coming()
    if not coming or coming.in_s is None:
      return coming
    return msgspec.structs.replace(coming, in_s=None if self.scheduler.state.paused else coming.in_s + latency_s)

  @property
  def _unix_s(self) -> float:
    return self.wall_clock() if self.wall_clock else self.scheduler.config.start_unix_s + self.scheduler.played_s

  @property
  def _own_adapter(self) -> str | None:
    """The fingerprint of the adapter that the worker started with."""
    return self.scheduler.ready.provenance.get("adapter") if self.scheduler.ready else None

  def _change(self, step: Steer) -> Change | None:
    changed = change(self.scheduler.config.score, self.scheduler.targets.wanted, self._intensity, step)
    if changed and changed.target.adapter == NO_ADAPTER and not self._own_adapter:  # Its music is the bank's again.
      return replace(changed, target=replace(changed.target, adapter=None, adapter_scale=None))
    return changed

  def _require_possible(self, steer: Steer, changed: Change | None) -> None:
    if steer.event is not None:
      self.scheduler.config.score.stinger(steer.event)
    if changed and self.scheduler.state.ending:
      raise BadInput("The music is ending, so it cannot be changed. Start `play` again.")
    if steer.paused is not None and not self.paced:
      raise BadInput("A run that is not paced cannot pause. Play with --realtime, or to a speaker.")
    if steer.over_s and all(getattr(steer, name) is None for name in MOVABLE):
      raise BadInput("A timed move needs something to move. Add a caption, state, weight, intensity, adapter, gain or filter.")
    if steer.queue and steer.caption is None and steer.state is None:
      raise BadInput("A request needs music to play. Add a caption or a state.")
    if steer.hold_s is not None and not steer.queue:
      raise BadInput("Only a request is held for a time. Add it to the queue, or leave the time out.")
    if changed and steer.adapter_scale is not None and (changed.target.adapter or self._own_adapter) in (None, NO_ADAPTER):
      raise BadInput("No adapter is in use, so there is none to scale. Name one with the scale.")

  def _adapter_named(self, name: str) -> str:
    if not (ready := self.scheduler.ready):
      raise BadInput("The worker is still loading, and has yet to list its adapters. Try again once it is ready.")
    if not ready.adapters and normalize_name(name) != NO_ADAPTER:
      raise BadInput(f"There is no adapter {name[:80]!r}. Start `play` or the worker with --adapters FOLDER.")
    return name if name in ready.adapters else match_name("adapter", name, [NO_ADAPTER, *ready.adapters])

  def _enqueue(self, steer: Steer, latency_s: float) -> Steered:
    request = QueuedRequest(msgspec.structs.replace(steer, queue=None, hold_s=None, at=steer.at or "bar"), steer.hold_s or HOLD_S)
    if wait_s := self._add_request(request):
      return Steered(wait_s + latency_s if self.scheduler.state.playing and not self.scheduler.state.paused else None)
    return self._follow_playlist(latency_s) or Steered(None)

  def _add_request(self, request: QueuedRequest) -> float:
    """Return the time until its turn."""
    wait_s = self.playlist.add(request, self.scheduler.played_s)
    self.scheduler.log.add(events.Queued(self._queued, request.steer, request.hold_s))
    self._queued += 1
    self._log_queue()
    return wait_s

  def _log_queue(self) -> None:
    """Log how the queue stands if that has changed, so that a restart can go on with it."""
    queue = events.QueueMoved(len(self.playlist.names))
    if turn := self.playlist.turn:
      request, interrupted = turn
      queue = events.QueueMoved(queue.waiting, request.steer, request.hold_s, events.TargetRecord.of(interrupted))
    if queue != self._logged_queue:
      self._logged_queue = queue
      self.scheduler.log.add(queue)

  def _follow_playlist(self, latency_s: float) -> Steered | None:
    targets = self.scheduler.targets
    due = self.playlist.due(self.scheduler.played_s, self._unix_s, targets.wanted, self.scheduler.state.playing and targets.heard)
    self._log_queue()
    match due:
      case QueuedRequest(steer):
        try:
          return self.steer(steer, latency_s, "queue")
        except BadInput as error:  # Its adapter has been taken off, or its state has left the score before a restart.
          self.scheduler.log.add(events.Warned(f"A request could not be played. {error.worded(as_flag)}"))
      case MusicTarget() as before:
        self._moves = TimedMoves()
        return self._carry_out(Steer(at="bar"), Change(before, intensity=self._intensity), latency_s, "queue")
      case str(state):
        return self.steer(Steer(state=state, at="bar"), latency_s, "schedule")
    return None

  def _carry_out(self, steer: Steer, changed: Change | None, latency_s: float, source: events.Source) -> Steered:
    scheduler = self.scheduler
    slot_s = self._slot_s(steer)
    at_sample = None if slot_s is None else round(slot_s * SAMPLE_RATE)
    if controls := {name: value for name in RENDERER_CONTROLS if (value := getattr(steer, name)) is not None}:
      self._controls = msgspec.structs.replace(self._controls, **controls, at_sample=at_sample or 0, over_s=steer.over_s or 0.0)
      scheduler.state.paused = self._controls.paused
      scheduler.to_renderer(self._controls)
    if steer.duck_s is not None:
      scheduler.to_renderer(Duck(steer.duck_s))
    for name in filter(None, (changed.stinger if changed else None, steer.event)):
      scheduler.to_renderer(Cue(scheduler.config.score.stinger(name), at_sample))

    if changed:
      self._intensity = changed.intensity
      heard_in_s = self._change_music(changed.target, steer.at == "bar", latency_s)
    else:
      heard_in_s = (AT_ONCE_S if slot_s is None else slot_s - scheduler.played_s) + latency_s
    scheduler.log.add(events.Commanded(steer, heard_in_s, events.TargetRecord.of(changed.target) if changed else None, source))
    return Steered(heard_in_s)

  def _change_music(self, target: MusicTarget, on_bar: bool, latency_s: float) -> float | None:
    """Return the time until the change is heard."""
    self.scheduler.steer(target, on_bar=on_bar)
    if coming := self.coming(latency_s):
      return coming.in_s
    return latency_s if self.scheduler.state.playing and not self.scheduler.state.paused else None  # It is already playing.

  def _slot_s(self, steer: Steer) -> float | None:
    """The beat or bar that a command waits for. None is at once, which is also the answer when there is no beat."""
    beats = self.scheduler.beats
    earliest_s = self.scheduler.played_s + NOTICE_S
    if steer.at in (None, "now") or self.scheduler.state.paused or not beats.sure(earliest_s):
      return None
    return beats.next_bar(earliest_s) if steer.at == "bar" else beats.next_beat(earliest_s)
