"""The continuation benchmark's inputs, and the FLOP that it cannot do without: two for each multiply-add of a matmul."""

import math
from typing import NamedTuple

import msgspec

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.units import Floats
from evidence.seeded_inputs import CONTEXT_FRAMES, WINDOW_FRAMES, context_after, normal, seeded_latents

# A continuation as the composer plays it.
FRAMES = 1000
KEPT_FRAMES = 300
CONDITION_ROWS = 256
STEPS = 8
SEED = 42
DECODED = range(276, 976)
OPENING_FRAMES = 750
TIME = 0.5  # 1000 t is exact in BF16, in which the baseline computes it.
BLOCK_LAYERS = 2  # one that slides and one that sees everything

# The ways to run diffusers that are tried. They are listed here so that `--help` need not import torch.
CPU_SETTINGS = ("bf16", "bf16-packed", "fp32", "fp32-packed")  # packed: the weights are reordered once for oneDNN
GPU_SETTINGS = ("bf16", "bf16-compiled")


class Continuation(NamedTuple):
  """A whole window's latents, and the sound of its DECODED frames."""

  latents: Floats
  pcm: Floats


class ContinuationInputs:
  """The inputs that both implementations make from the same seeds."""

  def __init__(self, checkpoint: Checkpoint):
    self.source = seeded_latents(KEPT_FRAMES)
    self.window = seeded_latents(WINDOW_FRAMES)
    self.noise = philox_noise(SEED, FRAMES)
    self.context = context_after(self.source, FRAMES, checkpoint)
    self.condition = normal(1, CONDITION_ROWS, checkpoint.dit.config.condition_width)


def _matrix_size(shapes: dict[str, tuple[int, ...]], *words: str) -> int:
  """The size of the DiT's matrices that have any of these words in their names."""
  matrices = {name: shape for name, shape in shapes.items() if name.startswith("decoder.") and name.endswith(".weight")}
  return sum(math.prod(shape) for name, shape in matrices.items() if len(shape) > 1 and any(word in name for word in words))


def layers_flop(config: DitConfig, frames: int) -> int:
  """The FLOP of the DiT's layers, without scores outside the sliding window or what depends only on the condition."""
  tokens = -(-frames // config.patch_size)
  reaches = (min(config.window(i) or tokens, tokens - 1) for i in range(config.num_hidden_layers))
  scores = sum(tokens * (2 * reach + 1) - reach * (reach + 1) + tokens * CONDITION_ROWS for reach in reaches)
  weights = _matrix_size(dit_shapes(config), "self_attn", "cross_attn.q_proj", "cross_attn.o_proj", "mlp")
  return 2 * tokens * weights + 4 * scores * config.num_attention_heads * config.head_dim


def dit_flop(config: DitConfig, steps: int = 1) -> int:
  """The FLOP of sampling. The projections of the condition are counted once."""
  shapes = dit_shapes(config)
  once = CONDITION_ROWS * _matrix_size(shapes, "cross_attn.k_proj", "cross_attn.v_proj", "condition_embedder")
  patches = -(-FRAMES // config.patch_size) * _matrix_size(shapes, "proj_in", "proj_out")
  return 2 * once + steps * (2 * patches + layers_flop(config, FRAMES))


def decoder_flop(shapes: dict[str, tuple[int, ...]]) -> int:
  """The FLOP of decoding one frame. `shapes` lists the convolutions in the order in which they run."""
  rows, flop = 1, 0
  for name, shape in shapes.items():
    if name.startswith("decoder.") and name.endswith("weight_v"):
      flop += 2 * rows * math.prod(shape)
      rows *= shape[2] // 2 if "conv_t1" in name else 1
  return flop


def row_flop(checkpoint: Checkpoint, row: str) -> int:
  """The FLOP of a row. Only the frames that are kept count, so a window's context is paid for as overhead."""
  config = checkpoint.dit.config
  frame = decoder_flop(checkpoint.vae.shapes)
  return {
    "block": dit_flop(block_config(config)),
    "dit": dit_flop(config),
    "vae": (WINDOW_FRAMES - 2 * CONTEXT_FRAMES) * frame,
    "continuation": dit_flop(config, STEPS) + len(DECODED) * frame,
  }[row]


def block_config(config: DitConfig) -> DitConfig:
  """The DiT cut down to its first layers, which is small enough to time in FP32 and at any length."""
  return msgspec.structs.replace(config, num_hidden_layers=min(BLOCK_LAYERS, config.num_hidden_layers))
