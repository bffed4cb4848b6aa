"""`prepare`: encodes a caption for every role, and writes it as an identity file."""

import contextlib
import logging
from pathlib import Path

import click

from ace_tiny.checkpoint.locate import locate, locate_planner
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import INPUT_FILE, OUTPUT_FILE, SEED, model_options, planner_option, prompt_options, require_outputs
from ace_tiny.cli.progress import progress_bar
from ace_tiny.errors import BadInput
from ace_tiny.planner.planner import Planner
from ace_tiny.prompt import Prompt
from ace_tiny.system.files import writing
from composer.backends.ace import CachedConditions
from composer.backends.base import GEOMETRY
from composer.daemon.run_config import read_reference
from composer.music.roles import ROLES

log = logging.getLogger(__name__)


@click.command()
@prompt_options
@click.option("--ref-audio", type=INPUT_FILE, help="Take the timbre from this recording.")
@click.option("--out", type=OUTPUT_FILE, required=True, help="The identity, a safetensors file.")
@click.option("--plan", is_flag=True, help="First let the planner enrich the caption, and choose the tempo, key and metre.")
@planner_option
@click.option("--seed", type=SEED, help="The planner's seed.  [default: random]")
@model_options(adapters=False)
def prepare(
  prompt: Prompt | None, ref_audio: Path | None, out: Path, plan: bool, planner: str, seed: int | None, choice: ModelChoice
) -> None:
  """Encode CAPTION for every section role, for `play --identity`."""
  if prompt is None:
    raise BadInput('There is no caption. Give one, as in: ace-tiny prepare "warm synthwave" --out synthwave.safetensors')
  if not plan and (planner or seed is not None):
    raise BadInput("--planner and --seed are for the planner. Add --plan.")
  require_outputs(out)

  reference = read_reference(ref_audio) if ref_audio else None
  checkpoint = locate(choice)
  if plan:  # With no audio codes: they describe one song of one length, and an identity plays for ever.
    with contextlib.closing(Planner(locate_planner(choice, planner), choice)) as model, progress_bar() as progress:
      prompt = model.describe(prompt, seed, progress)
    log.info("Planned %s bpm in %s: %s", prompt.bpm, prompt.keyscale, prompt.caption)

  from ace_tiny.engine.engine import Engine  # Late, so that `--help` and bad input do not wait for tinygrad.

  identity = CachedConditions(Engine(checkpoint, choice), GEOMETRY).identity(prompt, ROLES, reference, lambda stage: None)
  with writing(out) as scratch:
    scratch.write_bytes(identity.to_bytes())
  log.info("Wrote %s.", out)
