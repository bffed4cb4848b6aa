"""Chooses the crop, the batch size and the gradient accumulation that fit in the free memory."""

import itertools
import math

from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS, LYRIC_TOKENS
from ace_tiny.errors import Failure
from ace_tiny.kernels.gradients.backward import backward_of
from ace_tiny.kernels.plain import Kernels
from ace_tiny.training.lora import factor_shapes
from ace_tiny.training.objective import SHORT_SHARE
from ace_tiny.training.options import TrainingOptions
from ace_tiny.training.run_folder import Hyperparameters
from ace_tiny.units import frames_in

CROPS_S = (40.0, 30.0, 20.0, 10.0)  # The first is the window in which `play` composes.
STEP_EXAMPLES = 4  # as in the official trainer
# The most there can be, since sizes are chosen before anything is preprocessed.
CONDITION_ROWS = LYRIC_TOKENS + 1 + CAPTION_TOKENS
USABLE_SHARE = 0.9
ASSUMED_FREE_BYTES = 8 * 10**9  # where the driver does not say


def needed_bytes(checkpoint: Checkpoint, ops: Kernels, rank: int, crop_s: float, batch: int) -> int:
  """An upper estimate. The weights' share has room for the decoder, and for the scratch memory of a preview."""
  config, shapes = checkpoint.dit.config, checkpoint.dit.shapes
  width, heads = config.hidden_size, config.num_attention_heads
  tokens = math.ceil(frames_in(crop_s) / config.patch_size)
  factors = sum(map(math.prod, factor_shapes(shapes, rank).values()))
  layer = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("decoder.layers.0."))

  projected = (heads + 2 * config.num_key_value_heads) * config.head_dim
  scratch = 4 * (tokens * (10 * width + 4 * projected + 5 * config.intermediate_size) + CONDITION_ROWS * 2 * projected)
  scratch += backward_of(ops).attention_bytes(heads, tokens, max(tokens, CONDITION_ROWS), config.head_dim)
  graphs = 2 * (1 + SHORT_SHARE)  # sliding and full attention, each for long and for short clips
  activations = 4 * width * ((config.num_hidden_layers + 1) * tokens + CONDITION_ROWS)

  # Each factor has a gradient and two moments, and a checkpoint copies three of the four.
  fixed = resident_bytes(checkpoint, ops) + 7 * 4 * factors + (4 if ops.precision == "fp32" else 2) * layer
  return int(fixed + graphs * scratch + batch * activations)


def choose_settings(
  checkpoint: Checkpoint, ops: Kernels, options: TrainingOptions, free_bytes: int, examples: int = STEP_EXAMPLES
) -> Hyperparameters:
  """Fills in what the options leave open: the longest crop, then the largest batch. A step has `examples`, if they allow."""
  rank, alpha = options.rank, options.alpha or 2 * options.rank
  if options.batch:
    batches = [(options.batch, options.accumulation or math.ceil(examples / options.batch))]
  else:
    largest = math.ceil(examples / (options.accumulation or 1))
    batches = [(size, options.accumulation or examples // size) for size in range(largest, 0, -1) if largest % size == 0]

  for crop, (size, accumulation) in itertools.product([options.crop_s] if options.crop_s else CROPS_S, batches):
    needed = needed_bytes(checkpoint, ops, rank, crop, size)
    if needed <= USABLE_SHARE * free_bytes:
      return Hyperparameters(rank, alpha, options.steps, options.learning_rate, options.seed, crop, size, accumulation)
  raise Failure(
    f"Training with a crop of {crop:g} s and a batch of {size} needs {needed / USABLE_SHARE / 1e9:.1f} GB, and {ops.device} has "
    f"{free_bytes / 1e9:.1f} GB free. Close other programs, or lower --crop, --batch or --rank."
  )
