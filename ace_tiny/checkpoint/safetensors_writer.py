"""Writes safetensors checkpoints, plain or with an INT8 DiT, whole or not at all, even if they are larger than memory."""

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.published import SILENCE_FILE, TEXT_FOLDER, UNTRAINED_MARKER, VAE_FOLDER
from ace_tiny.checkpoint.safetensors_reader import INT8_FORMAT
from ace_tiny.checkpoint.tensors import SCALE, TYPE_NAMES, TYPES
from ace_tiny.kernels.quantization import Array, integer_levels
from ace_tiny.system.files import rename

TensorSpecs = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape, in the order of the file


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
  """Yield a scratch folder, which becomes `folder` only if the block succeeds."""
  scratch = folder.with_name(f".{folder.name}.partial")
  shutil.rmtree(scratch, ignore_errors=True)  # left by a run that was killed
  scratch.mkdir()
  try:
    yield scratch
    rename(scratch, folder)
  finally:
    shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def writing_bar(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
  """Show a progress bar on a terminal. Yields the function that adds written bytes to it."""
  console = Console(stderr=True)
  with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
    task = progress.add_task(escape(label), total=total_bytes)
    yield lambda count: progress.advance(task, count)


def write_tensors(path: Path, plan: TensorSpecs, values: Iterable[Array], metadata: dict[str, str]) -> None:
  """Write safetensors from a stream of values in the order of `plan`. The library's writer wants them all in memory."""
  header: dict[str, object] = {"__metadata__": metadata}
  end = 0
  for name, (dtype, shape) in plan.items():
    start, end = end, end + TYPES[dtype].itemsize * math.prod(shape)
    header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
  encoded = json.dumps(header).encode()
  encoded += b" " * (-len(encoded) % 8)
  with path.open("wb") as file, writing_bar("Writing weights", end) as advance:
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for block in values:
      advance(file.write(block.tobytes()))


def copy_with_dit(
  checkpoint: Checkpoint, root: Path, plan: TensorSpecs, values: Iterable[Array], metadata: dict[str, str]
) -> None:
  """Copy a checkpoint in the hub's layout to `root`, with other weights for the DiT."""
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
    if dit.is_seeded:
      (scratch / dit.name / UNTRAINED_MARKER).touch()
    write_tensors(scratch / dit.name / "model.safetensors", plan, values, metadata)


@dataclass
class Int8Stats:
  """The size and rounding error of the matrices that were quantized."""

  matrices: int = 0
  matrix_bytes: int = 0  # levels and scales
  error_squares: float = 0
  weight_squares: float = 0

  @property
  def rel_rmse(self) -> float:
    return math.sqrt(self.error_squares / self.weight_squares)

  def quantize(self, weight: Array) -> tuple[Array, Array]:
    """The levels and row scales of one more matrix, which is counted."""
    levels, scales = integer_levels(weight, weight.shape[1])
    self.matrices += 1
    self.matrix_bytes += levels.nbytes + scales.nbytes
    self.error_squares += float(np.square(levels * scales - weight).sum())
    self.weight_squares += float(np.square(weight).sum())
    return levels, scales


def write_int8(checkpoint: Checkpoint, root: Path) -> Int8Stats:
  """Copy a checkpoint with the DiT's matrices in INT8, and a scale for each row. All other tensors stay as they are."""
  dit = checkpoint.dit
  stats = Int8Stats()
  matrices = {name for name, shape in dit.shapes.items() if name.startswith("decoder.") and len(shape) == 2}
  plan: TensorSpecs = {}
  for name, shape in dit.shapes.items():
    if name in matrices:
      plan |= {name: ("I8", shape), name + SCALE: ("F32", shape[:1])}
    else:
      plan[name] = TYPE_NAMES[dit.read(name).dtype], shape

  def values() -> Iterator[Array]:
    for name in dit.shapes:
      if name in matrices:
        yield from stats.quantize(dit.read(name).astype(np.float32))
      else:
        yield dit.read(name)

  copy_with_dit(checkpoint, root, plan, values(), INT8_FORMAT)
  return stats
