"""Shows progress on stderr: a bar in a terminal, and elsewhere a line now and then."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator

import rich.progress
from rich.console import Console

LINE_EVERY_S = 10

log = logging.getLogger(__name__)


class ProgressMeter:
  """A `Progress` that also adds up the time spent in each stage."""

  def __init__(self, bar: rich.progress.Progress):
    self._bar = bar
    self._stage = ""
    self._task = bar.add_task("", visible=False)
    self._since_s = self._logged_s = time.monotonic()
    self.stages_s: dict[str, float] = defaultdict(float)

  def __call__(self, stage: str, done: int, total: int) -> None:
    now_s = time.monotonic()
    self.stages_s[self._stage or stage] += now_s - self._since_s
    self._since_s = now_s

    if stage != self._stage or not done:
      self._bar.remove_task(self._task)
      self._task = self._bar.add_task(stage.capitalize(), total=total or None)
    self._stage = stage
    self._bar.update(self._task, completed=done, total=total or None)

    if self._bar.disable and now_s - self._logged_s >= LINE_EVERY_S:
      log.info("%s%s", stage.capitalize(), f": {done} of {total}" if total else "")
      self._logged_s = now_s


@contextlib.contextmanager
def progress_bar() -> Iterator[ProgressMeter]:
  console = Console(stderr=True)
  with rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
    yield ProgressMeter(bar)
