"""The interface of a back end, and the table of those that `--composer` offers.

To add one, put a module in this folder, enter it in BACKENDS, and give it two functions:

  fetch(spec) -> str | None   runs in the user's own process, with no deadline: it downloads, and refuses a bad choice.
                              It returns the fingerprint of the weights, if there are any, under which openings are cached
  load(spec) -> Backend       runs in the worker

One that downloads also has `is_on_disk(spec) -> bool`.
"""

import importlib
from collections.abc import Callable
from typing import Any, Literal, Protocol, cast

import msgspec

from ace_tiny.checkpoint.model_choice import ModelChoice, as_stable_audio, is_stable_audio
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.units import FRAME_SAMPLES, LATENT_CHANNELS, Floats
from composer.protocol.worker import Compose, Geometry, Hello, Ready

BACKENDS = {"ace": "composer.backends.ace", "files": "composer.backends.files", "sa3": "composer.backends.sa3"}
MODEL_BACKENDS = ("ace", "sa3")  # Their weights have a fingerprint, so they have banks and identities.

# How ACE-Step cuts up time. Back ends with no model borrow it.
BLEND_FRAMES = 12  # A continuation rewrites this many kept frames,
DECODER_REACH_FRAMES = 12  # and a latent is heard up to this far away (9, with some to spare).
GEOMETRY = Geometry(
  frame_samples=FRAME_SAMPLES,
  state_width=LATENT_CHANNELS,
  window_frames=(700, 950, 1200),
  opening_frames=950,
  prefix_frames=300,
  loose_prefix_frames=200,  # From a prefix of 4 s, the model has been heard to leave a hole of 9 s.
  lag_frames=BLEND_FRAMES + DECODER_REACH_FRAMES,
  guard_frames=200,  # The model closes most windows with a fade and a rest, of 2 to 6 s together.
  final_guard_frames=75,
)

Stage = Literal["loading", "preparing", "composing"]
Progress = Callable[[Stage], None]  # Call it before each piece of work. It restarts the deadline, and raises to cancel.


class Backend(Protocol):
  """Makes sections of music. A subclass needs only `geometry`, `compose` and `provenance`."""

  geometry: Geometry

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    """The state rows and the PCM that `request.span` describes. The daemon hands rows back as the next prefix."""

  def provenance(self) -> dict[str, str]:
    """What makes the music, for reports and for telling whether an archive can be resumed."""

  def prepare(self, hello: Hello, progress: Progress) -> Floats | None:
    """Load and compile all that composing needs. Return the timbre, which each request brings back."""
    return None

  def preview(self, request: Compose, progress: Progress) -> Floats | None:
    """The PCM of the first `request.preview_frames` after the prefix, if it can be had early. `compose` is called next."""
    return None

  def adapters(self) -> tuple[str, ...]:
    """The names of the adapters that a request may choose. It is asked after `prepare`."""
    return ()

  def plan(self, prompt: Prompt, seed: int, progress: Progress) -> Prompt | None:
    """The prompt with a tempo and a key, or None if there is no planner to choose them."""
    return None

  def device_bytes(self) -> int:
    """The memory that it holds on an accelerator."""
    return 0


def resolved(composer: str, choice: ModelChoice) -> tuple[str, ModelChoice]:
  """The back end and the model that are meant. Naming Stable Audio 3 as either is enough."""
  return (
    ("sa3", as_stable_audio(choice))
    if composer == "sa3" or (composer == "ace" and is_stable_audio(choice))
    else (composer, choice)
  )


class BackendSpec(msgspec.Struct, frozen=True):
  """Names a back end and its model, in a form that can be sent to the worker."""

  module: str = BACKENDS["ace"]
  choice: ModelChoice = ModelChoice()
  options: dict[str, Any] = {}
  adapters: str | None = None  # a folder of adapters that requests may choose by name. No other file is read for a request.
  yield_to: str | None = None  # a file. The worker starts no step while another process holds a lock on it.

  @staticmethod
  def of(
    choice: ModelChoice, composer: str = "ace", *, adapters: str | None = None, yield_to: str | None = None
  ) -> "BackendSpec":
    """The spec for what the user's options name."""
    composer, choice = resolved(composer, choice)
    return BackendSpec(BACKENDS[composer], choice, adapters=adapters, yield_to=yield_to)

  def fetch(self) -> str | None:
    return cast("str | None", importlib.import_module(self.module).fetch(self))

  def is_on_disk(self) -> bool:
    """Whether `fetch` has nothing to download."""
    check = getattr(importlib.import_module(self.module), "is_on_disk", None)
    return check is None or bool(check(self))

  def load(self) -> Backend:
    return cast("Backend", importlib.import_module(self.module).load(self))

  def require_no_adapter(self) -> None:
    if flag := "--adapter" if self.choice.adapter else "--adapters" if self.adapters else None:
      raise BadInput(f"{flag} is for ACE-Step, and this back end would not use it. Leave out {flag}, or --composer.")


def prepare_backend(backend: Backend, hello: Hello, progress: Progress) -> Ready:
  """Warm a back end up. The planner runs first, so that it has left the memory before the other networks load."""
  planned = None if hello.planner_seed is None else backend.plan(hello.prompt, hello.planner_seed, progress)
  timbre = backend.prepare(msgspec.structs.replace(hello, prompt=planned or hello.prompt), progress)
  return Ready(
    geometry=backend.geometry,
    provenance=backend.provenance(),
    timbre=timbre,
    prepare_s=0.0,
    planned=planned,
    adapters=backend.adapters(),
  )


def unguarded(geometry: Geometry) -> Geometry:
  """The same sections with no guard tail, for a back end that does not end its windows with a fade."""
  return msgspec.structs.replace(
    geometry,
    window_frames=tuple(frames - geometry.guard_frames for frames in geometry.window_frames),
    long_window_frames=tuple(frames - geometry.guard_frames for frames in geometry.long_window_frames),
    opening_frames=geometry.opening_frames - geometry.guard_frames,
    guard_frames=0,
    final_guard_frames=0,
  )
