"""Stable Audio 3's diffusion transformer: from noisy latents, the kept ones and a condition to a velocity (noise minus clean)."""

import math
from typing import NamedTuple

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.sa3.config import DitConfig
from ace_tiny.kernels.plain import Heads, unstack
from ace_tiny.models.layers import Positions
from ace_tiny.models.sa3.layers import FeedForward, PartialRope, difference
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.sa3 import linspace
from ace_tiny.units import Floats

LOWEST_FREQUENCY, HIGHEST_FREQUENCY = 0.5, 10_000.0

# F frames, C latent channels, X the mask and the kept latents, T memory tokens and frames, S condition rows, E their width,
# W model width, L layers, H heads, D head size


def fourier_features(value: float, count: int) -> Floats:
  """Cosines and then sines. The angles reach 60,000, so each is rounded to FP32 just where the official one is."""
  low, high = math.log(LOWEST_FREQUENCY), math.log(HIGHEST_FREQUENCY)
  logs = linspace(0, 1, count // 2) * np.float32(high - low) + np.float32(low)
  angles = np.float32(value) * np.exp(logs, dtype=np.float64).astype(np.float32) * np.float32(2 * math.pi)
  return np.concatenate([np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)]).astype(np.float32)


class ProjectedCondition(NamedTuple):
  """The condition as each layer's keys and values, and the duration's embedding. They do not change from step to step."""

  layers: list[list[Tensor]]
  length: Tensor
  duration_1W: Tensor


class Mlp:
  """Two linear layers with SiLU between."""

  def __init__(self, w: Weights):
    self.ops, self.first, self.second = w.ops, w.linear("0"), w.linear("2")

  def __call__(self, x: Tensor) -> Tensor:
    return self.ops.linear(self.ops.linear(x, self.first).silu(), self.second)


class SelfAttention:
  """Weights: self_attn.*. The projection gives queries, keys and values, and if it is differential more queries and keys."""

  def __init__(self, w: Weights, config: DitConfig, rope: PartialRope):
    self.ops, self.size, self.epsilon = w.ops, config.head_dim, config.attn_kwargs.qk_norm_eps
    q, k = (Heads(config.num_heads, w.ops.floats(w.array(f"{part}_norm.gamma")[rope.order]), rotated=True) for part in "qk")
    self.parts = [q, k, Heads(config.num_heads), *([q, k] if config.attn_kwargs.differential else [])]
    width = config.embed_dim
    rows = [rope.rows(i, width) if part.rotated else i * width + np.arange(width) for i, part in enumerate(self.parts)]
    self.to_qkv, self.to_out = w.rearranged("to_qkv", np.concatenate(rows)), w.linear("to_out")

  def __call__(self, x_TW: Tensor, positions: Positions, *, onto: Tensor, gate: Tensor) -> Tensor:
    heads = self.ops.split_heads(self.ops.linear(x_TW, self.to_qkv), self.parts, self.size, self.epsilon, positions.rope_TD)
    v_HTD = heads.pop(2)
    mixed = [self.ops.attention(q, k, v_HTD, positions.length) for q, k in zip(heads[::2], heads[1::2], strict=True)]
    return self.ops.linear(difference(mixed), self.to_out, gate=gate, residual=onto)


class CrossAttention:
  """Weights: cross_attn.*. Attention to every row of the condition, with no positions. `once` loads what runs once a section."""

  def __init__(self, w: Weights, once: Weights, config: DitConfig):
    self.ops, self.once, self.size, self.epsilon = w.ops, once.ops, config.head_dim, config.attn_kwargs.qk_norm_eps
    count = 1 + config.attn_kwargs.differential
    self.q_parts = [Heads(config.num_heads, w.floats("q_norm.gamma"))] * count
    self.kv_parts = [*[Heads(config.num_heads, w.floats("k_norm.gamma"))] * count, Heads(config.num_heads)]
    self.to_q, self.to_kv, self.to_out = w.linear("to_q"), once.linear("to_kv"), w.linear("to_out")

  def project_kv(self, condition_SW: Tensor) -> list[Tensor]:
    """The keys of each attention, and then the values."""
    return self.ops.split_heads(self.once.linear(condition_SW, self.to_kv), self.kv_parts, self.size, self.epsilon)

  def __call__(self, x_TW: Tensor, kv: list[Tensor], length: Tensor, *, onto: Tensor) -> Tensor:
    queries = self.ops.split_heads(self.ops.linear(x_TW, self.to_q), self.q_parts, self.size, self.epsilon)
    mixed = [self.ops.attention(q_HTD, k_HSD, kv[-1], length) for q_HTD, k_HSD in zip(queries, kv[:-1], strict=True)]
    return self.ops.linear(difference(mixed), self.to_out, residual=onto)


