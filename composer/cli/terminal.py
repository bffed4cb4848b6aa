"""Runs a session in a terminal: a message on stderr for each event that matters, a status line under them, and Ctrl-C."""

import logging
import os
import sys
import time
from dataclasses import dataclass, field
from typing import Self

from ace_tiny.system.signals import on_stop
from composer import events
from composer.daemon.session import Session
from composer.protocol.control import Status
from composer.protocol.worker import Section
from composer.status import printable, status_line

ERASE_LINE = "\r\x1b[K"
REDRAW_EVERY_S = 0.25

log = logging.getLogger(__name__)


def run_session(session: Session) -> Status:
  """Run to the end under a status line. A signal ends the music with a fade."""
  on_stop(session.interrupt)
  with StatusLine() as line:
    return session.run(line.show)


def _speed_advice(status: Status) -> str | None:
  """What helps when a model does not keep up."""
  if status.rtf is None or status.rtf <= 1 or status.modelled_rtf or status.banked_sections:
    return None
  cure = "Compose ahead with `ace-tiny prepare`, and play with --bank."
  return f"This machine takes {status.rtf:.1f} s for each second of music. {cure}"


def narrate(event: events.Event, section: Section | None) -> None:
  """A listener that logs the events that a user should know of."""
  match event:
    case events.Began():
      log.info("Warming up, with seed %d.", event.seed)
    case events.WorkerStarted(graphs=False):
      log.info("The worker runs without graphs.")
    case events.WorkerReady():
      log.info("The worker is ready, %.0f s from the start.", event.after_s)
    case events.BankOpened():
      log.info("Playing from the bank while the worker warms up.")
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


@dataclass(eq=False)
class StatusLine:
  """Shows the status under the log. It is redrawn in place on a terminal, and elsewhere printed once for each section."""

  _live: bool = field(default_factory=lambda: sys.stderr.isatty())
  _drawn_s: float = 0.0
  _sections: int = 0
  _advised: bool = False

  def __enter__(self) -> Self:
    for handler in logging.getLogger().handlers:
      handler.addFilter(self._erase)
    return self

  def __exit__(self, *raised: object) -> None:
    self._erase()
    for handler in logging.getLogger().handlers:
      handler.removeFilter(self._erase)

  def show(self, status: Status) -> None:
    if not self._advised and (words := _speed_advice(status)):
      self._advised = True
      log.warning("%s", words)
    if self._live and time.monotonic() - self._drawn_s >= REDRAW_EVERY_S:
      self._drawn_s = time.monotonic()
      self._write(status_line(status))
    elif not self._live and status.sections != self._sections:
      self._sections = status.sections
      log.info("%s", status_line(status))

  def _erase(self, record: logging.LogRecord | None = None) -> bool:
    """As a log filter, it clears the line before each message, and lets the message through."""
    if self._live:
      self._write("")
    return True

  def _write(self, line: str) -> None:
    try:
      columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
      print(ERASE_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)
    except OSError:  # The terminal was closed, and the music still has to end well.
      self._live = False
