"""`prepare`."""

import contextlib
import logging
from pathlib import Path

import click
from msgspec.structs import replace

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import locate, locate_planner
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS, Tokenizer
from ace_tiny.cli.options import INPUT_FILE, OUTPUT_FILE, SEED, model_options, prompt_options, require_outputs
from ace_tiny.cli.plan import planner_option
from ace_tiny.cli.progress import progress_bar
from ace_tiny.planner.planner import Planner
from ace_tiny.prompt import Prompt
from composer.backends.geometry import GEOMETRY
from composer.daemon.brief import read_reference
from composer.identity.conditions import Conditions
from composer.identity.roles import ROLES, with_role
from device.errors import BadInput
from device.storage import writing

log = logging.getLogger(__name__)

SPARE_TOKENS = 8  # for another task's instruction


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
  if plan:
    prompt = _fitted(_planned(prompt, Planner(locate_planner(choice, planner), choice), seed), Tokenizer(checkpoint.text))
    log.info("Planned %s bpm in %s: %s", prompt.bpm, prompt.keyscale, prompt.caption)
  from ace_tiny.engine import Engine  # Late, so that `--help` and bad input do not wait for tinygrad.

  identity = Conditions(Engine(checkpoint, choice), GEOMETRY).identity(prompt, ROLES, reference, lambda stage: None)
  with writing(out) as scratch:
    scratch.write_bytes(identity.to_bytes())
  log.info("Wrote %s.", out)


def _planned(prompt: Prompt, planner: Planner, seed: int | None) -> Prompt:
  """With no audio codes: they describe one song of one length, and an identity plays for ever."""
  with contextlib.closing(planner), progress_bar() as progress:
    return planner.describe(prompt, seed, progress)


def _fitted(prompt: Prompt, tokenizer: Tokenizer) -> Prompt:
  """The text encoder cuts a long prompt from its end, where the role and the tempo are. So the caption gives way."""
  longest = max(ROLES.values(), key=lambda words: len(tokenizer.encode(words)))
  while len(tokenizer.encode(with_role(prompt, longest).caption_text("text2music", 100))) > CAPTION_TOKENS - SPARE_TOKENS:
    if not (shorter := prompt.caption.rpartition(" ")[0] or prompt.caption[:-1]).strip():
      break
    prompt = replace(prompt, caption=shorter)
  return prompt
