"""The interface of a back end, and the table of those that `--composer` offers.

A back end is a module with two functions:

  fetch(spec) -> str | None   runs in the user's own process, with no deadline: it downloads, and refuses a bad choice.
                              It returns the fingerprint of the weights, if there are any, under which openings are cached
  load(spec) -> Backend       runs in the worker

How ACE-Step cuts up time. The other back ends borrow it.
"""

import importlib
from collections.abc import Callable
from typing import Any, Literal, Protocol

import msgspec
from msgspec.structs import replace

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.units import FRAME_SAMPLES, LATENT_CHANNELS, Floats
from composer.protocol.worker import Compose, Geometry, Hello, Ready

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


def unguarded(geometry: Geometry) -> Geometry:
  """The same sections, from a back end whose windows have no ending."""
  guard_frames = geometry.guard_frames
  return replace(
    geometry,
    window_frames=tuple(frames - guard_frames for frames in geometry.window_frames),
    opening_frames=geometry.opening_frames - guard_frames,
    guard_frames=0,
    final_guard_frames=0,
  )


BACKENDS = {"ace": "composer.backends.ace", "files": "composer.backends.files", "sa3": "composer.backends.sa3"}

Stage = Literal["loading", "preparing", "composing"]
Progress = Callable[[Stage], None]  # Call it before each piece of work. It restarts the deadline, and raises to cancel.


class Backend(Protocol):
  geometry: Geometry

  def prepare(self, hello: Hello, progress: Progress) -> Floats | None:
    """Load and compile all that composing needs. Return the timbre, which each request brings back."""

  def plan(self, prompt: Prompt, seed: int, progress: Progress) -> Prompt | None:
    """The prompt with a tempo and a key, or None if there is no planner to choose them."""

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    """The state rows and the PCM that `request.span` describes."""

  def provenance(self) -> dict[str, str]: ...

  def device_bytes(self) -> int: ...


def prepared(backend: Backend, hello: Hello, progress: Progress) -> Ready:
  """The planner runs first, so that it has left the memory before the other networks load."""
  planned = None if hello.planner_seed is None else backend.plan(hello.prompt, hello.planner_seed, progress)
  timbre = backend.prepare(msgspec.structs.replace(hello, prompt=planned or hello.prompt), progress)
  return Ready(geometry=backend.geometry, provenance=backend.provenance(), timbre=timbre, prepare_s=0.0, planned=planned)


class BackendSpec(msgspec.Struct, frozen=True):
  module: str = BACKENDS["ace"]
  choice: ModelChoice = ModelChoice()
  options: dict[str, Any] = {}

  def fetch(self) -> str | None:
    fingerprint: str | None = importlib.import_module(self.module).fetch(self)
    return fingerprint

  def require_no_adapter(self) -> None:
    if self.choice.adapter:
      raise BadInput("--adapter is for ACE-Step, and this back end would not use it. Leave out --adapter, or --composer.")

  def load(self) -> Backend:
    backend: Backend = importlib.import_module(self.module).load(self)
    return backend
