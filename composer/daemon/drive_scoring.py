"""Turns a drive's events into music: roles for the scheduler, and gestures and endings for the renderer."""

import math
from dataclasses import dataclass, field

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.daemon.scheduler import Scheduler
from composer.drive.event_feeds import Feed
from composer.drive.schema import RESTS, DriveEvent
from composer.music.gesture_sounds import cadence, render
from composer.music.gestures import LONGEST_ALERT_S, Gesture, GesturePlanner
from composer.music.roles import DriveRoles
from composer.protocol.renderer import NOTICE_S, Cue, Duck, Rest, Wake

TAIL_S = 4.0  # the fade of a trip that has no cadence
AFTER_ALERT_S = 0.3
LAST_FADE_S = 0.1


@dataclass
class DriveScorer:
  """Scores a drive on two horizons: a role takes a section to be heard, and a gesture takes a beat."""

  scheduler: Scheduler
  feed: Feed
  _roles: DriveRoles = field(default_factory=DriveRoles)
  _gestures: GesturePlanner = field(default_factory=GesturePlanner)
  _silent_s: float = math.inf  # when the ending of the last trip has died away
  _over_s: float = math.inf  # when the run ends, once the drive has
  _clock_error_s: float | None = None  # as last logged

  @property
  def next_s(self) -> float:
    """When it must next act, on the output's clock."""
    return min(self.feed.next_s, self._gestures.next_s, self._over_s)

  def act(self) -> None:
    """Answer the events that are due."""
    if self.scheduler.state.fading:
      return
    now_s = self.scheduler.played_s
    for event in self.feed.due(now_s):
      self.scheduler.log.add(events.Sensed(event, now_s))
      self._roles.update(event)
      self._answer(event, now_s)
    self._log_clock_error()
    self._play(self._gestures.sustain(now_s, self.scheduler.beats), now_s)

    if now_s >= self._over_s:
      self.scheduler.fade_out(LAST_FADE_S)
    elif self.scheduler.state.playing and self._over_s == math.inf:
      self.scheduler.arrange(self._roles.arrangement)

  def _log_clock_error(self) -> None:
    """To the millisecond. It never shrinks, so it is logged seldom."""
    if self.feed.clock_error_s is not None and (error_s := round(self.feed.clock_error_s, 3)) != self._clock_error_s:
      self._clock_error_s = error_s
      self.scheduler.log.add(events.ClockError(error_s))

  def _answer(self, event: DriveEvent, now_s: float) -> None:
    if event.kind in ("alert", "alert_end"):
      self.scheduler.to_renderer(Duck(LONGEST_ALERT_S if event.kind == "alert" else AFTER_ALERT_S))
    elif event.kind in RESTS:
      self._park(now_s, arrived=event.kind == "arrival")
    elif event.kind == "departure":
      self.scheduler.state.parked = False
      self._silent_s = math.inf
      self.scheduler.to_renderer(Wake())

    if self.scheduler.state.parked and (event.kind == "end" or self.scheduler.state.ending):
      self._over_s = self._silent_s
    self._play(self._gestures.answer(event, now_s, self.scheduler.beats), now_s)

  def _park(self, now_s: float, arrived: bool) -> None:
    """End a trip's music. An arrival gets a cadence only if the key is sure, since one in the wrong key is worse than none."""
    beats = self.scheduler.beats
    key = beats.at(now_s).key
    at_s = beats.next_beat(now_s + NOTICE_S)
    fade_s = length_s = TAIL_S
    resolves = arrived and key.sure
    if resolves:
      tonic_s = beats.next_bar(beats.beat_after(beats.beat_after(at_s)))  # on a downbeat, after two beats
      at_s = beats.next_beat(max(at_s, tonic_s - 2.5 * beats.beat_s(tonic_s)))
      fade_s = tonic_s - at_s
      pcm = cadence(key, fade_s)
      length_s = len(pcm) / SAMPLE_RATE
      self.scheduler.to_renderer(Cue(pcm, round(at_s * SAMPLE_RATE)))

    self.scheduler.to_renderer(Rest(round(at_s * SAMPLE_RATE), fade_s))
    self.scheduler.state.parked = True
    self._silent_s = at_s + length_s
    self.scheduler.log.add(events.Rested("cadence" if resolves else "release", at_s, self._silent_s))

  def _play(self, gesture: Gesture | None, now_s: float) -> None:
    if gesture and now_s and not self.scheduler.state.parked:
      slot_s = gesture.beats_s[0]
      self.scheduler.to_renderer(Cue(render(gesture.name, gesture.side, gesture.beats_s), round(slot_s * SAMPLE_RATE)))
      self.scheduler.log.add(events.Gestured(gesture.name, gesture.side, gesture.cause_s, slot_s, gesture.on_beat))
