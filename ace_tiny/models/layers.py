"""The Qwen3 layer and its parts, which every transformer in the model shares."""

from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.config import StackConfig
from ace_tiny.kernels.plain import UNLIMITED, Heads, Kernels
from ace_tiny.kernels.quantization import Array
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

# T rows, S rows attended to, W model width, H heads, G key heads, D head size


def padded(ops: Kernels, array: Floats, rows: int) -> Tensor:
  """The array on the device, with zero rows added to reach the length of a compiled shape."""
  return ops.floats(np.pad(array, ((0, rows - len(array)), (0, 0))))


def rope_table(config: StackConfig, positions: Array) -> Floats:
  """For each position, the cosines and then the sines."""
  exponents = np.arange(0, config.head_dim, 2, dtype=np.float32) / config.head_dim
  angles = np.outer(positions.astype(np.float32), 1 / np.float32(config.rope_theta) ** exponents)
  return np.hstack([np.cos(angles), np.sin(angles)])


@dataclass(frozen=True)
class Positions:
  """The rows of some sequences, one after another. In each, those from its `length` on are padding, which no row attends to."""

  rope_TD: Tensor
  length: Tensor

  @staticmethod
  def of(ops: Kernels, config: StackConfig, rows: int, length: int, sequences: int = 1) -> "Positions":
    rope_TD = np.tile(rope_table(config, np.arange(rows)), (sequences, 1))
    return Positions(ops.floats(rope_TD), ops.tensor(np.full(sequences, length, np.int32)))

  def attend(self, ops: Kernels, q_HTD: Tensor, k_GTD: Tensor, v_GTD: Tensor, behind: int, ahead: int) -> Tensor:
    return ops.attention(q_HTD, k_GTD, v_GTD, self.length, behind, ahead)


class RmsNorm:
  """Root mean square normalisation with a learnt gain."""

  def __init__(self, w: Weights, config: StackConfig):
    self.ops, self.weight, self.epsilon = w.ops, w.floats("weight"), config.rms_norm_eps

  def __call__(self, x_TW: Tensor) -> Tensor:
    return self.ops.rms_norm(x_TW, self.weight, self.epsilon)

  def narrow(self, x_TW: Tensor) -> Tensor:
    """The same, for a matmul at this precision and nothing else."""
    return self.ops.narrow_rms_norm(x_TW, self.weight, self.epsilon)

  def modulated(self, x_TW: Tensor, scale_W: Tensor, shift_W: Tensor) -> Tensor:
    """norm(x) * (1 + scale) + shift"""
    return self.ops.rms_norm(x_TW, self.weight * (1 + scale_W), self.epsilon, shift_W)


class Mlp:
  """The SwiGLU feed-forward block."""

  def __init__(self, w: Weights):
    self.ops = w.ops
    self.gate_up_proj = w.joined("gate_proj", "up_proj", swiglu=True)
    self.down_proj = w.linear("down_proj")

  def __call__(self, x_TW: Tensor, *, onto: Tensor, gate: Tensor | None = None) -> Tensor:
    """onto + gate * down(silu(gate_proj(x)) * up_proj(x))"""
    return self.ops.linear(self.ops.swiglu(x_TW, self.gate_up_proj), self.down_proj, gate=gate, residual=onto)


class Attention:
  """What self- and cross-attention have in common: normed heads, and the output projection."""

  def __init__(self, w: Weights, config: StackConfig):
    self.ops, self.size, self.epsilon = w.ops, config.head_dim, config.rms_norm_eps
    self.heads, self.groups = config.num_attention_heads, config.num_key_value_heads
    self.q_norm, self.k_norm = w.floats("q_norm.weight"), w.floats("k_norm.weight")
    self.o_proj = w.linear("o_proj")

  @property
  def parts(self) -> list[Heads]:
    """The queries, the keys and the values."""
    return [Heads(self.heads, self.q_norm, rotated=True), Heads(self.groups, self.k_norm, rotated=True), Heads(self.groups)]


class SelfAttention(Attention):
  """Grouped-query attention with rotary positions, over everything or a sliding window."""

  def __init__(self, w: Weights, config: StackConfig, window: int | None, causal: bool = False):
    super().__init__(w, config)
    self.qkv_proj = w.joined("q_proj", "k_proj", "v_proj")
    self.behind = window or UNLIMITED
    self.ahead = 0 if causal else self.behind

  def __call__(self, x_TW: Tensor, positions: Positions, *, onto: Tensor, gate: Tensor | None = None) -> Tensor:
    qkv = self.ops.linear(x_TW, self.qkv_proj)
    q_HTD, k_GTD, v_GTD = self.ops.split_heads(qkv, self.parts, self.size, self.epsilon, positions.rope_TD)
    mixed = positions.attend(self.ops, q_HTD, k_GTD, v_GTD, self.behind, self.ahead)
    return self.ops.linear(mixed, self.o_proj, gate=gate, residual=onto)


class CrossAttention(Attention):
  """Attention to the condition, with no positions."""

  def __init__(self, w: Weights, config: StackConfig):
    super().__init__(w, config)
    # The condition's keys and values are made once and read by every token of every step, so INT8 arithmetic leaves them exact.
    once = w.at("fp32") if w.ops.precision == "int8" else w
    self.q_proj, self.kv_proj, self.once = w.linear("q_proj"), once.joined("k_proj", "v_proj"), once.ops

  def project_kv(self, condition_SW: Tensor) -> tuple[Tensor, Tensor]:
    """The condition's keys and values."""
    k_GSD, v_GSD = self.ops.split_heads(self.once.linear(condition_SW, self.kv_proj), self.parts[1:], self.size, self.epsilon)
    return k_GSD, v_GSD

  def queries(self, x_TW: Tensor) -> Tensor:
    [q_HTD] = self.ops.split_heads(self.ops.linear(x_TW, self.q_proj), self.parts[:1], self.size, self.epsilon)
    return q_HTD

  def __call__(self, x_TW: Tensor, kv: tuple[Tensor, Tensor], length: Tensor, *, onto: Tensor) -> Tensor:
    mixed = self.ops.attention(self.queries(x_TW), *kv, length)
    return self.ops.linear(mixed, self.o_proj, residual=onto)


class Layer:
  """A pre-norm Qwen3 layer: self-attention, and then the MLP."""

  def __init__(self, w: Weights, config: StackConfig, window: int | None, causal: bool):
    self.input_layernorm = RmsNorm(w / "input_layernorm", config)
    self.self_attn = SelfAttention(w / "self_attn", config, window, causal)
    self.post_attention_layernorm = RmsNorm(w / "post_attention_layernorm", config)
    self.mlp = Mlp(w / "mlp")

  def __call__(self, x_TW: Tensor, positions: Positions) -> Tensor:
    x_TW = self.self_attn(self.input_layernorm.narrow(x_TW), positions, onto=x_TW)
    return self.mlp(self.post_attention_layernorm.narrow(x_TW), onto=x_TW)
