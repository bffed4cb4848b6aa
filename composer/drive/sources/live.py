"""Reads a live drive: JSON Lines on stdin, or gpsd."""

import contextlib
import logging
import math
import socket
import time
import urllib.parse
from collections.abc import Iterator
from typing import TextIO

from ace_tiny.errors import BadInput
from ace_tiny.system.streams import stdin_descriptor
from composer.drive.schema import Reading
from composer.drive.sources.jsonl import JsonlDecoder
from composer.drive.sources.text import lines_of

GPSD_HOST, GPSD_PORT = "127.0.0.1", 2947
WATCH = b'?WATCH={"enable":true,"json":true};\n'
GPSD_SILENCE_S, RETRY_S = 30.0, 2.0
MAX_WARNINGS = 10

log = logging.getLogger(__name__)


def open_live(source: str) -> Iterator[Reading]:
  """Opens the source that --drive names, and refuses a bad one at once. The iterator blocks until each reading comes."""
  if source == "-":
    return _decode_lines(open(stdin_descriptor(), encoding="utf-8-sig", errors="replace", closefd=False))
  with contextlib.suppress(ValueError):
    url = urllib.parse.urlsplit("gpsd://" if source.lower() == "gpsd" else source)
    if url.scheme == "gpsd" and not url.path.strip("/"):
      address = url.hostname or GPSD_HOST, url.port or GPSD_PORT
      try:
        return _read_gpsd(address, socket.create_connection(address, GPSD_SILENCE_S))
      except OSError as error:
        raise BadInput(f"No gpsd answers at {address[0]}:{address[1]}: {error.strerror or error}. Start it.") from error
  raise BadInput(f"--drive {source} is not a live source. Use -, gpsd or gpsd://HOST:PORT; for a recording, use `replay`.")


def _read_gpsd(address: tuple[str, int], link: socket.socket | None) -> Iterator[Reading]:
  """Yields readings for ever, and reconnects: gpsd may be restarted in mid-drive."""
  while True:
    with contextlib.suppress(OSError), link or socket.create_connection(address, GPSD_SILENCE_S) as connected:
      connected.sendall(WATCH)
      yield from _decode_lines(connected.makefile(encoding="utf-8", errors="replace"))
    link = None
    time.sleep(RETRY_S)


def _decode_lines(file: TextIO) -> Iterator[Reading]:
  decode, skipped = JsonlDecoder(), 0
  with file:
    for line in lines_of(file):
      try:
        if reading := decode(line):
          reading.t = 0.0 if math.isnan(reading.t) else reading.t  # It has no time of its own.
          yield reading
      except BadInput as error:
        if (skipped := skipped + 1) <= MAX_WARNINGS:
          log.warning("Skipped a line that is not a reading: %s.", error)
