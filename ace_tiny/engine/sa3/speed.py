"""Predicts how fast this machine composes with Stable Audio 3, from one layer of each network with random weights."""

import functools

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.sa3.config import ModelConfig, ResamplerConfig
from ace_tiny.checkpoint.sa3.tensor_shapes import AUTOENCODER, DIT, model_shapes
from ace_tiny.engine.codec import vae_kernels
from ace_tiny.engine.denoiser import TOKENS_STEP
from ace_tiny.engine.sa3.codec import KEPT_PAIRS, window_frames
from ace_tiny.engine.speed import RandomTensors, Workload, best_s, cached_times, normal
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.layers import Positions
from ace_tiny.models.sa3.autoencoder import Resampler
from ace_tiny.models.sa3.dit import DitLayer
from ace_tiny.models.sa3.layers import PartialRope
from ace_tiny.models.weights import Weights


def predicted_rtf(ops: Kernels, config: ModelConfig, workload: Workload, *, fresh: bool = False) -> float:
  """Seconds of computing for each second of new music. The times are cached, and `fresh` measures them again."""
  w = functools.partial(Weights, RandomTensors(model_shapes(config)))
  decoder = config.autoencoder.decoder.config

  def measure() -> tuple[float, float]:
    forward_s = _forward_s(w(ops) / DIT / "transformer", config, workload.window_frames)
    return forward_s, _decode_s(w(vae_kernels(ops)) / AUTOENCODER / "decoder.layers.3", decoder)

  key = config.dit, decoder, workload.window_frames
  forward_s, frame_s = cached_times(ops, key, measure, fresh)
  forwards = config.sampling.steps * (2 if config.sampling.guidance > 1 else 1)
  return (forwards * forward_s / workload.new_frames + frame_s) * config.frame_rate


def _forward_s(w: Weights, config: ModelConfig, frames: int) -> float:
  """The time of one evaluation of the DiT."""
  ops, dit = w.ops, config.dit
  rows, condition_rows = ops.bucket(dit.num_memory_tokens + frames, TOKENS_STEP), config.prompt_tokens + 1
  rope = PartialRope(w.array("rotary_pos_emb.inv_freq"), dit.head_dim)
  layer = DitLayer(w / "layers" / 0, w / "layers" / 0, dit, rope)
  kv = [part.realize() for part in layer.cross_attn.project_kv(normal(ops, condition_rows, dit.embed_dim))]
  length, condition_length = (ops.tensor(np.array([count], np.int32)) for count in (rows, condition_rows))
  positions = Positions(ops.floats(rope.table(np.arange(rows))), length)
  modulation, kept, x = (normal(ops, count, dit.embed_dim) for count in (6, rows, rows))
  return dit.depth * best_s(ops, lambda h: layer(h, modulation, kept, positions, kv, condition_length), x)


def _decode_s(w: Weights, config: ResamplerConfig) -> float:
  """The time of decoding one frame."""
  resampler = Resampler(w, replace(config, transformer_depths=(1,)))
  positions = resampler.positions(window_frames(config))
  x = normal(w.ops, len(positions.rope_TD), config.width)
  layer_s = best_s(w.ops, lambda x: resampler.transformers[0](x, positions.rope_TD, positions.length), x)
  return layer_s * config.depth / (2 * KEPT_PAIRS)
