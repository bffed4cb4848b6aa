"""Builds the DiT's input for every task and every caller: a context for each frame, the condition, and what a repaint holds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ace_tiny.sampling.noise import Noise
from ace_tiny.sampling.repaint import REPAINT_STRENGTH, Repaint
from ace_tiny.units import Floats

MIN_FRAMES = 128  # The official model composes at least this many, however few are asked for.
LOOP_MATCH_FRAMES = 25  # A loop is judged by this many frames before its join, and is no shorter.

Region = tuple[int, int]  # frames [start, stop)


class Blend(NamedTuple):
  """A second condition, and its share of the velocity.

  Mixing the conditions' rows would cost half as much, but the sound then hardly moves over the first third of the weight.
  """

  condition: Floats
  weight: float


@dataclass(frozen=True)
class DitInput:
  """All that the DiT is given besides the noisy latents and the time. None of it depends on the seed."""

  context: Floats  # [frames, 128]: source channels, and then a mask that is 1 where the model is to compose
  condition: Floats
  repaint: Repaint | None = None
  blend: Blend | None = None


Switch = tuple[float, DitInput]  # the share of the steps after which another input takes over, and that input


class TrackInput(NamedTuple):
  """What one track of a batch has to itself."""

  inputs: DitInput
  noise: Floats  # where it starts
  fresh: Noise  # for a solver that adds noise of its own
  switch: Switch | None = None


def build_input(
  silence: Floats,
  condition: Floats,
  frames: int,
  source: Floats | None = None,
  region: Region | None = None,
  *,
  repaint_strength: float = REPAINT_STRENGTH,
  hide_region: bool = True,
  blend: Blend | None = None,
) -> DitInput:
  """The input for `frames` frames, or `MIN_FRAMES` if that is more. `silence` is the checkpoint's silence latent.

  With no region every frame is new, and a source only guides it. With one, the source is kept outside the region.
  """
  silence = silence[: max(frames, MIN_FRAMES)]
  source = silence if source is None else lengthened(source[: len(silence)], silence, len(silence))
  repaint = Repaint(source, *region, repaint_strength) if region else None
  return DitInput(build_context(silence, source, region, hide_region=hide_region), condition, repaint, blend)


def build_context(
  silence: Floats, source: Floats | None = None, region: Region | None = None, *, hide_region: bool = True
) -> Floats:
  """The context for as many frames as `silence` has, which stands in where the source is absent or hidden."""
  channels = silence.astype(np.float32)
  if source is not None:
    channels[: len(source)] = source

  new = slice(*region) if region else slice(None)
  if region and hide_region:
    channels[new] = silence[new]
  mask = np.zeros_like(channels)
  mask[new] = 1
  return np.hstack([channels, mask])


def looped(latents: Floats, frames: int) -> Floats:
  """The latents, which if they are shorter than `frames` go on from the earlier place that is most like their end."""
  start = 0
  if 2 * LOOP_MATCH_FRAMES <= len(latents) < frames:
    earlier = sliding_window_view(latents[:-LOOP_MATCH_FRAMES], LOOP_MATCH_FRAMES, axis=0)
    start = LOOP_MATCH_FRAMES + int(np.square(earlier - latents[-LOOP_MATCH_FRAMES:].T).sum(axis=(1, 2)).argmin())
  return np.concatenate([latents[:start], np.resize(latents[start:], (frames - start, latents.shape[1]))])


def lengthened(latents: Floats, silence: Floats, frames: int = MIN_FRAMES) -> Floats:
  """The latents, followed by silence if they are shorter than `frames`."""
  return np.concatenate([latents, silence[: max(0, frames - len(latents))]])
