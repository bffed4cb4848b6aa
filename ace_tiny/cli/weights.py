"""`ace-tiny quantize`, and `export` of an adapter: they write a model's or an adapter's weights in another form."""

import logging
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint import quantizer
from ace_tiny.checkpoint.adapters import read_adapter, require_adapter
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice
from ace_tiny.cli.options import DIT_HELP, MODEL_HELP, json_option, print_json, require_outputs
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.files import writing
from ace_tiny.training.lora import write_comfyui, write_merged

log = logging.getLogger(__name__)


@click.command()
@click.option("--model", default=TRAINED, help=MODEL_HELP)
@click.option("--dit", default="turbo", help=DIT_HELP)
@click.option("--planner", default="", help="The planner to write as GGUF, such as 4B.  [default: a folder's own, else none]")
@click.option(
  "--type",
  "file_type",
  type=click.Choice(quantizer.TYPES, case_sensitive=False),
  default="int8",
  help="int8 keeps the hub's layout, with a scale for each row of the DiT. The others are acestep.cpp's GGUF.",
)
@click.option("--out", type=click.Path(path_type=Path), required=True, help="A new folder, to be given to --model.")
@json_option
def quantize(model: str, dit: str, planner: str, file_type: str, out: Path, as_json: bool) -> None:
  """Write a copy of the model in INT8, or as GGUF files."""
  report = quantizer.quantize(out, type=file_type, model=model, dit=dit, planner=planner)
  if as_json:
    print_json({"passed": True, "out": str(out), **report})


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
  quantizer.require_new(merged)
  require_outputs(*outputs)
  require_adapter(adapter, adapter_scale)

  checkpoint = locate(choice, to_run=False)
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
