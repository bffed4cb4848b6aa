"""Reads a CSV or TSV file as columns of numbers, whatever its separator, preamble and decimal mark.

A *long* table has one reading a row, as OBD apps write it. It is pivoted into a wide one, with a column for each sensor.
"""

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

from ace_tiny.errors import BadInput
from composer.drive.columns import cells
from composer.drive.columns.headers import (
  CHUNK_ROWS,
  DATE_ORDERS,
  IGNORED,
  Column,
  ColumnData,
  Values,
  recognise,
  with_unit,
  words,
)
from composer.drive.sources.text import open_text, short_lines

SEPARATORS = ",;\t| "
HEADER_WITHIN_LINES = 100
UNIT_ROWS = 3
MOTIONS = ("speed", "latitude", "heading", "yaw_rate")
WORD_PARSERS: dict[str, Callable[..., float]] = {
  **dict.fromkeys(("left_blinker", "right_blinker", "parked", "alert"), cells.parse_switch),
  **dict.fromkeys(("signal", "lane_change", "maneuver"), cells.parse_side),
  **dict.fromkeys(("north_south", "east_west"), cells.parse_hemisphere),
  "gear": cells.parse_gear,
}
DAY_OR_MONTH_FIRST = re.compile(r"(?<![\d:.-])\d\d?([./-])\d\d?\1\d\d")
DATE = re.compile(r"\d{1,4}[ ./-]+(\d\d?|[^\W\d]+)[ ./-]+\d{1,4}|[^\W\d]+\.? \d\d?,? \d{4}")

NAME_HEADER = re.compile(
  r"((obd|pid|parameter|param|signal|sensor|channel|metric|variable|field|measurement|data) )?"
  r"(name|pid|parameter|param|signal|sensor|channel|metric|variable|field|measurement|key|label|command|description|type|item|tag)"
)
VALUE_HEADER = re.compile(r"(\w+ )?(value|val|reading)|result|data|wert|valeur|valor|valore")
UNIT_HEADER = re.compile(r"(\w+ )?units?|uom|einheit|unite|unidad|unita")
SPEED_PID = re.compile(r"(0x)?(01 ?)?0d", re.IGNORECASE)  # SAE J1979 gives it in km/h.
MAX_NAMES = 4096

Row = list[str]


@dataclass(frozen=True)
class Pivot:
  """How to widen a long table. The `_at` fields are indexes of its columns."""

  headers: list[str]  # the table's own, and then one for each name that means something
  grouped: bool  # All the rows of one name come together, so the time starts again with each.
  width: int
  name_at: list[int]
  value_at: int
  unit_at: list[int]
  places: dict[tuple[str, str], int]  # the wide column for each name and unit

  def widen(self, rows: Iterator[Row]) -> Iterator[Row]:
    blanks = [""] * (len(self.headers) - self.width)
    for row in rows:
      wide = row[: self.width] + blanks
      for key in _sensor_keys(row, self.name_at, self.unit_at):
        if place := self.places.get(key):
          wide[place] = row[self.value_at]
      yield wide


@dataclass
class _ColumnParser:
  """Parses one column, a chunk of rows at a time."""

  series: ColumnData
  convert: Callable[[str], float]
  plain: bool = False  # Then `float` reads most cells, and much faster.
  date_index: int | None = None
  parts: list[Values] = field(default_factory=list)

  def read(self, rows: list[Row]) -> None:
    texts = [row[self.series.column.index] for row in rows]
    if self.date_index is not None:
      texts = [f"{row[self.date_index].strip()} {text.strip()}" for row, text in zip(rows, texts, strict=True)]
    values = None
    if self.plain:
      with contextlib.suppress(ValueError):
        values = [float(text or "nan") for text in texts]
    self.parts.append(cells.blank_huge(np.array(values or [self._cell(text) for text in texts])))

  def _cell(self, text: str) -> float:
    try:
      return self.convert(text.strip())
    except (ValueError, OverflowError):
      if cells.normalize(text) not in cells.BLANKS:
        self.series.count_unreadable(text)
      return math.nan


