"""`ace-tiny gate`: runs the numerical gates, and prints a table."""

import shutil
from collections import Counter
from pathlib import Path

import click

from ace_tiny.checkpoint.model_choice import MINIATURE, ModelChoice, is_stable_audio
from ace_tiny.cli.options import OUTPUT_FOLDER, json_option, model_options, print_json
from ace_tiny.errors import BadInput
from ace_tiny.system.cache_limits import keep_within_limit
from ace_tiny.system.files import cache_folder
from composer.cli.options import model_composer_option
from evidence.cli.gated_models import AceGates, StableAudioGates
from evidence.cli.options import against_option
from evidence.gates.cases import read_cases, select
from evidence.gates.outcome import CaseResult, passed
from evidence.results import record_option, record_result


@click.command()
@model_options(MINIATURE)
@model_composer_option
@click.option(
  "--cases",
  "folder",
  type=click.Path(exists=True, file_okay=False, path_type=Path),
  help="A folder of reference cases.  [default: the official model's, on the miniature]",
)
@click.option("--only", multiple=True, metavar="PATTERN", help="Only these cases, such as dit or 'e2e_*'. May be repeated.")
@against_option(AceGates.reference, StableAudioGates.reference)
@click.option("--save-cases", type=OUTPUT_FOLDER, help="Where --against keeps the cases it computes.  [default: the cache]")
@record_option
@json_option
@click.pass_context
def gate(
  ctx: click.Context,
  choice: ModelChoice,
  folder: Path | None,
  only: tuple[str, ...],
  against: str | None,
  save_cases: Path | None,
  record: Path | None,
  as_json: bool,
) -> None:
  """Check this device against reference outputs."""
  if against and folder:
    raise BadInput("--against computes cases and --cases reads them. Keep one; --save-cases says where computed ones go.")
  if save_cases and not against:
    raise BadInput("--save-cases keeps the cases that an oracle computes. Add --against diffusers.")
  gates = StableAudioGates(choice) if is_stable_audio(choice) else AceGates(choice)
  if against:
    if against != gates.reference:
      raise BadInput(f"{against} cannot judge this model. Use --against {gates.reference}.")
    gates.require_reference(only)  # A mistyped pattern is refused before any download.
    folder = save_cases or cache_folder("cases") / gates.checkpoint.fingerprint
    if not save_cases:
      shutil.rmtree(folder, ignore_errors=True)
      keep_within_limit("cases")
    folder.mkdir(parents=True, exist_ok=True)
    chosen = gates.make_cases(folder, only)
    cases = read_cases(folder)
  else:
    if not (cases := read_cases(folder or gates.shipped())):
      raise BadInput(f"{folder} holds no cases, which are .safetensors files. Name the folder that --save-cases filled.")
    chosen = select((case.name for case in cases), only)

  provenance = gates.engine.provenance()
  click.echo(f"{provenance['device']}, {provenance['precision']}, {provenance['kernels']} kernels", err=as_json)
  click.echo(f"{'case':<24}{'status':<9}{'rel RMSE':>9}{'limit':>8}{'peak':>9}{'cosine':>13}", err=as_json)
  results = []
  for result in gates.run(cases, chosen):
    click.echo(_table_line(result), err=as_json)
    results.append(result)
  logged = gates.selfcheck()
  click.echo(f"logged values of the trained weights: {logged}", err=as_json)

  counts = Counter(result.status for result in results)
  tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "not run"))
  click.echo(f"{'PASSED' if passed(results) else 'FAILED' if counts['failed'] else 'NOTHING RAN'}: {tally}", err=as_json)
  if counts["failed"] and not folder and not gates.is_miniature():
    cure = f"For other weights use --against {gates.reference}, or --cases."
    click.echo(f"These cases hold only for the default --model and --dit. {cure}", err=True)
  report = {
    "passed": passed(results),
    "provenance": provenance,
    "selfcheck": logged,
    "cases": [result.as_json() for result in results],
  }
  model = gates.label()
  record_result(record, f"gate {model} {provenance['precision']} {provenance['kernels']}", report)
  if as_json:
    print_json(report)
  ctx.exit(0 if report["passed"] else 1)


def _table_line(result: CaseResult) -> str:
  figures = ""
  if worst := result.worst:
    got = worst.distance
    figures = f"{got.rel_rmse:>9.1e}{worst.limit.rel_rmse:>8.0e}{got.peak_rel:>9.1e}{got.cosine:>13.9f}  "
  return f"{result.name:<24}{result.status:<9}{figures}{result.reason or ''}".rstrip()
