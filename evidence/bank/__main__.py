"""`python -m evidence.bank play` and `loops`. Each needs a bank that `ace-tiny prepare` has filled for its score and model."""

import subprocess
import sys
import tempfile
from pathlib import Path

import click

from ace_tiny.checkpoint.model_choice import POCKET, ModelChoice
from ace_tiny.cli.options import MODEL_HELP, SEED, Seconds
from ace_tiny.errors import Failure
from composer.cli.bank_options import BankOptions
from evidence.bank import looping, playing
from evidence.bank.slow_worker import RTF
from evidence.results import Report, measuring_command
from evidence.verdict import report_of

score_option = click.option("--score", default="stream", help="A TOML score, or a shipped one.")
model_option = click.option("--model", default=POCKET, help=MODEL_HELP)


@measuring_command("evidence.bank")
@score_option
@model_option
@click.option("--seconds", type=Seconds(4 * 3600), default=3600.0, help="How long to play, on the real clock.")
@click.option("--changes", type=click.IntRange(0), default=100, help="Changes of state, at random times.")
@click.option("--seed", type=SEED, default=0, help="Of the changes and of the music.")
def play(score: str, model: str, seconds: float, changes: int, seed: int) -> tuple[str, Report]:
  """Play with a worker at RTF 3, and measure the start, the changes and the repeats in the output."""
  options = BankOptions(None, score, None, None, ModelChoice(model))
  arguments = ["--score", score, "--model", model, "--seed", str(seed)]
  status, verdicts = playing.measure(options.bank(options.config()), arguments, seconds, changes, seed)
  return f"bank-play-{seconds:g}s", report_of(verdicts, seconds=status.seconds, clock="real", worker_rtf=RTF)


@measuring_command("evidence.bank")
@score_option
@model_option
def loops(score: str, model: str) -> tuple[str, Report]:
  """Export a score, and measure the clicks and the beat at each seam with librosa."""
  with tempfile.TemporaryDirectory() as folder:
    command = [sys.executable, "-m", "ace_tiny", "export", "--score", score, "--model", model, "--out", folder]
    if subprocess.run(command, check=False).returncode:
      raise Failure("The export failed.")
    return "bank-loops", report_of(looping.measure(Path(folder)))


if __name__ == "__main__":
  click.Group(commands=[play, loops])()
