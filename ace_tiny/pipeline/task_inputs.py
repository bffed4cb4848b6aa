"""What each task asks of the engine: its source, region and prompts, and the sampler settings that its request names."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ace_tiny.engine.dit_input import MIN_FRAMES, DitInput, TrackInput, build_input, lengthened
from ace_tiny.pipeline.resolve import COVERS, is_cover, layout_of, uses_source
from ace_tiny.pipeline.source_audio import SourceLayout, is_pcm
from ace_tiny.progress import Progress, no_progress
from ace_tiny.prompt import Task
from ace_tiny.request import Request
from ace_tiny.sampling.noise import Noise
from ace_tiny.sampling.repaint import renoised
from ace_tiny.sampling.sampler import Dcw, OnStep, Sampling, for_one_track, from_nearest, schedule
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine

SHARED_IN_A_BATCH = (
  *("task_type", "audio_cover_strength", "cover_noise_strength", "repaint_strength"),
  *("inference_steps", "shift", "custom_timesteps", "guidance_scale", "solver", "dcw_mode", "dcw_scaler", "dcw_high_scaler"),
)


@dataclass(frozen=True)
class TaskInputs:
  """What the DiT is given for one request, whatever its seed."""

  first: DitInput
  after_cover: DitInput | None = None  # what a cover of less than full strength changes to, part of the way through
  cover_source: Floats | None = None  # as it was before any codes were made of it


@dataclass
class TaskInputBuilder:
  """Builds the inputs of resolved requests that share a source and a reference, each of which is encoded once."""

  engine: "Engine"
  source: Floats | None
  reference: Floats | None
  progress: Progress = no_progress
  _placed: dict[tuple[int, int], Floats] = field(default_factory=dict, init=False)  # the source's latents in each layout

  def build(self, request: Request, captions: list[list[int]] | None = None) -> TaskInputs:
    """`captions` takes the place of the request's own `caption_ids`."""
    engine = self.engine
    layout = layout_of(request, self.source)
    source = cover_source = None
    if uses_source(request, self.source):
      source = lengthened(self._source_latents(layout), engine.checkpoint.silence)
      cover_source = source if request.task_type in COVERS else None
      if request.task_type == "cover":
        source = engine.audio_codes.detokenize(engine.audio_codes.tokenize(source, self.progress), self.progress)
    elif request.codes():
      source = engine.audio_codes.detokenize(request.codes(), self.progress)

    lyric_ids = engine.tokenizer.lyric_ids(request.prompt())
    condition, *later = engine.conditions.build(lyric_ids, self._timbre, captions or caption_ids(engine, request), self.progress)
    first = build_input(
      engine.checkpoint.silence,
      condition,
      layout.frames,
      source,
      layout.region,
      repaint_strength=request.repaint_strength,
      hide_region=request.task_type == "repaint",  # Lego is given the other tracks inside its region too.
    )
    after_cover = build_input(engine.checkpoint.silence, later[0], layout.frames) if later else None
    return TaskInputs(first, after_cover, cover_source)

  @functools.cached_property
  def _timbre(self) -> Floats:
    return self.engine.conditions.rows("timbre", [self.reference], self.progress)[0]

  def _source_latents(self, layout: SourceLayout) -> Floats:
    assert self.source is not None
    key = layout.lead_frames, layout.frames
    if key not in self._placed:
      placed = layout.placed(self.source, self.engine.checkpoint.silence)
      self._placed[key] = self.engine.encode(placed, self.progress) if is_pcm(placed) else placed
    return self._placed[key]


def caption_ids(engine: "Engine", request: Request) -> list[list[int]]:
  """The tokens of the task's prompt, and for a cover of less than full strength those of text2music too."""
  task: Task = "cover" if is_cover(request) else "text2music"
  if request.task_type in ("repaint", "lego", "extract", "complete"):
    task = request.task_type

  track = " | ".join(request.tracks())
  prompt = engine.tokenizer.fitted(request.prompt(), task, request.duration, track)
  first = engine.tokenizer.encode(prompt.caption_text(task, request.duration, track))
  if task != "cover" or request.audio_cover_strength == 1:
    return [first]
  # The official handler cuts the second prompt to the length of the first, even if that drops its end token.
  return [first, engine.tokenizer.encode(prompt.caption_text("text2music", request.duration))[: len(first)]]


def noise_of(request: Request) -> Noise:
  return Noise(request.seed, request.retakes())


def batch_key(request: Request, source: Floats | None) -> object:
  """Resolved requests that agree in this can go through the DiT together. Their prompts, codes and regions may differ."""
  layout = layout_of(request, source)
  shared = [getattr(request, name) for name in SHARED_IN_A_BATCH]
  return max(layout.frames, MIN_FRAMES), layout.region is None, is_cover(request), shared


def sample_task(engine: "Engine", request: Request, inputs: TaskInputs, noise: Floats, on_step: OnStep | None = None) -> Floats:
  """`sample_tasks` for one track."""
  return sample_tasks(engine, [(request, inputs, noise)], for_one_track(on_step))[0]


def sample_tasks(engine: "Engine", tasks: Sequence[tuple[Request, TaskInputs, Floats]], on_step: OnStep | None) -> list[Floats]:
  """Latents from each noise, by the schedule, solver and guidance of resolved requests that have one `batch_key`."""
  shared, first, _ = tasks[0]
  times = shared.timesteps()
  starts_from_source = first.cover_source is not None and shared.cover_noise_strength  # part of the way, and in noise
  if starts_from_source:
    times = from_nearest(times or schedule(shared.inference_steps, shared.shift), 1 - shared.cover_noise_strength)

  tracks = []
  for request, inputs, noise in tasks:
    if starts_from_source and inputs.cover_source is not None:
      noise = renoised(inputs.cover_source, noise, times[0])
    switch = (request.audio_cover_strength, inputs.after_cover) if inputs.after_cover else None
    tracks.append(TrackInput(inputs.first, noise, noise_of(request), switch))

  sampling = Sampling(shared.inference_steps, shared.shift, shared.guidance_scale, shared.solver)
  dcw = Dcw(shared.dcw_mode, shared.dcw_scaler, shared.dcw_high_scaler) if shared.dcw_scaler + shared.dcw_high_scaler else None
  return engine.denoiser.sample_batch(tracks, sampling, times=times, dcw=dcw, on_step=on_step)
