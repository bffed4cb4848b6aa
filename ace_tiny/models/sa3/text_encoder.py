"""A layer of T5Gemma's encoder. It has a norm on each side of each block, and its attention's scores are capped."""

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.config import StackConfig
from ace_tiny.checkpoint.sa3.config import GemmaConfig
from ace_tiny.kernels.plain import Heads
from ace_tiny.models.layers import Positions, RmsNorm
from ace_tiny.models.weights import Weights

# T tokens, W model width, H heads, G key heads, D head size


class GemmaNorm(RmsNorm):
  """An RMS norm whose gain is one more than its weight."""

  def __init__(self, w: Weights, config: StackConfig):
    self.ops, self.epsilon = w.ops, config.rms_norm_eps
    self.weight = w.ops.floats(1 + w.array("weight").astype(np.float32))


class GemmaLayer:
  """Weights: encoder.layers.N.*. Self-attention over all tokens, and then an MLP that is gated by GELU."""

  def __init__(self, w: Weights, config: GemmaConfig):
    self.ops, self.size, self.cap = w.ops, config.head_dim, config.attn_logit_softcapping
    groups = config.num_key_value_heads
    self.parts = [Heads(config.num_attention_heads, rotated=True), Heads(groups, rotated=True), Heads(groups)]
    self.pre_self_attn_layernorm = GemmaNorm(w / "pre_self_attn_layernorm", config)
    self.qkv_proj = (w / "self_attn").joined("q_proj", "k_proj", "v_proj")
    self.o_proj = w.linear("self_attn.o_proj")
    self.post_self_attn_layernorm = GemmaNorm(w / "post_self_attn_layernorm", config)
    self.pre_feedforward_layernorm = GemmaNorm(w / "pre_feedforward_layernorm", config)
    self.gate_up_proj = (w / "mlp").joined("gate_proj", "up_proj")
    self.down_proj = w.linear("mlp.down_proj")
    self.post_feedforward_layernorm = GemmaNorm(w / "post_feedforward_layernorm", config)

  def __call__(self, x_TW: Tensor, positions: Positions) -> Tensor:
    ops = self.ops
    qkv = ops.linear(self.pre_self_attn_layernorm(x_TW), self.qkv_proj)
    q_HTD, k_GTD, v_GTD = ops.split_heads(qkv, self.parts, self.size, 0, positions.rope_TD)
    mixed = ops.capped_attention(q_HTD, k_GTD, v_GTD, positions.length, self.cap)
    x_TW = (x_TW + self.post_self_attn_layernorm(ops.linear(mixed, self.o_proj))).contiguous()

    gates, values = ops.linear(self.pre_feedforward_layernorm(x_TW), self.gate_up_proj).chunk(2, dim=1)
    return (x_TW + self.post_feedforward_layernorm(ops.linear(gates.gelu() * values, self.down_proj))).contiguous()
