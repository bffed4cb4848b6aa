"""A CSV or TSV file as columns of numbers."""

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ace_tiny.errors import BadInput
from composer.drive.sources import cells
from composer.drive.sources import cells as stamps
from composer.drive.sources.columns import DATE_ORDERS, IGNORED, Column, recognise, with_unit, words
from composer.drive.sources.long_table import find_pivot, is_long
from composer.drive.sources.text import open_text, short_lines

SEPARATORS = ",;\t| "
HEADER_WITHIN_LINES = 100
CHUNK_ROWS = 4096
UNIT_ROWS = 3
MOTIONS = ("speed", "latitude", "heading", "yaw_rate")
MOST_VALUE = 1e20  # beyond a date in nanoseconds
WORDED: dict[str, Callable[..., float]] = {
  **dict.fromkeys(("left_blinker", "right_blinker", "parked", "alert"), cells.switch),
  **dict.fromkeys(("signal", "lane_change", "maneuver"), cells.side),
  **dict.fromkeys(("north_south", "east_west"), cells.hemisphere),
  "gear": cells.in_park,
}
DAY_OR_MONTH_FIRST = re.compile(r"(?<![\d:.-])\d\d?([./-])\d\d?\1\d\d")
DATE = re.compile(r"\d{1,4}[ ./-]+(\d\d?|[^\W\d]+)[ ./-]+\d{1,4}|[^\W\d]+\.? \d\d?,? \d{4}")

Values = NDArray[np.float64]


@dataclass
class ColumnData:
  column: Column
  values: Values  # NaN for a blank
  stamped: bool = False  # It held times as text, which are now seconds.
  grouped: bool = False  # Its rows come sensor by sensor, and not in order of time.
  unreadable: int = 0
  example: str = ""  # of an unreadable cell


@dataclass
class _Reader:
  series: ColumnData
  convert: Callable[[str], float]
  plain: bool = False  # Then `float` reads most cells, and much faster.
  date_index: int | None = None
  parts: list[Values] = field(default_factory=list)

  def read(self, rows: list[list[str]]) -> None:
    texts = [row[self.series.column.index] for row in rows]
    if self.date_index is not None:
      texts = [f"{row[self.date_index].strip()} {text.strip()}" for row, text in zip(rows, texts, strict=True)]
    values = None
    if self.plain:
      with contextlib.suppress(ValueError):
        values = [float(text or "nan") for text in texts]
    part = np.array(values or [self._cell(text) for text in texts])
    self.parts.append(measured(part))

  def _cell(self, text: str) -> float:
    try:
      return self.convert(text.strip())
    except (ValueError, OverflowError):
      if cells.tidy(text) not in cells.BLANKS:
        self.series.unreadable, self.series.example = self.series.unreadable + 1, self.series.example or text[:40]
      return math.nan


def measured(values: Values) -> Values:
  """Some loggers write the largest float for a blank, which would overflow every sum."""
  return np.where(np.abs(values) < MOST_VALUE, values, np.nan)


def read_table(path: Path, choices: Sequence[Column]) -> list[ColumnData]:
  with _opened(path, choices) as (_, headers, rows):
    pivot = find_pivot(headers, rows, choices) if is_long(headers) else None
  with _opened(path, choices) as (separator, headers, rows):
    columns = recognise(pivot.headers if pivot else headers, choices)
    _require(columns, headers, choices)
    rows = pivot.widen(rows) if pivot else rows
    chunk = list(itertools.islice(rows, CHUNK_ROWS))
    for _ in range(UNIT_ROWS):
      if chunk and not any(re.search(r"\d", chunk[0][column.index]) for column in columns if column.quantity == "time"):
        columns, chunk = [with_unit(column, chunk[0][column.index]) for column in columns], chunk[1:]
    readers = _readers(columns, chunk, separator)
    while chunk:
      for reader in readers:
        reader.read(chunk)
      chunk = list(itertools.islice(rows, CHUNK_ROWS))
  grouped = bool(pivot and pivot.grouped)
  return [replace(reader.series, values=np.concatenate([[], *reader.parts]), grouped=grouped) for reader in readers]


def has_header(top: list[str]) -> bool:
  """Whether a line that is no comment names a time and a motion, or a time and readings by name."""
  headers = _find_header([line for line in top[:HEADER_WITHIN_LINES] if not line.startswith("#")], ())[2]
  found = {column.quantity for column in recognise(headers, ())}
  return "time" in found and (is_long(headers) or not found.isdisjoint(MOTIONS))


