"""Times a track's lyrics: the DiT is given the track again in a little noise, and some of its heads show what is sung when."""

import logging
from typing import TYPE_CHECKING

from ace_tiny.analysis.lyric_timing import agreement, as_lrc, first_moments
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.engine.dit_input import DitInput, lengthened
from ace_tiny.errors import BadInput, Setting
from ace_tiny.request import Request
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.sampling.repaint import renoised
from ace_tiny.units import FRAME_RATE, Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine

log = logging.getLogger(__name__)

NOISE_SEED = 42  # the official app's


def require_lyric_heads(checkpoint: Checkpoint) -> None:
  if not checkpoint.dit.config.lyric_heads():
    raise BadInput(
      "This model has no attention heads that are known to follow the lyrics, so it cannot time them. Leave out `lrc`, or choose "
      "a published ",
      Setting("model"),
      ".",
    )


def timed_lyrics(engine: "Engine", request: Request, inputs: DitInput, latents: Floats) -> str:
  """LRC for the latents that were sampled from a resolved request and its input."""
  require_lyric_heads(engine.checkpoint)
  config, prompt = engine.checkpoint.dit.config, request.prompt()
  ids = engine.tokenizer.lyric_ids(prompt)
  words = engine.tokenizer.lyric_span(prompt, ids)  # The condition's first rows are those of these tokens.
  if not ids[words]:
    return ""

  t, frames = 1 / request.inference_steps, len(inputs.context)
  x = renoised(lengthened(latents, engine.checkpoint.silence, frames), philox_noise(NOISE_SEED, frames), t)
  tokens = -(-len(latents) // config.patch_size)
  heads = engine.denoiser.cross_attention(x, inputs, t, config.lyric_heads())
  scores = agreement(weights_TS[:tokens, words].T for weights_TS in heads)
  if not scores.any():
    log.warning("The model does not attend to the lyrics anywhere in this track, so their times mean nothing.")

  starts_s = first_moments(scores) * (len(latents) / FRAME_RATE / tokens)
  return as_lrc(ids[words], starts_s.tolist(), engine.tokenizer.decode)
