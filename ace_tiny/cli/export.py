"""`ace-tiny export`: an adapter as one ComfyUI file, or merged into a copy of the model."""

import logging
import os
from pathlib import Path

import click

from ace_tiny.checkpoint.adapters import read_adapter, require_adapter
from ace_tiny.checkpoint.choice import TRAINED, ModelChoice
from ace_tiny.checkpoint.locate import locate
from ace_tiny.cli.options import DIT_HELP, MODEL_HELP, OUTPUT_FILE, json_option, print_json, require_outputs
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.files import writing
from ace_tiny.training.export import write_comfyui, write_merged

log = logging.getLogger(__name__)


@click.command()
@click.argument("adapter", type=click.Path(exists=True, path_type=Path))
@click.option("--comfyui", type=OUTPUT_FILE, help="A .safetensors file to write.")
@click.option("--merged", type=click.Path(path_type=Path), help="A new folder, to be given to --model.")
@click.option("--adapter-scale", type=float, default=1.0, help="The strength to build in.")
@click.option("--model", default=TRAINED, help=MODEL_HELP)
@click.option("--dit", default="turbo", help=DIT_HELP)
@json_option
def export(
  adapter: Path, comfyui: Path | None, merged: Path | None, adapter_scale: float, model: str, dit: str, as_json: bool
) -> None:
  """Write an adapter for ComfyUI, or merge it into a copy of the model.

  ADAPTER is the folder that `train` wrote, one of its checkpoints, or anything else that --adapter takes.
  """
  if not (outputs := [path for path in (comfyui, merged) if path]):
    raise BadInput("There is nothing to write. Add --comfyui FILE, --merged FOLDER, or both.")
  if not adapter_scale:
    raise BadInput("--adapter-scale 0 would leave nothing of the adapter. Use 1 for its full effect.")
  if comfyui and comfyui.suffix != ".safetensors":
    raise BadInput(f"--comfyui {comfyui} must end in .safetensors. Name another file.")
  if merged and os.path.lexists(merged):
    raise BadInput(f"{merged} is already there. Name a new folder.")
  require_outputs(*outputs)
  require_adapter(adapter, adapter_scale)
  checkpoint = locate(ModelChoice(model, dit))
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
  if as_json:
    print_json(
      {"passed": True, "comfyui": comfyui and str(comfyui), "merged": merged and str(merged), "matrices": len(opened.deltas)}
    )
