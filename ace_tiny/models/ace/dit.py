"""The diffusion transformer: from noisy latents, their context and a condition to a velocity (noise minus clean)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.tensor_shapes import TIME_FEATURES
from ace_tiny.kernels.plain import Kernels, unstack
from ace_tiny.models.layers import CrossAttention, Mlp, Positions, RmsNorm, SelfAttention
from ace_tiny.models.weights import Weights
from ace_tiny.units import LATENT_CHANNELS, Floats

# F frames, C latent channels, X context channels, T tokens, S condition rows, W model width, L layers


@dataclass(frozen=True)
class TimeConditioning:
  """A timestep as the DiT reads it: its embedding, and the shifts, scales and gates that each layer adds to its own."""

  embedding_W: Tensor
  modulation_6W: Tensor


@dataclass(frozen=True)
class CrossKV:
  """The condition as each layer's keys and values. They do not change from step to step."""

  layers: list[tuple[Tensor, Tensor]]
  length: Tensor


def sinusoid(t: float) -> Floats:
  half = TIME_FEATURES // 2
  frequencies = np.exp(np.float32(-math.log(10_000)) * np.arange(half, dtype=np.float32) / half, dtype=np.float64)
  angles = np.float32(t) * np.float32(1000) * frequencies.astype(np.float32)
  return np.concatenate([np.cos(angles), np.sin(angles)])


class TimeEmbedding:
  """Weights: decoder.time_embed.* or decoder.time_embed_r.*. An MLP on the sinusoid of a time."""

  def __init__(self, w: Weights):
    self.ops = w.ops
    self.linear_1, self.linear_2, self.time_proj = w.linear("linear_1"), w.linear("linear_2"), w.linear("time_proj")

  def __call__(self, t: float) -> TimeConditioning:
    linear = self.ops.linear
    embedding = linear(linear(self.ops.floats(sinusoid(t)[None]), self.linear_1).silu(), self.linear_2)
    return TimeConditioning(embedding[0], linear(embedding.silu(), self.time_proj).reshape(6, -1))


class Modulation:
  """Weights: the scale_shift_table of some layers, and the gains of the two norms that it scales."""

  def __init__(self, ops: Kernels, layers: list[Weights]):
    tables = np.stack([w.array("scale_shift_table") for w in layers])
    gains = np.array([[w.array(f"{norm}.weight") for norm in ("self_attn_norm", "mlp_norm")] for w in layers])
    self.tables_L23W, self.gains_L21W = ops.floats(tables.reshape(len(layers), 2, 3, -1)), ops.floats(gains[:, :, None])

  def __call__(self, time: TimeConditioning) -> Tensor:
    """[L, 6, W]: a shift, a norm's gain times 1 + scale, and a gate, for the self-attention and then for the MLP."""
    rows_L23W = self.tables_L23W + time.modulation_6W.reshape(2, 3, -1)
    is_scale_31 = Tensor.arange(3)[:, None] == 1
    return is_scale_31.where(self.gains_L21W * (1 + rows_L23W), rows_L23W).flatten(1, 2)


class DitLayer:
  """Weights: decoder.layers.N.*. Self-attention, cross-attention and an MLP, of which time modulates the first and last."""

  def __init__(self, w: Weights, config: DitConfig, window: int | None):
    self.ops, self.epsilon = w.ops, config.rms_norm_eps
    self.modulation = Modulation(w.ops, [w])
    self.self_attn = SelfAttention(w / "self_attn", config, window)
    self.cross_attn_norm = RmsNorm(w / "cross_attn_norm", config)
    self.cross_attn = CrossAttention(w / "cross_attn", config)
    self.mlp = Mlp(w / "mlp")

  def __call__(
    self, h_TW: Tensor, time: TimeConditioning, positions: Positions, kv: tuple[Tensor, Tensor], rows: Tensor
  ) -> Tensor:
    """The layer on its own, as training and calibration run it."""
    return self.modulated(h_TW, self.modulation(time)[0], positions, kv, rows)

  def modulated(
    self, h_TW: Tensor, modulation_6W: Tensor, positions: Positions, kv: tuple[Tensor, Tensor], rows: Tensor
  ) -> Tensor:
    shift, gain, gate = unstack(modulation_6W)[3:]
    h_TW = self.self_attended(h_TW, modulation_6W, positions)
    h_TW = self.cross_attn(self.cross_attn_norm.narrow(h_TW), kv, rows, onto=h_TW)
    return self.mlp(self.ops.narrow_rms_norm(h_TW, gain, self.epsilon, shift), onto=h_TW, gate=gate)

  def self_attended(self, h_TW: Tensor, modulation_6W: Tensor, positions: Positions) -> Tensor:
    shift, gain, gate = unstack(modulation_6W)[:3]
    return self.self_attn(self.ops.narrow_rms_norm(h_TW, gain, self.epsilon, shift), positions, onto=h_TW, gate=gate)


