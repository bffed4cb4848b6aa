"""Options and output that the measuring commands share."""

from typing import Any

import click

against_option = click.option(
  "--against", type=click.Choice(["diffusers"], case_sensitive=False), help="Compare with it on the same weights. Needs PyTorch."
)


def show_checks(checks: list[dict[str, Any]], to_stderr: bool = False) -> None:
  """Prints one line for each check of a report: its status, its figure and its limit."""
  for check in checks:
    figures = "" if check["value"] is None else f"{check['value']:g} (at most {check['limit']:g}): "
    click.echo(f"{check['name']:<10} {check['status']:<8} {figures}{check['measure']}", err=to_stderr)
