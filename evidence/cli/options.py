"""Options that the measuring commands share."""

import sys
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.choice import BUILT_IN, ModelChoice
from ace_tiny.cli.options import OUTPUT_FOLDER
from evidence import results

against_option = click.option(
  "--against", type=click.Choice(["diffusers"], case_sensitive=False), help="Compare with it on the same weights. Needs PyTorch."
)
record_option = click.option(
  "--record",
  type=OUTPUT_FOLDER,
  help="Also write the result to this folder, with the commit, the hardware and the command.",
)


def model_label(choice: ModelChoice, fingerprint: str) -> str:
  """For a result's file name, in which a folder of this machine has no place."""
  return choice.model if choice.model in BUILT_IN else fingerprint[:8]


def record_result(folder: Path | None, kind: str, report: dict[str, Any]) -> None:
  if folder:
    results.record(folder, kind, ["ace-tiny", *sys.argv[1:]], report)


def show_checks(checks: list[dict[str, Any]], to_stderr: bool = False) -> None:
  for check in checks:
    figures = "" if check["value"] is None else f"{check['value']:g} (at most {check['limit']:g}): "
    click.echo(f"{check['name']:<10} {check['status']:<8} {figures}{check['measure']}", err=to_stderr)
