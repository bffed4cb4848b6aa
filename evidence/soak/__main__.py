"""`python -m evidence.soak NAME`: the experiments that are for developers. docs/soak.md describes them."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ace_tiny.cli.main import log_to_stderr
from ace_tiny.cli.options import print_json
from ace_tiny.errors import Failure
from evidence import results
from evidence.cli.options import record_option
from evidence.soak.behaviours import behaviours
from evidence.soak.churn import churn
from evidence.soak.crowd import crowd
from evidence.soak.failing_runs import defences
from evidence.soak.loopback import loopback

EXPERIMENTS: dict[str, Callable[[], dict[str, Any]]] = {
  "speaker": loopback,
  "crowd": crowd,
  "churn": churn,
  "defences": defences,
  "behaviours": behaviours,
}


@click.command()
@click.argument("name", type=click.Choice(list(EXPERIMENTS)))
@record_option
def main(name: str, record: Path | None) -> None:
  log_to_stderr()
  try:
    print_json(report := EXPERIMENTS[name]())
  except Failure as error:
    raise click.ClickException(str(error)) from error
  if record:
    results.record(record, f"soak {name}", ["python", "-m", "evidence.soak", *sys.argv[1:]], report)
  sys.exit(not report["passed"])


if __name__ == "__main__":
  main()
