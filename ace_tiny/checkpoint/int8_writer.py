"""A copy of a checkpoint in which the DiT's matrices are INT8, with one scale for each row."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ace_tiny.checkpoint import seeded
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.published import SILENCE_FILE, TEXT_FOLDER, VAE_FOLDER
from ace_tiny.checkpoint.safetensors_reader import INT8_FORMAT
from ace_tiny.checkpoint.store import FLOAT_TYPES
from ace_tiny.checkpoint.tensors import SCALE
from ace_tiny.checkpoint.writing import Plan, new_folder, write_tensors
from ace_tiny.kernels.rounding import Array, int8_levels


@dataclass
class Rounded:
  matrices: int = 0
  matrix_bytes: int = 0  # levels and scales
  error_squares: float = 0
  weight_squares: float = 0

  @property
  def rel_rmse(self) -> float:
    return math.sqrt(self.error_squares / self.weight_squares)


def write_int8(checkpoint: Checkpoint, dit_name: str, root: Path) -> Rounded:
  """Make `root` in the hub's layout. The encoders, the VAE and the DiT's small tensors are copied as they are."""
  dit, rounded = checkpoint.dit, Rounded()
  matrices = {name for name, shape in dit.shapes.items() if name.startswith("decoder.") and len(shape) == 2}
  type_names = {dtype: name for name, dtype in FLOAT_TYPES.items()}
  plan: Plan = {}
  for name, shape in dit.shapes.items():
    if name in matrices:
      plan |= {name: ("I8", shape), name + SCALE: ("F32", shape[:1])}
    else:
      plan[name] = type_names[dit.read(name).dtype], shape

  def values() -> Iterator[Array]:
    for name in dit.shapes:
      if name in matrices:
        yield from _round(dit.read(name).astype(np.float32), rounded)
      else:
        yield dit.read(name)

  with new_folder(root) as scratch:
    copies = {
      dit_name: [dit.folder / "config.json", dit.folder / SILENCE_FILE],
      VAE_FOLDER: [*checkpoint.vae.folder.glob("*.json"), *checkpoint.vae.files],
      TEXT_FOLDER: [*checkpoint.text.folder.glob("*.json"), *checkpoint.text.files],
    }
    for folder, files in copies.items():
      (scratch / folder).mkdir()
      for file in files:
        shutil.copyfile(file, scratch / folder / file.name)
    if seeded.is_untrained(checkpoint):
      (scratch / dit_name / seeded.MARKER).touch()
    write_tensors(scratch / dit_name / "model.safetensors", plan, values(), INT8_FORMAT)
  return rounded


def _round(weight: Array, total: Rounded) -> tuple[Array, Array]:
  levels, scales = int8_levels(weight, weight.shape[1])
  total.matrices += 1
  total.matrix_bytes += levels.nbytes + scales.nbytes
  total.error_squares += float(np.square(levels * scales - weight).sum())
  total.weight_squares += float(np.square(weight).sum())
  return levels, scales
