"""Opens a recorded drive: detects the log's format from its name and content, and picks the reader for it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from ace_tiny.errors import BadInput
from composer.drive.columns.headers import parse_column_option
from composer.drive.columns.inference import infer_readings
from composer.drive.event_feeds import detect_events
from composer.drive.schema import Reading
from composer.drive.sources import nmea, openpilot
from composer.drive.sources.csv_table import has_header, read_table
from composer.drive.sources.gpx import read_gpx
from composer.drive.sources.jsonl import read_jsonl
from composer.drive.sources.text import HEAD_BYTES, open_text

MAX_TEXT_BYTES = 4 << 30
GZIP, ZIP = b"\x1f\x8b", b"PK\x03\x04"


class DriveLog:
  """A log file or an openpilot route's folder. Making one reads the whole log, so whatever is wrong with it shows at once.

  `readings()` goes through the log again, and `recording` holds its events.
  """

  def __init__(self, path: Path, columns: Sequence[str] = (), schema: Path | None = None):
    try:
      self.readings = _reader_for(path, columns, schema)
      self.recording = detect_events(self.readings())
      if not self.recording.duration_s:
        raise BadInput("It holds fewer than two readings with times. Check the format against docs/reference/drive-logs.md.")
    except OSError as error:
      raise BadInput(f"Cannot read {path}: {error.strerror or error}. Check the name and its permissions.") from error
    except BadInput as error:
      raise BadInput(f"In {path}: {error}") from error


def _reader_for(path: Path, columns: Sequence[str], schema: Path | None) -> Callable[[], Iterable[Reading]]:
  """Returns a function that reads the log from its start, in the way that its format calls for."""
  choices = [parse_column_option(text) for text in columns]
  kind = "openpilot" if path.is_dir() else _detect_format(path, schema)
  if choices and kind not in ("table", "nmea"):  # A table may hold sentences too.
    raise BadInput("--column is for CSV and TSV files, and this is neither. Leave it out.")

  if kind == "openpilot":
    if not (paths := openpilot.segments(path) if path.is_dir() else [path]):
      raise BadInput("The folder holds no rlog or qlog. Name an openpilot route's folder, or one log file.")
    if schema is None:
      raise BadInput("An openpilot log needs its schema. Give --schema, with the cereal folder of the openpilot that wrote it.")
    return partial(openpilot.read_rlogs, paths, openpilot.load_schema(schema))
  if kind == "jsonl":
    return partial(read_jsonl, path)
  if kind == "table" or choices:
    return infer_readings(read_table(path, choices)).__iter__
  return infer_readings(read_gpx(path) if kind == "gpx" else nmea.read_nmea(path)).__iter__


def _detect_format(path: Path, schema: Path | None) -> Literal["openpilot", "gpx", "jsonl", "nmea", "table"]:
  if not path.is_file():
    raise BadInput("It is not a plain file. Save the log first, or play it live with `play --drive -`.")
  if path.stat().st_size > MAX_TEXT_BYTES:
    raise BadInput(f"It is over {MAX_TEXT_BYTES >> 30} GB. Split it into trips.")

  with path.open("rb") as file:
    magic = file.read(4)
  with open_text(path) as file:
    head = file.read(HEAD_BYTES).lstrip()
    suffix = path.suffix.lower()
  if not head:
    raise BadInput("It is empty. Export the log again.")
  if magic.startswith((GZIP, ZIP)):
    raise BadInput("It is a workbook or an archive. Unpack it, or save it as CSV.")

  if openpilot.NAME.search(path.name) or magic.startswith((openpilot.BZ2, openpilot.ZSTD)) or (schema and "\0" in head):
    return "openpilot"
  if head.startswith("<") or suffix == ".gpx":
    return "gpx"

  is_jsonl = head.startswith("{") or suffix in (".json", ".jsonl", ".ndjson")
  top = head.splitlines()
  has_sentence = nmea.ANY_SENTENCE.match if is_jsonl else nmea.ANY_SENTENCE.search
  if (first := next((at for at, line in enumerate(top) if has_sentence(line)), None)) is not None:
    is_in_cell = not nmea.ANY_SENTENCE.match(top[first]) and has_header(top[:first])
    return "table" if is_in_cell else "nmea"  # even after JSON, with which gpspipe -r begins
  if "\0" in head.partition("\n")[0]:
    raise BadInput("It is not text. Save it as CSV; or, for an openpilot log, give --schema.")
  return "jsonl" if is_jsonl else "table"
