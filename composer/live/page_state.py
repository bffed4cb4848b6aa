"""What the live page shows: the daemon's last status, and the recent sections, buffer levels and faults.

Times are seconds on the timeline.
"""

from collections import deque
from typing import Any, NamedTuple

import msgspec

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.protocol.control import Status
from composer.protocol.renderer import Sound

HISTORY_S = 120
MAX_FAULTS = 20
MAX_CHARACTERS = 600  # of a caption, which is more than the model reads
BEAT_NOTICE_S = 0.25


class Span(msgspec.Struct, kw_only=True):
  """A section, as the page draws it on the timeline."""

  start_s: float
  end_s: float
  caption: str
  role: str
  state: str | None
  rtf: float | None  # None for music from the bank


class Fault(msgspec.Struct, frozen=True):
  """Something that went wrong, and when."""

  at_s: float
  text: str


class Beat(msgspec.Struct, frozen=True, kw_only=True, tag="beat"):
  """Notice of a coming beat, sent on /events."""

  in_s: float
  beat: int  # in its bar, from 1
  beats_per_bar: int
  bpm: float


class PlacedSection(NamedTuple):
  """A section on the timeline, with its beats."""

  span: Span
  grid: BeatGrid


class PageState:
  """Collects the daemon's events, its status and the renderer's position into the reply of /now."""

  def __init__(self) -> None:
    self._status = Status()
    self._sections: list[PlacedSection] = []
    self._faults: deque[Fault] = deque(maxlen=MAX_FAULTS)
    self._buffers: dict[int, float] = {}  # by whole second
    self._composed_s = self._head_s = self._position_s = 0.0

  def on_event(self, event: events.Event) -> None:
    """Notes a section or a fault from the run's log."""
    match event:
      case events.Composed():
        self._composed_s = event.timing.prepare_s + event.timing.compose_s
      case events.Spliced():
        self._add_section(event)
      case events.WorkerLost(reason):
        self._add_fault(f"The worker {reason}")
      case events.Warned(text):
        self._add_fault(text)
      case events.Rejected(_, reason):
        self._add_fault(f"Rejected a section: {reason}")
      case events.Late():
        self._add_fault("A change came too late, and is tried again")

  def on_status(self, status: Status) -> None:
    """Takes a new status, notes the faults that its counters show, and drops old history."""
    if status.fallback_loops > self._status.fallback_loops:
      self._add_fault("The buffer ran dry, and the last bars loop")
    if status.underruns > self._status.underruns:
      self._add_fault("The output had a gap")
    if status.archive_error and not self._status.archive_error:
      self._add_fault(f"The archive has stopped: {status.archive_error}")
    if status.error and not self._status.error:
      self._add_fault(status.error)

    self._status = status
    since_s = self._position_s - HISTORY_S
    self._sections = [placed for placed in self._sections if placed.span.end_s > since_s]
    self._buffers = {second: buffer_s for second, buffer_s in self._buffers.items() if second > since_s}
    if self._position_s:
      self._buffers[int(self._position_s)] = round(status.buffer_s, 1)

  def on_sound(self, sound: Sound) -> list[Beat]:
    """Follows the play head. Returns the beats that this block brings within notice, timed from its end."""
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

  @property
  def playing(self) -> str:
    """The state that is heard, or else its caption."""
    return (self._status.state or self._status.caption or "")[:MAX_CHARACTERS]

  def snapshot(self) -> dict[str, Any]:
    """The status and the timeline, ready for JSON."""
    status = self._status
    return msgspec.structs.asdict(status) | {
      "caption": status.caption and status.caption[:MAX_CHARACTERS],
      "blend": status.blend and status.blend[:MAX_CHARACTERS],
      "queue": [name[:MAX_CHARACTERS] for name in status.queue],
      "coming": status.coming and msgspec.structs.replace(status.coming, text=status.coming.text[:MAX_CHARACTERS]),
      "timeline": {
        "position_s": self._position_s,
        "sections": [placed.span for placed in self._sections],
        "buffer": list(self._buffers.items()),
        "faults": list(self._faults),
      },
    }

  def _add_section(self, event: events.Spliced) -> None:
    start_s = event.at_sample / SAMPLE_RATE
    self._sections = [placed for placed in self._sections if placed.span.start_s < start_s]
    for span, _ in self._sections:
      span.end_s = min(span.end_s, start_s)

    span = Span(
      start_s=start_s,
      end_s=start_s + event.samples / SAMPLE_RATE,
      caption=event.caption[:MAX_CHARACTERS],
      role=event.role,
      state=event.state,
      rtf=self._composed_s / event.new_s if event.new_s > 0 and not event.banked else None,
    )
    self._sections.append(PlacedSection(span, event.grid))

  def _add_fault(self, text: str) -> None:
    if (fault := Fault(int(self._position_s), text[:MAX_CHARACTERS])) not in self._faults:
      self._faults.append(fault)
