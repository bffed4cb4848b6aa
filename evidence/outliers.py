"""Copies a checkpoint and plants outlier channels in it, as trained models have them, to test INT8 arithmetic.

The copy computes the same function, so the same cases gate it.

Usage: python -m evidence.outliers MODEL NEW_FOLDER
"""

import re
import sys
from pathlib import Path

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.published import SILENCE_FILE, TEXT_FOLDER, TURBO, UNTRAINED_MARKER, VAE_FOLDER
from ace_tiny.checkpoint.safetensors_writer import TensorSpecs, new_folder, write_tensors
from ace_tiny.kernels.quantization import BFLOAT16, Array
from ace_tiny.system.files import link

CHANNELS = 8
FACTOR = 100
GAINS = r"decoder\.layers\.\d+\.\w+_norm\.weight"
READING_WEIGHTS = r"decoder\.layers\.\d+\.(self_attn\.[qkv]|cross_attn\.q|mlp\.gate|mlp\.up)_proj\.weight"
MODULATIONS = r"decoder\.(layers\.\d+\.scale_shift_table|time_embed(_r)?\.time_proj\.\w+)"
SHIFT_ROWS = np.array([0, 3])


def plant_outliers(checkpoint: Checkpoint, root: Path, factor: float = FACTOR) -> Path:
  """A few channels of each norm's gain and shift grow `factor` times, and the weights that read them shrink as much."""
  dit = checkpoint.dit
  loud = np.random.default_rng(0).choice(dit.config.hidden_size, CHANNELS, replace=False)

  def planted(name: str) -> Array:
    values = dit.read(name).astype(np.float32)
    if re.fullmatch(GAINS, name):
      values[loud] *= factor
    elif re.fullmatch(READING_WEIGHTS, name):
      values[:, loud] /= factor
    elif re.fullmatch(MODULATIONS, name):
      values.reshape(6, dit.config.hidden_size, -1)[np.ix_(SHIFT_ROWS, loud)] *= factor
    return values.astype(BFLOAT16)

  with new_folder(root) as scratch:
    (scratch / TURBO).mkdir()
    links = {VAE_FOLDER: checkpoint.vae.folder, TEXT_FOLDER: checkpoint.text.folder}
    for name, target in (links | {f"{TURBO}/{file}": dit.folder / file for file in ("config.json", SILENCE_FILE)}).items():
      link(scratch / name, target.resolve())
    if dit.is_seeded:
      (scratch / TURBO / UNTRAINED_MARKER).touch()
    plan: TensorSpecs = {name: ("BF16", shape) for name, shape in dit.shapes.items()}
    write_tensors(scratch / TURBO / "model.safetensors", plan, map(planted, plan), {"format": "pt"})
  return root


if __name__ == "__main__":
  plant_outliers(locate(ModelChoice(sys.argv[1])), Path(sys.argv[2]))
