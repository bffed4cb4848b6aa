"""Reads a log's text line by line, in any usual encoding, since a log may be larger than memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from ace_tiny.errors import BadInput
from ace_tiny.system.text_files import UNICODE, encoding_of

HEAD_BYTES = 1 << 16
MAX_LINE_CHARACTERS = 1 << 16  # gpsd's longest is 10,240
# A log has too few words to tell one code page from another: among them all, its degree sign is taken for Thai.
ENCODINGS = (*UNICODE, "cp1252")


def open_text(path: Path) -> TextIO:
  """Opens a log as text. A receiver's binary messages, and what a power cut leaves, spoil only their own lines."""
  with path.open("rb") as file:
    encoding = encoding_of(file.read(HEAD_BYTES), ENCODINGS)
  return path.open(encoding=encoding or "utf-8", errors="replace")


def lines_of(file: TextIO) -> Iterator[str]:
  """Iterates over lines. One that is too long comes in parts, of which the first is over the limit."""
  return iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), "")


def short_lines(file: TextIO) -> Iterator[str]:
  """Iterates over lines, and refuses one that is too long."""
  for number, line in enumerate(lines_of(file), 1):
    if len(line) > MAX_LINE_CHARACTERS:
      raise BadInput(f"Line {number} is over {MAX_LINE_CHARACTERS} characters long. Name a CSV, GPX, NMEA or JSON Lines file.")
    yield line
