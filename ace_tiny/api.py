"""The Python API: load a model once, and generate many tracks with it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import Precision
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.source_audio import read_sound
from ace_tiny.pipeline.track import Track
from ace_tiny.progress import Progress, cancellable
from ace_tiny.request import Request
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine
  from ace_tiny.engine.sa3.engine import StableAudioEngine

Sound = Floats | str | os.PathLike[str]


class Model:
  """ACE-Step 1.5, or with `dit="small-music"` Stable Audio 3. The arguments are those of the command line.

  Weights load on first use and stay loaded. Use it from one thread.
  """

  def __init__(
    self,
    model: str | os.PathLike[str] = TRAINED,
    *,
    dit: str = "turbo",
    precision: Precision = "auto",
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
  ):
    if precision not in get_args(Precision):
      raise BadInput(f"There is no precision {precision!r}. Use one of {', '.join(get_args(Precision))}.")
    path = str(Path(adapter).resolve()) if adapter else None
    choice = ModelChoice(os.fspath(model), dit, precision, adapter=path, adapter_scale=adapter_scale)
    self._pipeline = Pipeline(choice)
    self._pipeline.require_model(choice)

  def generate(
    self,
    request: Request | str,
    *,
    source: Sound | None = None,
    reference: Sound | None = None,
    plan: bool = False,
    progress: Progress | None = None,
    cancelled: Callable[[], bool] | None = None,
  ) -> list[Track]:
    """A track for each seed of the request, which may be just a caption. With `plan`, the planner fills it in first.

    A sound is a file, or float32 PCM [samples, 2] at 48 kHz, or latents [frames, 64]. `progress(stage, done, total)` and
    `cancelled()` are called between steps, here and while a track decodes. Once the second is true, Cancelled is raised.
    """
    source, reference = (read_sound(Path(each)) if isinstance(each, str | os.PathLike) else each for each in (source, reference))
    requests = self._pipeline.checked([Request(request) if isinstance(request, str) else request], source, reference)
    report = cancellable(progress, cancelled)
    if plan:
      requests = self._pipeline.planned(requests, "", report)
    return list(self._pipeline.tracks(requests, source, reference, report))


def engine_of(model: Model) -> "Engine | StableAudioEngine":
  """The engine behind a model, for the project's other packages."""
  return model._pipeline.any_engine(Request())
