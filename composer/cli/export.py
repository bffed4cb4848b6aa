"""`export`: writes a score's banked music as loops for a game engine, or an adapter in another form."""

import logging
from pathlib import Path

import click
import msgspec

from ace_tiny.checkpoint.adapters import require_adapter
from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice
from ace_tiny.cli.options import DIT_HELP, MODEL_HELP, OUTPUT_FILE, OUTPUT_FOLDER, Finite, json_option, print_json
from ace_tiny.cli.progress import progress_bar
from ace_tiny.cli.weights import export_adapter
from ace_tiny.errors import BadInput
from composer.backends.base import BackendSpec
from composer.bank.game_export import MANIFEST, write_export
from composer.cli.bank_options import BankOptions, bank_options, chosen_targets, state_option

log = logging.getLogger(__name__)


@click.command()
@click.argument("adapter", type=click.Path(exists=True, path_type=Path), required=False)
@bank_options
@click.option("--out", type=OUTPUT_FOLDER, help="The folder for a score's loops.")
@state_option
@click.option("--loops", "loop_count", type=click.IntRange(1, 100), default=3, help="The most loops of each state.")
@click.option("--loop-seconds", "loop_s", type=Finite(4, 120), default=32.0, help="About how long each loop is.")
@click.option("--godot", "for_godot", is_flag=True, help="Place the loop points for Godot, which reads them one sample short.")
@click.option("--comfyui", type=OUTPUT_FILE, help="A .safetensors file to write.")
@click.option("--merged", type=click.Path(path_type=Path), help="A new folder, to be given to --model.")
@click.option("--adapter-scale", type=float, default=1.0, help="The adapter's strength.")
@click.option("--model", default=TRAINED, help=MODEL_HELP)
@click.option("--dit", default="turbo", help=DIT_HELP)
@json_option
def export(
  adapter: Path | None,
  score_name: str | None,
  identity_file: Path | None,
  ref_audio: Path | None,
  out: Path | None,
  states: tuple[str, ...],
  loop_count: int,
  loop_s: float,
  for_godot: bool,
  comfyui: Path | None,
  merged: Path | None,
  adapter_scale: float,
  model: str,
  dit: str,
  as_json: bool,
) -> None:
  """Write a score's loops for a game engine, or write an adapter for ComfyUI or merge it into a copy of the model.

  With --score and --out, it cuts what `prepare` has banked into loops of whole bars, with transitions and a manifest. Give
  ADAPTER if `prepare` had one.

  ADAPTER is the folder that `train` wrote, one of its checkpoints, or anything else that --adapter takes.
  """
  if not score_name:
    if not adapter or out or states or identity_file or ref_audio:
      raise BadInput("Name what to export: --score FILE with --out FOLDER, or an adapter with --comfyui or --merged.")
    report = export_adapter(adapter, comfyui, merged, adapter_scale, ModelChoice(model, dit))
  elif comfyui or merged:
    raise BadInput("--comfyui and --merged write an adapter, and --score writes loops. Export one at a time.")
  elif not out:
    raise BadInput("There is nowhere to write the loops. Add --out FOLDER.")
  else:
    if adapter:
      require_adapter(adapter, adapter_scale)
    choice = ModelChoice(model, dit, adapter=str(adapter.resolve()) if adapter else None, adapter_scale=adapter_scale)
    options = BankOptions(None, score_name, identity_file, ref_audio, choice)
    config = options.config()
    targets = chosen_targets(config.score, states)
    if not BackendSpec.of(choice).is_on_disk():
      raise BadInput(
        f"The bank knows its music by the model's weights, and those of {model} are not here. "
        "Give the --model and --dit that `prepare` had, or get the weights back with `ace-tiny models download`."
      )
    with progress_bar() as progress:
      manifest = write_export(
        options.bank(config), targets, out, loop_s=loop_s, loop_count=loop_count, for_godot=for_godot, progress=progress
      )
    loops = sum(len(state.loops) for state in manifest.states.values())
    log.info("Wrote %d loops and %d transitions. %s describes them.", loops, len(manifest.transitions), out / MANIFEST)
    report = {"out": str(out), "manifest": msgspec.to_builtins(manifest)}
  if as_json:
    print_json({"passed": True, **report})
