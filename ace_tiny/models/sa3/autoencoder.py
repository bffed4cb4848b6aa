"""The SAME autoencoder between patches of sound and latents.

Each frame is a short run of tokens: what is given of it, and then copies of a learnt token, which a transformer fills in. The
official decoder adds a little unseeded noise to the latents and to those copies. Like Stability's MLX port, this adds none.
"""

from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.sa3.config import ResamplerConfig
from ace_tiny.kernels.convolution import Conv1d
from ace_tiny.kernels.plain import Heads, sizes
from ace_tiny.kernels.quantization import Array
from ace_tiny.models.sa3.layers import FeedForward, PartialRope, difference
from ace_tiny.models.weights import Weights

# F frames, C latent channels, P patches, Y their width, T tokens, R tokens in a frame, W model width, H heads, D head size


@dataclass(frozen=True)
class TokenPositions:
  """The tokens of one window: their rotary angles, those of the shifted chunks, and how many tokens attend together."""

  rope_TD: Tensor
  shifted_rope_TD: Tensor
  length: Tensor


def _tanh_norm(w: Weights) -> Array:
  """[3, values]: the slope, gain and shift of a dynamic tanh, which stands where a norm would."""
  return np.stack(np.broadcast_arrays(w.array("alpha"), w.array("gamma"), w.array("beta")))


class SameLayer:
  """Weights: transformers.N.*. Differential attention, in chunks or a sliding window, and a feed-forward block."""

  def __init__(self, w: Weights, config: ResamplerConfig, rope: PartialRope, sinusoidal: bool):
    width, tokens = config.width, config.stride + 1
    self.ops, self.heads, self.size = w.ops, width // config.dim_heads, config.dim_heads
    self.chunk_tokens = 2 * tokens
    self.reach = [frames * tokens for frames in config.sliding_window or ()]
    self.pre_norm, self.ff_norm = (w.ops.floats(_tanh_norm(w / name)) for name in ("pre_norm", "ff_norm"))

    # The file's projection gives queries, keys, values, second queries and second keys.
    self.to_qk = w.rearranged("self_attn.to_qkv", np.concatenate([rope.rows(part, width) for part in (0, 1, 3, 4)]))
    self.to_v = w.rearranged("self_attn.to_qkv", np.arange(2 * width, 3 * width))
    norms = [np.tile(_tanh_norm(w / f"self_attn.{part}_norm")[:, rope.order], self.heads) for part in "qkqk"]
    self.qk_norm = w.ops.floats(np.hstack(norms))
    self.to_out = w.linear("self_attn.to_out")
    self.ff = FeedForward(w / "ff", sinusoidal)

  def __call__(self, x_TW: Tensor, rope_TD: Tensor, length: Tensor) -> Tensor:
    ops = self.ops
    normed_TW = ops.tanh_norm(x_TW, self.pre_norm)
    qk = ops.tanh_norm(ops.linear(normed_TW, self.to_qk), self.qk_norm)
    heads = ops.split_heads(qk, [Heads(self.heads, rotated=True)] * 4, self.size, 0, rope_TD)
    heads += ops.split_heads(ops.linear(normed_TW, self.to_v), [Heads(self.heads)], self.size, 0)
    x_TW = ops.linear(self._attend(heads, length), self.to_out, residual=x_TW)
    return self.ff(ops.tanh_norm(x_TW, self.ff_norm), onto=x_TW)

  def _attend(self, heads: list[Tensor], length: Tensor) -> Tensor:
    """No token sees beyond its chunk, so each chunk of each head is given to the kernel as a head of its own."""
    q, k, q2, k2, v = heads if self.reach else (x_HTD.reshape(-1, self.chunk_tokens, self.size) for x_HTD in heads)
    mixed = difference([self.ops.attention(q, k, v, length, *self.reach), self.ops.attention(q2, k2, v, length, *self.reach)])
    if self.reach:
      return mixed
    return mixed.reshape(self.chunk_tokens, self.heads, -1, self.size).permute(2, 0, 1, 3).reshape(-1, self.heads * self.size)


