"""`ace-tiny report`: finds which kind of run a path holds, and writes its HTML page."""

import logging
from pathlib import Path

import click
import tenacity

from ace_tiny.cli.options import OUTPUT_FILE, json_option, print_json, require_outputs
from ace_tiny.errors import BadInput
from ace_tiny.system.files import is_moved_aside, writing
from ace_tiny.training.run_folder import RECORD, RunFolder
from composer.archive.reader import DeletedMeanwhile, read_takes
from composer.archive.schema import LOG
from evidence.reports import archive_report, result_report, training_report
from evidence.reports.page import RunReport, render

log = logging.getLogger(__name__)


@click.command()
@click.argument("source", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=OUTPUT_FILE, required=True, help="The .html file to write.")
@json_option
def report(source: Path, out: Path, as_json: bool) -> None:
  """Make one HTML page of a replay, a soak, a gate, a benchmark or a training run.

  DIR is what --archive, --record or `train --out` wrote. It may also be one result's JSON file.
  """
  if out.suffix.lower() not in (".html", ".htm"):
    raise BadInput(f"--out {out} is to be a web page. End its name in .html.")
  require_outputs(out)
  runs = read_runs(source)
  with writing(out) as scratch, scratch.open("w", encoding="utf-8", errors="replace") as file:
    file.writelines(render(runs))
  log.info("Wrote %s.", out)
  if as_json:
    print_json({"passed": True, "out": str(out), "runs": [{"title": run.title, "outcome": run.outcome} for run in runs]})


@tenacity.retry(retry=tenacity.retry_if_exception_type(DeletedMeanwhile), stop=tenacity.stop_after_attempt(3), reraise=True)
def read_runs(source: Path) -> list[RunReport]:
  """A training run, each take of an archive, or each result in a folder."""
  name, folder = source.resolve().name, RunFolder(source)
  if source.is_file():
    return [result_report.read(source)]
  if folder.is_run() or ((source / RECORD).exists() and folder.checkpoints()):
    return [training_report.read(folder, name)]
  if (source / LOG).exists():
    takes = read_takes(source)
    runs = [archive_report.read(take, f"{name}, take {take.paths.take}" if len(takes) > 1 else name) for take in takes]
  else:
    runs = _results(source)
  if not runs:
    raise BadInput(f"{source} holds no run. Name a folder that --archive, --record or `train --out` wrote.")
  return runs


def _results(folder: Path) -> list[RunReport]:
  runs = []
  for path in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]")):
    try:
      runs += [result_report.read(path)] if path.is_file() and not is_moved_aside(path) else []
    except result_report.NotAResult:
      log.warning("Leaving out %s, which is not a result.", path)
  return runs
