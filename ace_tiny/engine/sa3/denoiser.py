"""Runs Stable Audio 3's DiT in padded shapes and captured graphs, as a velocity for the sampler."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.sa3.config import DitConfig
from ace_tiny.engine.codec import vae_kernels
from ace_tiny.engine.conditions import copied
from ace_tiny.engine.denoiser import TOKENS_STEP
from ace_tiny.kernels.quantization import Array
from ace_tiny.models.layers import Positions, padded
from ace_tiny.models.sa3.dit import Dit, ProjectedCondition, embed_kept, fourier_features
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.sampler import Velocity
from ace_tiny.units import Floats

SLOTS = 3  # the conditions that one step may need: a prompt, a second to blend with it, and the null condition


@dataclass(frozen=True)
class Condition:
  """What the DiT is told. Cross-attention sees all the rows, even the prompt's padding."""

  rows: Floats  # the prompt's, and then the duration's
  duration_row: Floats
  duration_s: float  # of the whole piece, which may go on beyond the window


def build_context(source: Floats, kept: Array) -> Floats:
  """For each frame a 1 and the source's latent if it is kept, or else zeros. The mask is the reverse of ACE-Step's."""
  mask = np.asarray(kept, np.float32)[:, None]
  return np.hstack([mask, mask * source])


class StableAudioDenoiser:
  """The loaded DiT with its captured graphs. Arrays go in and come out as NumPy."""

  def __init__(self, w: Weights, config: DitConfig):
    self._ops = w.ops
    self._config = config
    # What is computed once a section is read by every step, so like the autoencoder it keeps 16 bits in INT8.
    self.dit = Dit(w, w.at(vae_kernels(w.ops).precision), config)

    self._project = [w.ops.capture(self.dit.project) for _ in range(SLOTS)]  # A graph overwrites its results.
    self._embed_kept = w.ops.capture(embed_kept)  # One layer's, or each window length would hold on to the results of all.
    self._velocity = w.ops.capture(self.dit)
    self._positions = functools.lru_cache(maxsize=8)(self._positions_of)

  def velocities(self, context: Floats, conditions: Sequence[Condition]) -> list[Velocity]:
    """The velocity under each condition, for a window with this context. They hold until the next call."""
    ops, memory_tokens = self._ops, self._config.num_memory_tokens
    tokens = memory_tokens + len(context)
    positions = self._positions(tokens)
    frames = len(positions.rope_TD) - memory_tokens
    context_FX = padded(ops, context, frames)
    kept = [copied(ops, self._embed_kept(layer.to_local_embed, context_FX, memory_tokens)) for layer in self.dit.layers]

    def velocity(condition: ProjectedCondition, x: Floats, t: float) -> Floats:
      time_features = ops.floats(fourier_features(t, self._config.timestep_features_dim)[None])
      return self._velocity(padded(ops, x, frames), time_features, kept, positions, condition).numpy()[: len(x)]

    return [functools.partial(velocity, self._projected(slot, condition)) for slot, condition in enumerate(conditions)]

  def _projected(self, slot: int, condition: Condition) -> ProjectedCondition:
    ops, rows = self._ops, len(condition.rows)
    condition_SE = padded(ops, condition.rows, ops.bucket(rows, TOKENS_STEP))
    return self._project[slot](condition_SE, self._length(rows), ops.floats(condition.duration_row[None]))

  def _positions_of(self, tokens: int) -> Positions:
    table = self.dit.rope.table(np.arange(self._ops.bucket(tokens, TOKENS_STEP)))
    return Positions(self._ops.floats(table), self._length(tokens))

  def _length(self, rows: int) -> Tensor:
    return self._ops.tensor(np.array([rows], np.int32))
