"""A copy of a checkpoint in the hub's layout, with other weights for the DiT."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from ace_tiny.checkpoint import seeded
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.published import SILENCE_FILE, TEXT_FOLDER, VAE_FOLDER
from ace_tiny.checkpoint.writing import Plan, new_folder, write_tensors
from ace_tiny.kernels.rounding import Array


def copy_with_dit(checkpoint: Checkpoint, root: Path, plan: Plan, values: Iterable[Array], metadata: dict[str, str]) -> None:
  """`checkpoint` must be in that layout too."""
  dit = checkpoint.dit
  copies = {
    dit.name: [dit.folder / "config.json", dit.folder / SILENCE_FILE],
    VAE_FOLDER: [*checkpoint.vae.folder.glob("*.json"), *checkpoint.vae.files],
    TEXT_FOLDER: [*checkpoint.text.folder.glob("*.json"), *checkpoint.text.files],
  }
  with new_folder(root) as scratch:
    for folder, files in copies.items():
      (scratch / folder).mkdir()
      for file in files:
        shutil.copyfile(file, scratch / folder / file.name)
    if seeded.is_untrained(checkpoint):
      (scratch / dit.name / seeded.MARKER).touch()
    write_tensors(scratch / dit.name / "model.safetensors", plan, values, metadata)
