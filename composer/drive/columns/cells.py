"""Parses a table's cells, however a logger or a spreadsheet spells them: numbers, switches, sides and timestamps.

A blank is NaN. `mark` is the column's decimal mark, which every parser of values takes so that they are interchangeable. Only
the differences between timestamps matter, so a time zone's name is ignored.
"""

import contextlib
import datetime
import functools
import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from composer.drive.columns.headers import Values, words

BLANKS = ("", "-", "--", "na", "n/a", "nan", "null", "none", "nil", "?", "∞", "-∞")
NUMBER = re.compile(r"(\(?)([-+]?)(\d[\d.,' ]*|[.,]\d+)((?:e[-+]?\d+)?)(-?)\)? *([^\d\s.,:-][^\d]*|)")
GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
ON, OFF = ("true", "t", "on", "yes", "y", "active"), ("false", "f", "off", "no", "n", "none", "inactive", "straight")
BOTH_SIDES = 3.0  # 1 is left, -1 is right and 0 is neither
CODED = 10.0  # added to a bare number in a column of sides, whose meaning is up to the logger
MAX_VALUE = 1e20  # beyond a date in nanoseconds

DAY_S = 86_400
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK = re.compile(
  r"(?<![\d:+])(\d+):(\d\d)(?::(\d\d))?(?:[.,:](\d+))? *(?:([ap])\.?m\b\.?)? *(?:z|gmt|utc)? *(?:([-+]\d\d):?(\d\d)?)?"
)


def normalize(cell: str) -> str:
  return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip().casefold()


def decimal_mark(cells: Iterable[str]) -> str | None:
  """The decimal mark that these cells show beyond doubt. 1,234 shows none."""
  for cell in cells:
    if (match := NUMBER.fullmatch(normalize(cell))) and (marks := re.findall("[.,]", match[3])):
      if len(set(marks)) > 1 or not GROUPED[marks[-1]].fullmatch(match[3].strip()):
        return str(marks[-1])
      if len(marks) > 1:
        return "," if marks[0] == "." else "."
  return None


def parse_number(cell: str, mark: str) -> float:
  """Parses a number, or raises ValueError if the cell is not blank either. Letters after it are a unit, or a hemisphere."""
  if (text := normalize(cell)) in BLANKS:
    return math.nan
  if not (match := NUMBER.fullmatch(text)):
    raise ValueError(cell)

  bracket, sign, digits, exponent, trailing_minus, suffix = match.groups()
  whole, _, fraction = re.sub("[' ]", "", digits).partition(mark)
  grouping = "," if mark == "." else "."
  if GROUPED[grouping].fullmatch(whole):
    whole = whole.replace(grouping, "")
  value = float(f"{whole}.{fraction}{exponent}" if fraction else whole + exponent)
  return -value if bracket or sign == "-" or trailing_minus or suffix in ("w", "°w", "°s") else value


def blank_huge(values: Values) -> Values:
  """Some loggers write the largest float for a blank, which would overflow every sum."""
  return np.where(np.abs(values) < MAX_VALUE, values, np.nan)


def parse_latitude(cell: str, mark: str) -> float:
  return -abs(parse_number(cell, mark)) if normalize(cell).endswith("s") else parse_number(cell, mark)


def parse_hemisphere(cell: str, mark: str) -> float:
  """1 for north or east, and -1 for south or west."""
  return {"n": 1.0, "e": 1.0, "s": -1.0, "w": -1.0}.get(normalize(cell)[:1], math.nan)


def unit_suffix(cell: str) -> str:
  """The letters after a number, which may be its unit."""
  return match[6] if (match := NUMBER.fullmatch(normalize(cell))) else ""


@functools.lru_cache(256)
def parse_switch(cell: str, mark: str) -> float:
  return 1.0 if (text := words(cell)) in ON else 0.0 if text in OFF else parse_number(cell, mark)


@functools.lru_cache(256)
def parse_side(cell: str, mark: str) -> float:
  """1 for left, -1 for right, 0 for neither, or BOTH_SIDES. A bare number other than 0 has CODED added."""
  text = set(words(cell).split())
  if text & {"both", "hazard", "hazards"}:
    return BOTH_SIDES
  if text & {"left", "l", "right", "r"}:
    return 1.0 if text & {"left", "l"} else -1.0
  return 0.0 if not text or text & set(OFF) else (code := parse_number(cell, mark)) and code + CODED


@functools.lru_cache(256)
def parse_gear(cell: str, mark: str) -> float:
  return float(words(cell) in ("p", "park", "parked")) if cell.strip() else math.nan


def is_timestamp(cell: str) -> bool:
  return bool(re.search(r"\d:\d\d|\d{8}T\d{6}", cell))


def parse_timestamp(cell: str, order: str) -> float:
  """Returns seconds since 1970 if the cell has a date, and else since midnight. Raises ValueError.

  `order`, dmy or mdy, says how to read a date such as 01/02/2024.
  """
  with contextlib.suppress(ValueError):
    if len(cell) > 12:  # A bare date is no time.
      moment = datetime.datetime.fromisoformat(cell)
      return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
  text = normalize(cell)
  if not (match := CLOCK.search(text)):
    raise ValueError(cell)

  first, second, third, fraction, am_pm, zone_h, zone_min = match.groups()
  date = (text[: match.start()].removesuffix("t") + " " + text[match.end() :]).strip()
  hours, minutes, whole_s = (0, first, second) if third is None and not (date or am_pm) else (first, second, third or 0)
  hours = int(hours) % 12 + 12 * (am_pm == "p") if am_pm else int(hours)
  zone_s = 3600 * int(zone_h) + 60 * int(f"{zone_h[0]}{zone_min or 0}") if zone_h else 0
  return _parse_date(date, order) + 3600 * hours + 60 * int(minutes) + float(f"{whole_s}.{fraction or 0}") - zone_s


@functools.lru_cache(64)
def _parse_date(text: str, order: str) -> float:
  """Returns seconds since 1970, or 0 if there is no date. Raises ValueError."""
  text = re.sub(r"^\s*(\d{4})(\d\d)(\d\d)\s*$", r"\1 \2 \3", normalize(text))
  if not (parts := re.findall(r"\d+", text)):
    return 0.0

  if named := [index for index, name in enumerate(MONTHS, 1) if name in text]:
    month, (year, day) = named[0], map(int, parts if len(parts[0]) == 4 else parts[::-1])
  elif len(parts[0]) == 4:
    year, month, day = map(int, parts)
  else:
    day, month, year = map(int, parts)
    day, month = (month, day) if order == "mdy" else (day, month)

  try:
    return float(DAY_S * (datetime.date(year + 2000 * (year < 100), month, day) - datetime.date(1970, 1, 1)).days)
  except OverflowError as error:
    raise ValueError(text) from error
