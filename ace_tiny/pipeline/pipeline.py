"""Requests from start to end: checked, planned if asked, and run, each on the model that it names.

Running requests on one engine.

The model that a request asks for, by `synth_model`, `vae` and `adapter`.
"""

import gc
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.adapters import chosen_adapter, require_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import is_here, locate
from ace_tiny.errors import BadInput
from ace_tiny.pipeline.resolve import layout_of, request_warnings, require_able, resolve, resolve_without_model
from ace_tiny.pipeline.sampling import sample
from ace_tiny.pipeline.source_audio import require_sound
from ace_tiny.pipeline.task_inputs import TaskInputBuilder
from ace_tiny.pipeline.track import Track
from ace_tiny.planner.planner import plan_all
from ace_tiny.progress import Progress, watched
from ace_tiny.request import MAX_SEED, Request
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine


log = logging.getLogger(__name__)

PUBLISHED_DIT = re.compile(r"(?:acestep-v15-)?(?P<xl>xl-)?(?P<kind>turbo|sft|base)(?:-[\w.-]+)?", re.IGNORECASE)


def choose(request: Request, base: ModelChoice, adapters: Path = Path()) -> ModelChoice:
  """What the request leaves open is as in `base`. Its adapter is a name in the folder `adapters`, or a path."""
  choice = replace(base, dit=request.synth_model or base.dit, vae=request.vae or base.vae)
  if request.adapter:
    choice = replace(choice, adapter=str(_find_adapter(request.adapter, adapters)), adapter_scale=1.0)
  return choice if request.adapter_scale is None or not choice.adapter else replace(choice, adapter_scale=request.adapter_scale)


def _find_adapter(name: str, folder: Path) -> Path:
  try:
    return next(path for path in (folder / name, Path(name)) if path.exists()).resolve()
  except (StopIteration, OSError) as error:
    raise BadInput(f"`adapter` is {name:.200}, which is not in {folder.absolute()}. Name its folder with --adapters.") from error


def is_turbo_name(dit: str) -> bool:
  return (match := PUBLISHED_DIT.fullmatch(dit)) is not None and match["kind"].lower() == "turbo"


def locate_or_stand_in(choice: ModelChoice, base: ModelChoice) -> Checkpoint:
  """Where a published variant is absent, that of `base` stands in if it is of the same size, and like it turbo or not."""
  try:
    return locate(choice)
  except BadInput as error:
    if choice.dit == base.dit:
      raise
    default, asked = replace(choice, dit=base.dit), PUBLISHED_DIT.fullmatch(choice.dit)
    if asked and is_here(default):
      dit = (checkpoint := locate(default)).dit
      if (dit.config.is_xl, dit.config.is_turbo) == (bool(asked["xl"]), is_turbo_name(choice.dit)):
        log.warning("Using %s, since the request's %s is not to be had: %s", dit.name, choice.dit, error)
        return checkpoint
    raise BadInput(f"The request's `synth_model` cannot be used. {error} --dit overrides the request.") from error


def run(
  engine: "Engine",
  requests: Sequence[Request],
  *,
  source: Floats | None = None,
  reference: Floats | None = None,
  progress: Progress | None = None,
  cancelled: Callable[[], bool] | None = None,
) -> Iterator[Track]:
  """A track for each seed of each request, one at a time, so that memory does not grow with a batch.

  `source` and `reference` are PCM or latents. The engine's model is used, whichever a request names.
  """
  require_sound("source", source)
  require_sound("reference", reference)
  checkpoint, choice, report = engine.checkpoint, engine.choice, watched(progress, cancelled)
  adapter = {"adapter": choice.adapter or "", "adapter_scale": choice.adapter_scale if choice.adapter else None}
  requests = [replace(resolve(request, checkpoint, source), **adapter) for request in requests]
  for doubt in dict.fromkeys(
    doubt for request in requests for doubt in request_warnings(request, source, checkpoint.dit.config.is_turbo)
  ):
    log.warning("%s", doubt)
  engine.require_memory()
  engine.tokenizer.warned.clear()
  stage = TaskInputBuilder(engine, source, reference, report)
  for request in requests:
    staged, canvas = stage(request), layout_of(request, source)
    for i in range(request.synth_batch_size):
      one = replace(request, seed=(request.seed + i) & MAX_SEED, synth_batch_size=1, lm_batch_size=1)
      report("loading", 0, 0)
      _ = engine.denoiser
      report("composing", 0, one.inference_steps)
      noise = philox_noise(one.seed, len(staged.view.context))
      latents = sample(engine, one, staged, noise, lambda done, total, _: report("composing", done, total))[: canvas.frames]
      latents, new = latents.copy(), slice(*canvas.region or (0, None))
      latents[new] = latents[new] * np.float32(one.latent_rescale) + np.float32(one.latent_shift)
      yield Track(one, latents, engine, canvas, source, report)


