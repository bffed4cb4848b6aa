"""`ace-tiny quantize`, and `export` of an adapter: they write a model's or an adapter's weights in another form."""

import logging
import os
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.adapters import read_adapter, require_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import has_planner, locate, locate_planner
from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice
from ace_tiny.checkpoint.published import DIT, PLANNER, TEXT, VAE, NetworkKind
from ace_tiny.checkpoint.safetensors_writer import write_int8
from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.cli.options import DIT_HELP, MODEL_HELP, json_option, print_json, require_outputs
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.files import require_writable, writing
from ace_tiny.training.lora import write_comfyui, write_merged

log = logging.getLogger(__name__)


@click.command()
@click.option("--model", default=TRAINED, help=MODEL_HELP)
@click.option("--dit", default="turbo", help=DIT_HELP)
@click.option("--planner", default="", help="The planner to write as GGUF, such as 4B.  [default: a folder's own, else none]")
@click.option(
  "--type",
  "file_type",
  type=click.Choice(["int8", "Q8_0", "BF16", "Q6_K", "Q5_K_M", "Q4_K_M"], case_sensitive=False),
  default="int8",
  help="int8 keeps the hub's layout, with a scale for each row of the DiT. The others are acestep.cpp's GGUF.",
)
@click.option("--out", type=click.Path(path_type=Path), required=True, help="A new folder, to be given to --model.")
@json_option
def quantize(model: str, dit: str, planner: str, file_type: str, out: Path, as_json: bool) -> None:
  """Write a copy of the model in INT8, or as GGUF files."""
  _require_new(out)
  require_writable(out)
  if planner and file_type == "int8":
    raise BadInput("--type int8 rounds only the DiT. For a planner use --type Q8_0.")

  choice = ModelChoice(model, dit)
  checkpoint = locate(choice)
  parts: dict[NetworkKind, TensorFiles] = {DIT: checkpoint.dit, VAE: checkpoint.vae, TEXT: checkpoint.text}
  if planner or (file_type != "int8" and has_planner(choice)):
    parts[PLANNER] = locate_planner(choice, planner)
  try:
    report = _write_int8(checkpoint, out) if file_type == "int8" else _write_gguf(parts, file_type, out)
  except OSError as error:
    raise Failure(f"Cannot write {out}: {error.strerror or error}. Make room, or name another place.") from error
  if as_json:
    print_json({"passed": True, "out": str(out), **report})


def _write_int8(checkpoint: Checkpoint, out: Path) -> dict[str, Any]:
  if files := [part.store.path for part in (checkpoint.dit, checkpoint.vae, checkpoint.text) if part.store.path.is_file()]:
    raise BadInput(f"--type int8 copies the hub's layout, and {files[0]} is GGUF. Use --type Q8_0, or the original folders.")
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


def export_adapter(
  adapter: Path, comfyui: Path | None, merged: Path | None, adapter_scale: float, choice: ModelChoice
) -> dict[str, Any]:
  """What `export` does with an adapter. It returns the report."""
  if not (outputs := [path for path in (comfyui, merged) if path]):
    raise BadInput("There is nothing to write. Add --comfyui FILE, --merged FOLDER, or both.")
  if not adapter_scale:
    raise BadInput("--adapter-scale 0 would leave nothing of the adapter. Use 1 for its full effect.")
  if comfyui and comfyui.suffix != ".safetensors":
    raise BadInput(f"--comfyui {comfyui} must end in .safetensors. Name another file.")
  _require_new(merged)
  require_outputs(*outputs)
  require_adapter(adapter, adapter_scale)

  checkpoint = locate(choice)
  opened = read_adapter(adapter, checkpoint.dit.shapes, adapter_scale)
  try:
    if comfyui:
      with writing(comfyui) as scratch:
        write_comfyui(opened, scratch)
    if merged:
      write_merged(checkpoint, opened, merged)
  except OSError as error:
    raise Failure(f"Cannot write {error.filename or outputs[-1]}: {error.strerror}. Make room, or name another place.") from error

  log.info("Wrote %s.", " and ".join(map(str, outputs)))
  return {"comfyui": comfyui and str(comfyui), "merged": merged and str(merged), "matrices": len(opened.deltas)}


def _require_new(folder: Path | None) -> None:
  if folder and os.path.lexists(folder):
    raise BadInput(f"{folder} is already there. Name a new folder.")
