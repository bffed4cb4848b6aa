"""The sampler: steps from noise at t = 1 to clean latents at t = 0, around a region that may be repainted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ace_tiny.checkpoint.config import DitConfig, Sampling
from ace_tiny.sampling.guidance import Dcw
from ace_tiny.sampling.solvers import Solver
from ace_tiny.units import FRAME_RATE, Floats

if TYPE_CHECKING:
  from tinygrad import Tensor

TURBO_STEPS, TURBO_SHIFT = 8, 3.0
BASE_STEPS, BASE_SHIFT, BASE_GUIDANCE = 50, 1.0, 7.0
REPAINT_STRENGTH = 0.5  # the official "balanced" mode: injection on half of the steps, and a blend of 12 frames
MIN_FRAMES = 128  # The official model composes at least this many, however few are asked for.

Velocity = Callable[[Floats, float], Floats]
Latents = TypeVar("Latents", "Tensor", Floats)

# F frames, C latent channels


@dataclass(frozen=True)
class Repaint:
  """Frames [start, stop) are made new. The others are held to `source`, which has a row for every frame."""

  source: Floats
  start: int
  stop: int
  strength: float = REPAINT_STRENGTH  # At 0 they are held on every step, and at 1 not at all.

  def distances(self) -> Floats:
    """How many frames each frame lies outside the region, as [F, 1]."""
    frame = np.arange(len(self.source), dtype=np.float32)[:, None]
    return np.maximum(np.maximum(self.start - frame, frame - (self.stop - 1)), 0)

  def blend(self, x_FC: Floats) -> Floats:
    fade = round(FRAME_RATE * (1 - self.strength))
    return faded(x_FC, self.source, self.start, self.stop, fade) if fade else x_FC


def faded(new: Floats, old: Floats, start: int, stop: int, fade: int, offset: int = 0, length: int | None = None) -> Floats:
  """`new` in rows [start, stop), and a straight fade to `old` on each side. Beyond the fade `old` comes back bit for bit.

  The two may be the part from row `offset` on of something `length` rows long. Near its ends the fade shrinks to fit.
  """
  row = np.arange(offset, offset + len(new))[:, None]
  room = np.where(row < start, start, (len(new) if length is None else length) - stop)
  distance = np.maximum(np.maximum(start - row, row - (stop - 1)), 0)
  weight = 1 - distance.astype(np.float32) / (np.minimum(fade, room) + 1).astype(np.float32)
  return np.where(weight > 0, weight * new + (1 - weight) * old, old)


def published_sampling(config: DitConfig, name: str, *, repaint: bool) -> Sampling:
  """How a variant is meant to be run. Only its name tells that a turbo model was distilled for a shift of 1."""
  if repaint and config.repaint_sampling:
    return config.repaint_sampling
  if not config.is_turbo:
    return Sampling(BASE_STEPS, BASE_SHIFT, BASE_GUIDANCE)
  return Sampling(TURBO_STEPS, 1.0 if "shift1" in name.lower() else TURBO_SHIFT, 1.0)


def schedule(steps: int, shift: float) -> list[float]:
  """The time at which each step starts, and then 0."""
  return [shift * u / (1 + (shift - 1) * u) for u in (1 - i / steps for i in range(steps + 1))]


def from_nearest(times: Sequence[float], t: float) -> Sequence[float]:
  """The schedule from the step that starts nearest to `t`."""
  return times[min(range(len(times) - 1), key=lambda i: abs(times[i] - t)) :]


def injects(step: int, steps: int, strength: float = REPAINT_STRENGTH) -> bool:
  return step < min(round((1 - strength) * steps), steps - 1)


def euler(x_FC: "Tensor", velocity_FC: "Tensor", t: "Tensor", t_next: "Tensor") -> "Tensor":
  return x_FC - (t - t_next) * velocity_FC


def renoised(source_FC: Latents, noise_FC: Latents, t: "Tensor | float") -> Latents:
  """Where the source would be at time t, had it come from the starting noise."""
  return noise_FC * t + source_FC * (1 - t)  # type: ignore[operator]


def sample(
  velocity: Velocity, noise_FC: Floats, times: Sequence[float], solver: Solver, dcw: Dcw | None, repaint: Repaint | None
) -> Iterator[Floats]:
  """The latents after each step, the last of them blended. Whatever the solver, the last step gives the clean estimate."""
  x_FC, steps = noise_FC, len(times) - 1
  for step, (t, t_next) in enumerate(pairwise(times)):
    v_FC = velocity(x_FC, t)
    clean_FC = x_FC - t * v_FC
    if step == steps - 1:
      yield repaint.blend(clean_FC) if repaint else clean_FC
      return
    x_FC = solver(x_FC, v_FC, t, t_next)
    if dcw:
      x_FC = dcw(x_FC, clean_FC, t)
    if repaint and injects(step, steps, repaint.strength):
      x_FC = np.where(repaint.distances() > 0, renoised(repaint.source, noise_FC, t_next), x_FC)
    yield x_FC
