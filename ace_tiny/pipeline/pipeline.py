"""Turns requests into tracks: checks them, plans them if asked, and samples each on the model that it names."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.adapters import chosen_adapter, require_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import is_on_disk, locate
from ace_tiny.checkpoint.model_choice import ModelChoice, is_stable_audio
from ace_tiny.checkpoint.sa3 import locate as sa3_locate
from ace_tiny.errors import BadInput, Setting, hint
from ace_tiny.kernels.quantization import ceil_div
from ace_tiny.pipeline import sa3
from ace_tiny.pipeline.extension import with_extension_region
from ace_tiny.pipeline.resolve import (
  layout_of,
  request_warnings,
  require_task_supported,
  resolve,
  resolve_without_model,
  split_batch,
)
from ace_tiny.pipeline.source_audio import require_sound
from ace_tiny.pipeline.task_inputs import TaskInputBuilder, TaskInputs, batch_key, noise_of, sample_tasks
from ace_tiny.pipeline.track import Track
from ace_tiny.planner.planner import plan_all
from ace_tiny.progress import Progress
from ace_tiny.request import MAX_BATCH, Request
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine
  from ace_tiny.engine.sa3.engine import StableAudioEngine


KEPT_CHECKPOINTS = 8  # A server meets ever new choices, and each holds a silence latent of 4 MB.
PUBLISHED_DIT = re.compile(r"(?:acestep-v15-)?(?P<xl>xl-)?(?P<kind>turbo|sft|base)(?:-[\w.-]+)?", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass
class Pipeline:
  """Turns requests into tracks. It keeps the last model that it used, and imports tinygrad only when the first is needed."""

  base: ModelChoice  # for what a request leaves open
  adapters: Path = Path()  # the folder in which a request's adapter is looked for
  _checkpoints: dict[ModelChoice, Checkpoint] = field(default_factory=dict, init=False)
  _engine: "Engine | None" = field(default=None, init=False)
  _stable_audio: "StableAudioEngine | None" = field(default=None, init=False)  # At most one of the two is loaded.

  def checked(self, requests: Sequence[Request], source: Floats | None, reference: Floats | None) -> list[Request]:
    """The requests with their tasks and seeds chosen. Any that cannot be run is refused now, before the first is begun."""
    require_sound("source", source)
    require_sound("reference", reference)
    requests = [resolve_without_model(request, source) for request in requests]
    for choice in set(map(self.choose_model, requests)):
      if choice.adapter:
        require_adapter(Path(choice.adapter), choice.adapter_scale)

    for request in requests:
      choice = self.choose_model(request)
      if is_stable_audio(choice):
        sa3.require_supported(request, source, reference)
        sa3.resolve(request, sa3_locate.locate(choice).config, choice, source)
        continue
      if _is_turbo_name(choice.dit) and choice.model == ModelChoice().model and not is_on_disk(choice):  # Spare the download.
        require_task_supported(request, choice.dit, is_turbo=True)
      resolve(request, self.checkpoint(choice), source)
    return requests

  def planned(self, requests: Sequence[Request], planner: str, progress: Progress) -> list[Request]:
    """The requests as the planner fills them in. It is gone again before the DiT loads, but a DiT too large is refused first."""
    self.engine(requests[0]).require_memory()
    return plan_all(requests, self.base, planner, progress)

  def tracks(
    self, requests: Sequence[Request], source: Floats | None, reference: Floats | None, progress: Progress
  ) -> Iterator[Track]:
    """A track for each seed of each request, in order. Neighbours of one length and sampler go through the DiT together.

    `source` and `reference` are PCM or latents. A track holds on to its model, so let each go before asking for one from another.
    """
    require_sound("source", source)
    require_sound("reference", reference)
    for choice, group in itertools.groupby(requests, self.choose_model):
      alike = list(group)
      if is_stable_audio(choice):
        for request in alike:
          sa3.require_supported(resolve_without_model(request, source), source, reference)
        sampled = sa3.sampled(self._stable_audio_engine(choice), alike, source, progress)
        yield from (Track(*parts, source, progress) for parts in sampled)
      else:
        yield from _generate(self.engine(alike[0]), alike, source, reference, progress)

  def choose_model(self, request: Request) -> ModelChoice:
    """The model that a request names by `synth_model`, `vae` and `adapter`. Its adapter is a name in `adapters`, or a path."""
    choice = replace(self.base, dit=request.synth_model or self.base.dit, vae=request.vae or self.base.vae)
    if request.adapter:
      choice = replace(choice, adapter=str(_find_adapter(request.adapter, self.adapters)), adapter_scale=1.0)
    return choice if request.adapter_scale is None or not choice.adapter else replace(choice, adapter_scale=request.adapter_scale)

  def require_model(self, choice: ModelChoice) -> None:
    """Fetch either model if need be, and refuse one that is wrong. No weight is read."""
    (sa3_locate.locate if is_stable_audio(choice) else self.checkpoint)(choice)

  def is_on_disk(self, choice: ModelChoice) -> bool:
    return (sa3_locate.is_on_disk if is_stable_audio(choice) else is_on_disk)(choice)

  def any_engine(self, request: Request) -> "Engine | StableAudioEngine":
    """As `engine`, for work that Stable Audio 3 can do too."""
    choice = self.choose_model(request)
    return self._stable_audio_engine(choice) if is_stable_audio(choice) else self.engine(request)

  def checkpoint(self, choice: ModelChoice) -> Checkpoint:
    """Locate a checkpoint, and check that the choice's adapter fits it. The last few are kept."""
    if choice not in self._checkpoints:
      checkpoint = _locate_with_fallback(choice, self.base)
      chosen_adapter(choice, checkpoint.dit.shapes)
      self._checkpoints = dict([*self._checkpoints.items(), (choice, checkpoint)][-KEPT_CHECKPOINTS:])
    return self._checkpoints[choice]

  def engine(self, request: Request) -> "Engine":
    """The engine of the model that a request names. Any other is unloaded first."""
    choice = self.choose_model(request)
    checkpoint = self.checkpoint(choice)
    from ace_tiny.engine.engine import Engine  # Only now, so that a bad model is refused before tinygrad loads.

    if not self._engine or _weights_key(self._engine.checkpoint, self._engine.choice) != _weights_key(checkpoint, choice):
      self.unload()
    self._engine = self._engine or Engine(checkpoint, choice)
    return self._engine

  def unload(self) -> None:
    if self._engine or self._stable_audio:
      from ace_tiny.kernels import memory

      self._engine = self._stable_audio = None
      memory.collect_garbage()

  def _stable_audio_engine(self, choice: ModelChoice) -> "StableAudioEngine":
    checkpoint = sa3_locate.locate(choice)
    from ace_tiny.engine.sa3.engine import StableAudioEngine

    if not self._stable_audio or self._stable_audio.checkpoint.folder != checkpoint.folder:
      self.unload()
    self._stable_audio = self._stable_audio or StableAudioEngine(checkpoint, choice)
    return self._stable_audio


