"""Remembers a trial that its process did not survive, so that a kernel or a driver that crashes is not tried at every start.

A crash leaves Python's report of it, and is held against the trial for good. A trial that merely never ended may have hung,
or met a power cut, a closed console or a kill. It is tried again at once, and after that with pauses that grow.
"""

import contextlib
import faulthandler
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from ace_tiny.system.signals import exiting_on_stop

BEGAN = b"began\n"
CRASH_REPORT = re.compile(rb"Fatal Python error|Windows fatal exception")
FIRST_PAUSE_S = 600.0
PAUSE_GROWTH = 6
MAX_PAUSE_S = 7 * 24 * 3600.0


def objection(record: Path) -> str | None:
  """Why the trial that keeps this record must not run now, or None."""
  try:
    text, age_s = record.read_bytes(), time.time() - record.stat().st_mtime
  except OSError:
    return None
  if CRASH_REPORT.search(text):
    return "they crashed the process that tried them"
  unfinished = text.count(BEGAN)
  pause_s = min(FIRST_PAUSE_S * PAUSE_GROWTH ** min(unfinished - 2, 9), MAX_PAUSE_S)
  if unfinished < 2 or abs(age_s) >= pause_s:  # A clock may have been reset by the same power cut.
    return None
  return f"their trial hung or was cut short {unfinished} times in a row, and is due again in {(pause_s - age_s) / 60:.0f} min"


@contextlib.contextmanager
def recording(record: Path) -> Iterator[None]:
  """Run a trial. The record stays only if Python never gets control again, so Ctrl-C and a polite stop count for nothing."""
  with exiting_on_stop(), contextlib.ExitStack() as undo:
    with contextlib.suppress(OSError):  # On a full disk the trial runs unrecorded.
      undo.callback(record.unlink, missing_ok=True)
      file = undo.enter_context(record.open("ab", buffering=0))
      file.write(BEGAN)
      os.fsync(file.fileno())  # A card may hang the whole machine.
      if not faulthandler.is_enabled():  # or else the host program wants the report
        faulthandler.enable(file, all_threads=False)
        undo.callback(faulthandler.disable)
    yield
