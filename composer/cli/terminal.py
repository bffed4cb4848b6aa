"""What `play` shows on stderr: a message for each thing that matters, and a live status line under them."""

import logging
import os
import sys
import time
from typing import Self

from composer import events
from composer.protocol.control import Status
from composer.protocol.worker import Section

ERASE_LINE = "\r\x1b[K"
REDRAW_EVERY_S = 0.25

log = logging.getLogger(__name__)


def status_line(status: Status) -> str:
  minutes, seconds = divmod(int(status.seconds), 60)
  parts = [f"{status.phase} {minutes}:{seconds:02}", f"section {status.section} {status.role or ''}".rstrip()]
  parts.append(f"buffer {status.buffer_s:.1f} s")
  if status.rtf is not None:
    parts += [f"RTF {status.rtf:.2f}", f"slope {status.buffer_slope:+.2f}{' (modelled)' if status.modelled_rtf else ''}"]
  counts = {"loops": status.fallback_loops, "underruns": status.underruns, "restarts": status.worker_restarts}
  return printable(" | ".join(parts + [f"{name} {count}" for name, count in counts.items() if count]))


def shortcomings(status: Status) -> dict[str, str]:
  """The cause and the cure for each name in `failed`."""
  of_all = f"of the {status.seconds:.0f} s"
  words = {
    "error": str(status.error),
    "underruns": "The sound had gaps (underruns). Check the speaker's link, and that the machine was not paused or overloaded.",
    "archive": f"The archive stopped before the music did. {status.archive_error}",
    "loops": f"Loops filled {status.loop_s:.0f} {of_all}, as composing fell behind. Try --precision int8, or a faster device.",
    "warm_up": f"{status.warm_up_s:.0f} {of_all} were warm-up sound. Play for longer, or keep a worker running.",
  }
  return {name: words[name] for name in status.failed}


def advice(status: Status) -> str | None:
  """What would make a composer keep up that does not."""
  made_by = status.provenance
  on_cpu = made_by.get("backend") == "ace" and made_by.get("device", "").startswith("CPU")
  if status.rtf is None or status.rtf <= 1 or not on_cpu or made_by.get("precision") == "int8":
    return None
  return f"This CPU takes {status.rtf:.1f} s for each second of music. With VNNI or sdot, --precision int8 is faster."


def printable(text: str) -> str:
  """Captions and names come from anywhere, and must not drive the terminal."""
  return "".join(character if character.isprintable() else " " for character in text)


def narrate(event: events.Event, section: Section | None) -> None:
  match event:
    case events.Began():
      log.info("Warming up, with seed %d.", event.seed)
    case events.WorkerStarted(graphs=False):
      log.info("The worker runs without graphs.")
    case events.WorkerReady():
      log.info("The worker is ready, %.0f s from the start.", event.after_s)
    case events.WorkerLost(reason):
      log.warning("The worker %s. Trying again.", printable(reason))
    case events.Warned(text):
      log.warning("%s", printable(text))
    case events.Rejected(_, reason):
      log.warning("Rejected a section: %s.", reason)
    case events.Playing(dry_in_s) if dry_in_s is not None:
      log.warning(
        "Composing is slower than playing, so after about %.0f s, loops of the last bars will fill the waits.", dry_in_s
      )
    case events.Predicted(dry_at_s, first=True):
      log.warning("Composing has fallen behind, so from about %.0f s into the music, loops may fill the waits.", dry_at_s)


class LiveLine:
  """Redrawn in place on a terminal. Elsewhere it is printed once for each section."""

  def __init__(self) -> None:
    self._live, self._drawn_s, self._sections = sys.stderr.isatty(), 0.0, 0
    self._advised = False

  def __enter__(self) -> Self:
    for handler in logging.getLogger().handlers:
      handler.addFilter(self._erase)
    return self

  def __exit__(self, *raised: object) -> None:
    self._erase()
    for handler in logging.getLogger().handlers:
      handler.removeFilter(self._erase)

  def show(self, status: Status) -> None:
    if not self._advised and (words := advice(status)):
      self._advised = True
      log.warning("%s", words)
    if self._live and time.monotonic() - self._drawn_s >= REDRAW_EVERY_S:
      self._drawn_s = time.monotonic()
      self._write(status_line(status))
    elif not self._live and status.sections != self._sections:
      self._sections = status.sections
      log.info("%s", status_line(status))

  def _erase(self, record: logging.LogRecord | None = None) -> bool:
    if self._live:
      self._write("")
    return True

  def _write(self, line: str) -> None:
    try:
      columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
      print(ERASE_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)
    except OSError:  # The terminal was closed, and the music still has to end well.
      self._live = False