def _generate(
  engine: "Engine", requests: Sequence[Request], source: Floats | None, reference: Floats | None, progress: Progress
) -> Iterator[Track]:
  adapter = {"adapter": engine.choice.adapter or "", "adapter_scale": engine.choice.adapter_scale if engine.adapter else None}
  requests = [replace(resolve(request, engine.checkpoint, source), **adapter) for request in requests]
  warnings = [each for request in requests for each in request_warnings(request, source, engine.checkpoint.dit.config.is_turbo)]
  for warning in dict.fromkeys(warnings):
    log.warning("%s", warning)
  engine.require_memory()
  engine.tokenizer.warned.clear()

  builder = TaskInputBuilder(engine, source, reference, progress)
  requests = [with_extension_region(each, source, engine) if each.extend and source is not None else each for each in requests]
  for _, group in itertools.groupby(requests, lambda request: batch_key(request, source)):
    waiting = (each for batch in group for each in zip(split_batch(batch), itertools.repeat(builder.build(batch))))
    while tasks := list(itertools.islice(waiting, MAX_BATCH)):
      for request, inputs, sampled in _sampled(engine, tasks, progress):
        layout = layout_of(request, source)
        latents = sampled[: layout.frames].copy()
        new = slice(*layout.region or (0, None))
        latents[new] = latents[new] * np.float32(request.latent_rescale) + np.float32(request.latent_shift)
        yield Track(request, latents, engine, layout, source, progress, inputs.first)


def _sampled(
  engine: "Engine", tasks: list[tuple[Request, TaskInputs]], progress: Progress
) -> Iterator[tuple[Request, TaskInputs, Floats]]:
  """Each task with its latents, from as few passes as the memory allows. They are of one size, which compiles the least."""
  progress("loading", 0, 0)
  frames = len(tasks[0][1].first.context)
  share_a_condition = all(inputs is tasks[0][1] for _, inputs in tasks)
  own_rows = 0 if share_a_condition else max(len(inputs.first.condition) for _, inputs in tasks)
  size = ceil_div(len(tasks), ceil_div(len(tasks), engine.denoiser.batch_limit(frames, own_rows)))

  for batch in (tasks[first : first + size] for first in range(0, len(tasks), size)):
    progress("composing", 0, batch[0][0].inference_steps)
    starts = [(request, inputs, noise_of(request).draw(frames)) for request, inputs in batch]
    sampled = sample_tasks(engine, starts, lambda done, total, _: progress("composing", done, total))
    yield from ((*task, latents) for task, latents in zip(batch, sampled, strict=True))


def _locate_with_fallback(choice: ModelChoice, base: ModelChoice) -> Checkpoint:
  """Where a published variant is absent, fall back on that of `base` if it is of the same size, and like it turbo or not."""
  try:
    return locate(choice)
  except BadInput as error:
    if choice.dit == base.dit:
      raise
    fallback = replace(choice, dit=base.dit)
    asked = PUBLISHED_DIT.fullmatch(choice.dit)
    if asked and is_on_disk(fallback):
      checkpoint = locate(fallback)
      if (checkpoint.dit.config.is_xl, checkpoint.dit.config.is_turbo) == (bool(asked["xl"]), _is_turbo_name(choice.dit)):
        log.warning("Using %s, since the request's %s is not to be had: %s", checkpoint.dit.name, choice.dit, error)
        return checkpoint
    raise BadInput(
      "The request's `synth_model` cannot be used. ", *error.parts, hint(" ", Setting("dit_override"), " overrides the request.")
    ) from error


def _find_adapter(name: str, folder: Path) -> Path:
  try:
    return next(path for path in (folder / name, Path(name)) if path.exists()).resolve()
  except (StopIteration, OSError) as error:
    raise BadInput(
      f"`adapter` is {name:.200}, which is not in {folder.absolute()}.", hint(" Name its folder with ", Setting("adapters"), ".")
    ) from error


def _is_turbo_name(dit: str) -> bool:
  match = PUBLISHED_DIT.fullmatch(dit)
  return match is not None and match["kind"].lower() == "turbo"


def _weights_key(checkpoint: Checkpoint, choice: ModelChoice) -> object:
  """The same for two spellings of one variant."""
  return checkpoint.dit.files, checkpoint.vae.files, choice.adapter, choice.adapter and choice.adapter_scale
