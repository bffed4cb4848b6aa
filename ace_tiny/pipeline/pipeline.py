"""Turns requests into tracks: checks them, plans them if asked, runs each on the model that it names, and decodes the result."""

import base64
import contextlib
import html
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ace_tiny.audio.files import AudioWriter, audio_bytes
from ace_tiny.audio.formats import AudioFormat, format_name_of
from ace_tiny.audio.levels import limited, normalized
from ace_tiny.checkpoint.adapters import chosen_adapter, require_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import is_on_disk, locate
from ace_tiny.checkpoint.model_choice import ModelChoice, is_stable_audio
from ace_tiny.checkpoint.sa3 import locate as sa3_locate
from ace_tiny.engine.dit_input import DitInput
from ace_tiny.errors import BadInput, Failure, Setting, hint
from ace_tiny.kernels.quantization import ceil_div
from ace_tiny.pipeline import sa3
from ace_tiny.pipeline.extension import with_extension_region
from ace_tiny.pipeline.lrc import timed_lyrics
from ace_tiny.pipeline.resolve import (
  layout_of,
  request_warnings,
  require_task_supported,
  resolve,
  resolve_without_model,
  split_batch,
)
from ace_tiny.pipeline.source_audio import SourceLayout, is_pcm, require_sound
from ace_tiny.pipeline.task_inputs import TaskInputBuilder, TaskInputs, batch_key, noise_of, sample_tasks
from ace_tiny.planner.planner import plan_all
from ace_tiny.progress import Progress
from ace_tiny.request import MAX_BATCH, Request
from ace_tiny.request_files import request_json
from ace_tiny.sampling.repaint import crossfade_region
from ace_tiny.system.files import require_writable, sidecar_path, writing
from ace_tiny.units import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine
  from ace_tiny.engine.sa3.engine import StableAudioEngine


CROSSFADE_S = 0.05  # at a repaint strength of 0
NOTEBOOK_FORMAT = AudioFormat("mp3", 192)  # Every browser plays it, and it adds only 2 MB a minute to the notebook.

KEPT_CHECKPOINTS = 8  # A server meets ever new choices, and each holds a silence latent of 4 MB.
PUBLISHED_DIT = re.compile(r"(?:acestep-v15-)?(?P<xl>xl-)?(?P<kind>turbo|sft|base)(?:-[\w.-]+)?", re.IGNORECASE)

log = logging.getLogger(__name__)


def file_format(request: Request, path: Path | None = None, bitrate_kbps: int | None = None) -> AudioFormat:
  """A file's extension picks the format. The request then gives the depth of a WAV, or the bitrate of an MP3."""
  name = format_name_of(path) if path else request.output_format
  if name == "wav24" and request.output_format != "mp3":
    name = request.output_format
  return AudioFormat(name, bitrate_kbps or (request.mp3_bitrate if name == "mp3" else None))


def lrc_path(path: Path) -> Path:
  """Where players look for the lyrics of an audio file."""
  return path.with_suffix(".lrc")


