"""Scores a drive on two horizons: its events go to the conductor as roles, and to the renderer as gestures and endings."""

import math
from collections.abc import Callable

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.daemon.scheduler import Scheduler
from composer.drive.events import RESTS, DriveEvent
from composer.drive.feeds import Feed
from composer.music.drive_roles import DriveRoles
from composer.music.gesture_sounds import cadence, render
from composer.music.gestures import LONGEST_ALERT_S, Gesture, GesturePlanner
from composer.protocol.renderer import NOTICE_S, Cue, Duck, Rest, ToRenderer, Wake

TAIL_S = 4.0
AFTER_ALERT_S = 0.3
LAST_FADE_S = 0.1


class DriveScorer:
  def __init__(self, feed: Feed, conductor: Scheduler, log: events.EventLog, to_renderer: Callable[[ToRenderer], None]):
    self._feed, self._conductor, self._log, self._to_renderer = feed, conductor, log, to_renderer
    self._roles, self._performer = DriveRoles(), GesturePlanner()
    self._silent_s = self._over_s = math.inf

  @property
  def next_s(self) -> float:
    """When it must next act, on the output's clock."""
    return min(self._feed.next_s, self._performer.next_s, self._over_s)

  def act(self) -> None:
    conductor, now_s = self._conductor, self._conductor.played_s
    if conductor.released:
      return
    for event in self._feed.due(now_s):
      self._log.add(events.Sensed(event, now_s))
      self._roles.take(event)
      self._take(event, now_s)
    self._play(self._performer.sustain(now_s, conductor.pulse), now_s)
    if now_s >= self._over_s:
      conductor.release(LAST_FADE_S)
    elif conductor.playing and self._over_s == math.inf:
      conductor.arrange(self._roles.arrangement)

  def _take(self, event: DriveEvent, now_s: float) -> None:
    conductor = self._conductor
    if event.kind in ("alert", "alert_end"):
      self._to_renderer(Duck(LONGEST_ALERT_S if event.kind == "alert" else AFTER_ALERT_S))
    elif event.kind in RESTS:
      self._rest(now_s, arrived=event.kind == "arrival")
    elif event.kind == "departure":
      conductor.resting, self._silent_s = False, math.inf
      self._to_renderer(Wake())
    if conductor.resting and (event.kind == "end" or conductor.stopping):
      self._over_s = self._silent_s
    self._play(self._performer.answer(event, now_s, conductor.pulse), now_s)

  def _rest(self, now_s: float, arrived: bool) -> None:
    """A cadence in the wrong key is worse than none."""
    pulse = self._conductor.pulse
    key, at_s = pulse.at(now_s).key, pulse.next_beat(now_s + NOTICE_S)
    fade_s = length_s = TAIL_S
    if resolves := arrived and key.sure:
      bar_s = pulse.next_bar(pulse.beat_after(pulse.beat_after(at_s)))  # The tonic comes on a downbeat, after two beats.
      at_s = pulse.next_beat(max(at_s, bar_s - 2.5 * pulse.beat_s(bar_s)))
      pcm = cadence(key, bar_s - at_s)
      fade_s, length_s = bar_s - at_s, len(pcm) / SAMPLE_RATE
      self._to_renderer(Cue(pcm, round(at_s * SAMPLE_RATE)))
    self._to_renderer(Rest(round(at_s * SAMPLE_RATE), fade_s))
    self._conductor.resting, self._silent_s = True, at_s + length_s
    self._log.add(events.Rested("cadence" if resolves else "release", at_s, self._silent_s))

  def _play(self, gesture: Gesture | None, now_s: float) -> None:
    if gesture and now_s and not self._conductor.resting:
      slot_s = gesture.beats_s[0]
      self._to_renderer(Cue(render(gesture.name, gesture.side, gesture.beats_s), round(slot_s * SAMPLE_RATE)))
      self._log.add(events.Gestured(gesture.name, gesture.side, gesture.cause_s, slot_s, gesture.on_beat))
