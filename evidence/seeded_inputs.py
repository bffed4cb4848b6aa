"""Seeded inputs of the right scale, for work whose outputs are compared but not listened to."""

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.engine.dit_input import build_context
from ace_tiny.prompt import Prompt
from ace_tiny.units import LATENT_CHANNELS, Floats

INSTRUMENTAL = Prompt("Warm analog synthwave with a steady kick, wide pads and a bright arpeggio", bpm=112, keyscale="A minor")
# The lyrics are longer than the sliding window, so that the window's edge is tested too.
SUNG = Prompt("Upbeat indie pop, female lead vocal", "[Verse]\n" + "Salt along the windscreen, a map across my knee\n" * 16, "en")
WINDOW_FRAMES, CONTEXT_FRAMES = 194, 9  # one window of the decoder, and what it discards on each side


def normal(seed: int, rows: int, columns: int = LATENT_CHANNELS) -> Floats:
  return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def latents(frames: int) -> Floats:
  """Noise at the scale of real latents."""
  return 1.45 * normal(0, frames)


def context_after(source: Floats, frames: int, checkpoint: Checkpoint) -> Floats:
  """The DiT's context for `frames` that begin with `source`."""
  silence = np.resize(checkpoint.silence, (frames, LATENT_CHANNELS))
  return build_context(silence, source, (len(source), frames))
