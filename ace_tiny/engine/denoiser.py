"""Runs the DiT under the sampler, in padded shapes and captured graphs.

With plain Euler a whole step is one captured graph, and nothing crosses to or from the host between steps. Every other
sampler does its little arithmetic on the host, around a captured velocity. The tracks of a batch lie one after another
in the same rows, so they take as many kernels as one does.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from tinygrad import Device, Tensor

from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.engine.dit_input import DitInput, Switch, TrackInput
from ace_tiny.kernels import memory
from ace_tiny.kernels.plain import unstack
from ace_tiny.kernels.quantization import ceil_div, padded
from ace_tiny.models.ace.dit import CrossKV, Dit, TimeConditioning
from ace_tiny.models.layers import Positions
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.noise import Noise
from ace_tiny.sampling.repaint import REPAINT_STRENGTH, Repaint, renoised
from ace_tiny.sampling.sampler import (
  Apg,
  Dcw,
  HostStep,
  OnStep,
  Sampling,
  Step,
  Velocity,
  for_one_track,
  on_host,
  sample,
  schedule,
  steps_between,
)
from ace_tiny.sampling.solvers import SOLVERS
from ace_tiny.units import LATENT_CHANNELS, Floats

TOKENS_STEP = 64
CONDITION_STEP = 320  # An instrumental fits with any caption, so a new caption finds its graph ready.
MAX_BATCH_TOKENS = 1 << 16  # A GPU's kernels count a buffer's values in 32 bits.
UNKNOWN_ROOM_BYTES = 512 << 20  # for a batch, where the driver does not tell the free memory

Slot = Literal["first", "blend", "null"]  # the conditions whose keys and values one step may need together

# B tracks, F frames with padding (on the device, those of all tracks), C latent channels, X context channels,
# T tokens, S condition rows, H heads, G key heads, D head size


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
    """Latents from noise: `sample_batch` for one track."""
    track = TrackInput(inputs, noise, fresh or Noise(), switch)
    return self.sample_batch([track], sampling, times=times, dcw=dcw, on_step=for_one_track(on_step))[0]

  def sample_batch(
    self,
    tracks: Sequence[TrackInput],
    sampling: Sampling,
    *,
    times: Sequence[float] = (),
    dcw: Dcw | None = None,
    on_step: OnStep | None = None,
  ) -> list[Floats]:
    """The latents of each track, as they would be alone, from one pass of the DiT a step. `times` replaces the schedule.

    The tracks share their length, their repaint strength, and any blend's weight and switch's share.
    """
    first = tracks[0]
    strength = first.inputs.repaint.strength if first.inputs.repaint else REPAINT_STRENGTH
    steps = steps_between(times or schedule(sampling.steps, sampling.shift), strength)
    is_plain = sampling.solver == "euler" and sampling.guidance <= 1 and strength == REPAINT_STRENGTH

    if is_plain and not (times or dcw or first.switch or first.inputs.blend):
      x_BFC = self._sample_on_device(tracks, steps, on_step)
    else:
      each = [HostStep(SOLVERS[sampling.solver](track.fresh), track.noise, track.inputs.repaint, dcw) for track in tracks]
      advance = on_host(self._run_velocity(tracks, sampling.guidance, steps), each)
      x_BFC = sample(advance, np.stack([track.noise for track in tracks]), steps, on_step=on_step)
    return [track.inputs.repaint.blend(x) if track.inputs.repaint else x for track, x in zip(tracks, x_BFC, strict=True)]

  def batch_limit(self, frames: int, condition_rows: int) -> int:
    """How many such tracks one pass may hold: as many as fit in half of the free memory, and at least one.

    `condition_rows` are those that each has to itself, or 0 if they share a condition.
    """
    config = self._config
    tokens = self._ops.bucket(ceil_div(frames, config.patch_size), TOKENS_STEP)
    query_width, key_width = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    layer_values = 6 * config.hidden_size + 3 * query_width + 4 * key_width + 3 * config.intermediate_size
    kv_values = 2 * config.num_hidden_layers * key_width + 2 * config.hidden_size
    track_bytes = 4 * (tokens * layer_values + _padded_condition_rows(condition_rows) * kv_values)
    free_bytes = memory.free_bytes()
    room_bytes = UNKNOWN_ROOM_BYTES if free_bytes is None else free_bytes // 2
    return max(1, min(room_bytes // track_bytes, MAX_BATCH_TOKENS // tokens))

  def velocity(self, x: Floats, context: Floats, condition: Floats, t: float, r: float | None = None) -> Floats:
    """One evaluation of the DiT. Sampling has r = t."""
    fixed = self._step_inputs([context], [condition])
    v_FC: Floats = self._evaluate(x[None], self.dit.time(t, t if r is None else r), fixed)[0]
    return v_FC

  def cross_attention(self, x: Floats, inputs: DitInput, t: float, heads: Sequence[tuple[int, int]]) -> Iterator[Floats]:
    """The weights [tokens, condition rows] of each layer and head. No kernel keeps them, so they are made again on the host."""
    config, fixed = self._config, self._step_inputs([inputs.context], [inputs.condition])
    x_FC = self._stacked([x], len(fixed.context_FX))
    queries = self.dit.cross_queries(x_FC, fixed.context_FX, self._time(t), fixed.positions, fixed.cross_kv)
    tokens, sharing = ceil_div(len(x), config.patch_size), config.num_attention_heads // config.num_key_value_heads

    for layer, queries_HTD in zip(range(max(heads)[0] + 1), queries, strict=False):
      if wanted := [head for at, head in heads if at == layer]:
        q_HTD, k_GSD = (each.float().numpy() for each in (queries_HTD, fixed.cross_kv.layers[layer][0]))
        for head in wanted:
          scores_TS = q_HTD[head, :tokens] @ k_GSD[head // sharing, : len(inputs.condition)].T * config.head_dim**-0.5
          raised_TS = np.exp(scores_TS - scores_TS.max(axis=1, keepdims=True))
          yield raised_TS / raised_TS.sum(axis=1, keepdims=True)

  def embed_schedule(self, sampling: Sampling) -> None:
    """Compute and keep the time embeddings of these settings, ahead of a run."""
    self._timesteps(steps_between(schedule(sampling.steps, sampling.shift)))

  def forget_times(self) -> None:
    """Drop the time embeddings, after their weights have changed."""
    self._time.cache_clear()
    self._timesteps.cache_clear()

  def _upload(self, steps: tuple[Step, ...]) -> dict[Step, Timestep]:
    return {step: Timestep(self._time(step.t), self._ops.floats(np.array(step))) for step in steps}

  def _step_inputs(self, contexts: Sequence[Floats], conditions: Sequence[Floats], slot: Slot = "first") -> StepInputs:
    """They hold until the next conditions are given for that slot.

    The zero frame that fills an odd length's last token is part of the model. All padding after it is masked.
    """
    tokens = ceil_div(len(contexts[0]), self._config.patch_size)
    rows = self._ops.bucket(tokens, TOKENS_STEP)
    if all(condition is conditions[0] for condition in conditions):  # Cross-attention has no positions, so all can read one.
      conditions = conditions[:1]
    lengths = [len(condition) for condition in conditions]

    layers = self._project_kv[slot](self._stacked(conditions, _padded_condition_rows(max(lengths))))
    cross_kv = CrossKV(layers, self._ops.tensor(np.array(lengths, np.int32)))
    context_FX = self._stacked(contexts, rows * self._config.patch_size)
    return StepInputs(context_FX, self._positions(rows, tokens, len(contexts)), cross_kv)

  def _stacked(self, arrays: Iterable[Floats], rows: int) -> Tensor:
    """The arrays on the device, one after another, each padded with zeros to `rows`."""
    return self._ops.floats(np.concatenate([padded(array, 0, rows) for array in arrays]))

  def _sample_on_device(self, tracks: Sequence[TrackInput], steps: tuple[Step, ...], on_step: OnStep | None) -> Floats:
    """Plain Euler. All that its graph reads is on the device before the first step."""
    noises = [track.noise for track in tracks]
    frames = len(noises[0])
    fixed = self._step_inputs([track.inputs.context for track in tracks], [track.inputs.condition for track in tracks])
    all_new = Repaint(np.zeros_like(noises[0]), 0, frames)  # One graph then serves with and without a source.
    repaints = [track.inputs.repaint or all_new for track in tracks]
    sources, kept = [repaint.source for repaint in repaints], [repaint.kept() for repaint in repaints]
    arrays = noises, noises, sources, kept, [np.ones((frames, 1), np.float32)] * len(tracks)
    start_FC, *held = (self._stacked(each, len(fixed.context_FX) // len(tracks)) for each in arrays)
    timesteps = self._timesteps(steps)

    def advance(x_FC: Tensor, step: Step) -> Tensor:
      x_FC = self._euler_graph(x_FC, timesteps[step], fixed, RepaintTensors(*held))
      if on_step:
        Device.default.synchronize()  # Progress then means that the device is alive, not just that its queue is longer.
      return x_FC

    return sample(advance, start_FC, steps, lambda x_FC: _unstacked(x_FC, len(tracks), frames), on_step)

  def _run_velocity(self, tracks: Sequence[TrackInput], guidance: float, steps: tuple[Step, ...]) -> Velocity:
    """The velocity for one run on the host."""
    apgs = [Apg(guidance) for _ in tracks] if guidance > 1 else []
    first = self._guided_velocity([track.inputs for track in tracks], apgs)
    if not (switches := [track.switch for track in tracks if track.switch]):
      return first

    switch_t = steps[int(len(steps) * switches[0][0])].t
    later = [inputs for _, inputs in switches]
    second = functools.cache(lambda: self._guided_velocity(later, apgs))  # Its keys and values overwrite those of the first.
    return lambda x, t: first(x, t) if t > switch_t else second()(x, t)

  def _guided_velocity(self, inputs: Sequence[DitInput], apgs: Sequence[Apg]) -> Velocity:
    conditioned = self._blended_velocity(inputs)
    if not apgs:
      return conditioned

    # Cross-attention has no positions, so one row of the null condition is as good as many.
    null_condition = self._files.read("null_condition_emb")[0].astype(np.float32)
    null = self._velocity_given(inputs, [null_condition], "null")
    return lambda x, t: np.stack([apg(*pair) for apg, *pair in zip(apgs, conditioned(x, t), null(x, t), strict=True)])

  def _blended_velocity(self, inputs: Sequence[DitInput]) -> Velocity:
    first = self._velocity_given(inputs, [each.condition for each in inputs], "first")
    if not (blends := [each.blend for each in inputs if each.blend]):
      return first
    second, weight = self._velocity_given(inputs, [blend.condition for blend in blends], "blend"), blends[0].weight
    return lambda x, t: (1 - weight) * first(x, t) + weight * second(x, t)

  def _velocity_given(self, inputs: Sequence[DitInput], conditions: Sequence[Floats], slot: Slot) -> Velocity:
    fixed = self._step_inputs([each.context for each in inputs], conditions, slot)
    return lambda x, t: self._evaluate(x, self._time(t), fixed)

  def _evaluate(self, x_BFC: Floats, time: TimeConditioning, fixed: StepInputs) -> Floats:
    x_FC = self._stacked(x_BFC, len(fixed.context_FX) // len(x_BFC))
    return _unstacked(self._velocity_graph(x_FC, time, fixed), *x_BFC.shape[:2])

  # The captured graphs.

  def _velocity(self, x_FC: Tensor, time: TimeConditioning, fixed: StepInputs) -> Tensor:
    return self.dit(x_FC, fixed.context_FX, time, fixed.positions, fixed.cross_kv)

  def _euler_step(self, x_FC: Tensor, step: Timestep, fixed: StepInputs, repaint: RepaintTensors) -> Tensor:
    t, t_next, injects = unstack(step.numbers)
    velocity_FC = self._velocity(x_FC, step.time, fixed)
    x_FC = x_FC - (t - t_next) * velocity_FC
    x_FC = (injects * repaint.kept_F1 > 0).where(renoised(repaint.source_FC, repaint.noise_FC, t_next), x_FC)
    return (repaint.real_F1 > 0).where(x_FC, 0).realize()


def _padded_condition_rows(rows: int) -> int:
  return ceil_div(rows, CONDITION_STEP) * CONDITION_STEP


def _unstacked(x_FC: Tensor, tracks: int, frames: int) -> Floats:
  """[B, frames, C] on the host, without the padding."""
  return x_FC.numpy().reshape(tracks, -1, LATENT_CHANNELS)[:, :frames]
