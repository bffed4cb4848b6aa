"""A recorded drive, in whichever format."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from ace_tiny.errors import BadInput
from composer.drive.feeds import RecordedDrive, watch
from composer.drive.reading import Reading
from composer.drive.sources import nmea, rlog
from composer.drive.sources.columns import parse_choice
from composer.drive.sources.csv_table import has_header, read_table
from composer.drive.sources.gpx import read_gpx
from composer.drive.sources.jsonl import read_lines
from composer.drive.sources.text import HEAD_BYTES, open_text
from composer.drive.sources.units import infer_units

MOST_TEXT_BYTES = 4 << 30
GZIP, ZIP = b"\x1f\x8b", b"PK\x03\x04"


class DriveLog:
  """Making one reads the whole log, so whatever is wrong with it shows at once."""

  def __init__(self, path: Path, columns: Sequence[str] = (), schema: Path | None = None):
    with _explained(path):
      self.readings = _source(path, columns, schema)
      self.recording: RecordedDrive = watch(self.readings())
      if not self.recording.duration_s:
        raise BadInput("It holds fewer than two readings with times. Check the format against docs/drive-logs.md.")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
  try:
    yield
  except OSError as error:
    raise BadInput(f"Cannot read {path}: {error.strerror or error}. Check the name and its permissions.") from error
  except BadInput as error:
    raise BadInput(f"In {path}: {error}") from error


def _source(path: Path, columns: Sequence[str], schema: Path | None) -> Callable[[], Iterable[Reading]]:
  choices = [parse_choice(text) for text in columns]
  kind = "openpilot" if path.is_dir() else _format(path, schema)
  if choices and kind not in ("table", "nmea"):  # A table may hold sentences too.
    raise BadInput("--column is for CSV and TSV files, and this is neither. Leave it out.")
  if kind == "openpilot":
    if not (paths := rlog.segments(path) if path.is_dir() else [path]):
      raise BadInput("The folder holds no rlog or qlog. Name an openpilot route's folder, or one log file.")
    if schema is None:
      raise BadInput("An openpilot log needs its schema. Give --schema, with the cereal folder of the openpilot that wrote it.")
    return partial(rlog.read_rlogs, paths, rlog.load_schema(schema))
  if kind == "lines":
    return partial(read_lines, path)
  if kind == "table" or choices:
    return infer_units(read_table(path, choices)).__iter__
  return infer_units(read_gpx(path) if kind == "gpx" else nmea.read_nmea(path)).__iter__


def _format(path: Path, schema: Path | None) -> Literal["openpilot", "gpx", "lines", "nmea", "table"]:
  if not path.is_file():
    raise BadInput("It is not a plain file. Save the log first, or play it live with `play --drive -`.")
  if path.stat().st_size > MOST_TEXT_BYTES:
    raise BadInput(f"It is over {MOST_TEXT_BYTES >> 30} GB. Split it into trips.")
  with path.open("rb") as file:
    magic = file.read(4)
  with open_text(path) as file:
    head, suffix = file.read(HEAD_BYTES).lstrip(), path.suffix.lower()
  if not head:
    raise BadInput("It is empty. Export the log again.")
  if magic.startswith((GZIP, ZIP)):
    raise BadInput("It is a workbook or an archive. Unpack it, or save it as CSV.")
  if rlog.NAME.search(path.name) or magic.startswith((rlog.BZ2, rlog.ZSTD)) or (schema and "\0" in head):
    return "openpilot"
  if head.startswith("<") or suffix == ".gpx":
    return "gpx"
  lines = head.startswith("{") or suffix in (".json", ".jsonl", ".ndjson")
  top, has_sentence = head.splitlines(), nmea.ANY_SENTENCE.match if lines else nmea.ANY_SENTENCE.search
  if (first := next((at for at, line in enumerate(top) if has_sentence(line)), None)) is not None:
    is_in_cell = not nmea.ANY_SENTENCE.match(top[first]) and has_header(top[:first])
    return "table" if is_in_cell else "nmea"  # even after JSON, with which gpspipe -r begins
  if "\0" in head.partition("\n")[0]:
    raise BadInput("It is not text. Save it as CSV; or, for an openpilot log, give --schema.")
  return "lines" if lines else "table"