class Resampler:
  """The transformer of the encoder or the decoder, and the convolution between its width and the patches."""

  def __init__(self, w: Weights, config: ResamplerConfig):
    self.ops, self.config = w.ops, config
    self.mapping = Conv1d(w.ops, (w / "mapping").weight_normed(), w.array("mapping.bias"))
    self.new_tokens = w.floats("new_tokens")
    self.rope = PartialRope(w.array("transformers.0.rope.inv_freq"), config.dim_heads)
    sinusoidal = [config.depth - i < config.sinusoidal_blocks[0] for i in range(config.depth)]
    self.transformers = [SameLayer(w / "transformers" / i, config, self.rope, each) for i, each in enumerate(sinusoidal)]

  def positions(self, frames: int) -> TokenPositions:
    """For a window of an even number of frames. In chunks, each counts its positions from zero."""
    tokens, chunk = frames * (self.config.stride + 1), 2 * (self.config.stride + 1)
    together = tokens if self.config.sliding_window else chunk
    table = self.rope.table(np.arange(tokens + chunk) % together)
    length = self.ops.tensor(np.array([together], np.int32))
    return TokenPositions(self.ops.floats(table[:tokens]), self.ops.floats(table), length)

  def __call__(self, given_FRW: Tensor, positions: TokenPositions) -> Tensor:
    """The tokens that complete each frame, as rows."""
    frames, given, width = sizes(given_FRW)
    tokens = self.config.stride + 1
    x_TW = given_FRW.cat(self.new_tokens.expand(frames, tokens - given, width), dim=1).reshape(-1, width).contiguous()

    unshifted = len(self.transformers) if self.config.sliding_window else len(self.transformers) // 2
    for layer in self.transformers[:unshifted]:
      x_TW = layer(x_TW, positions.rope_TD, positions.length).realize()
    if shifted := self.transformers[unshifted:]:  # A copy of the frame at each end moves the chunks by one frame.
      x_TW = x_TW[:tokens].cat(x_TW, x_TW[-tokens:]).contiguous()
      for layer in shifted:
        x_TW = layer(x_TW, positions.shifted_rope_TD, positions.length).realize()
      x_TW = x_TW[tokens:-tokens]
    return x_TW.reshape(frames, tokens, width)[:, given:].reshape(-1, width)


def _deviation(w: Weights) -> float:
  """The one by which the bottleneck divides the latents."""
  return float(w.array("bottleneck.running_std")[0]) if "bottleneck.running_std" in w else 1.0


class SameDecoder:
  """Weights: decoder.*. From each latent to its patches."""

  def __init__(self, w: Weights, config: ResamplerConfig):
    self.exact = w.ops.at("fp32")
    weight = w.array("decoder.layers.1.weight").astype(np.float32) * _deviation(w)
    self.project_in = self.exact.matrix(weight, w.array("decoder.layers.1.bias"))
    self.resampler = Resampler(w / "decoder.layers.3", config)

  def __call__(self, latents_FC: Tensor, positions: TokenPositions) -> Tensor:
    new_PW = self.resampler(self.exact.linear(latents_FC, self.project_in)[:, None], positions)
    return self.resampler.mapping(new_PW).contiguous()


class SameEncoder:
  """Weights: encoder.* and bottleneck.*. From the patches of each frame to its latent."""

  def __init__(self, w: Weights, config: ResamplerConfig):
    self.exact, self.config = w.ops.at("fp32"), config
    self.resampler = Resampler(w / "encoder.layers.0", config)
    scale, shift = (w.array(f"bottleneck.{name}").astype(np.float32).ravel() for name in ("scaling_factor", "bias"))
    weight, bias = (w.array(f"encoder.layers.2.{name}").astype(np.float32) for name in ("weight", "bias"))
    self.project_out = self.exact.matrix(weight * scale[:, None] / _deviation(w), (bias * scale + shift) / _deviation(w))

  def __call__(self, patches_PY: Tensor, positions: TokenPositions) -> Tensor:
    given_FRW = self.resampler.mapping(patches_PY).reshape(-1, self.config.stride, self.config.width)
    return self.exact.linear(self.resampler(given_FRW, positions), self.project_out).contiguous()
