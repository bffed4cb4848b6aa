"""Options and output that the measuring commands share."""

from collections.abc import Callable
from typing import Any

import click

from ace_tiny.cli.options import Command


def against_option(*references: str) -> Callable[[Command], Command]:
  choices = click.Choice(references, case_sensitive=False)
  return click.option("--against", type=choices, help="Compare with it on the same weights. Needs PyTorch.")


def print_verdicts(report: dict[str, Any], summary: str, to_stderr: bool = False) -> None:
  """Prints each check of a soak or a replay with its figure and its limit, and then the outcome, which `summary` completes."""
  for check in report["checks"]:
    figures = "" if check["value"] is None else f"{check['value']:g} (at most {check['limit']:g}): "
    click.echo(f"{check['name']:<10} {check['status']:<8} {figures}{check['measure']}", err=to_stderr)
  outcome = "Passed" if report["passed"] else "Failed"
  click.echo(f"{outcome}: {report['seconds']:g} s in {report['sections']} sections, {summary}", err=to_stderr)