class Dit:
  """Weights: decoder.*. Patches of frames go through the layers, and come out as the velocity of each frame."""

  def __init__(self, w: Weights, config: DitConfig):
    # Outside the layers there is little arithmetic, and every error in it reaches the whole output, so it is done in FP32.
    exact = w.at("fp32")
    self.ops, self.exact = w.ops, exact.ops
    once = w if w.ops.precision == "int8-storage" else exact  # That precision is defined as rounding every matrix.
    self.once = once.ops
    self.time_embed, self.time_embed_r = TimeEmbedding(once / "time_embed"), TimeEmbedding(once / "time_embed_r")
    self.condition_embedder = once.linear("condition_embedder")
    # The two patch convolutions do not overlap, so each is a linear layer on the frames of a token laid side by side.
    patch_in, patch_out = w.array("proj_in.1.weight").transpose(0, 2, 1), w.array("proj_out.1.weight").transpose(2, 1, 0)
    self.proj_in = exact.ops.matrix(patch_in.reshape(config.hidden_size, -1), w.array("proj_in.1.bias"))
    bias_out = np.tile(w.array("proj_out.1.bias"), config.patch_size)
    self.proj_out = exact.ops.matrix(patch_out.reshape(-1, config.hidden_size), bias_out)
    self.layers = [DitLayer(w / "layers" / i, config, config.window(i)) for i in range(config.num_hidden_layers)]
    if self.layers:
      self.modulation = Modulation(w.ops, [w / "layers" / i for i in range(len(self.layers))])
    self.norm_out = RmsNorm(w / "norm_out", config)
    self.scale_shift_table = w.floats("scale_shift_table")

  def time(self, t: float, r: float) -> TimeConditioning:
    """Sampling has r = t, and the second term is then a constant that is not zero."""
    a, b = self.time_embed(t), self.time_embed_r(float(np.float32(t) - np.float32(r)))
    embedding_W, modulation_6W = a.embedding_W + b.embedding_W, a.modulation_6W + b.modulation_6W
    embedding_W.realize(modulation_6W)
    return TimeConditioning(embedding_W, modulation_6W)

  def project_kv(self, condition: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each layer's keys and values of the condition."""
    condition_SW = self.once.linear(condition, self.condition_embedder).realize()
    layers = []
    for layer in self.layers:
      keys, values = layer.cross_attn.project_kv(condition_SW)
      layers.append((keys.realize(values), values))
    return layers

  def patches(self, x_FC: Tensor, context_FX: Tensor) -> Tensor:
    return self.exact.linear(context_FX.cat(x_FC, dim=1).reshape(-1, self.proj_in.inputs), self.proj_in)

  def __call__(self, x_FC: Tensor, context_FX: Tensor, time: TimeConditioning, positions: Positions, cross_kv: CrossKV) -> Tensor:
    h_TW = self.patches(x_FC, context_FX).realize()
    modulation_L6W = self.modulation(time).realize()  # One kernel for all layers, which each read a view of it.
    for layer, modulation_6W, kv in zip(self.layers, unstack(modulation_L6W), cross_kv.layers, strict=True):
      # Realized layer by layer, so that tinygrad schedules one layer and finds the others in its cache.
      h_TW = layer.modulated(h_TW, modulation_6W.contiguous(), positions, kv, cross_kv.length).realize()
    return self.output(h_TW, time)

  def cross_queries(
    self, x_FC: Tensor, context_FX: Tensor, time: TimeConditioning, positions: Positions, cross_kv: CrossKV
  ) -> Iterator[Tensor]:
    """Each layer's queries to the condition, as [heads, T, head size]. A layer runs only once the next is asked for."""
    h_TW = self.patches(x_FC, context_FX).realize()
    for layer, kv in zip(self.layers, cross_kv.layers, strict=True):
      modulation_6W = layer.modulation(time)[0].contiguous().realize()
      yield layer.cross_attn.queries(layer.cross_attn_norm.narrow(layer.self_attended(h_TW, modulation_6W, positions)))
      h_TW = layer.modulated(h_TW, modulation_6W, positions, kv, cross_kv.length).realize()

  def output(self, h_TW: Tensor, time: TimeConditioning) -> Tensor:
    shift, scale = unstack(self.scale_shift_table[0] + time.embedding_W)
    return self.exact.linear(self.norm_out.modulated(h_TW, scale, shift), self.proj_out).reshape(-1, LATENT_CHANNELS)
