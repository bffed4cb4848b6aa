"""`ace-tiny doctor`: checks this machine, and prints what to fix."""

import click

from ace_tiny.checkpoint.model_choice import ModelChoice, is_stable_audio
from ace_tiny.cli.options import json_option, model_options, print_json
from composer.cli.options import model_composer_option


@click.command()
@model_options(adapters=False)
@model_composer_option
@click.option("--fetch-firmware", is_flag=True, help="First download the firmware of the USB cards, for use offline.")
@json_option
@click.pass_context
def doctor(ctx: click.Context, choice: ModelChoice, fetch_firmware: bool, as_json: bool) -> None:
  """Say what this machine offers, and what to fix."""
  from evidence.doctor import Doctor, StableAudioDoctor

  if fetch_firmware:
    from ace_tiny.kernels.internals import firmware

    click.echo(f"{'firmware':<10}{'ok':<9}{firmware.fetch_firmware()}", err=as_json)
  findings = []
  for finding in (StableAudioDoctor if is_stable_audio(choice) else Doctor)(choice).findings():
    click.echo(f"{finding.name:<10}{finding.status:<9}{finding.detail}", err=as_json)
    findings.append(finding)
  passed = all(finding.status != "failed" for finding in findings)
  if as_json:
    print_json({"passed": passed, "checks": [vars(finding) for finding in findings]})
  ctx.exit(0 if passed else 1)
