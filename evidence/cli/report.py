"""`ace-tiny report`"""

import logging
from pathlib import Path

import click

from ace_tiny.cli.options import OUTPUT_FILE, json_option, print_json, require_outputs
from ace_tiny.errors import BadInput
from ace_tiny.system.files import writing
from evidence.reports.page import render
from evidence.reports.sources import read_runs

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
