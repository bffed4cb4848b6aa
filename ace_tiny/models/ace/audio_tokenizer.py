"""Audio codes: a tokenizer from five frames to six numbers, their finite scalar quantisation (FSQ), and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor

from ace_tiny.checkpoint.config import DitConfig, StackConfig
from ace_tiny.kernels.plain import Kernels, sizes
from ace_tiny.models.layers import Layer, Positions, RmsNorm, rope_table
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

# N groups, R rows in a group, F frames, C latent channels, W width, L levels, H heads, G key heads, D head size


def _places(levels: Sequence[int]) -> NDArray[np.int64]:
  return np.cumprod([1, *levels[:-1]])


def quantized(z_NL: Floats, levels: Sequence[int]) -> NDArray[np.int64]:
  """The code of each row, as vector-quantize-pytorch computes it."""
  top = np.array(levels, np.float32) - 1
  softness = 1 + 1 / top
  digits = np.floor(top * (np.clip(softness * np.tanh(z_NL / softness), -1, 1) + 1) / 2 + 0.5)
  return digits.astype(np.int64) @ _places(levels)


def dequantized(codes: Sequence[int], levels: Sequence[int]) -> Floats:
  digits = np.array(codes)[:, None] // _places(levels) % levels
  return np.asarray(2 * digits / (np.array(levels) - 1) - 1, np.float32)


@dataclass(frozen=True)
class Groups(Positions):
  """Many short sequences one after another, each of which attends only to itself."""

  rows: int

  def attend(self, ops: Kernels, q_HTD: Tensor, k_GTD: Tensor, v_GTD: Tensor, behind: int, ahead: int) -> Tensor:
    (heads, total, size), key_heads = sizes(q_HTD), len(k_GTD)
    q, k, v = (x.reshape(key_heads, -1, total // self.rows, self.rows, size) for x in (q_HTD, k_GTD, v_GTD))
    weights: Tensor = (q @ k.transpose(-1, -2) * size**-0.5).contiguous().softmax(-1).contiguous()
    return (weights @ v).reshape(heads, total, size).transpose(0, 1).reshape(total, -1).contiguous()


class GroupStack:
  """Qwen3 layers and a final norm, on groups of rows that each attend only to themselves."""

  def __init__(self, w: Weights, config: StackConfig, groups: int, rows: int):
    self.embed_tokens, self.norm = w.linear("embed_tokens"), RmsNorm(w / "norm", config)
    self.layers = [Layer(w / "layers" / i, config, None, causal=False) for i in range(config.num_hidden_layers)]
    rope_TD = w.ops.floats(rope_table(config, np.arange(groups * rows) % rows))
    self.groups = Groups(rope_TD, w.ops.tensor(np.array([groups * rows], np.int32)), rows)

  def __call__(self, x_NRW: Tensor) -> Tensor:
    h_TW = x_NRW.flatten(0, 1).contiguous()
    for layer in self.layers:
      h_TW = layer(h_TW, self.groups).realize()
    return self.norm(h_TW).reshape(x_NRW.shape)


class AudioTokenizer:
  """Weights: tokenizer.*. Pools each group of frames into one row."""

  def __init__(self, w: Weights, config: DitConfig, groups: int):
    self.ops, self.groups, stack = w.ops, groups, config.encoder(config.num_attention_pooler_hidden_layers)
    self.audio_acoustic_proj, self.project_in = w.linear("audio_acoustic_proj"), w.linear("quantizer.project_in")
    self.attention_pooler = GroupStack(w / "attention_pooler", stack, groups, 1 + config.pool_window_size)
    self.special_token = w.floats("attention_pooler.special_token")

  def __call__(self, x_FC: Tensor) -> Tensor:
    """[N, L], before quantisation."""
    x_FW = self.ops.linear(self.ops.linear(x_FC, self.audio_acoustic_proj), self.attention_pooler.embed_tokens)
    x_NRW = self.special_token.expand(self.groups, 1, -1).cat(x_FW.reshape(self.groups, -1, x_FW.shape[1]), dim=1)
    return self.ops.linear(self.attention_pooler(x_NRW)[:, 0].contiguous(), self.project_in).realize()


class AudioDetokenizer:
  """Weights: tokenizer.quantizer.project_out and detokenizer.*. Expands each code into a group of frames."""

  def __init__(self, w: Weights, config: DitConfig, groups: int):
    self.ops, stack = w.ops, config.encoder(config.num_attention_pooler_hidden_layers)
    self.project_out, self.proj_out = w.linear("tokenizer.quantizer.project_out"), w.linear("detokenizer.proj_out")
    self.detokenizer = GroupStack(w / "detokenizer", stack, groups, config.pool_window_size)
    self.special_tokens = w.floats("detokenizer.special_tokens")

  def __call__(self, q_NL: Tensor) -> Tensor:
    """[F, C]"""
    x_NW = self.ops.linear(self.ops.linear(q_NL, self.project_out), self.detokenizer.embed_tokens)
    return self.ops.linear(self.detokenizer(x_NW[:, None] + self.special_tokens).flatten(0, 1), self.proj_out).realize()
