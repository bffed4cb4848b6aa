"""`python -m evidence.soak NAME` runs one of the experiments that are for developers. docs/results.md describes them."""

from collections.abc import Callable

import click

from evidence.results import Report, measuring_command
from evidence.soak import behaviours, churn, failing_runs, loopback

EXPERIMENTS: dict[str, Callable[[], Report]] = {
  "speaker": loopback.speaker,
  "crowd": loopback.crowd,
  "churn": churn.churn,
  "failing-runs": failing_runs.failing_runs,
  "behaviours": behaviours.behaviours,
}


@measuring_command("evidence.soak")
@click.argument("name", type=click.Choice(list(EXPERIMENTS)))
def main(name: str) -> tuple[str, Report]:
  return f"soak {name}", EXPERIMENTS[name]()


if __name__ == "__main__":
  main()
