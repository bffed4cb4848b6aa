"""`ace-tiny train`: a LoRA from a folder of music."""

import logging
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import OUTPUT_FOLDER, SEED, Finite, json_option, model_options, print_json
from ace_tiny.cli.progress import progress_bar
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import INTEGER_PRECISIONS
from ace_tiny.prompt import Prompt
from ace_tiny.training.dataset import find_clips
from ace_tiny.training.run_folder import RunFolder, TrainingOptions, resumed_options
from ace_tiny.units import frames_in

FROM_MEMORY = "[default: from the memory found]"

log = logging.getLogger(__name__)


@click.command()
@click.argument("source", metavar="FOLDER", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=OUTPUT_FOLDER, required=True, help="A new folder, or a run to resume.")
@click.option("--steps", type=click.IntRange(1, 999_999), help=f"In the whole run.  [default: {TrainingOptions.steps}]")
@click.option(
  "--rank", type=click.IntRange(1, 512), help=f"Higher can learn more, and is larger.  [default: {TrainingOptions.rank}]"
)
@click.option("--alpha", type=click.IntRange(1, 4096), help="The LoRA is scaled by alpha / rank.  [default: twice the rank]")
@click.option(
  "--learning-rate",
  type=Finite(0, min_open=True),
  help=f"At the top of its schedule.  [default: {TrainingOptions.learning_rate:g}]",
)
@click.option("--seed", type=SEED, help=f"The same seed gives the same run.  [default: {TrainingOptions.seed}]")
@click.option("--crop", "crop_s", type=Finite(1, 600), help=f"Seconds of a clip in one example.  {FROM_MEMORY}")
@click.option("--batch", type=click.IntRange(1, 256), help=f"Examples in memory at once.  {FROM_MEMORY}")
@click.option("--accumulation", type=click.IntRange(1, 256), help="Batches in a step.  [default: enough for 4 examples]")
@click.option("--caption", help="For the clips that have none.  [default: the words of the file's name]")
@click.option("--auto-tag", is_flag=True, help="Fill in missing captions, lyrics, tempos and keys by listening.")
@click.option("--planner", help="The planner that --auto-tag uses, such as 4B.")
@click.option("--checkpoint-every", type=click.IntRange(1), default=TrainingOptions.checkpoint_every, help="In steps.")
@click.option(
  "--preview-seconds",
  "preview_s",
  type=Finite(0, 60),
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
  if choice.precision in INTEGER_PRECISIONS:
    raise BadInput(f"Training needs floating-point weights, not --precision {choice.precision}. Leave it out.")
  for name in {"caption", "preview_caption"} & given.keys():
    Prompt(given[name])

  dataset = find_clips(source)
  folder = RunFolder(out)
  with folder.claimed():
    options = resumed_options(given, folder.record(), out) if folder.is_run() else TrainingOptions(**given)
    if (unnamed := sum(not clip.is_captioned for clip in dataset.clips)) and not (options.caption or options.auto_tag):
      log.warning("Clips with no caption: %d. Their file names serve. Add .caption.txt files, --caption or --auto-tag.", unnamed)
    checkpoint = locate(choice)
    checkpoint.require_frames(frames_in(options.preview_s))

    from ace_tiny.training.trainer import TrainingRun  # Only now, so that bad input is refused at once.

    with progress_bar() as progress:
      summary = TrainingRun(checkpoint, choice, folder, options, progress).train(dataset)
  log.info("Wrote the LoRA in %s. Hear it with: ace-tiny play CAPTION --adapter %s", out, out)
  if as_json:
    print_json(summary)
