"""Fills in every default that a request leaves open, and refuses what cannot be done, before any weight is read."""

import itertools
import logging
import secrets

from msgspec.structs import replace

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import default_sampling
from ace_tiny.engine.dit_input import MIN_FRAMES
from ace_tiny.errors import BadInput, Failure, Setting
from ace_tiny.pipeline.lrc import require_lyric_heads
from ace_tiny.pipeline.source_audio import DURATION_STEP_S, SourceLayout, names_region, samples_in
from ace_tiny.prompt import LANGUAGES
from ace_tiny.request import CODE_RATE, MAX_DURATION_S, MAX_SEED, STEM_TASKS, Request
from ace_tiny.units import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Floats, frames_in

log = logging.getLogger(__name__)

DEFAULT_DURATION_S = 30.0
COVERS = ("cover", "cover-nofsq")
TRACKS = (
  *("vocals", "backing_vocals", "drums", "bass", "guitar", "keyboard"),
  *("percussion", "strings", "synth", "fx", "brass", "woodwinds"),
)
NO_PLAN = Failure("`lm_batch_size` counts plans, and has no effect without ", Setting("plan"), ".")


def resolve_without_model(request: Request, source: Floats | None) -> Request:
  """What needs no model: the task, the seed, and the duration that a source gives. The planner starts from this."""
  task = request.task_type or ("text2music" if source is None else "cover")
  if source is not None and names_region(request) and request.task_type in ("", "text2music"):  # as a saved request has it
    task = "repaint"
  if request.extend:  # It wins over the task and region that made the source, so a track's own request can be sent with it.
    if source is None:
      raise BadInput("`extend` lengthens a recording, and none was given. Add one with ", Setting("source"), ".")
    task, request = "repaint", replace(request, repainting_start=0, repainting_end=-1, duration=0)
  request = _seeded(replace(request, task_type=task))
  request.prompt()  # It refuses an empty caption.
  if task == "text2music" or (task == "cover" and source is None and request.codes()):
    return request
  if source is None:
    raise BadInput(f"The task {task} works on a recording, and none was given. Add one with ", Setting("source"), ".")

  layout = SourceLayout.around(source, request)
  duration_s = layout.frames / FRAME_RATE
  if duration_s > MAX_DURATION_S:
    added = "`extend`" if request.extend else "the region"
    raise BadInput(f"The source and {added} make {duration_s:g} s, and the limit is {MAX_DURATION_S} s. Shorten one of them.")
  lengths_s = duration_s, samples_in(source) / SAMPLE_RATE
  if request.duration and all(abs(request.duration - length_s) >= DURATION_STEP_S for length_s in lengths_s):
    cause = "The source and the region set the length" if layout.region else "Only a repaint can lengthen a source"
    log.warning("%s, so the track lasts %g s and not %g s.", cause, duration_s, request.duration)
  # Normalising would change the audio outside the region.
  return replace(request, duration=duration_s, peak_clip=None if layout.region else request.peak_clip)


def _seeded(request: Request) -> Request:
  seed = secrets.randbits(32) if request.seed < 0 else request.seed
  retake_seed = secrets.randbits(32) if request.retake_variance and request.retake_seed < 0 else request.retake_seed
  if request.retake_variance and retake_seed == seed:  # Noise mixed with itself is the same, only louder.
    raise BadInput(f"`retake_seed` and `seed` are both {seed}, which would vary nothing. Change `retake_seed`, or leave it out.")
  request = replace(request, seed=seed, retake_seed=retake_seed)
  if len({seed, *dict(request.retakes())}) <= len(request.retakes()):
    raise BadInput("A seed in `earlier_retakes` is used twice, which would vary nothing. Give each retake a seed of its own.")
  return request


def split_batch(batch: Request) -> list[Request]:
  """A request for each track, on consecutive seeds. Retakes all vary one take, so there it is `retake_seed` that counts up."""
  name = "retake_seed" if batch.retake_variance else "seed"
  counted = (seed & MAX_SEED for seed in itertools.count(getattr(batch, name)))
  used = {batch.seed, *dict(batch.retakes())} - {getattr(batch, name)}
  seeds = (seed for seed in counted if seed not in used)
  return [replace(batch, synth_batch_size=1, lm_batch_size=1, **{name: next(seeds)}) for _ in range(batch.synth_batch_size)]


