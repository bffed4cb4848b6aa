"""`ace-tiny gate`: runs the numerical gates, and prints a table."""

import shutil
from collections import Counter
from pathlib import Path

import click

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import MINIATURE, ModelChoice
from ace_tiny.checkpoint.published import MINIATURE_FOLDER, TURBO
from ace_tiny.cli.options import OUTPUT_FOLDER, json_option, model_options, print_json
from ace_tiny.errors import BadInput
from ace_tiny.system.files import cache_folder
from evidence.cli.options import against_option
from evidence.gates import oracle
from evidence.gates.cases import SHIPPED, read_cases, select
from evidence.gates.outcome import CaseResult, passed
from evidence.reference import require_pytorch
from evidence.results import model_label, record_option, record_result


@click.command()
@model_options(MINIATURE)
@click.option(
  "--cases",
  "folder",
  type=click.Path(exists=True, file_okay=False, path_type=Path),
  help="A folder of reference cases.  [default: the official model's, on the miniature]",
)
@click.option("--only", multiple=True, metavar="PATTERN", help="Only these cases, such as dit or 'e2e_*'. May be repeated.")
@against_option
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
  if against:
    require_pytorch()
    select(oracle.CASE_MAKERS, only)  # A mistyped pattern is refused before any download.
    checkpoint = locate(choice)
    chosen = select(oracle.case_names(checkpoint), only)
    folder = save_cases or cache_folder("cases") / checkpoint.fingerprint
    if not save_cases:
      shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    oracle.make_cases(checkpoint, folder, chosen)
    cases = read_cases(folder)
  else:
    if not (cases := read_cases(folder or SHIPPED)):
      raise BadInput(f"{folder} holds no cases, which are .safetensors files. Name the folder that --save-cases filled.")
    chosen = select((case.name for case in cases), only)
    checkpoint = locate(choice)

  from ace_tiny.engine import selfcheck
  from ace_tiny.engine.engine import Engine
  from evidence.gates.checks import run_cases

  engine = Engine(checkpoint, choice)
  provenance = engine.provenance()
  click.echo(f"{provenance['device']}, {provenance['precision']}, {provenance['kernels']} kernels", err=as_json)
  click.echo(f"{'case':<24}{'status':<9}{'rel RMSE':>9}{'limit':>8}{'peak':>9}{'cosine':>13}", err=as_json)
  results = []
  for result in run_cases(engine, cases, chosen):
    click.echo(_table_line(result), err=as_json)
    results.append(result)
  try:
    logged = selfcheck.summary(engine.selfcheck_misses())
  except Exception as error:  # A back end that failed a case may fail here too, and the report is still due.
    logged = f"not run ({error!r:.200})"
  click.echo(f"logged values of the trained weights: {logged}", err=as_json)

  counts = Counter(result.status for result in results)
  tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "not run"))
  click.echo(f"{'PASSED' if passed(results) else 'FAILED' if counts['failed'] else 'NOTHING RAN'}: {tally}", err=as_json)
  if counts["failed"] and not folder and checkpoint.dit.folder != MINIATURE_FOLDER / TURBO:
    click.echo(
      "These cases hold only for the default --model and --dit. For other weights use --against diffusers, or --cases.", err=True
    )
  report = {
    "passed": passed(results),
    "provenance": provenance,
    "selfcheck": logged,
    "cases": [result.as_json() for result in results],
  }
  model = model_label(choice, checkpoint.fingerprint)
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
