"""The work that is timed, and the arithmetic that it cannot do without: two FLOP for each multiply-add of a matmul."""

import math

import msgspec

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from ace_tiny.sampling.noise import philox_noise
from evidence import seeded_inputs
from evidence.seeded_inputs import CONTEXT_FRAMES, WINDOW_FRAMES

# A continuation as the composer plays it.
FRAMES, KEPT_FRAMES, CONDITION_ROWS, STEPS, SEED = 1000, 300, 256, 8, 42
DECODED = range(276, 976)
OPENING_FRAMES = 750
TIME = 0.5  # 1000 t is exact in BF16, in which the peer computes it.
BLOCK_LAYERS = 2  # one that slides and one that sees everything


class Work:
  """Both sides make the same inputs from the same seeds."""

  def __init__(self, checkpoint: Checkpoint):
    self.source, self.window = seeded_inputs.latents(KEPT_FRAMES), seeded_inputs.latents(WINDOW_FRAMES)
    self.noise, self.context = philox_noise(SEED, FRAMES), seeded_inputs.context_after(self.source, FRAMES, checkpoint)
    self.condition = seeded_inputs.normal(1, CONDITION_ROWS, checkpoint.dit.config.condition_width)


def _weights(shapes: dict[str, tuple[int, ...]], *words: str) -> int:
  """The size of the DiT's matrices that have any of these words in their names."""
  matrices = {name: shape for name, shape in shapes.items() if name.startswith("decoder.") and name.endswith(".weight")}
  return sum(math.prod(shape) for name, shape in matrices.items() if len(shape) > 1 and any(word in name for word in words))


def layers_flop(config: DitConfig, frames: int) -> int:
  """Scores outside the sliding window are not counted, and neither is what depends only on the condition."""
  tokens = -(-frames // config.patch_size)
  reaches = (min(config.window(i) or tokens, tokens - 1) for i in range(config.num_hidden_layers))
  scores = sum(tokens * (2 * reach + 1) - reach * (reach + 1) + tokens * CONDITION_ROWS for reach in reaches)
  weights = _weights(dit_shapes(config), "self_attn", "cross_attn.q_proj", "cross_attn.o_proj", "mlp")
  return 2 * tokens * weights + 4 * scores * config.num_attention_heads * config.head_dim


def dit_flop(config: DitConfig, steps: int = 1) -> int:
  shapes = dit_shapes(config)
  once = CONDITION_ROWS * _weights(shapes, "cross_attn.k_proj", "cross_attn.v_proj", "condition_embedder")
  patches = -(-FRAMES // config.patch_size) * _weights(shapes, "proj_in", "proj_out")
  return 2 * once + steps * (2 * patches + layers_flop(config, FRAMES))


def decoder_flop(shapes: dict[str, tuple[int, ...]]) -> int:
  """For one frame. The layout lists the convolutions in the order in which they run."""
  rows, flop = 1, 0
  for name, shape in shapes.items():
    if name.startswith("decoder.") and name.endswith("weight_v"):
      flop += 2 * rows * math.prod(shape)
      rows *= shape[2] // 2 if "conv_t1" in name else 1
  return flop


def row_flop(checkpoint: Checkpoint, row: str) -> int:
  """Only the frames that are kept count, so a window's context is paid for as overhead."""
  config, frame = checkpoint.dit.config, decoder_flop(checkpoint.vae.shapes)
  return {
    "block": dit_flop(block_config(config)),
    "dit": dit_flop(config),
    "vae": (WINDOW_FRAMES - 2 * CONTEXT_FRAMES) * frame,
    "continuation": dit_flop(config, STEPS) + len(DECODED) * frame,
  }[row]


def block_config(config: DitConfig) -> DitConfig:
  return msgspec.structs.replace(config, num_hidden_layers=min(BLOCK_LAYERS, config.num_hidden_layers))