class Track:
  """One result of a request. Each method decodes the latents afresh."""

  request: Request  # resolved, with this track's own seed
  latents: Floats  # [frames, 64], or Stable Audio 3's own [latents, 256]

  def __init__(
    self,
    request: Request,
    latents: Floats,
    engine: "Engine | sa3.WindowDecoder",
    layout: SourceLayout,
    source: Floats | None,
    progress: Progress,
    inputs: DitInput | None = None,
  ):
    self.request = request
    self.latents = latents
    self._engine = engine
    self._layout = layout
    self._progress = progress
    self._inputs = inputs  # None for latents that were not sampled here
    self._original = source if layout.region and source is not None and is_pcm(source) else None

  @property
  def seconds(self) -> float:
    return self._layout.frames / FRAME_RATE

  def __repr__(self) -> str:
    return f"<Track of {self.seconds:g} s, seed {self.request.seed}: {self.request.caption!r:.80}>"

  def _repr_html_(self) -> str:
    """A player, which a notebook shows for a track. The sound is inside it, so it is saved with the notebook."""
    sound = base64.b64encode(audio_bytes(self._blocks(raw=False), NOTEBOOK_FORMAT)).decode()
    label = html.escape(f"{self.request.caption} (seed {self.request.seed})")
    return f'<figure><audio controls src="data:audio/mpeg;base64,{sound}"></audio><figcaption>{label}</figcaption></figure>'

  def pcm(self) -> Floats:
    """48 kHz stereo, as [samples, 2]."""
    return np.concatenate(list(self._blocks(raw=self.request.output_format == "wav32")))

  def encoded(self) -> bytes:
    """A file in the request's `output_format`."""
    return audio_bytes(self._blocks(raw=self.request.output_format == "wav32"), file_format(self.request))

  def lrc(self) -> str:
    """The lyrics as LRC, with the time at which each line begins."""
    if isinstance(self._engine, sa3.WindowDecoder):
      raise BadInput(sa3.NO_LYRICS)
    assert self._inputs
    self._progress("timing the lyrics", 0, 0)
    return timed_lyrics(self._engine, self.request, self._inputs, self.latents)

  def save(self, path: str | os.PathLike[str], *, bitrate_kbps: int | None = None) -> None:
    """Write the audio, and the request beside it with `.json` added to the name. If that asks for `lrc`, also `song.lrc`.

    An earlier pair is moved aside, as `song.old-1.flac` and `song.old-1.flac.json`. A failure leaves it as it was.
    """
    path = Path(path)
    audio_format = file_format(self.request, path, bitrate_kbps)
    writer = AudioWriter(path, audio_format, keep_earlier=True)
    require_writable(sidecar_path(path))
    with contextlib.ExitStack() as outputs:
      if self.request.lrc:
        require_writable(lrc_path(path))
        outputs.enter_context(writing(lrc_path(path))).write_bytes(self.lrc().encode())
      outputs.enter_context(writing(sidecar_path(path))).write_bytes(request_json(self.request))
      with writer:
        for block in self._blocks(raw=audio_format.name == "wav32"):
          writer.write(block)

  def _blocks(self, raw: bool) -> Iterator[Floats]:
    """Floats cannot clip, so a file of them is `raw`."""
    peak_clip = None if raw else self.request.peak_clip
    limit = not raw and peak_clip is None
    blocks = self._decoded(0, self._layout.frames, limit) if self._original is None else self._spliced(self._original, limit)
    return blocks if peak_clip is None else normalized(blocks, peak_clip)

  def _decoded(self, start: int, stop: int, limit: bool) -> Iterator[Floats]:
    blocks = self._checked_blocks(start, stop)
    return limited(blocks) if limit else blocks

  def _checked_blocks(self, start: int, stop: int) -> Iterator[Floats]:
    samples = 0
    self._progress("decoding", 0, stop - start)
    for block in self._engine.decode(self.latents, start, stop):
      if not np.isfinite(block).all():
        used, cure = Setting("precision", self._engine.ops.precision), Setting("precision", "fp32")
        raise Failure("The model gave non-finite audio at ", used, ". Try ", cure, ".")
      samples += len(block)
      self._progress("decoding", samples // FRAME_SAMPLES, stop - start)
      yield block

  def _spliced(self, source: Floats, limit: bool) -> Iterator[Floats]:
    """Only the region and its crossfades are decoded. All else is the source's own samples, which no limiter touches."""
    original = self._layout.placed_pcm(source)
    start, stop = self._layout.region or (0, self._layout.frames)
    fade = round(CROSSFADE_S * (1 - self.request.repaint_strength) * SAMPLE_RATE)
    margin = -(-fade // FRAME_SAMPLES)
    first, last = max(0, start - margin), min(self._layout.frames, stop + margin)

    at = first * FRAME_SAMPLES
    yield original[:at]
    for block in self._decoded(first, last, limit):
      old = original[at : at + len(block)]
      yield crossfade_region(
        block, old, start * FRAME_SAMPLES, stop * FRAME_SAMPLES, fade, at, self._layout.frames * FRAME_SAMPLES
      )
      at += len(block)
    yield original[at:]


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
