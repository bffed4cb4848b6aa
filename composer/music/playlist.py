"""Says when a score's schedule or a listener's queued request changes the music. It reads no clock."""

import math
from collections import deque
from dataclasses import dataclass, field

from ace_tiny.errors import BadInput
from composer.music.schedule import Schedule
from composer.music.score import MusicTarget
from composer.protocol.control import MAX_QUEUE, Steer

HOLD_S = 120.0


@dataclass(frozen=True)
class QueuedRequest:
  """A command that waits its turn, and how long its music then plays."""

  steer: Steer
  hold_s: float

  @property
  def name(self) -> str:
    return self.steer.caption or self.steer.state or ""


@dataclass
class Playlist:
  """Requests play in turn. After the last comes the schedule's state of that moment, or else the music that they interrupted.

  The schedule acts only as a slot begins, so what a listener steers holds until the next one.
  """

  schedule: Schedule | None
  slot_start_s: float | None  # of the slot that was last seen, in Unix time
  _waiting: deque[QueuedRequest] = field(default_factory=deque)
  _playing: QueuedRequest | None = None
  _until_s: float = math.inf  # on the output's clock. A request's time starts once it is heard.
  _interrupted: MusicTarget | None = None

  @property
  def names(self) -> tuple[str, ...]:
    return tuple(request.name for request in self._waiting)

  @property
  def turn(self) -> tuple[QueuedRequest, MusicTarget] | None:
    """The request that is playing, and the music that the requests interrupted."""
    return (self._playing, self._interrupted) if self._playing and self._interrupted else None

  def add(self, request: QueuedRequest, now_s: float) -> float:
    """Return the time until its turn."""
    if len(self._waiting) >= MAX_QUEUE:
      raise BadInput(f"The queue is full, with {MAX_QUEUE} requests. Wait for one to play, or clear it.")
    wait_s = sum(each.hold_s for each in self._waiting)
    self._waiting.append(request)
    return wait_s + (max(0.0, min(self._until_s - now_s, self._playing.hold_s)) if self._playing else 0.0)

  def clear(self) -> None:
    """Drop the requests that are waiting. The one that plays keeps its time."""
    self._waiting.clear()
    if not self._interrupted:  # The listener has since chosen other music.
      self._playing = None

  def on_steered(self) -> None:
    """The listener has chosen other music, which the end of a request must not undo."""
    self._interrupted = None
    if not self._waiting:
      self._playing = None

  def due(self, now_s: float, unix_s: float, wanted: MusicTarget, heard: bool) -> QueuedRequest | MusicTarget | str | None:
    """What is to play from now, if that is a change: a request, the music from before the requests, or a scheduled state."""
    slot = self.schedule.at(unix_s) if self.schedule else None
    begun = slot and slot.start_s != self.slot_start_s
    self.slot_start_s = slot.start_s if slot else None
    if self._playing:
      if heard:
        self._until_s = min(self._until_s, now_s + self._playing.hold_s)
      if now_s < self._until_s:
        return None
    if self._waiting and not (self._playing and self._interrupted):
      self._interrupted = wanted

    ended = self._playing is not None
    self._playing, self._until_s = self._waiting.popleft() if self._waiting else None, math.inf
    if self._playing:
      return self._playing
    if not slot:
      return self._interrupted if ended else None
    return slot.state if ended or begun else None
