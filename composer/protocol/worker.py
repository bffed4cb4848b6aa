"""The messages between the daemon and the worker. A frame here is the back end's own: one row of its state."""

from typing import Annotated

import msgspec

from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.protocol.wire import Message, Refused

Count = Annotated[int, msgspec.Meta(ge=0)]
Duration = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

MODEL_KEYS = ("backend", "weights", "adapter", "vae")  # of the provenance
NO_ADAPTER = "none"


def same_model(provenance: dict[str, str], other: dict[str, str]) -> bool:
  """Whether two provenances name the same back end and weights."""
  return all(provenance.get(key) == other.get(key) for key in MODEL_KEYS)


class Revision(msgspec.Struct, frozen=True, kw_only=True):
  """The short window in which a back end revises a draft: music that is composed, and not yet played.

  A revision plays the draft's beats and chords in another sound, from its first frame on. It cannot change the tempo or key.
  """

  window_frames: int
  prefix_frames: int  # the usual prefix. A longer one, up to the geometry's, makes up for a short draft.
  guard_frames: Count
  preview_frames: Count  # the most that one short decode gives
  noise_small: Share  # for a change by degrees, such as of a weight
  noise_large: Share  # for a new caption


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
  long_window_frames: tuple[int, ...] = ()  # longer windows still, of which a slow machine throws less away
  revision: Revision | None = None  # None if it takes no `draft`
  blends: bool = False  # whether it takes a `blend`

  def __post_init__(self) -> None:
    windows = list(self.window_frames)
    if self.opening_frames not in windows or windows != sorted(windows):
      raise ValueError("the windows must rise, and hold the opening")
    if not self.lag_frames < self.loose_prefix_frames <= self.prefix_frames < windows[0] - self.guard_frames:
      raise ValueError("the lag, the prefixes and the windows less their guard must each be longer than the last")
    if self.final_guard_frames > self.guard_frames:
      raise ValueError("the final guard must be no longer than the guard")
    if (longer := [windows[-1], *self.long_window_frames]) != sorted(set(longer)):
      raise ValueError("the long windows must rise from the others")
    if revision := self.revision:
      preview_end = revision.prefix_frames + revision.preview_frames + self.lag_frames
      if (
        not self.lag_frames < revision.prefix_frames <= self.prefix_frames
        or preview_end > revision.window_frames - revision.guard_frames
      ):
        raise ValueError("a revision's prefix must outlast the lag, and its window hold the prefix, preview, lag and guard")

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
  adapters: tuple[str, ...] = ()  # the names that a request's `adapter` may have, besides NO_ADAPTER
  cancels: bool = False  # whether it knows `Cancel`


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
  state: str | None = None  # the name of the score's state
  draft: Floats | None = None  # the state rows that follow the prefix. With them, the request is for a revision.
  noise: Share = 1.0  # how much of the draft gives way to noise
  preview_frames: Count = 0  # With any, a `Preview` may come before the `Section`.
  blend: Prompt | None = None  # a second prompt, which has the share `weight` of the condition
  weight: Share = 0.0
  adapter: str | None = None  # one of `Ready.adapters` or NO_ADAPTER, and never a path. None is the one that it started with.
  adapter_scale: float | None = None  # None is the one that it started with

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


class Preview(Message, frozen=True, kw_only=True):
  """The first `preview_frames` of PCM after the prefix, sent while the rest is decoded. The `Section` has them again."""

  serial: int
  pcm: Floats
  timing: Timing  # so far


class Section(Message, frozen=True, kw_only=True):
  """The reply to `Compose`: the new state, and its PCM."""

  serial: int
  state: Floats
  pcm: Floats
  timing: Timing
  peak_host_bytes: int = 0
  device_bytes: int = 0
  warnings: tuple[str, ...] = ()


class Cancel(Message, frozen=True):
  """Abandon a request at its next step. Neither gets an answer."""

  serial: Count


class Ping(Message, frozen=True):
  """Ask whether the worker is alive."""

  awaiting: int | None  # the serial number whose answer is still to come


class Heartbeat(Message, tag="pulse", frozen=True):
  """The reply to `Ping`."""

  awaiting: int | None
  lost: bool  # The worker does not know this daemon or that request: it restarted, or the link dropped a message.


class Bye(Message, frozen=True):
  """Release the worker."""


ToWorker = Hello | Compose | Cancel | Ping | Bye
FromWorker = Ready | Preview | Section | Heartbeat | Refused
