"""Chooses the gesture that marks a drive event, and its beats. It is pure: the time and the beats come in as arguments.

A gesture is a short phrase over the music. A *call* marks the start of something, such as a signal, and its *answer* the end.
"""

import math
from dataclasses import dataclass

from composer.drive.schema import DriveEvent, Side
from composer.music.gesture_sounds import beats_of
from composer.music.timeline import BeatMap
from composer.protocol.renderer import NOTICE_S

GESTURES = {
  "signal": "signal",
  "signal_end": "signal_release",
  "curve": "curve_fill",
  "apex": "curve_apex",
  "lane_change": "lane_call",
  "lane_change_end": "lane_answer",
  "maneuver": "maneuver_call",
  "maneuver_end": "maneuver_answer",
  "stop": "stop",
  "go": "go",
}
CALLS = {"signal_end": "signal", "apex": "curve", "lane_change_end": "lane_change", "maneuver_end": "maneuver"}  # of each answer
REPEAT_AFTER_S = {"stop": 30.0, "go": 30.0}  # A queue is not worth a sound for each car's length.
DEFAULT_REPEAT_AFTER_S = 2.0
MAX_CREDIT, CREDIT_EVERY_S = 5.0, 2.5  # of calls; an answer is paid for by its call
MAX_SUSTAINED_BARS = 8
SUSTAIN_NOTICE_S = 0.4  # A signal that ends sooner than this before a bar still sounds on it.
LONGEST_ALERT_S = 60.0  # in case its end is lost


@dataclass(frozen=True)
class Gesture:
  """A phrase to play, the time of the event that caused it, and the times of its beats."""

  name: str
  side: Side | None
  cause_s: float
  beats_s: tuple[float, ...]
  on_beat: bool


class GesturePlanner:
  """Plans gestures, at a limited rate, and none during an alert."""

  def __init__(self) -> None:
    self._calls: dict[str, Gesture] = {}  # that await their answer
    self._last_s: dict[str, float] = {}
    self._credit, self._credit_s = MAX_CREDIT, 0.0
    self._quiet_until_s = -math.inf
    self._standing = False
    self._bar_s, self._bars_left = math.inf, 0  # of a signal's sustain

  @property
  def next_s(self) -> float:
    """When `sustain` is next to be called."""
    return self._bar_s - SUSTAIN_NOTICE_S

  def answer(self, event: DriveEvent, now_s: float, beats: BeatMap) -> Gesture | None:
    """Returns the gesture for this event, if it gets one."""
    if event.kind in ("alert", "alert_end"):
      self._quiet_until_s = now_s + LONGEST_ALERT_S * (event.kind == "alert")
    self._standing = {"stop": True, "go": False}.get(event.kind, self._standing)
    if event.kind == "signal_end":
      self._bar_s = math.inf

    call = self._calls.pop(CALLS.get(event.kind, event.kind), None)
    if not (name := GESTURES.get(event.kind)) or now_s < self._quiet_until_s:
      return None

    if event.kind in CALLS:
      if not call or call.side != event.direction:
        return None
      # An apex may land on the end of its fill. Other answers let their call finish.
      after_s = call.beats_s[-1] + (-0.1 if event.kind == "apex" else 0.1)
      return self._place(name, event.direction, event.t, max(now_s + NOTICE_S, after_s), beats)

    if not self._take_credit(f"{event.kind} {event.direction}", REPEAT_AFTER_S.get(event.kind, DEFAULT_REPEAT_AFTER_S), now_s):
      return None
    if event.kind == "curve" and (event.in_s or 0.0) >= 4 * beats.beat_s(now_s):
      name = "curve_long_fill"
    ahead_s = (event.in_s or 0.0) - (beats_of(name) + 0.5) * beats.beat_s(now_s) if event.kind == "curve" else 0.0
    from_s = now_s + max(NOTICE_S, min(ahead_s, 2.0))
    gesture = self._calls[event.kind] = self._place(name, event.direction, event.t, from_s, beats)
    if event.kind == "signal":
      self._bar_s, self._bars_left = beats.next_bar(gesture.beats_s[-1] + beats.beat_s(now_s) / 2), MAX_SUSTAINED_BARS
    return gesture

  def sustain(self, now_s: float, beats: BeatMap) -> Gesture | None:
    """Returns a tick once a bar while a signal is on, but not at a red light, and not for ever."""
    if now_s < self.next_s:
      return None
    signal, slot_s = self._calls["signal"], max(self._bar_s, now_s + NOTICE_S)
    missed, silent = slot_s > self._bar_s, self._standing or now_s < self._quiet_until_s
    self._bars_left -= not silent
    self._bar_s = beats.bar_after(slot_s) if self._bars_left else math.inf
    return None if missed or silent else Gesture("signal_sustain", signal.side, signal.cause_s, (slot_s,), beats.sure(slot_s))

  def _take_credit(self, what: str, apart_s: float, now_s: float) -> bool:
    """Spends one credit of a token bucket, unless it is empty or the same event came within `apart_s`."""
    self._credit, self._credit_s = min(MAX_CREDIT, self._credit + (now_s - self._credit_s) / CREDIT_EVERY_S), now_s
    if self._credit < 1 or now_s - self._last_s.get(what, -math.inf) < apart_s:
      return False
    self._credit, self._last_s[what] = self._credit - 1, now_s
    return True

  def _place(self, name: str, side: Side | None, cause_s: float, from_s: float, beats: BeatMap) -> Gesture:
    beats_s = [beats.next_beat(from_s)]
    for _ in range(beats_of(name)):
      beats_s.append(beats.beat_after(beats_s[-1]))
    return Gesture(name, side, cause_s, tuple(beats_s), beats.sure(beats_s[0]))
