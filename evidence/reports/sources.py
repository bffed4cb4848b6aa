"""Which kind of run a path holds."""

import logging
from pathlib import Path

from ace_tiny.training.folder import RECORD, RunFolder
from composer.archive.layout import LOG
from composer.archive.stored import read_takes
from device.errors import BadInput
from device.storage import is_moved_aside
from evidence.reports import measured, played, trained
from evidence.reports.page import Run

log = logging.getLogger(__name__)


def read_runs(source: Path) -> list[Run]:
  """A training run, each take of an archive, or each result in a folder."""
  name, folder = source.resolve().name, RunFolder(source)
  if source.is_file():
    return [measured.read(source)]
  if folder.is_run() or ((source / RECORD).exists() and folder.checkpoints()):
    return [trained.read(folder, name)]
  if (source / LOG).exists():
    takes = read_takes(source)
    runs = [played.read(take, f"{name}, take {take.place.take}" if len(takes) > 1 else name) for take in takes]
  else:
    runs = _results(source)
  if not runs:
    raise BadInput(f"{source} holds no run. Name a folder that --archive, --record or `train --out` wrote.")
  return runs


def _results(folder: Path) -> list[Run]:
  runs = []
  for path in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]")):
    try:
      runs += [measured.read(path)] if path.is_file() and not is_moved_aside(path) else []
    except measured.NotAResult:
      log.warning("Leaving out %s, which is not a result.", path)
  return runs
