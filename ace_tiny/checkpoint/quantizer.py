"""Writes a copy of a model in INT8, or as GGUF files."""

import logging
import os
from pathlib import Path
from typing import Any

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import has_planner, locate, locate_planner
from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice
from ace_tiny.checkpoint.published import DIT, PLANNER, TEXT, VAE, NetworkKind
from ace_tiny.checkpoint.safetensors_writer import write_int8
from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.errors import BadInput, Failure, Setting
from ace_tiny.system.files import require_writable

log = logging.getLogger(__name__)

TYPES = ("int8", "Q8_0", "BF16", "Q6_K", "Q5_K_M", "Q4_K_M")


def quantize(
  out: str | os.PathLike[str],
  *,
  type: str = "int8",
  model: str | os.PathLike[str] = TRAINED,
  dit: str = "turbo",
  planner: str = "",
) -> dict[str, Any]:
  """Write the new folder `out`, which can then be the `model`. The arguments and the report are those of the command line."""
  out, file_type = Path(out), {each.lower(): each for each in TYPES}.get(type.lower())
  if not file_type:
    raise BadInput(f"There is no type {type!r:.40}. Use one of {', '.join(TYPES)}.")
  require_new(out)
  require_writable(out)
  if planner and file_type == "int8":
    raise BadInput(Setting("type", "int8"), " rounds only the DiT. For a planner use ", Setting("type", "Q8_0"), ".")

  choice = ModelChoice(os.fspath(model), dit)
  checkpoint = locate(choice, to_run=False)
  parts: dict[NetworkKind, TensorFiles] = {DIT: checkpoint.dit, VAE: checkpoint.vae, TEXT: checkpoint.text}
  if planner or (file_type != "int8" and has_planner(choice)):
    parts[PLANNER] = locate_planner(choice, planner)
  try:
    return _write_int8(checkpoint, out) if file_type == "int8" else _write_gguf(parts, file_type, out)
  except OSError as error:
    raise Failure(f"Cannot write {out}: {error.strerror or error}. Make room, or name another place.") from error


def _write_int8(checkpoint: Checkpoint, out: Path) -> dict[str, Any]:
  if files := [part.store.path for part in (checkpoint.dit, checkpoint.vae, checkpoint.text) if part.store.path.is_file()]:
    raise BadInput(
      f"int8 copies the hub's layout, and {files[0]} is GGUF. Use ", Setting("type", "Q8_0"), ", or the original folders."
    )
  rounded = write_int8(checkpoint, out)
  error = f"{rounded.rel_rmse:.2%}"
  log.info("Wrote %s: %d matrices in %d bytes, %s from the original weights.", out, rounded.matrices, rounded.matrix_bytes, error)
  return {"matrices": rounded.matrices, "matrix_bytes": rounded.matrix_bytes, "weight_rel_rmse": rounded.rel_rmse}


def _write_gguf(parts: dict[NetworkKind, TensorFiles], file_type: str, out: Path) -> dict[str, Any]:
  from ace_tiny.checkpoint.gguf_writer import write_gguf  # Late, so that `--help` does not wait for the gguf package.

  if rounded := [part.store.path for part in parts.values() if part.has_blocks or part.is_int8]:
    raise BadInput(f"{rounded[0]} is quantised already, and would be rounded twice. Start from BF16 or the original weights.")
  sizes = {name: (out / name).stat().st_size for name in write_gguf(parts, file_type, out)}
  log.info("Wrote %s: %s.", out, ", ".join(f"{name} ({size / 1e6:,.1f} MB)" for name, size in sizes.items()))
  return {"files": sizes}


def require_new(folder: Path | None) -> None:
  if folder and os.path.lexists(folder):
    raise BadInput(f"{folder} is already there. Name a new folder.")
