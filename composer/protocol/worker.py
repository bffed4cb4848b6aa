"""The messages between the daemon and the worker. A frame here is the back end's own: one row of its state."""

from typing import Annotated

import msgspec

from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.protocol.wire import Message, Refused

Count = Annotated[int, msgspec.Meta(ge=0)]
Duration = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


MODEL_KEYS = ("backend", "weights", "adapter", "vae")  # of the provenance


def same_model(provenance: dict[str, str], other: dict[str, str]) -> bool:
  """Whether two provenances name the same back end and weights."""
  return all(provenance.get(key) == other.get(key) for key in MODEL_KEYS)


class Geometry(msgspec.Struct, frozen=True, kw_only=True):
  """How a back end cuts up time. A window is a kept prefix, new frames, and a guard tail that is thrown away."""

  frame_samples: Annotated[int, msgspec.Meta(gt=0)]
  state_width: Count
  window_frames: tuple[int, ...]  # the lengths that it can compose, rising
  opening_frames: int  # the one among them for a start from nothing
  prefix_frames: int
  loose_prefix_frames: int  # a shorter prefix, over which the caption prevails
  lag_frames: Count  # How far the PCM stays behind the state, since the next section may still change that much.
  guard_frames: Count = 0  # They take the ending that a model gives every window.
  final_guard_frames: Count = 0  # The last section plays its ending, and loses only the silence after it.

  def __post_init__(self) -> None:
    windows = list(self.window_frames)
    if self.opening_frames not in windows or windows != sorted(windows):
      raise ValueError("the windows must rise, and hold the opening")
    if not self.lag_frames < self.loose_prefix_frames <= self.prefix_frames < windows[0] - self.guard_frames:
      raise ValueError("the lag, the prefixes and the windows less their guard must each be longer than the last")
    if self.final_guard_frames > self.guard_frames:
      raise ValueError("the final guard must be no longer than the guard")

  @property
  def frame_s(self) -> float:
    return self.frame_samples / SAMPLE_RATE


class Hello(Message, frozen=True, kw_only=True):
  """Claim the worker and have it warm up. Its serial number is 0."""

  prompt: Prompt
  paced: bool = False  # Then nothing may be left to compile later, not even for a new caption.
  reference: Floats | None = None  # PCM that gives the timbre
  identity: bytes | None = None  # the content of a file from `prepare`
  planner_seed: Seed | None = None  # With one, a back end that has a planner says which tempo and key suit the prompt.


class Ready(Message, frozen=True, kw_only=True):
  """The reply to `Hello`, once the model is loaded and warm."""

  geometry: Geometry
  provenance: dict[str, str]
  timbre: Floats | None  # opaque, and handed back in each request
  prepare_s: Duration
  planned: Prompt | None = None  # the hello's prompt, with the planner's tempo and key
  warnings: tuple[str, ...] = ()  # for the user, such as that a caption was shortened


class Compose(Message, frozen=True, kw_only=True):
  """Request one section. It cancels any earlier request."""

  serial: Count
  prompt: Prompt  # with the role's words in its caption
  seed: Seed
  window_frames: int
  guard_frames: Count = 0  # at the window's end, of which the reply has neither state nor PCM
  timbre: Floats | None = None
  prefix: Floats | None = None  # state rows to go on from
  source: Floats | None = None  # or PCM to go on from
  opening: bool = False  # Nothing has been heard, so the reply covers the window from its first frame.
  final: bool = False  # Nothing follows, so the PCM runs up to the guard.

  @property
  def kept_frames(self) -> int:
    return self.window_frames - self.guard_frames

  def span(self, geometry: Geometry) -> tuple[int, int]:
    """The frames of the window that the reply's PCM covers. Its state runs from the same start to the guard."""
    start = 0 if self.opening or self.prefix is None else len(self.prefix) - geometry.lag_frames
    return start, self.kept_frames - (0 if self.final else geometry.lag_frames)


class Timing(msgspec.Struct, frozen=True):
  """How long the worker took over a section."""

  compose_s: Duration
  prepare_s: Duration = 0.0  # 0 when the caption was ready
  step_s: Duration = 0.0  # the longest stretch in which it could not be cancelled


class Section(Message, frozen=True, kw_only=True):
  """The reply to `Compose`: the new state, and its PCM."""

  serial: int
  state: Floats
  pcm: Floats
  timing: Timing
  peak_host_bytes: int = 0
  device_bytes: int = 0
  warnings: tuple[str, ...] = ()


class Ping(Message, frozen=True):
  """Ask whether the worker is alive."""

  awaiting: int | None  # the serial number whose answer is still to come


class Heartbeat(Message, tag="pulse", frozen=True):
  """The reply to `Ping`."""

  awaiting: int | None
  lost: bool  # The worker does not know this daemon or that request: it restarted, or the link dropped a message.


class Bye(Message, frozen=True):
  """Release the worker."""


ToWorker = Hello | Compose | Ping | Bye
FromWorker = Ready | Section | Heartbeat | Refused
