"""`ace-tiny train`: a LoRA from a folder of music."""

import logging
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import OUTPUT_FOLDER, SEED, Finite, json_option, model_options, print_json
from ace_tiny.cli.progress import progress_bar
from ace_tiny.training import run
from ace_tiny.training.run_folder import OPTION_RANGES, TrainingOptions

FROM_MEMORY = "[default: from the memory found]"

log = logging.getLogger(__name__)


def whole(name: str) -> click.IntRange:
  return click.IntRange(*OPTION_RANGES[name])


@click.command()
@click.argument("source", metavar="FOLDER", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=OUTPUT_FOLDER, required=True, help="A new folder, or a run to resume.")
@click.option("--steps", type=whole("steps"), help=f"In the whole run.  [default: {TrainingOptions.steps}]")
@click.option("--rank", type=whole("rank"), help=f"Higher can learn more, and is larger.  [default: {TrainingOptions.rank}]")
@click.option("--alpha", type=whole("alpha"), help="The LoRA is scaled by alpha / rank.  [default: twice the rank]")
@click.option(
  "--mlp", is_flag=True, default=None, help="Adapt the MLP as well as the attention. It can learn more, and is larger."
)
@click.option(
  "--learning-rate",
  type=Finite(0, min_open=True),
  help=f"At the top of its schedule.  [default: {TrainingOptions.learning_rate:g}]",
)
@click.option("--seed", type=SEED, help=f"The same seed gives the same run.  [default: {TrainingOptions.seed}]")
@click.option("--crop", "crop_s", type=Finite(*OPTION_RANGES["crop_s"]), help=f"Seconds of a clip in one example.  {FROM_MEMORY}")
@click.option("--batch", type=whole("batch"), help=f"Examples in memory at once.  {FROM_MEMORY}")
@click.option("--accumulation", type=whole("accumulation"), help="Batches in a step.  [default: enough for 4 examples]")
@click.option("--caption", help="For the clips that have none.  [default: the words of the file's name]")
@click.option("--auto-tag", is_flag=True, help="Fill in missing captions, lyrics, tempos and keys by listening.")
@click.option("--planner", help="The planner that --auto-tag uses, such as 4B.")
@click.option("--checkpoint-every", type=click.IntRange(1), default=TrainingOptions.checkpoint_every, help="In steps.")
@click.option(
  "--preview-seconds",
  "preview_s",
  type=Finite(*OPTION_RANGES["preview_s"]),
  default=TrainingOptions.preview_s,
  help="Of music at each checkpoint. 0 makes none.",
)
@click.option("--preview-caption", help="[default: the first clip's]")
@model_options(adapters=False)
@json_option
def train(source: Path, out: Path, choice: ModelChoice, as_json: bool, **given: Any) -> None:
  """Teach the model your own music, as a LoRA for --adapter.

  FOLDER holds audio files, each with its caption or lyrics in a .txt of the same name. It may also be a CSV or JSON table.
  To build on an adapter, merge it with `export --merged` and train on that --model.
  """
  given = {name: value for name, value in given.items() if value is not None}
  with progress_bar() as progress:
    summary = run.train(source, out, choice, given, progress)
  log.info("Wrote the LoRA in %s. Hear it with: ace-tiny play CAPTION --adapter %s", out, out)
  if as_json:
    print_json(summary)
