"""The log of a run. The status, the messages on the terminal and anything stored all derive from it."""

from collections.abc import Callable
from typing import Any, Literal, Self

import msgspec

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from ace_tiny.prompt import Prompt
from composer.drive.events import DriveEvent
from composer.drive.reading import Side
from composer.music.score import MusicTarget
from composer.protocol.control import Steer
from composer.protocol.renderer import Position
from composer.protocol.worker import Geometry, Section, Timing


class Event(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower, tag_field="kind"):
  """Plain data, ready for JSON."""

  t_s: float = 0.0  # on the run's clock, which is virtual unless the run is paced; the log sets it


class TargetRecord(msgspec.Struct, frozen=True, kw_only=True):
  """All that steering can change of a wish."""

  caption: str
  bpm: int | None
  key: str | None
  role: str
  state: str | None

  @classmethod
  def of(cls, wish: MusicTarget) -> Self:
    return cls(caption=wish.prompt.caption, bpm=wish.prompt.bpm, key=wish.prompt.keyscale, role=wish.role, state=wish.state)


class Began(Event, frozen=True, kw_only=True):
  seed: int
  modelled_rtf: float | None  # None in a paced run
  lyrics: str | None = None  # whole, where each request has only its part
  lyrics_from_s: float = 0.0  # how far they have come at the start of the timeline
  wish: TargetRecord | None = None


class WorkerStarted(Event, frozen=True):
  pid: int
  graphs: bool


class WorkerReady(Event, frozen=True, kw_only=True):
  geometry: Geometry
  provenance: dict[str, str]
  after_s: float  # of real time since the run began


class WorkerLost(Event, frozen=True):
  reason: str


class Warned(Event, frozen=True):
  """By the worker, as when it has shortened a caption."""

  text: str


class Requested(Event, frozen=True, kw_only=True):
  serial: int
  prompt: Prompt
  seed: int
  start_frame: int
  prefix_frames: int
  window_frames: int
  guard_frames: int = 0
  final: bool


class Composed(Event, frozen=True, kw_only=True):
  """A result came back. One of the next three events says what became of it."""

  serial: int
  timing: Timing  # in real time
  busy_s: float  # on the run's clock
  peak_host_bytes: int
  device_bytes: int


class Rejected(Event, frozen=True):
  serial: int
  reason: str


class Late(Event, frozen=True):
  serial: int


class Spliced(Event, frozen=True, kw_only=True):
  serial: int
  at_sample: int  # on the timeline, where both its PCM and its state begin
  samples: int
  new_s: float
  gain_db: float
  trimmed: bool
  final: bool
  caption: str
  role: str
  state: str | None
  grid: BeatGrid = BeatGrid()  # in seconds on the timeline
  key: Key = Key()


class Discarded(Event, frozen=True):
  """The work in hand is no longer wanted: it is an outro, or a cut whose place has passed while the worker reloaded."""

  serial: int


class Reanchored(Event, frozen=True):
  reason: str


class Playing(Event, frozen=True):
  dry_in_s: float | None


class Predicted(Event, frozen=True):
  """Where on the timeline the buffer is now expected to run dry, or None if it is not."""

  dry_at_s: float | None
  first: bool = False  # Until now, it was never expected to.


class Heard(Event, frozen=True):
  position: Position


class Commanded(Event, frozen=True):
  steer: Steer
  heard_in_s: float | None
  wish: TargetRecord | None = None  # if the command made a new one


class Sensed(Event, frozen=True):
  """Here and in the next two, times are on the output's clock."""

  event: DriveEvent
  heard_s: float


class Gestured(Event, frozen=True):
  name: str
  direction: Side | None
  cause_s: float
  slot_s: float
  on_beat: bool


class Rested(Event, frozen=True):
  """A trip's ending."""

  how: Literal["cadence", "release"]
  at_s: float
  until_s: float


class ArchiveStopped(Event, frozen=True):
  reason: str


class Ending(Event, frozen=True):
  outro: bool


class Ended(Event, frozen=True):
  error: str | None


class Judged(Event, frozen=True):
  """A replay's or a soak's verdicts, added after its end."""

  passed: bool
  checks: list[dict[str, Any]]


Listener = Callable[[Event, Section | None], None]  # `Spliced` comes with its section, as trimmed


class EventLog:
  def __init__(self, clock: Callable[[], float], listeners: list[Listener]):
    self.clock, self._listeners = clock, listeners

  def add(self, event: Event, section: Section | None = None) -> None:
    event = msgspec.structs.replace(event, t_s=self.clock())
    for listener in self._listeners:
      listener(event, section)
