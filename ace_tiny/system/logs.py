"""Sets up logging to stderr, and collects the warnings that belong to a request."""

import contextlib
import logging
import logging.handlers
import sys
from collections.abc import Iterator

from ace_tiny.errors import Wording, as_flag, log_message
from ace_tiny.system.streams import set_up_console

PACKAGES = ("ace_tiny", "composer", "evidence")
PREFIX = "ace-tiny: "


class FlagFormatter(logging.Formatter):
  """Formats log records for the person who ran the command, so the settings that they name are spelt as flags."""

  def formatMessage(self, record: logging.LogRecord) -> str:
    record.message = log_message(record, as_flag)
    return super().formatMessage(record)


def log_to_stderr(prefix: str = PREFIX) -> None:
  """Show this project's messages from INFO up, and other libraries' from WARNING up."""
  set_up_console()
  handler = logging.StreamHandler()
  handler.setFormatter(FlagFormatter(f"{prefix}%(message)s"))
  logging.basicConfig(handlers=[handler])
  for package in PACKAGES:
    logging.getLogger(package).setLevel(logging.INFO)


class WarningCollector(logging.handlers.BufferingHandler):
  """Holds logged warnings until another part of the program, or another thread, takes them."""

  def take(self, wording: Wording) -> tuple[str, ...]:
    """The warnings since the last call."""
    records = [self.buffer.pop(0) for _ in range(len(self.buffer))]
    return tuple(log_message(record, wording) for record in records if record.levelno >= logging.WARNING)


@contextlib.contextmanager
def collect_warnings(*names: str, also_log: bool) -> Iterator[WarningCollector]:
  """Collect what the named loggers and their children warn of, to send it to the author of a request."""
  collector = WarningCollector(sys.maxsize)
  with contextlib.ExitStack() as restore:
    for logger in map(logging.getLogger, names):
      restore.callback(logger.removeHandler, collector)
      restore.callback(setattr, logger, "propagate", logger.propagate)
      logger.addHandler(collector)
      logger.propagate = also_log
    yield collector
