"""Repainting (inpainting): composing one region of a source anew, holding the rest, and crossfading between the two."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ace_tiny.units import FRAME_RATE, Floats

if TYPE_CHECKING:
  from tinygrad import Tensor

REPAINT_STRENGTH = 0.5  # the official "balanced" mode: injection on half of the steps, and a blend of 12 frames

Latents = TypeVar("Latents", "Tensor", Floats)

# F frames, C latent channels


@dataclass(frozen=True)
class Repaint:
  """Frames [start, stop) are made new. The others are held to `source`, which has a row for every frame."""

  source: Floats
  start: int
  stop: int
  strength: float = REPAINT_STRENGTH  # At 0 they are held on every step, and at 1 not at all.

  def kept(self) -> Floats:
    """A mask [F, 1] that is 1 outside the region."""
    kept_F1 = np.ones((len(self.source), 1), np.float32)
    kept_F1[self.start : self.stop] = 0
    return kept_F1

  def blend(self, x_FC: Floats) -> Floats:
    """Crossfade the sampled latents into the source on each side of the region."""
    fade = round(FRAME_RATE * (1 - self.strength))
    return crossfade_region(x_FC, self.source, self.start, self.stop, fade) if fade else x_FC


def renoised(source_FC: Latents, noise_FC: Latents, t: "Tensor | float") -> Latents:
  """Where the source would be at time t, had it come from the starting noise."""
  return noise_FC * t + source_FC * (1 - t)  # type: ignore[operator]


def crossfade_region(
  new: Floats, old: Floats, start: int, stop: int, fade: int, offset: int = 0, length: int | None = None
) -> Floats:
  """`new` in rows [start, stop), and a linear fade to `old` on each side. Beyond the fade `old` comes back bit for bit.

  The two may be the part from row `offset` on of something `length` rows long. Near its ends the fade shrinks to fit.
  """
  row = np.arange(offset, offset + len(new))[:, None]
  room = np.where(row < start, start, (len(new) if length is None else length) - stop)
  distance = np.maximum(np.maximum(start - row, row - (stop - 1)), 0)
  weight = 1 - distance.astype(np.float32) / (np.minimum(fade, room) + 1).astype(np.float32)
  return np.where(weight > 0, weight * new + (1 - weight) * old, old)