def require_task_supported(request: Request, model: str, is_turbo: bool) -> None:
  if is_turbo and request.task_type in STEM_TASKS:
    raise BadInput(
      f"The task {request.task_type} needs a base or sft model, and {model} is a turbo one. Use ", Setting("dit", "base"), "."
    )


def resolve(request: Request, checkpoint: Checkpoint, source: Floats | None = None) -> Request:
  """The request as it will be run. Resolving that again changes nothing."""
  request = resolve_without_model(request, source)
  dit = checkpoint.dit
  require_task_supported(request, dit.name, dit.config.is_turbo)
  if request.lrc:
    require_lyric_heads(checkpoint)

  prompt = request.prompt()
  sampling = default_sampling(dit.config, dit.name, repaint=request.task_type == "repaint")
  request = replace(
    request,
    lyrics=prompt.lyrics,
    vocal_language=prompt.language,
    duration=request.duration or len(request.codes()) / CODE_RATE or DEFAULT_DURATION_S,
    inference_steps=len(request.timesteps()[1:]) or request.inference_steps or sampling.steps,
    shift=request.shift or sampling.shift,
    guidance_scale=request.guidance_scale or sampling.guidance,
    solver=request.solver or sampling.solver,
    synth_model=dit.store.path.name,
  )
  checkpoint.require_frames(max(layout_of(request, source).frames, MIN_FRAMES))
  return request


def uses_source(request: Request, source: Floats | None) -> bool:
  return source is not None and request.task_type != "text2music"


def layout_of(request: Request, source: Floats | None) -> SourceLayout:
  """The length comes from the source, or else from the codes, or else from the duration."""
  if source is not None and uses_source(request, source):
    return SourceLayout.around(source, request)
  return SourceLayout(len(request.codes()) * FRAME_RATE // CODE_RATE or frames_in(request.duration))


def request_warnings(request: Request, source: Floats | None, is_turbo: bool) -> list[str | Failure]:
  """What a resolved request allows, but is unlikely to mean. One that names a setting has the form of an error."""
  task = request.task_type
  sourced = uses_source(request, source)
  knows_language = request.vocal_language.lower() in LANGUAGES.split()
  unknown = ", ".join(name for name in request.tracks() if name not in TRACKS)
  codes_s = len(request.codes()) / CODE_RATE
  other_length = codes_s and not sourced and abs(codes_s - request.duration) >= 1
  source_s = samples_in(source) // FRAME_SAMPLES / FRAME_RATE if source is not None and sourced else 0
  is_cut = 0 < request.duration < source_s
  found: dict[str | Failure, object] = {
    f"`duration` cuts the source from {source_s:g} s to {request.duration:g} s. Set it to 0 to keep all of it.": is_cut,
    f"The audio codes set the length, so the track lasts {codes_s:g} s and not {request.duration:g} s.": other_length,
    f"The model knows no language {request.vocal_language:.40}. Give a code such as en, fr or zh.": not knows_language,
    "`guidance_scale` over 1 tends to oversaturate a turbo model.": is_turbo and request.guidance_scale > 1,
    NO_PLAN: request.lm_batch_size > 1,
    "`retake_seed` has no effect without a `retake_variance`.": request.retake_seed >= 0 and not request.retake_variance,
    "The task text2music does not use the source.": source is not None and not sourced,
    f"The task {task} does not use the region.": names_region(request) and task not in ("repaint", "lego"),
    f"The task {task} does not use `track`.": request.track and task not in STEM_TASKS,
    f"The model knows no track {unknown:.60}. It knows {', '.join(TRACKS)}.": unknown and task in STEM_TASKS,
    "Only a cover of a source uses `cover_noise_strength`.": request.cover_noise_strength and not (sourced and task in COVERS),
    "Only a cover or audio codes use `audio_cover_strength`.": request.audio_cover_strength < 1 and not is_cover(request),
  }
  return [warning for warning, applies in found.items() if applies]


def is_cover(request: Request) -> bool:
  """Audio codes reach the model as a cover does."""
  return request.task_type in COVERS or (request.task_type == "text2music" and bool(request.codes()))