def read_table(path: Path, choices: Sequence[Column]) -> list[ColumnData]:
  """Returns every column that may hold a known quantity. `choices` are those of --column."""
  with _open_table(path, choices) as (_, headers, rows):
    pivot = find_pivot(headers, rows, choices) if is_long(headers) else None

  with _open_table(path, choices) as (separator, headers, rows):
    columns = recognise(pivot.headers if pivot else headers, choices)
    _require_columns(columns, headers, choices)
    rows = pivot.widen(rows) if pivot else rows
    chunk = list(itertools.islice(rows, CHUNK_ROWS))
    for _ in range(UNIT_ROWS):
      if chunk and not any(re.search(r"\d", chunk[0][column.index]) for column in columns if column.quantity == "time"):
        columns, chunk = [with_unit(column, chunk[0][column.index]) for column in columns], chunk[1:]

    parsers = _make_parsers(columns, chunk, separator)
    while chunk:
      for parser in parsers:
        parser.read(chunk)
      chunk = list(itertools.islice(rows, CHUNK_ROWS))
  grouped = bool(pivot and pivot.grouped)
  return [replace(parser.series, values=np.concatenate([[], *parser.parts]), grouped=grouped) for parser in parsers]


def has_header(top: list[str]) -> bool:
  """Whether a line that is no comment names a time and a motion, or a time and readings by name."""
  headers = _find_header([line for line in top[:HEADER_WITHIN_LINES] if not line.startswith("#")], ())[2]
  found = {column.quantity for column in recognise(headers, ())}
  return "time" in found and (is_long(headers) or not found.isdisjoint(MOTIONS))


@contextlib.contextmanager
def _open_table(path: Path, choices: Sequence[Column]) -> Iterator[tuple[str, list[str], Iterator[Row]]]:
  """Opens a table, and yields its separator, its headers and its rows."""
  with open_text(path) as file:
    lines = short_lines(file)
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    try:
      at, separator, headers = _find_header(top, choices)
      yield separator, headers, _data_rows(_split(itertools.chain(top[at + 1 :], lines), separator), headers)
    except csv.Error as error:
      raise BadInput(f"It is not a table: {error}. Look for a quote that is never closed.") from error


def _split(lines: Iterator[str], separator: str) -> Iterator[Row]:
  return (line.split() for line in lines) if separator == " " else csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(top: list[str], choices: Sequence[Column]) -> tuple[int, str, list[str]]:
  """Finds the line and the separator that name the most quantities. Spaces part a title's words too, so they come last."""
  best: tuple[tuple[bool, int], int, str, list[str]] = (False, 0), 0, ",", top[:1]
  for separator, (at, line) in itertools.product(SEPARATORS, enumerate(top)):
    if separator in line.strip() and re.search(r"[^\W\d]", line) and (separator != " " or not re.search("[,;\t|]", line)):
      headers = next(_split(iter([line.lstrip("#%")]), separator))
      found = {column.quantity for column in recognise(headers, choices)}
      count = len(found) + 2 * ("time" in found and is_long(headers))
      if (rank := (separator != " " and count > 1, count)) > best[0]:
        best = rank, at, separator, headers
  return best[1:]


def _require_columns(columns: list[Column], headers: list[str], choices: Sequence[Column]) -> None:
  found = {column.quantity for column in columns}
  shown = ", ".join(header.strip()[:30] for header in headers[:20]) or "nothing"
  for choice in choices:
    if choice.quantity not in found and words(choice.header) != IGNORED:
      raise BadInput(f"--column names {choice.header!r}, but the header has {shown}. Name one of those.")
  if "time" not in found:
    raise BadInput(f"No column holds the time: the header has {shown}. Add a header row, or give --column time=HEADER:UNIT.")


def _data_rows(rows: Iterator[Row], headers: list[str]) -> Iterator[Row]:
  """Drops empty rows, comments, totals and repeats of the header, and pads short rows."""
  width = len(headers)
  for row in rows:
    first = next((cell for cell in row if cell.strip()), "#").lstrip()
    if first[0].isdigit() or not (first.startswith("#") or row == headers or words(first) in ("total", "totals", "sum")):
      yield row if len(row) >= width else row + [""] * (width - len(row))


