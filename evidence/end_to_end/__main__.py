"""`python -m evidence.end_to_end`: runs the steps, and reports each."""

import logging
import platform
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from ace_tiny.errors import Failure
from ace_tiny.system import machine
from evidence.end_to_end import steps
from evidence.end_to_end.installer import Installer
from evidence.end_to_end.terminal import Terminal
from evidence.results import Report, measuring_command

log = logging.getLogger("evidence.end_to_end")


def _outcome(step: steps.Step, terminal: Terminal) -> Report:
  began_s = time.monotonic()
  try:
    status, detail = "passed", step(terminal)
  except (Failure, OSError) as failure:
    status, detail = "failed", str(failure)
  seconds = round(time.monotonic() - began_s)
  log.info("%s %s in %d s: %s", step.__name__, status, seconds, detail)
  return {"name": step.__name__, "status": status, "detail": detail}


@click.option("--short", is_flag=True, help="Only a live run with no model, which compiles nothing.")
@click.option("--only", multiple=True, type=click.Choice([step.__name__ for step in steps.ALL]), help="May be repeated.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Steps at a time.")
@click.option("--installer", type=click.Path(exists=True, path_type=Path), help="Run the copy that this install.cmd installs.")
@measuring_command("evidence.end_to_end")
def main(short: bool, only: tuple[str, ...], jobs: int, installer: Path | None) -> tuple[str, Report]:
  """Run every command as a user would."""
  chosen = [step for step in (steps.SHORT if short else steps.ALL) if not only or step.__name__ in only]
  ace_tiny, stages = [sys.executable, "-P", "-m", "ace_tiny"], [chosen]
  if installer:
    copy = Installer(installer)
    ace_tiny, stages = copy.ace_tiny, [[copy.install], chosen, [copy.update], [copy.uninstall]]

  outcomes: list[Report] = []
  with tempfile.TemporaryDirectory(prefix="Ü 音 ", ignore_cleanup_errors=True) as folder, ThreadPoolExecutor(jobs) as threads:
    steps.write_clips(Path(folder))
    for stage in stages:
      outcomes += threads.map(lambda step: _outcome(step, Terminal(ace_tiny, Path(folder))), stage)
  system = machine.wine_version() or platform.system()
  passed = all(outcome["status"] == "passed" for outcome in outcomes)
  return f"end-to-end-{system}", {"passed": passed, "system": system, "python": platform.python_version(), "steps": outcomes}


if __name__ == "__main__":
  main()