@contextlib.contextmanager
def _opened(path: Path, choices: Sequence[Column]) -> Iterator[tuple[str, list[str], Iterator[list[str]]]]:
  """The separator, the headers and the rows."""
  with open_text(path) as file:
    lines = short_lines(file)
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    try:
      at, separator, headers = _find_header(top, choices)
      yield separator, headers, _body(_split(itertools.chain(top[at + 1 :], lines), separator), headers)
    except csv.Error as error:
      raise BadInput(f"It is not a table: {error}. Look for a quote that is never closed.") from error


def _split(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
  return (line.split() for line in lines) if separator == " " else csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(top: list[str], choices: Sequence[Column]) -> tuple[int, str, list[str]]:
  """The line and the separator that name the most quantities. Spaces part the words of a title too, so they come last."""
  best: tuple[tuple[bool, int], int, str, list[str]] = (False, 0), 0, ",", top[:1]
  for separator, (at, line) in itertools.product(SEPARATORS, enumerate(top)):
    if separator in line.strip() and re.search(r"[^\W\d]", line) and (separator != " " or not re.search("[,;\t|]", line)):
      headers = next(_split(iter([line.lstrip("#%")]), separator))
      found = {column.quantity for column in recognise(headers, choices)}
      count = len(found) + 2 * ("time" in found and is_long(headers))
      if (rank := (separator != " " and count > 1, count)) > best[0]:
        best = rank, at, separator, headers
  return best[1:]


def _require(columns: list[Column], headers: list[str], choices: Sequence[Column]) -> None:
  found = {column.quantity for column in columns}
  shown = ", ".join(header.strip()[:30] for header in headers[:20]) or "nothing"
  for choice in choices:
    if choice.quantity not in found and words(choice.header) != IGNORED:
      raise BadInput(f"--column names {choice.header!r}, but the header has {shown}. Name one of those.")
  if "time" not in found:
    raise BadInput(f"No column holds the time: the header has {shown}. Add a header row, or give --column time=HEADER:UNIT.")


def _body(rows: Iterator[list[str]], headers: list[str]) -> Iterator[list[str]]:
  """Without empty rows, comments, totals, or the header again. A short row is padded."""
  width = len(headers)
  for row in rows:
    first = next((cell for cell in row if cell.strip()), "#").lstrip()
    if first[0].isdigit() or not (first.startswith("#") or row == headers or words(first) in ("total", "totals", "sum")):
      yield row if len(row) >= width else row + [""] * (width - len(row))


def _readers(columns: list[Column], rows: list[list[str]], separator: str) -> list[_Reader]:
  samples = {column: [text for row in rows if cells.tidy(text := row[column.index]) not in cells.BLANKS] for column in columns}
  marks = {column: cells.decimal_mark(samples[column]) for column in columns}
  usual_mark = next(filter(None, marks.values()), "," if separator == ";" else ".")
  date = next((c for c in columns if c.quantity == "time" and samples[c] and _is_date(samples[c][0])), None)
  readers = []
  for column, sample in samples.items():
    dotted = any(re.fullmatch(r"\s*-?\d+\.\d+\s*", text) for text in sample) and not any(marks.values())
    mark, middle = marks[column] or ("." if dotted else usual_mark), sample[len(sample) // 2] if sample else ""
    if column.quantity == "time" and stamps.is_stamp(middle):
      day = date if stamps.CLOCK.fullmatch(cells.tidy(middle)) else None
      unsure = DAY_OR_MONTH_FIRST.search(samples[day][0] if day else middle) and not column.date_order
      for order in DATE_ORDERS if unsure else [column.date_order or DATE_ORDERS[0]]:
        series = ColumnData(replace(column, date_order=order), np.zeros(0), stamped=True)
        readers.append(_Reader(series, partial(stamps.seconds, order=order), date_index=day.index if day else None))
    elif column != date:
      convert = WORDED.get(column.quantity, cells.latitude if column.quantity == "latitude" else cells.number)
      series = ColumnData(with_unit(column, cells.suffix(middle)), np.zeros(0))
      readers.append(_Reader(series, partial(convert, mark=mark), plain=mark == "." and column.quantity not in WORDED))
  return readers


def _is_date(cell: str) -> bool:
  return not stamps.is_stamp(cell) and bool(DATE.fullmatch(cell.strip()))
