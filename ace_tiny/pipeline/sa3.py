"""Stable Audio 3's side of the pipeline: which requests it can run, and from a request to latents that decode at 48 kHz.

Lengths and regions are laid out as for ACE-Step, in frames of 40 ms. The model's own are called latents here.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import soxr
from msgspec.structs import replace

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.sa3 import published
from ace_tiny.checkpoint.sa3.config import ModelConfig
from ace_tiny.checkpoint.sa3.locate import variant
from ace_tiny.checkpoint.sa3.tokenizer import prompt_text
from ace_tiny.errors import BadInput
from ace_tiny.kernels.quantization import ceil_div
from ace_tiny.pipeline.extension import with_extension_region
from ace_tiny.pipeline.resolve import DEFAULT_DURATION_S, layout_of, resolve_without_model, split_batch
from ace_tiny.pipeline.source_audio import SourceLayout, is_pcm
from ace_tiny.progress import Progress
from ace_tiny.prompt import INSTRUMENTAL
from ace_tiny.request import FIELDS, Request
from ace_tiny.sampling.sampler import Sampling
from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Floats

if TYPE_CHECKING:
  from ace_tiny.engine.sa3.engine import StableAudioEngine, Window
  from ace_tiny.kernels.plain import Kernels

log = logging.getLogger(__name__)

MODEL_FRAME_SAMPLES = published.SAMPLE_RATE // FRAME_RATE
HEADROOM_S = 6  # The official model composes this much beyond a piece's end.
MIN_CONTEXT_FRAMES = 20 * FRAME_RATE  # around a region in a track that is longer than the model's window
TASKS = ("text2music", "repaint")
NO_LYRICS = "Stable Audio 3 does not sing, so there are no lyrics to time. Leave out `lrc`, or use ACE-Step."
UNUSED_FIELDS = (
  *("timesignature", "audio_codes", "audio_cover_strength", "cover_noise_strength", "track", "shift"),
  *("dcw_scaler", "dcw_high_scaler", "latent_shift", "latent_rescale", "lm_batch_size"),
)


def require_supported(request: Request, source: Floats | None, reference: Floats | None) -> None:
  """Refuse what no variant can do, before any download. The request has its task."""
  if request.task_type not in TASKS:
    raise BadInput(f"Stable Audio 3 cannot do the task {request.task_type}. Give a region or `extend`, or use ACE-Step.")
  if reference is not None:
    raise BadInput("Stable Audio 3 takes no timbre. Leave out the reference, or use ACE-Step.")
  if source is not None and not is_pcm(source):
    raise BadInput("These latents are ACE-Step's. Give Stable Audio 3 the recording as audio.")
  if request.lrc:
    raise BadInput(NO_LYRICS)


def resolve(request: Request, config: ModelConfig, choice: ModelChoice, source: Floats | None) -> Request:
  """The request as it will be run. Resolving that again changes nothing."""
  request = resolve_without_model(request, source)
  request = replace(
    request,
    duration=request.duration or DEFAULT_DURATION_S,
    inference_steps=len(request.timesteps()[1:]) or request.inference_steps or config.sampling.steps,
    guidance_scale=request.guidance_scale or config.sampling.guidance,
    solver=request.solver or config.sampling.solver,
    synth_model=variant(choice),
  )
  _window_start(_layout(request, source), config)
  return request


def sampled(
  engine: "StableAudioEngine", requests: Sequence[Request], source: Floats | None, progress: Progress
) -> Iterator[tuple[Request, Floats, "WindowDecoder", SourceLayout]]:
  """Each track's request, its latents, what decodes them, and its layout."""
  requests = [resolve(request, engine.config, engine.choice, source) for request in requests]
  for warning in dict.fromkeys(each for request in requests for each in _warnings(request, source)):
    log.warning("%s", warning)
  engine.require_memory()

  for batch in requests:
    batch = with_extension_region(batch, source) if batch.extend and source is not None else batch
    layout = _layout(batch, source)
    first = _window_start(layout, engine.config)
    duration_s = math.ceil((layout.frames - first) / FRAME_RATE)  # In training it was whole seconds, rounded up.
    progress("preparing", 0, 0)
    condition = engine.condition(prompt_text(batch.prompt()), duration_s)
    window = _window(engine, layout, first, duration_s, source, progress)
    sampling = Sampling(batch.inference_steps, guidance=batch.guidance_scale, solver=batch.solver)

    for request in split_batch(batch):
      progress("loading", 0, 0)
      _ = engine.denoiser
      progress("composing", 0, request.inference_steps)
      latents = engine.compose(
        condition,
        window,
        engine.noise(request.seed, request.retakes()),
        sampling=sampling,
        times=request.timesteps(),
        on_step=lambda done, total, _: progress("composing", done, total),
      )
      yield request, latents, WindowDecoder(engine, first), layout


