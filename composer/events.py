"""The events in the log of a run. The status, the messages on the terminal and the archive all derive from them.

An archive stores each event under its class name in lower case, with its field names, so neither may change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from ace_tiny.prompt import Prompt
from composer.drive.schema import DriveEvent, Side
from composer.music.score import MusicTarget
from composer.protocol.control import Steer
from composer.protocol.renderer import Position
from composer.protocol.worker import Geometry, Section, Timing

Source = Literal["listener", "schedule", "queue", "move"]  # of a command


class Event(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower, tag_field="kind"):
  """Something that has happened in a run, as plain data that is ready for JSON."""

  t_s: float = 0.0  # on the run's clock, which is virtual unless the run is paced; the log sets it


class TargetRecord(msgspec.Struct, frozen=True, kw_only=True):
  """The fields of a `MusicTarget` that steering can change."""

  caption: str
  bpm: int | None
  key: str | None
  role: str
  state: str | None
  blend: str | None = None
  weight: float = 0.0
  adapter: str | None = None
  adapter_scale: float | None = None

  @classmethod
  def of(cls, target: MusicTarget) -> Self:
    prompt = target.prompt
    return cls(
      caption=prompt.caption,
      bpm=prompt.bpm,
      key=prompt.keyscale,
      role=target.role,
      state=target.state,
      blend=target.blend,
      weight=target.weight,
      adapter=target.adapter,
      adapter_scale=target.adapter_scale,
    )


class Began(Event, frozen=True, kw_only=True):
  """The first event of a run."""

  seed: int
  modelled_rtf: float | None  # None in a paced run
  lyrics: str | None = None  # whole, where each request has only its part
  lyrics_from_s: float = 0.0  # how far they have come at the start of the timeline
  target: TargetRecord | None = msgspec.field(default=None, name="wish")


class WorkerStarted(Event, frozen=True):
  """A worker process has been started."""

  pid: int
  graphs: bool


class WorkerReady(Event, frozen=True, kw_only=True):
  """A worker has loaded its model and takes requests."""

  geometry: Geometry
  provenance: dict[str, str]
  after_s: float  # of real time since the run began


class BankOpened(Event, frozen=True, kw_only=True):
  """The bank holds music of this model, which may play before a worker is ready."""

  geometry: Geometry
  provenance: dict[str, str]


class WorkerLost(Event, frozen=True):
  """A worker has died, hung or dropped its link, and will be replaced."""

  reason: str


class Warned(Event, frozen=True):
  """The worker has a warning, as when it has shortened a caption."""

  text: str


class Requested(Event, frozen=True, kw_only=True):
  """A section has been asked for. This cancels any request still in flight."""

  serial: int
  prompt: Prompt
  seed: int
  start_frame: int
  prefix_frames: int
  window_frames: int
  guard_frames: int = 0
  final: bool
  revises: bool = False


class Composed(Event, frozen=True, kw_only=True):
  """A result came back. One of the next three events says what became of it."""

  serial: int
  timing: Timing  # in real time
  busy_s: float  # on the run's clock
  peak_host_bytes: int
  device_bytes: int

  @classmethod
  def of(cls, section: Section, busy_s: float) -> Self:
    memory = {"peak_host_bytes": section.peak_host_bytes, "device_bytes": section.device_bytes}
    return cls(serial=section.serial, timing=section.timing, busy_s=busy_s, **memory)


class Rejected(Event, frozen=True):
  """A section has failed its checks."""

  serial: int
  reason: str


class Late(Event, frozen=True):
  """The renderer has refused a section, because the listener had passed its start."""

  serial: int


class Spliced(Event, frozen=True, kw_only=True):
  """A section is on the timeline, in place of all that followed its start."""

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
  banked: bool = False  # It comes from the bank, so no request was made for it.
  prompt: Prompt | None = None  # of banked music
  target: TargetRecord | None = None
  at_frame: int | None = None  # where its state begins. After banked music, `at_sample` may be up to a frame off that.


class Banked(Event, frozen=True, kw_only=True):
  """A section that has no place on the timeline has been composed for the bank."""

  serial: int
  name: str  # of its state, or else its caption
  timing: Timing
  busy_s: float
  new_s: float  # 0 if it was unfit to play, or could not be stored


class Discarded(Event, frozen=True):
  """The request in flight has lost its place on the timeline: to a new route, to banked music, or while the worker reloaded."""

  serial: int
  for_bank: bool = False  # The worker goes on with it, for the bank.


class Reanchored(Event, frozen=True):
  """The music has drifted, so the next section follows its caption more than its prefix."""

  reason: str


class Playing(Event, frozen=True):
  """Enough is buffered, and the music starts."""

  dry_in_s: float | None


class Predicted(Event, frozen=True):
  """Where on the timeline the buffer is now expected to run dry, or None if it is not."""

  dry_at_s: float | None
  first: bool = False  # Until now, it was never expected to.


class Heard(Event, frozen=True):
  """A position from the renderer. One is logged every few seconds, and at each loop or underrun."""

  position: Position


class Commanded(Event, frozen=True):
  """A `steer` command has been carried out."""

  steer: Steer
  heard_in_s: float | None
  target: TargetRecord | None = msgspec.field(default=None, name="wish")  # if the command made a new one
  source: Source = "listener"


class Queued(Event, frozen=True):
  """A listener's request has joined the end of the queue."""

  number: int  # from 0 in each run
  steer: Steer
  hold_s: float


class QueueMoved(Event, frozen=True):
  """The queue has changed, and now holds the last `waiting` requests that were queued."""

  waiting: int = 0
  playing: Steer | None = None  # the request whose turn it is, unless the listener has since chosen other music
  hold_s: float = 0.0
  interrupted: TargetRecord | None = None  # the music that comes back after it


class Sensed(Event, frozen=True):
  """A drive event has been taken. Here and in the next two, times are on the output's clock."""

  event: DriveEvent
  heard_s: float


class ClockError(Event, frozen=True):
  """The largest error so far between the drive's clock and the audio's has grown."""

  error_s: float


class Gestured(Event, frozen=True):
  """A gesture has been sent to the renderer, to start at `slot_s`."""

  name: str
  direction: Side | None
  cause_s: float
  slot_s: float
  on_beat: bool


class Rested(Event, frozen=True):
  """A trip has ended, and its music with it."""

  how: Literal["cadence", "release"]
  at_s: float
  until_s: float


class ArchiveStopped(Event, frozen=True):
  """The archive can store no more, and the music goes on without it."""

  reason: str


class Ending(Event, frozen=True):
  """The run is ending, with an outro or with a fade."""

  outro: bool


class Ended(Event, frozen=True):
  """The last event of a run."""

  error: str | None


class Judged(Event, frozen=True):
  """A replay's or a soak's verdicts, added after its end."""

  passed: bool
  checks: list[dict[str, Any]]


Listener = Callable[[Event, Section | None], None]  # `Spliced` comes with its section, as trimmed


@dataclass(frozen=True)
class EventLog:
  """Stamps each event with the time on the run's clock, and passes it to the listeners."""

  clock: Callable[[], float]
  listeners: Sequence[Listener]

  def add(self, event: Event, section: Section | None = None) -> None:
    event = msgspec.structs.replace(event, t_s=self.clock())
    for listener in self.listeners:
      listener(event, section)
