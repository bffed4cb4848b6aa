"""Seeded inputs of the right scale, for work whose outputs are compared but not listened to."""

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.engine.dit_input import build_context
from ace_tiny.prompt import Prompt
from ace_tiny.training.lora import Lora, factor_shapes
from ace_tiny.training.objective import Example
from ace_tiny.units import LATENT_CHANNELS, Floats

INSTRUMENTAL = Prompt("Warm analog synthwave with a steady kick, wide pads and a bright arpeggio", bpm=112, keyscale="A minor")
# The lyrics are longer than the sliding window, so that the window's edge is tested too.
SUNG = Prompt("Upbeat indie pop, female lead vocal", "[Verse]\n" + "Salt along the windscreen, a map across my knee\n" * 16, "en")
WINDOW_FRAMES, CONTEXT_FRAMES = 194, 9  # one window of the decoder, and what it discards on each side


def normal(seed: int, rows: int, columns: int = LATENT_CHANNELS) -> Floats:
  return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def seeded_latents(frames: int, seed: int = 0) -> Floats:
  """Noise at the scale of real latents."""
  return 1.45 * normal(seed, frames)


def context_after(source: Floats, frames: int, checkpoint: Checkpoint) -> Floats:
  """The DiT's context for `frames` that begin with `source`."""
  silence = np.resize(checkpoint.silence, (frames, LATENT_CHANNELS))
  return build_context(silence, source, (len(source), frames))


def seeded_lora(checkpoint: Checkpoint, rank: int, alpha: int, mlp: bool = False) -> Lora:
  """B is not zero, as it is in a fresh one, or the gradient of every A would be."""
  shapes = factor_shapes(checkpoint.dit.shapes, rank, mlp).items()
  return Lora({key: normal(i, *shape) * 0.3 / max(shape) ** 0.5 for i, (key, shape) in enumerate(shapes)}, rank, alpha)


def seeded_example(checkpoint: Checkpoint, frames: int, rows: int, t: float) -> Example:
  return Example(seeded_latents(frames, 1), normal(2, frames), t, normal(3, rows, checkpoint.dit.config.condition_width))
