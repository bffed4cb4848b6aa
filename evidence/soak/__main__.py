"""`python -m evidence.soak NAME` runs one of the experiments that are for developers. docs/results.md describes them."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ace_tiny.cli.options import print_json
from ace_tiny.errors import Failure, as_flag
from ace_tiny.system.logs import log_to_stderr
from evidence.results import record_option, record_result
from evidence.soak import behaviours, churn, failing_runs, loopback

EXPERIMENTS: dict[str, Callable[[], dict[str, Any]]] = {
  "speaker": loopback.speaker,
  "crowd": loopback.crowd,
  "churn": churn.churn,
  "failing-runs": failing_runs.failing_runs,
  "behaviours": behaviours.behaviours,
}


@click.command()
@click.argument("name", type=click.Choice(list(EXPERIMENTS)))
@record_option
def main(name: str, record: Path | None) -> None:
  log_to_stderr()
  try:
    report = EXPERIMENTS[name]()
  except Failure as error:
    raise click.ClickException(error.worded(as_flag)) from error
  print_json(report)
  record_result(record, f"soak {name}", report, module="evidence.soak")
  sys.exit(not report["passed"])


if __name__ == "__main__":
  main()