@dataclass(frozen=True)
class WindowDecoder:
  """Decodes the latents of a window that begins at the track's `first_frame`."""

  engine: "StableAudioEngine"
  first_frame: int

  @property
  def ops(self) -> "Kernels":
    return self.engine.ops

  def decode(self, latents: Floats, start: int, stop: int) -> Iterator[Floats]:
    """48 kHz PCM for the track's frames [start, stop). The resampler sees a frame more at each end."""
    latent_samples = self.engine.config.autoencoder.frame_samples
    first = max(self.first_frame, start - 1)
    begin, end = ((frame - self.first_frame) * MODEL_FRAME_SAMPLES for frame in (first, stop + 1))
    blocks = self.engine.codec.decode(latents, begin // latent_samples, min(len(latents), ceil_div(end, latent_samples)))
    resampled = _resampled(_part(blocks, begin % latent_samples, end - begin))
    return _part(resampled, (start - first) * FRAME_SAMPLES, (stop - start) * FRAME_SAMPLES)


def _resampled(blocks: Iterator[Floats]) -> Iterator[Floats]:
  stream = soxr.ResampleStream(published.SAMPLE_RATE, SAMPLE_RATE, CHANNELS)
  yield from map(stream.resample_chunk, blocks)
  yield stream.resample_chunk(np.zeros((0, CHANNELS), np.float32), last=True)


def _part(blocks: Iterator[Floats], skipped: int, samples: int) -> Iterator[Floats]:
  """So many samples of a stream, after those that are skipped."""
  for block in blocks:
    kept = block[skipped:][:samples]
    skipped, samples = max(0, skipped - len(block)), samples - len(kept)
    if len(kept):
      yield kept


def _layout(request: Request, source: Floats | None) -> SourceLayout:
  return layout_of(replace(request, audio_codes=""), source)


def _window_start(layout: SourceLayout, config: ModelConfig) -> int:
  """The frame at which the model's window begins. In a track that is longer than it can be, it lies around the region."""
  longest = config.max_frames * config.autoencoder.frame_samples // MODEL_FRAME_SAMPLES
  if layout.frames <= longest:
    return 0
  start, stop = layout.region or (0, layout.frames)
  if stop - start > longest - MIN_CONTEXT_FRAMES:
    limit_s = (longest - MIN_CONTEXT_FRAMES if layout.region else longest) // FRAME_RATE
    new_s = (stop - start) / FRAME_RATE
    raise BadInput(f"{new_s:g} s of new music is too long for this model. Ask for {limit_s} s or less, and then `extend` it.")
  return min(max(0, (start + stop - longest) // 2), layout.frames - longest)


def _window(
  engine: "StableAudioEngine", layout: SourceLayout, first: int, duration_s: int, source: Floats | None, progress: Progress
) -> "Window":
  """Every latent that the region touches is new, and so is all beyond the track's end."""
  config = engine.config
  latents = config.frames_in(duration_s) + int(HEADROOM_S * config.frame_rate)
  window = engine.window(min(latents + latents % 2, config.max_frames))
  if source is None or layout.region is None:
    return window

  latent_samples = config.autoencoder.frame_samples
  samples = len(window.source) * latent_samples
  pcm = layout.placed_pcm(source)[first * FRAME_SAMPLES :][: ceil_div(samples * SAMPLE_RATE, published.SAMPLE_RATE)]
  pcm = soxr.resample(pcm, SAMPLE_RATE, published.SAMPLE_RATE)[:samples]
  start, stop, end = ((frame - first) * MODEL_FRAME_SAMPLES for frame in (*layout.region, layout.frames))
  begins = np.arange(len(window.source)) * latent_samples
  kept = (begins + latent_samples <= start) | ((stop <= begins) & (begins < end))
  return window._replace(source=engine.codec.encode(np.pad(pcm, ((0, samples - len(pcm)), (0, 0))), progress), kept=kept)


def _warnings(request: Request, source: Floats | None) -> Iterator[str]:
  unused = [name for name in UNUSED_FIELDS if getattr(request, name) != FIELDS[name].default]
  if request.prompt().lyrics.strip().casefold() != INSTRUMENTAL.casefold():
    unused.insert(0, "lyrics")
  if unused:
    yield f"Stable Audio 3 does not use {', '.join(f'`{name}`' for name in unused)}."
  if source is not None and request.task_type == "text2music":
    yield "The task text2music does not use the source."