class DitLayer:
  """Weights: transformer.layers.N.*. Self-attention, cross-attention, the kept frames' embedding and a feed-forward block."""

  def __init__(self, w: Weights, once: Weights, config: DitConfig, rope: PartialRope):
    self.ops, self.epsilon = w.ops, config.norm_kwargs.eps
    self.self_attn = SelfAttention(w / "self_attn", config, rope)
    self.cross_attend_norm = w.floats("cross_attend_norm.gamma")
    self.cross_attn = CrossAttention(w / "cross_attn", once / "cross_attn", config)
    self.to_local_embed = Mlp(once / "to_local_embed")
    self.ff = FeedForward(w / "ff", config.ff_kwargs.sinusoidal)

  def __call__(
    self, h_TW: Tensor, modulation_6W: Tensor, kept_TW: Tensor, positions: Positions, kv: list[Tensor], rows: Tensor
  ) -> Tensor:
    gain1, shift1, gate1, gain2, shift2, gate2 = unstack(modulation_6W)
    norm = self.ops.narrow_rms_norm
    h_TW = self.self_attn(norm(h_TW, gain1, self.epsilon, shift1), positions, onto=h_TW, gate=gate1)
    h_TW = self.cross_attn(norm(h_TW, self.cross_attend_norm, self.epsilon), kv, rows, onto=h_TW + kept_TW)
    return self.ff(norm(h_TW, gain2, self.epsilon, shift2), onto=h_TW, gate=gate2)


def embed_kept(to_local_embed: Mlp, context_FX: Tensor, memory_tokens: int) -> Tensor:
  """What one layer adds to its tokens for the mask and the kept latents. The memory tokens get nothing."""
  return to_local_embed(context_FX).pad((0, 0, memory_tokens, 0)).contiguous()


class Dit:
  """Weights: model.*. Learnt memory tokens and the frames go through the layers, and the frames come out as their velocity."""

  def __init__(self, w: Weights, once: Weights, config: DitConfig):
    # Outside the layers there is little arithmetic, and every error in it reaches the whole output, so it is done in FP32.
    exact = w.at("fp32")
    self.exact = exact.ops
    self.to_timestep_embed = Mlp(exact / "to_timestep_embed")
    self.to_cond_embed, self.to_global_embed = Mlp(exact / "to_cond_embed"), Mlp(exact / "to_global_embed")
    self.global_cond_embedder = Mlp(exact / "transformer.global_cond_embedder")
    self.memory_tokens = w.floats("transformer.memory_tokens")

    # A pointwise convolution with a residual lies on each side of the stack, and is folded into the projection beside it.
    before, after = (np.eye(config.io_channels) + w.array(f"{side}process_conv.weight")[..., 0] for side in ("pre", "post"))
    self.project_in = exact.ops.matrix((w.array("transformer.project_in.weight") @ before).astype(np.float32))
    self.project_out = exact.ops.matrix((after @ w.array("transformer.project_out.weight")).astype(np.float32))

    self.rope = PartialRope(w.array("transformer.rotary_pos_emb.inv_freq"), config.head_dim)
    stack = [(w / "transformer.layers" / i, once / "transformer.layers" / i) for i in range(config.depth)]
    self.layers = [DitLayer(*each, config, self.rope) for each in stack]
    tables = np.stack([layer.array("to_scale_shift_gate") for layer, _ in stack])
    gains = np.array([[layer.array(f"{norm}_norm.gamma") for norm in ("pre", "ff")] for layer, _ in stack])
    self.tables_L23W, self.gains_L21W = w.ops.floats(tables.reshape(config.depth, 2, 3, -1)), w.ops.floats(gains[:, :, None])

  def project(self, condition_SE: Tensor, length: Tensor, duration_1E: Tensor) -> ProjectedCondition:
    condition_SW = self.to_cond_embed(condition_SE).realize()
    layers = []
    for layer in self.layers:
      layers.append(layer.cross_attn.project_kv(condition_SW))
      Tensor.realize(*layers[-1])
    return ProjectedCondition(layers, length.clone().realize(), self.to_global_embed(duration_1E).contiguous().realize())

  def modulation(self, time_features: Tensor, duration_1W: Tensor) -> Tensor:
    """[L, 6, W]: a norm's gain times 1 + scale, a shift and a gate, for the self-attention and then for the feed-forward."""
    shared = self.global_cond_embedder(self.to_timestep_embed(time_features) + duration_1W)
    rows_L23W = self.tables_L23W + shared.reshape(2, 3, -1)
    kind_31 = Tensor.arange(3)[:, None]
    others_L23W = (kind_31 == 1).where(rows_L23W, (1 - rows_L23W).sigmoid())
    return (kind_31 == 0).where(self.gains_L21W * (1 + rows_L23W), others_L23W).flatten(1, 2)

  def __call__(
    self, x_FC: Tensor, time_features: Tensor, kept: list[Tensor], positions: Positions, condition: ProjectedCondition
  ) -> Tensor:
    h_TW = self.memory_tokens.cat(self.exact.linear(x_FC, self.project_in)).contiguous().realize()
    modulation_L6W = self.modulation(time_features, condition.duration_1W).realize()
    for layer, modulation_6W, kept_TW, kv in zip(self.layers, unstack(modulation_L6W), kept, condition.layers, strict=True):
      # Realized layer by layer, so that tinygrad schedules one layer and finds the others in its cache.
      h_TW = layer(h_TW, modulation_6W.contiguous(), kept_TW, positions, kv, condition.length).realize()
    return self.exact.linear(h_TW[len(self.memory_tokens) :], self.project_out).contiguous()
