"""Reads JSON Lines: ace-tiny's own readings, and gpsd's reports."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ace_tiny.errors import BadInput
from composer.drive.columns import cells
from composer.drive.schema import Reading
from composer.drive.sources.text import MAX_LINE_CHARACTERS, lines_of, open_text

FORMAT, VERSION = "ace-tiny drive", 1  # A line may say so; without one, the version is 1.
DISORDER_S = 5.0
GPSD_FIELDS = {"speed": "speed_mps", "track": "heading_deg", "lat": "latitude", "lon": "longitude"}
FIELDS = frozenset(Reading.__struct_fields__)
JSON = json.JSONDecoder(parse_constant=lambda _: None)  # Python writes NaN for what it did not measure.

log = logging.getLogger(__name__)


class JsonlDecoder:
  """Decodes lines into readings. It remembers which unknown fields it has warned of, and which receiver it follows."""

  def __init__(self) -> None:
    self._unknown: set[str] = set()
    self._receiver: Any = None

  def __call__(self, line: str) -> Reading | None:
    """Returns None for a line that holds no reading. The reading's `t` is NaN if the line has none."""
    if len(line) > MAX_LINE_CHARACTERS:
      raise BadInput(f"it is over {MAX_LINE_CHARACTERS} characters long")
    try:
      if not (text := line.strip()):
        return None
      fields = msgspec.convert(JSON.decode(text), dict[str, Any])
      if fields.get("format") == FORMAT:
        if (version := fields.get("version", VERSION)) != VERSION:
          raise BadInput(f"it begins a drive of version {version!r:.20}, which needs a later ace-tiny")
        return None
      fields = _drop_blanks(self._from_gpsd(fields) if "class" in fields else self._known_fields(fields))
      if not fields:
        return None
      reading = msgspec.convert(fields, Reading, strict=False)
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
      raise BadInput(str(error)[:200]) from error
    reading.t = reading.t if "t" in fields else math.nan
    return reading

  def _known_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
    if fields.keys() <= FIELDS:
      return fields
    fields = {name.lower(): value for name, value in fields.items()}
    for name in fields.keys() - FIELDS - self._unknown:
      if len(self._unknown) < 10:
        self._unknown.add(name)
        log.warning("Ignoring the field %r, which is not one of those in docs/reference/drive-logs.md.", name[:40])
    return {name: value for name, value in fields.items() if name in FIELDS}

  def _from_gpsd(self, report: dict[str, Any]) -> dict[str, Any]:
    """Only a TPV with a fix can be trusted, even for the time. Two receivers would zigzag, so the first to have one is kept."""
    if report["class"] != "TPV" or report.get("mode") not in (2, 3):
      if report["class"] == "DEVICE" or report.get("device") == self._receiver:
        self._receiver = None
      return {}
    self._receiver = self._receiver or report.get("device")
    if self._receiver != report.get("device"):
      return {}
    fields = {ours: report[theirs] for theirs, ours in GPSD_FIELDS.items() if theirs in report}
    return fields | ({"t": cells.parse_timestamp(report["time"], "dmy")} if isinstance(report.get("time"), str) else {})


def _drop_blanks(fields: dict[str, Any]) -> dict[str, Any]:
  """Drops the blank fields, and puts text in lower case."""
  tidied = ((name, value.strip().lower() if isinstance(value, str) else value) for name, value in fields.items())
  return {name: value for name, value in tidied if value not in (None, "")}


def read_jsonl(path: Path) -> Iterator[Reading]:
  """Yields a file's readings, timed from the first. A last line that is cut off is skipped."""
  decode = JsonlDecoder()
  first_t, last_t, untimed = None, 0.0, 0
  with open_text(path) as file:
    for number, line in enumerate(lines_of(file), 1):
      try:
        reading = decode(line)
      except BadInput as error:
        if first_t is None or line.endswith("\n") or file.read(1):
          raise BadInput(
            f"Line {number} is not a reading: {error}. Write one object a line, as docs/reference/drive-logs.md shows."
          ) from error
        log.warning("%s is cut off in line %d. Read the lines before that.", path, number)
        break

      if reading and math.isnan(reading.t):
        if (untimed := untimed + 1) == 1:
          log.warning("Skipping line %d, and any other that has no `t`.", number)
      elif reading:
        first_t = reading.t if first_t is None else first_t
        if (t := round(reading.t - first_t, 6)) < last_t - DISORDER_S:
          raise BadInput(f"The time falls back by {last_t - t:g} s in line {number}. Sort the lines, or split the file there.")
        reading.t = last_t = max(t, last_t)
        yield reading
