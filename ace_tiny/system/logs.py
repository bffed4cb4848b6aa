"""Sets up logging to stderr, and collects the warnings that belong to a request."""

import logging

from ace_tiny.errors import Wording, as_flag, log_message

PACKAGES = ("ace_tiny", "composer", "evidence")


class WordingFormatter(logging.Formatter):
  """Formats log records, and spells the settings that they name as one front end does."""

  def __init__(self, prefix: str, wording: Wording):
    super().__init__(f"{prefix}%(message)s")
    self._wording = wording

  def formatMessage(self, record: logging.LogRecord) -> str:
    record.message = log_message(record, self._wording)
    return super().formatMessage(record)


def log_to_stderr(prefix: str = "ace-tiny: ", wording: Wording = as_flag) -> None:
  """Show this project's messages from INFO up, and other libraries' from WARNING up."""
  handler = logging.StreamHandler()
  handler.setFormatter(WordingFormatter(prefix, wording))
  logging.basicConfig(handlers=[handler])
  for package in PACKAGES:
    logging.getLogger(package).setLevel(logging.INFO)