def _make_parsers(columns: list[Column], rows: list[Row], separator: str) -> list[_ColumnParser]:
  """Chooses a parser for each column from its first rows. An ambiguous date gets one for each order."""
  samples = {
    column: [text for row in rows if cells.normalize(text := row[column.index]) not in cells.BLANKS] for column in columns
  }
  marks = {column: cells.decimal_mark(samples[column]) for column in columns}
  usual_mark = next(filter(None, marks.values()), "," if separator == ";" else ".")
  date = next((c for c in columns if c.quantity == "time" and samples[c] and _is_date(samples[c][0])), None)

  parsers = []
  for column, sample in samples.items():
    dotted = any(re.fullmatch(r"\s*-?\d+\.\d+\s*", text) for text in sample) and not any(marks.values())
    mark = marks[column] or ("." if dotted else usual_mark)
    middle = sample[len(sample) // 2] if sample else ""
    if column.quantity == "time" and cells.is_timestamp(middle):
      day = date if cells.CLOCK.fullmatch(cells.normalize(middle)) else None
      unsure = DAY_OR_MONTH_FIRST.search(samples[day][0] if day else middle) and not column.date_order
      for order in DATE_ORDERS if unsure else [column.date_order or DATE_ORDERS[0]]:
        series = ColumnData(replace(column, date_order=order), stamped=True)
        parsers.append(_ColumnParser(series, partial(cells.parse_timestamp, order=order), date_index=day.index if day else None))
    elif column != date:
      convert = WORD_PARSERS.get(column.quantity, cells.parse_latitude if column.quantity == "latitude" else cells.parse_number)
      series = ColumnData(with_unit(column, cells.unit_suffix(middle)))
      parsers.append(
        _ColumnParser(series, partial(convert, mark=mark), plain=mark == "." and column.quantity not in WORD_PARSERS)
      )
  return parsers


def _is_date(cell: str) -> bool:
  return not cells.is_timestamp(cell) and bool(DATE.fullmatch(cell.strip()))


def is_long(headers: Sequence[str]) -> bool:
  """Whether the table has a column of sensor names and a column of values."""
  return bool(_matching_headers(NAME_HEADER, headers) and _matching_headers(VALUE_HEADER, headers))


def find_pivot(headers: Sequence[str], rows: Iterator[Row], choices: Sequence[Column]) -> Pivot | None:
  """Returns the pivot, or None if no name is a known quantity. It reads all rows, since a sensor may first answer late."""
  name_at, unit_at = _matching_headers(NAME_HEADER, headers), _matching_headers(UNIT_HEADER, headers)[:1]
  value_at = min(_matching_headers(VALUE_HEADER, headers), key=lambda at: "raw" in words(headers[at]))

  runs, last = 0, None
  seen: dict[tuple[str, str], None] = {}
  for row in rows:
    if (keys := _sensor_keys(row, name_at, unit_at)) != last:
      runs, last = runs + 1, keys
      seen |= dict.fromkeys(keys)
      if len(seen) > MAX_NAMES:
        raise BadInput(f"It names over {MAX_NAMES} kinds of reading. Export only the speed and the position.")

  titles = list({words(title := _sensor_header(*key)): title for key in seen}.values())
  wanted = [titles[column.index] for column in recognise(titles, choices) if column.quantity != "time"]
  at_title = {words(title): len(headers) + at for at, title in enumerate(wanted)}
  places = {key: place for key in seen if (place := at_title.get(words(_sensor_header(*key))))}
  own = ["" if at in name_at else header for at, header in enumerate(headers)]
  return Pivot(own + wanted, 1 < runs <= len(seen), len(own), name_at, value_at, unit_at, places) if wanted else None


def _matching_headers(pattern: re.Pattern[str], headers: Sequence[str]) -> list[int]:
  return [at for at, header in enumerate(headers) if pattern.fullmatch(words(header))]


def _sensor_keys(row: Row, name_at: list[int], unit_at: list[int]) -> list[tuple[str, str]]:
  """Each name with its unit. A row may have a code beside a name."""
  unit = row[unit_at[0]].strip() if unit_at else ""
  return [(row[at].strip(), unit) for at in name_at]


def _sensor_header(name: str, unit: str) -> str:
  if SPEED_PID.fullmatch(name):
    name, unit = "vehicle speed", unit or "km/h"
  return f"{name} ({unit})" if unit else name
