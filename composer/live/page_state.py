"""The daemon's status as it was published, and the recent history from its log. Times are seconds on the timeline."""

from collections import deque
from typing import Any, NamedTuple

import msgspec

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.protocol.control import Status
from composer.protocol.renderer import Sound

HISTORY_S = 120
MOST_FAULTS = 20
MOST_CHARACTERS = 600  # of a caption, which is more than the model reads
BEAT_NOTICE_S = 0.25


class Span(msgspec.Struct, kw_only=True):
  start_s: float
  end_s: float
  caption: str
  role: str
  state: str | None
  rtf: float


class Fault(msgspec.Struct, frozen=True):
  at_s: float
  text: str


class Beat(msgspec.Struct, frozen=True, kw_only=True, tag="beat"):
  in_s: float
  beat: int  # in its bar, from 1
  beats_per_bar: int
  bpm: float


class Placed(NamedTuple):
  span: Span
  grid: BeatGrid


class PageState:
  def __init__(self) -> None:
    self._status = Status()
    self._sections: list[Placed] = []
    self._faults: deque[Fault] = deque(maxlen=MOST_FAULTS)
    self._buffers: dict[int, float] = {}  # by whole second
    self._composed_s = self._head_s = self._position_s = 0.0

  def tell(self, event: events.Event) -> None:
    match event:
      case events.Composed():
        self._composed_s = event.timing.prepare_s + event.timing.compose_s
      case events.Spliced():
        self._splice(event)
      case events.WorkerLost(reason):
        self._fault(f"The worker {reason}")
      case events.Warned(text):
        self._fault(text)
      case events.Rejected(_, reason):
        self._fault(f"Rejected a section: {reason}")
      case events.Late():
        self._fault("A change came too late, and is tried again")

  def see(self, status: Status) -> None:
    if status.fallback_loops > self._status.fallback_loops:
      self._fault("The buffer ran dry, and the last bars loop")
    if status.underruns > self._status.underruns:
      self._fault("The output had a gap")
    if status.archive_error and not self._status.archive_error:
      self._fault(f"The archive has stopped: {status.archive_error}")
    if status.error and not self._status.error:
      self._fault(status.error)
    self._status, since_s = status, self._position_s - HISTORY_S
    self._sections = [placed for placed in self._sections if placed.span.end_s > since_s]
    self._buffers = {second: buffer_s for second, buffer_s in self._buffers.items() if second > since_s}
    if self._position_s:
      self._buffers[int(self._position_s)] = round(status.buffer_s, 1)

  def hear(self, sound: Sound) -> list[Beat]:
    """The beats that this block brings within notice, timed from its end."""
    before_s, self._head_s = self._head_s, sound.head / SAMPLE_RATE
    self._position_s = max(self._position_s, self._head_s)  # It stands still in a fallback loop.
    if self._head_s == before_s:
      return []
    until_s = self._head_s + BEAT_NOTICE_S
    since_s = before_s + BEAT_NOTICE_S if self._head_s > before_s else until_s - len(sound.pcm) / SAMPLE_RATE
    return [
      Beat(
        in_s=beat_s - self._head_s,
        beat=(index - grid.first_downbeat) % grid.beats_per_bar + 1,
        beats_per_bar=grid.beats_per_bar,
        bpm=grid.bpm,
      )
      for span, grid in self._sections
      if grid.sure and grid.bpm and span.start_s <= until_s and since_s < span.end_s
      for index, beat_s in enumerate(grid.beats_s)
      if since_s < beat_s <= until_s and span.start_s <= beat_s < span.end_s
    ]

  def now(self) -> dict[str, Any]:
    status = self._status
    return msgspec.structs.asdict(status) | {
      "caption": status.caption and status.caption[:MOST_CHARACTERS],
      "coming": status.coming and msgspec.structs.replace(status.coming, text=status.coming.text[:MOST_CHARACTERS]),
      "timeline": {
        "position_s": self._position_s,
        "sections": [placed.span for placed in self._sections],
        "buffer": list(self._buffers.items()),
        "faults": list(self._faults),
      },
    }

  def _splice(self, event: events.Spliced) -> None:
    start_s = event.at_sample / SAMPLE_RATE
    self._sections = [placed for placed in self._sections if placed.span.start_s < start_s]
    for span, _ in self._sections:
      span.end_s = min(span.end_s, start_s)
    span = Span(
      start_s=start_s,
      end_s=start_s + event.samples / SAMPLE_RATE,
      caption=event.caption[:MOST_CHARACTERS],
      role=event.role,
      state=event.state,
      rtf=self._composed_s / event.new_s,
    )
    self._sections.append(Placed(span, event.grid))

  def _fault(self, text: str) -> None:
    if (fault := Fault(int(self._position_s), text[:MOST_CHARACTERS])) not in self._faults:
      self._faults.append(fault)
