"""The DiT under its sampler.

In `denoise`, which is plain Euler, a step is one captured graph and nothing crosses to or from the host between steps.
Other samplers do their little arithmetic on the host, around the captured velocity that `flow` gives.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from tinygrad import Device, Tensor

from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.engine.padding import padded
from ace_tiny.kernels.plain import unstack
from ace_tiny.models.ace.dit import CrossKV, Dit, TimeConditioning
from ace_tiny.models.layers import Positions
from ace_tiny.models.weights import Weights
from ace_tiny.sampling import sampler
from ace_tiny.sampling.sampler import TURBO_SHIFT, TURBO_STEPS, Repaint, Velocity
from ace_tiny.units import Floats

TOKENS_STEP = 64
CONDITION_STEP = 320  # An instrumental fits with any caption, so a new caption finds its graph ready.

# Called after each step with the number done and a way to read the latents. It may raise, to cancel.
OnStep = Callable[[int, Callable[[], Floats]], None]

# F frames with padding, C latent channels, X context channels


@dataclass(frozen=True)
class StepInputs:
  """What stays the same through all steps."""

  context_FX: Tensor
  positions: Positions
  memory: CrossKV


@dataclass(frozen=True)
class RepaintTensors:
  noise_FC: Tensor
  source_FC: Tensor
  kept_F1: Tensor  # 1 outside the repainted region
  real_F1: Tensor  # 1 before the padding


@dataclass(frozen=True)
class Timestep:
  time: TimeConditioning
  numbers: Tensor  # t, the next t, and 1 if the source is injected


class Denoiser:
  def __init__(self, w: Weights, config: DitConfig):
    self._ops, self._config, self.dit = w.ops, config, Dit(w, config)
    self._remember, self._step = w.ops.capture(self.dit.remember), w.ops.capture(self._advance)
    self._forward = w.ops.capture(self._velocity)
    self._remember_null = w.ops.capture(self.dit.remember)  # Its results must outlive those of the real condition.
    self._time = functools.lru_cache(maxsize=256)(lambda t: self.dit.time(t, t))
    self.steps = functools.lru_cache(maxsize=4)(self._steps)

  def _steps(self, count: int, shift: float) -> list[Timestep]:
    times = enumerate(pairwise(sampler.schedule(count, shift)))
    return [Timestep(self._time(t), self._ops.floats(np.array([t, u, sampler.injects(i, count)]))) for i, (t, u) in times]

  def _scene(self, context: Floats, condition: Floats, null: bool = False) -> StepInputs:
    """The zero frame that fills an odd length's last token is part of the model. All padding after it is masked."""
    ops, tokens = self._ops, -(-len(context) // self._config.patch_size)
    rows = ops.bucket(tokens, TOKENS_STEP)
    remember = self._remember_null if null else self._remember
    remembered = remember(padded(ops, condition, -(-len(condition) // CONDITION_STEP) * CONDITION_STEP))
    memory = CrossKV(remembered, ops.tensor(np.array([len(condition)], np.int32)))
    return StepInputs(padded(ops, context, rows * self._config.patch_size), Positions.of(ops, self._config, rows, tokens), memory)

  def _velocity(self, x_FC: Tensor, time: TimeConditioning, scene: StepInputs) -> Tensor:
    return self.dit(x_FC, scene.context_FX, time, scene.positions, scene.memory)

  def _advance(self, x_FC: Tensor, step: Timestep, scene: StepInputs, region: RepaintTensors) -> Tensor:
    t, t_next, injecting = unstack(step.numbers)
    x_FC = sampler.euler(x_FC, self._velocity(x_FC, step.time, scene), t, t_next)
    x_FC = (injecting * region.kept_F1 > 0).where(sampler.renoised(region.source_FC, region.noise_FC, t_next), x_FC)
    return (region.real_F1 > 0).where(x_FC, 0).realize()

  def velocity(self, x: Floats, context: Floats, condition: Floats, t: float, r: float | None = None) -> Floats:
    scene, time = self._scene(context, condition), self.dit.time(t, t if r is None else r)
    return self._forward(padded(self._ops, x, len(scene.context_FX)), time, scene).numpy()[: len(x)]

  def flow(self, context: Floats, condition: Floats, *, null: bool = False) -> Velocity:
    """The velocity at any x and t. It holds until the next condition is given; a `null` one is kept apart, for guidance."""
    scene = self._scene(context, condition, null)
    return lambda x, t: self._forward(padded(self._ops, x, len(scene.context_FX)), self._time(t), scene).numpy()[: len(x)]

  def denoise(
    self,
    noise: Floats,
    context: Floats,
    condition: Floats,
    *,
    shift: float = TURBO_SHIFT,
    steps: int = TURBO_STEPS,
    repaint: Repaint | None = None,
    on_step: OnStep | None = None,
  ) -> Floats:
    scene, frames = self._scene(context, condition), len(noise)
    repaint = repaint or Repaint(np.zeros_like(noise), 0, frames)
    arrays = noise, noise, repaint.source, np.minimum(repaint.distances(), 1), np.ones((frames, 1), np.float32)
    x_FC, *fixed = (padded(self._ops, array, len(scene.context_FX)) for array in arrays)

    def current() -> Floats:
      return x_FC.numpy()[:frames]

    for done, step in enumerate(self.steps(steps, shift), 1):
      x_FC = self._step(x_FC, step, scene, RepaintTensors(*fixed))
      if on_step:
        Device.default.synchronize()  # Progress then means that the device is alive, not just that its queue is longer.
        on_step(done, current)
    return repaint.blend(current())
