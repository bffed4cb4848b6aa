"""The sampler: its settings, schedule and guidance, and the one loop that steps from noise at t = 1 to clean latents at t = 0.

The loop is given how to take a step. `HostStep` runs any solver in NumPy; the engine keeps plain Euler on the device.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from ace_tiny.sampling.repaint import REPAINT_STRENGTH, Latents, Repaint, renoised
from ace_tiny.sampling.solvers import Solver, SolverName
from ace_tiny.units import Floats

DcwMode = Literal["low", "high", "double", "pix"]

APG_MOMENTUM = -0.75
APG_NORM_LIMIT = 2.5
TINY = 1e-12

MAX_STEPS = 200

Velocity = Callable[[Floats, float], Floats]  # of x at time t
# Called after each step with the number done, the number in all and a way to read the latents. It may raise, to cancel.
OnStep = Callable[[int, int, Callable[[], Floats]], None]

# B tracks, F frames, C latent channels


class Apg:
  """Adaptive projected guidance, for one run. Norms and the projection go along time, for each channel."""

  def __init__(self, scale: float):
    self._scale = scale
    self._momentum_FC: Floats | float = 0.0

  def __call__(self, conditioned_FC: Floats, null_FC: Floats) -> Floats:
    self._momentum_FC = push_FC = conditioned_FC - null_FC + APG_MOMENTUM * self._momentum_FC
    push, along = push_FC.astype(np.float64), conditioned_FC.astype(np.float64)
    push *= APG_NORM_LIMIT / np.maximum(np.linalg.norm(push, axis=0), APG_NORM_LIMIT)
    along /= np.maximum(np.linalg.norm(along, axis=0), TINY)
    across_FC: Floats = (push - (push * along).sum(axis=0) * along).astype(np.float32)
    return conditioned_FC + (self._scale - 1) * across_FC


@dataclass(frozen=True)
class Dcw:
  """Differential correction in the wavelet domain: push x away from the clean estimate, in two Haar bands along time."""

  mode: DcwMode
  scaler: float
  high_scaler: float

  def __call__(self, x_FC: Floats, clean_FC: Floats, t: float) -> Floats:
    s = self.scaler
    gains = {"low": (t * s, 0), "high": (0, (1 - t) * s), "double": (t * s, (1 - t) * self.high_scaler), "pix": (s, s)}
    low_gain, high_gain = gains[self.mode]
    gap_FC = np.pad(x_FC - clean_FC, ((0, len(x_FC) % 2), (0, 0)))
    low, high = low_gain * (gap_FC[::2] + gap_FC[1::2]) / 2, high_gain * (gap_FC[::2] - gap_FC[1::2]) / 2
    push_FC: Floats = np.stack([low + high, low - high], axis=1).reshape(gap_FC.shape)
    return x_FC + push_FC[: len(x_FC)]


class Sampling(msgspec.Struct, frozen=True):
  """The settings of the sampler. The defaults are those of the turbo model."""

  steps: Annotated[int, msgspec.Meta(ge=1, le=MAX_STEPS)] = 8
  shift: Annotated[float, msgspec.Meta(ge=0.01, le=100)] = 3.0
  guidance: Annotated[float, msgspec.Meta(ge=1, le=100)] = 1.0  # 1 is none
  solver: SolverName = "euler"


class Step(NamedTuple):
  """One step of the sampler, from time `t` down to `t_next`."""

  t: float
  t_next: float
  injects: bool  # whether the frames outside a repainted region are then set back to the source


def schedule(steps: int, shift: float) -> list[float]:
  """The time at which each step starts, and then 0."""
  uniform = (1 - i / steps for i in range(steps + 1))
  return [shift * u / (1 + (shift - 1) * u) for u in uniform]


def from_nearest(times: list[float], t: float) -> list[float]:
  """The schedule from the step that starts nearest to `t`."""
  first = min(range(len(times) - 1), key=lambda i: abs(times[i] - t))
  return times[first:]


def steps_between(times: Sequence[float], repaint_strength: float = REPAINT_STRENGTH) -> tuple[Step, ...]:
  """The steps of a schedule. The weaker a repaint, the more of the early ones inject the source; the last never does."""
  count = len(times) - 1
  injecting = min(round((1 - repaint_strength) * count), count - 1)
  return tuple(Step(t, t_next, i < injecting) for i, (t, t_next) in enumerate(pairwise(times)))


@dataclass(frozen=True)
class HostStep:
  """Takes a step in NumPy along a velocity, with any solver and the wavelet correction. It holds the state of one track."""

  solver: Solver
  noise_FC: Floats
  repaint: Repaint | None = None
  dcw: Dcw | None = None

  def __call__(self, x_FC: Floats, v_FC: Floats, step: Step) -> Floats:
    clean_FC = x_FC - step.t * v_FC
    if step.t_next == 0:  # Whatever the solver, the last step gives the clean estimate.
      return clean_FC

    x_FC = self.solver(x_FC, v_FC, step.t, step.t_next)
    if self.dcw:
      x_FC = self.dcw(x_FC, clean_FC, step.t)
    if self.repaint and step.injects:
      x_FC = np.where(self.repaint.kept(), renoised(self.repaint.source, self.noise_FC, step.t_next), x_FC)
    return x_FC


def for_one_track(on_step: OnStep | None) -> OnStep | None:
  """The callback for a batch of one, given one that reads a single track's latents."""
  return (lambda done, total, read: on_step(done, total, lambda: read()[0])) if on_step else None


def on_host(velocity: Velocity, tracks: Sequence[HostStep]) -> Callable[[Floats, Step], Floats]:
  """How a batch [B, F, C] takes a step: one call of `velocity`, and then each track's own step."""

  def advance(x_BFC: Floats, step: Step) -> Floats:
    each = zip(tracks, x_BFC, velocity(x_BFC, step.t), strict=True)
    return np.stack([track(x_FC, v_FC, step) for track, x_FC, v_FC in each])

  return advance


def sample(
  advance: Callable[[Latents, Step], Latents],
  x_FC: Latents,
  steps: Sequence[Step],
  to_host: Callable[[Latents], Floats] = np.array,
  on_step: OnStep | None = None,
) -> Floats:
  """Take every step from the noise `x_FC`, which is on the host or the device, and return the clean latents."""
  for done, step in enumerate(steps, 1):
    x_FC = advance(x_FC, step)
    if on_step:
      on_step(done, len(steps), functools.partial(to_host, x_FC))
  return to_host(x_FC)
