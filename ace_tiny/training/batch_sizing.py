"""The crop, the batch and the accumulation that fit in the memory there is."""

import math
from dataclasses import dataclass

from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS, LYRIC_TOKENS
from ace_tiny.errors import Failure
from ace_tiny.kernels.gradients.autograd import backward_of
from ace_tiny.kernels.plain import Kernels
from ace_tiny.training.lora import factor_shapes
from ace_tiny.training.objective import SHORT_SHARE
from ace_tiny.units import frames_in

CROPS_S = (40.0, 30.0, 20.0, 10.0)  # The first is the window in which `play` composes.
STEP_EXAMPLES = 4  # as in the official trainer
CONDITION_ROWS = LYRIC_TOKENS + 1 + CAPTION_TOKENS  # the most there can be, since sizes are chosen before anything is prepared
USABLE_SHARE = 0.9
ASSUMED_FREE_BYTES = 8 * 10**9  # where the driver does not say


@dataclass(frozen=True)
class Sizes:
  crop_s: float
  batch: int
  accumulation: int
  needed_bytes: int


def needed_bytes(checkpoint: Checkpoint, ops: Kernels, rank: int, crop_s: float, batch: int) -> int:
  """An upper estimate. The weights' share has room for the decoder, and for the scratch memory of a preview."""
  config, shapes = checkpoint.dit.config, checkpoint.dit.shapes
  tokens, width, heads = math.ceil(frames_in(crop_s) / config.patch_size), config.hidden_size, config.num_attention_heads
  factors = sum(map(math.prod, factor_shapes(shapes, rank).values()))
  layer = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("decoder.layers.0."))
  projected = (heads + 2 * config.num_key_value_heads) * config.head_dim
  scratch = 4 * (tokens * (10 * width + 4 * projected + 5 * config.intermediate_size) + CONDITION_ROWS * 2 * projected)
  scratch += backward_of(ops).attention_bytes(heads, tokens, max(tokens, CONDITION_ROWS), config.head_dim)
  graphs = 2 * (1 + SHORT_SHARE)  # sliding and full attention, each for long and for short clips
  kept = 4 * width * ((config.num_hidden_layers + 1) * tokens + CONDITION_ROWS)
  # Each factor has a gradient and two moments, and a checkpoint copies three of the four.
  fixed = resident_bytes(checkpoint, ops) + 7 * 4 * factors + (4 if ops.precision == "fp32" else 2) * layer
  return int(fixed + graphs * scratch + batch * kept)


def choose(
  checkpoint: Checkpoint,
  ops: Kernels,
  rank: int,
  free_bytes: int,
  crop_s: float | None = None,
  batch: int | None = None,
  accumulation: int | None = None,
  examples: int = STEP_EXAMPLES,
) -> Sizes:
  """Of those that are None, the longest crop, then the largest batch. A step has `examples`, unless what is given forbids it."""
  if batch:
    batches = [(batch, accumulation or math.ceil(examples / batch))]
  else:
    most = math.ceil(examples / (accumulation or 1))
    batches = [(size, accumulation or examples // size) for size in range(most, 0, -1) if most % size == 0]
  for crop in [crop_s] if crop_s else CROPS_S:
    for size, count in batches:
      if (needed := needed_bytes(checkpoint, ops, rank, crop, size)) <= USABLE_SHARE * free_bytes:
        return Sizes(crop, size, count, needed)
  raise Failure(
    f"Training with a crop of {crop:g} s and a batch of {size} needs {needed / USABLE_SHARE / 1e9:.1f} GB, and {ops.device} has "
    f"{free_bytes / 1e9:.1f} GB free. Close other programs, or lower --crop, --batch or --rank."
  )
