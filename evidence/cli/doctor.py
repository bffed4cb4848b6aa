"""`ace-tiny doctor`: checks this machine, and prints what to fix."""

import click

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import json_option, model_options, print_json


@click.command()
@model_options(adapters=False)
@json_option
@click.pass_context
def doctor(ctx: click.Context, choice: ModelChoice, as_json: bool) -> None:
  """Say what this machine offers, and what to fix."""
  from evidence.doctor import Doctor

  findings = []
  for finding in Doctor(choice).findings():
    click.echo(f"{finding.name:<10}{finding.status:<9}{finding.detail}", err=as_json)
    findings.append(finding)
  passed = all(finding.status != "failed" for finding in findings)
  if as_json:
    print_json({"passed": passed, "checks": [vars(finding) for finding in findings]})
  ctx.exit(0 if passed else 1)
