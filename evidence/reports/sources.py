"""Which kind of run a path holds."""

import logging
from pathlib import Path

from ace_tiny.errors import BadInput
from ace_tiny.system.files import is_moved_aside
from ace_tiny.training.run_folder import RECORD, RunFolder
from composer.archive.reader import read_takes
from composer.archive.schema import LOG
from evidence.reports import archive_report, result_report, training_report
from evidence.reports.page import Run

log = logging.getLogger(__name__)


def read_runs(source: Path) -> list[Run]:
  """A training run, each take of an archive, or each result in a folder."""
  name, folder = source.resolve().name, RunFolder(source)
  if source.is_file():
    return [result_report.read(source)]
  if folder.is_run() or ((source / RECORD).exists() and folder.checkpoints()):
    return [training_report.read(folder, name)]
  if (source / LOG).exists():
    takes = read_takes(source)
    runs = [archive_report.read(take, f"{name}, take {take.place.take}" if len(takes) > 1 else name) for take in takes]
  else:
    runs = _results(source)
  if not runs:
    raise BadInput(f"{source} holds no run. Name a folder that --archive, --record or `train --out` wrote.")
  return runs


def _results(folder: Path) -> list[Run]:
  runs = []
  for path in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]")):
    try:
      runs += [result_report.read(path)] if path.is_file() and not is_moved_aside(path) else []
    except result_report.NotAResult:
      log.warning("Leaving out %s, which is not a result.", path)
  return runs
