"""The commands that a client sends to the daemon, and its replies. A command with an unknown field is refused."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.prompt import BPM_RANGE
from composer.drive.schema import Reading
from composer.protocol.renderer import OPEN_HZ
from composer.protocol.wire import Message, Refused

MAX_COMMAND_BYTES = 1 << 20
GAIN_RANGE_DB = (-60.0, 12.0)
LOWPASS_RANGE_HZ = (100.0, OPEN_HZ)
DUCK_RANGE_S = (0.0, 3600.0)
WEIGHT_RANGE = INTENSITY_RANGE = (0.0, 1.0)
OVER_RANGE_S = (0.0, 600.0)
HOLD_RANGE_S = (5.0, 86_400.0)
ADAPTER_SCALE_RANGE = (-4.0, 4.0)
MAX_QUEUE = 64  # requests

SteerTiming = Literal["now", "beat", "bar"]


class Steer(Message, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """Changes the music or the mix. What is left out stays as it is."""

  caption: str | None = None
  role: str | None = None
  bpm: Annotated[int, msgspec.Meta(ge=BPM_RANGE[0], le=BPM_RANGE[1])] | None = None
  key: str | None = None
  state: str | None = None
  event: str | None = None
  gain_db: Annotated[float, msgspec.Meta(ge=GAIN_RANGE_DB[0], le=GAIN_RANGE_DB[1])] | None = None
  lowpass_hz: Annotated[float, msgspec.Meta(ge=LOWPASS_RANGE_HZ[0], le=LOWPASS_RANGE_HZ[1])] | None = None
  duck_s: Annotated[float, msgspec.Meta(ge=DUCK_RANGE_S[0], le=DUCK_RANGE_S[1])] | None = None
  paused: bool | None = None
  at: SteerTiming | None = None
  weight: Annotated[float, msgspec.Meta(ge=WEIGHT_RANGE[0], le=WEIGHT_RANGE[1])] | None = None  # of `caption`, in a blend
  intensity: Annotated[float, msgspec.Meta(ge=INTENSITY_RANGE[0], le=INTENSITY_RANGE[1])] | None = None
  adapter: str | None = None  # one of `Status.adapters`, or "none"
  adapter_scale: Annotated[float, msgspec.Meta(ge=ADAPTER_SCALE_RANGE[0], le=ADAPTER_SCALE_RANGE[1])] | None = None
  over_s: Annotated[float, msgspec.Meta(ge=OVER_RANGE_S[0], le=OVER_RANGE_S[1])] | None = None  # how long the move takes
  queue: bool | None = None  # True makes it a request, which waits its turn. False alone clears the queue.
  hold_s: Annotated[float, msgspec.Meta(ge=HOLD_RANGE_S[0], le=HOLD_RANGE_S[1])] | None = None  # how long a request plays


class Sense(Message, frozen=True, forbid_unknown_fields=True):
  """Delivers one reading of a live drive."""

  reading: Reading


class Stop(Message, frozen=True, forbid_unknown_fields=True):
  """Ends the run, with an outro or without."""

  outro: bool = True


class Ask(Message, frozen=True, forbid_unknown_fields=True):
  """Requests the status."""


class Steered(Message, frozen=True):
  """The reply to `Steer` and to `Sense`."""

  heard_in_s: float | None  # None if that cannot be told: nothing plays, the worker is reloading, or the run ends first


class Stopping(Message, frozen=True):
  """The reply to `Stop`."""

  ends_in_s: float
  outro: bool


class Coming(msgspec.Struct, frozen=True, kw_only=True):
  """A change of the music that has yet to land."""

  text: str
  in_s: float | None  # as `Steered.heard_in_s`
  state: str | None  # None where it makes no change
  role: str | None


class Status(Message, frozen=True, kw_only=True):
  """The state of a run, and the reply to `Ask`. docs/reference/status.md describes the fields."""

  passed: bool = True
  failed: tuple[str, ...] = ()
  phase: str = "warming"
  error: str | None = None
  archive_error: str | None = None
  seconds: float = 0.0
  sections: int = 0
  section: int = 0
  caption: str | None = None
  role: str | None = None
  state: str | None = None
  blend: str | None = None
  weight: float = 0.0
  intensity: float | None = None
  adapter: str | None = None
  adapter_scale: float | None = None
  adapters: tuple[str, ...] = ()
  coming: Coming | None = None
  queue: tuple[str, ...] = ()
  banked: bool = False
  banked_sections: int = 0
  banked_s: float = 0.0
  gain_db: float = 0.0
  lowpass_hz: float = OPEN_HZ
  duck_s: float = 0.0
  bpm: float | None = None
  beat_confidence: float = 0.0
  beats_s: tuple[float, ...] = ()
  downbeats_s: tuple[float, ...] = ()
  key: str | None = None
  key_confidence: float = 0.0
  seed: int = 0
  buffer_s: float = 0.0
  min_buffer_s: float = 0.0
  rtf: float | None = None
  modelled_rtf: float | None = None
  buffer_slope: float | None = None
  predicted_dry_s: float | None = None
  underruns: int = 0
  fallback_loops: int = 0
  loop_s: float = 0.0
  gestures: int = 0
  late_gestures: int = 0
  latest_gesture_s: float = 0.0
  clock_error_s: float | None = None
  warm_up_s: float = 0.0
  rejected_sections: int = 0
  trimmed_sections: int = 0
  late_splices: int = 0
  reanchors: int = 0
  worker_restarts: int = 0
  worker_ready: bool = False
  worker_pid: int | None = None
  cold_start_s: float | None = None
  worker_peak_bytes: int = 0
  device_bytes: int = 0
  provenance: dict[str, str] = msgspec.field(default_factory=dict)
  pcm_sha256: str = ""


Command = Steer | Sense | Stop | Ask
Reply = Steered | Stopping | Status | Refused
Answer = TypeVar("Answer", Status, Steered, Stopping)


def find_reply(replies: Iterable[Reply], kind: type[Answer]) -> Answer | None:
  """Returns the first reply of this kind, if there is one. A refusal raises BadInput."""
  for reply in replies:
    if isinstance(reply, Refused):
      raise BadInput(reply.message)
    if isinstance(reply, kind):
      return reply
  return None
