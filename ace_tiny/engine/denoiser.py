"""Runs the DiT under the sampler, in padded shapes and captured graphs.

With plain Euler a whole step is one captured graph, and nothing crosses to or from the host between steps. Every other
sampler does its little arithmetic on the host, around a captured velocity.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from tinygrad import Device, Tensor

from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.engine.dit_input import DitInput
from ace_tiny.kernels.plain import unstack
from ace_tiny.models.ace.dit import CrossKV, Dit, TimeConditioning
from ace_tiny.models.layers import Positions, padded
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.noise import Noise
from ace_tiny.sampling.repaint import REPAINT_STRENGTH, Repaint, renoised
from ace_tiny.sampling.sampler import Apg, Dcw, HostStep, OnStep, Sampling, Step, Velocity, sample, schedule, steps_between
from ace_tiny.sampling.solvers import SOLVERS
from ace_tiny.units import Floats

TOKENS_STEP = 64
CONDITION_STEP = 320  # An instrumental fits with any caption, so a new caption finds its graph ready.

Switch = tuple[float, DitInput]  # the share of the steps after which another input takes over, and that input
Slot = Literal["first", "blend", "null"]  # the conditions whose keys and values one step may need together

# F frames with padding, C latent channels, X context channels


@dataclass(frozen=True)
class StepInputs:
  """What the DiT reads that stays the same through all steps."""

  context_FX: Tensor
  positions: Positions
  cross_kv: CrossKV


@dataclass(frozen=True)
class RepaintTensors:
  """What a step on the device needs to hold the kept frames to the source, and the padding to zero."""

  noise_FC: Tensor
  source_FC: Tensor
  kept_F1: Tensor  # 1 outside the repainted region
  real_F1: Tensor  # 1 before the padding


@dataclass(frozen=True)
class Timestep:
  """A `Step` on the device."""

  time: TimeConditioning
  numbers: Tensor  # t, the next t, and 1 if the source is injected


class Denoiser:
  """The loaded DiT with its captured graphs. Arrays go in and come out as NumPy."""

  def __init__(self, w: Weights, config: DitConfig):
    self._ops = w.ops
    self._files = w.files
    self._config = config
    self.dit = Dit(w, config)

    self._project_kv = {slot: w.ops.capture(self.dit.project_kv) for slot in get_args(Slot)}  # A graph overwrites its results.
    self._velocity_graph = w.ops.capture(self._velocity)
    self._euler_graph = w.ops.capture(self._euler_step)
    self._time = functools.lru_cache(maxsize=256)(lambda t: self.dit.time(t, t))
    self._timesteps = functools.lru_cache(maxsize=4)(self._upload)
    self._positions = functools.lru_cache(maxsize=8)(functools.partial(Positions.of, w.ops, config))

  def sample(
    self,
    inputs: DitInput,
    noise: Floats,
    sampling: Sampling,
    *,
    fresh: Noise | None = None,
    times: Sequence[float] = (),
    dcw: Dcw | None = None,
    switch: Switch | None = None,
    on_step: OnStep | None = None,
  ) -> Floats:
    """Latents from noise. `times` takes the place of the schedule, and `fresh` is for a solver that adds noise of its own."""
    strength = inputs.repaint.strength if inputs.repaint else REPAINT_STRENGTH
    steps = steps_between(times or schedule(sampling.steps, sampling.shift), strength)
    is_plain = sampling.solver == "euler" and sampling.guidance <= 1 and strength == REPAINT_STRENGTH

    if is_plain and not (times or dcw or switch or inputs.blend):
      latents = self._sample_on_device(inputs, noise, steps, on_step)
    else:
      velocity = self._run_velocity(inputs, sampling.guidance, steps, switch)
      advance = HostStep(velocity, SOLVERS[sampling.solver](fresh or Noise()), noise, inputs.repaint, dcw)
      latents = sample(advance, noise, steps, on_step=on_step)
    return inputs.repaint.blend(latents) if inputs.repaint else latents

  def velocity(self, x: Floats, context: Floats, condition: Floats, t: float, r: float | None = None) -> Floats:
    """One evaluation of the DiT. Sampling has r = t."""
    fixed = self._step_inputs(context, condition)
    return self._evaluate(x, self.dit.time(t, t if r is None else r), fixed)

  def embed_schedule(self, sampling: Sampling) -> None:
    """Compute and keep the time embeddings of these settings, ahead of a run."""
    self._timesteps(steps_between(schedule(sampling.steps, sampling.shift)))

  def forget_times(self) -> None:
    """Drop the time embeddings, after their weights have changed."""
    self._time.cache_clear()
    self._timesteps.cache_clear()

  def _upload(self, steps: tuple[Step, ...]) -> dict[Step, Timestep]:
    return {step: Timestep(self._time(step.t), self._ops.floats(np.array(step))) for step in steps}

  def _step_inputs(self, context: Floats, condition: Floats, slot: Slot = "first") -> StepInputs:
    """They hold until the next condition is given for that slot.

    The zero frame that fills an odd length's last token is part of the model. All padding after it is masked.
    """
    ops = self._ops
    tokens = -(-len(context) // self._config.patch_size)
    rows = ops.bucket(tokens, TOKENS_STEP)
    condition_rows = -(-len(condition) // CONDITION_STEP) * CONDITION_STEP

    project_kv = self._project_kv[slot]
    cross_kv = CrossKV(project_kv(padded(ops, condition, condition_rows)), ops.tensor(np.array([len(condition)], np.int32)))
    context_FX = padded(ops, context, rows * self._config.patch_size)
    return StepInputs(context_FX, self._positions(rows, tokens), cross_kv)

  def _sample_on_device(self, inputs: DitInput, noise: Floats, steps: tuple[Step, ...], on_step: OnStep | None) -> Floats:
    """Plain Euler. All that its graph reads is on the device before the first step."""
    frames = len(noise)
    fixed = self._step_inputs(inputs.context, inputs.condition)
    repaint = inputs.repaint or Repaint(np.zeros_like(noise), 0, frames)  # One graph then serves with and without a source.
    arrays = noise, noise, repaint.source, repaint.kept(), np.ones((frames, 1), np.float32)
    start_FC, *held = (padded(self._ops, array, len(fixed.context_FX)) for array in arrays)
    timesteps = self._timesteps(steps)

    def advance(x_FC: Tensor, step: Step) -> Tensor:
      x_FC = self._euler_graph(x_FC, timesteps[step], fixed, RepaintTensors(*held))
      if on_step:
        Device.default.synchronize()  # Progress then means that the device is alive, not just that its queue is longer.
      return x_FC

    return sample(advance, start_FC, steps, lambda x_FC: x_FC.numpy()[:frames], on_step)

  def _run_velocity(self, inputs: DitInput, guidance: float, steps: tuple[Step, ...], switch: Switch | None) -> Velocity:
    """The velocity for one run on the host."""
    apg = Apg(guidance) if guidance > 1 else None
    first = self._guided_velocity(inputs, apg)
    if switch is None:
      return first

    switch_t = steps[int(len(steps) * switch[0])].t
    second = functools.cache(lambda: self._guided_velocity(switch[1], apg))  # Its keys and values overwrite those of the first.
    return lambda x, t: first(x, t) if t > switch_t else second()(x, t)

  def _guided_velocity(self, inputs: DitInput, apg: Apg | None) -> Velocity:
    conditioned = self._blended_velocity(inputs)
    if apg is None:
      return conditioned

    # Cross-attention has no positions, so one row of the null condition is as good as many.
    null_condition = self._files.read("null_condition_emb")[0].astype(np.float32)
    null = self._velocity_given(inputs.context, null_condition, "null")
    return lambda x, t: apg(conditioned(x, t), null(x, t))

  def _blended_velocity(self, inputs: DitInput) -> Velocity:
    first = self._velocity_given(inputs.context, inputs.condition, "first")
    if inputs.blend is None:
      return first
    second, weight = self._velocity_given(inputs.context, inputs.blend.condition, "blend"), inputs.blend.weight
    return lambda x, t: (1 - weight) * first(x, t) + weight * second(x, t)

  def _velocity_given(self, context: Floats, condition: Floats, slot: Slot) -> Velocity:
    fixed = self._step_inputs(context, condition, slot)
    return lambda x, t: self._evaluate(x, self._time(t), fixed)

  def _evaluate(self, x: Floats, time: TimeConditioning, fixed: StepInputs) -> Floats:
    x_FC = padded(self._ops, x, len(fixed.context_FX))
    return self._velocity_graph(x_FC, time, fixed).numpy()[: len(x)]

  # The captured graphs.

  def _velocity(self, x_FC: Tensor, time: TimeConditioning, fixed: StepInputs) -> Tensor:
    return self.dit(x_FC, fixed.context_FX, time, fixed.positions, fixed.cross_kv)

  def _euler_step(self, x_FC: Tensor, step: Timestep, fixed: StepInputs, repaint: RepaintTensors) -> Tensor:
    t, t_next, injects = unstack(step.numbers)
    velocity_FC = self._velocity(x_FC, step.time, fixed)
    x_FC = x_FC - (t - t_next) * velocity_FC
    x_FC = (injects * repaint.kept_F1 > 0).where(renoised(repaint.source_FC, repaint.noise_FC, t_next), x_FC)
    return (repaint.real_F1 > 0).where(x_FC, 0).realize()