KEPT_CHECKPOINTS = 8  # A server meets ever new choices, and each holds a silence latent of 4 MB.


class Pipeline:
  """It keeps the last model that it used, and imports tinygrad only when the first is needed."""

  def __init__(self, base: ModelChoice, adapters: Path = Path()):
    self._base, self._adapters = base, adapters
    self._checkpoints: dict[ModelChoice, Checkpoint] = {}
    self._engine: Engine | None = None

  def checked(self, requests: Sequence[Request], source: Floats | None, reference: Floats | None) -> list[Request]:
    """The requests with their tasks and seeds settled. Any that cannot be run is refused now, before the first is begun."""
    require_sound("source", source)
    require_sound("reference", reference)
    settled = [resolve_without_model(request, source) for request in requests]
    for choice in set(map(self._choice, settled)):
      if choice.adapter:
        require_adapter(Path(choice.adapter), choice.adapter_scale)
    for request in settled:
      choice = self._choice(request)
      if is_turbo_name(choice.dit) and choice.model == ModelChoice().model and not is_here(choice):  # Spare the download.
        require_able(request, choice.dit, is_turbo=True)
      resolve(request, self.checkpoint(choice), source)
    return settled

  def planned(self, requests: Sequence[Request], planner: str, progress: Progress) -> list[Request]:
    """The planner is gone again before the DiT loads. A DiT that will not fit is told now, rather than after it."""
    self.engine(requests[0]).require_memory()
    return plan_all(requests, self._base, planner, progress)

  def checkpoint(self, choice: ModelChoice) -> Checkpoint:
    if choice not in self._checkpoints:
      checkpoint = locate_or_stand_in(choice, self._base)
      chosen_adapter(choice, checkpoint.dit.shapes)
      self._checkpoints = dict([*self._checkpoints.items(), (choice, checkpoint)][-KEPT_CHECKPOINTS:])
    return self._checkpoints[choice]

  def engine(self, request: Request) -> "Engine":
    from ace_tiny.engine.engine import Engine

    choice = self._choice(request)
    checkpoint = self.checkpoint(choice)
    if self._engine and _identity(self._engine.checkpoint, self._engine.choice) != _identity(checkpoint, choice):
      self.unload()
    self._engine = self._engine or Engine(checkpoint, choice)
    return self._engine

  def unload(self) -> None:
    if self._engine:
      from ace_tiny.kernels import memory

      self._engine = None
      gc.collect()
      memory.release_spare()

  def tracks(
    self, requests: Sequence[Request], source: Floats | None, reference: Floats | None, progress: Progress
  ) -> Iterator[Track]:
    """A track holds on to its model, so let each go before asking for one from another."""
    for _, group in itertools.groupby(requests, self._choice):
      alike = list(group)
      yield from run(self.engine(alike[0]), alike, source=source, reference=reference, progress=progress)

  def _choice(self, request: Request) -> ModelChoice:
    return choose(request, self._base, self._adapters)


def _identity(checkpoint: Checkpoint, choice: ModelChoice) -> object:
  """The same for two spellings of one variant."""
  return checkpoint.dit.files, checkpoint.vae.files, choice.adapter, choice.adapter and choice.adapter_scale
