"""Running requests on one engine."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ace_tiny.model.noise import philox_noise
from ace_tiny.tasks.progress import Progress, watched
from ace_tiny.tasks.request import MAX_SEED, Request
from ace_tiny.tasks.resolve import canvas_of, doubts, resolve
from ace_tiny.tasks.sampling import sample
from ace_tiny.tasks.sounds import require_sound
from ace_tiny.tasks.staging import Stager
from ace_tiny.tasks.track import Track
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.engine import Engine

log = logging.getLogger(__name__)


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
  for doubt in dict.fromkeys(doubt for request in requests for doubt in doubts(request, source, checkpoint.dit.config.is_turbo)):
    log.warning("%s", doubt)
  engine.require_memory()
  engine.tokenizer.warned.clear()
  stage = Stager(engine, source, reference, report)
  for request in requests:
    staged, canvas = stage(request), canvas_of(request, source)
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
