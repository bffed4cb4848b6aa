"""Times written as text, in seconds. Only their differences matter, so a zone's name can be ignored.

Cells as numbers, however a logger or a spreadsheet spells them. A blank is NaN.
"""

import contextlib
import datetime
import functools
import math
import re
import unicodedata
from collections.abc import Iterable

from composer.drive.sources.columns import words

BLANKS = ("", "-", "--", "na", "n/a", "nan", "null", "none", "nil", "?", "∞", "-∞")
NUMBER = re.compile(r"(\(?)([-+]?)(\d[\d.,' ]*|[.,]\d+)((?:e[-+]?\d+)?)(-?)\)? *([^\d\s.,:-][^\d]*|)")
GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
ON, OFF = ("true", "t", "on", "yes", "y", "active"), ("false", "f", "off", "no", "n", "none", "inactive", "straight")
BOTH_SIDES = 3.0  # 1 is left, -1 is right and 0 is neither
CODED = 10.0  # added to a bare number in a column of sides, whose meaning is up to the logger


def tidy(cell: str) -> str:
  return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip().casefold()


def decimal_mark(cells: Iterable[str]) -> str | None:
  """The one that these cells show beyond doubt. 1,234 shows none."""
  for cell in cells:
    if (match := NUMBER.fullmatch(tidy(cell))) and (marks := re.findall("[.,]", match[3])):
      if len(set(marks)) > 1 or not GROUPED[marks[-1]].fullmatch(match[3].strip()):
        return str(marks[-1])
      if len(marks) > 1:
        return "," if marks[0] == "." else "."
  return None


def number(cell: str, mark: str) -> float:
  """Raises ValueError for what is neither a number nor a blank. Letters after it are a unit, or a hemisphere."""
  if (text := tidy(cell)) in BLANKS:
    return math.nan
  if not (match := NUMBER.fullmatch(text)):
    raise ValueError(cell)
  bracket, sign, digits, exponent, trailing_minus, suffix = match.groups()
  whole, _, fraction = re.sub("[' ]", "", digits).partition(mark)
  if GROUPED[grouping := "," if mark == "." else "."].fullmatch(whole):
    whole = whole.replace(grouping, "")
  value = float(f"{whole}.{fraction}{exponent}" if fraction else whole + exponent)
  return -value if bracket or sign == "-" or trailing_minus or suffix in ("w", "°w", "°s") else value


def latitude(cell: str, mark: str) -> float:
  return -abs(number(cell, mark)) if tidy(cell).endswith("s") else number(cell, mark)


def hemisphere(cell: str, mark: str) -> float:
  return {"n": 1.0, "e": 1.0, "s": -1.0, "w": -1.0}.get(tidy(cell)[:1], math.nan)


def suffix(cell: str) -> str:
  return match[6] if (match := NUMBER.fullmatch(tidy(cell))) else ""


@functools.lru_cache(256)
def switch(cell: str, mark: str) -> float:
  return 1.0 if (text := words(cell)) in ON else 0.0 if text in OFF else number(cell, mark)


@functools.lru_cache(256)
def side(cell: str, mark: str) -> float:
  text = set(words(cell).split())
  if text & {"both", "hazard", "hazards"}:
    return BOTH_SIDES
  if text & {"left", "l", "right", "r"}:
    return 1.0 if text & {"left", "l"} else -1.0
  return 0.0 if not text or text & set(OFF) else (code := number(cell, mark)) and code + CODED


@functools.lru_cache(256)
def in_park(cell: str, mark: str) -> float:
  return float(words(cell) in ("p", "park", "parked")) if cell.strip() else math.nan


DAY_S = 86_400
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK = re.compile(
  r"(?<![\d:+])(\d+):(\d\d)(?::(\d\d))?(?:[.,:](\d+))? *(?:([ap])\.?m\b\.?)? *(?:z|gmt|utc)? *(?:([-+]\d\d):?(\d\d)?)?"
)


def is_stamp(cell: str) -> bool:
  return bool(re.search(r"\d:\d\d|\d{8}T\d{6}", cell))


def seconds(cell: str, order: str) -> float:
  """Since 1970 if it has a date, and else since midnight. `order` settles a date such as 01/02/2024. Raises ValueError."""
  with contextlib.suppress(ValueError):
    if len(cell) > 12:  # A bare date is no time.
      moment = datetime.datetime.fromisoformat(cell)
      return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
  if not (match := CLOCK.search(text := tidy(cell))):
    raise ValueError(cell)
  first, second, third, fraction, half, zone_h, zone_min = match.groups()
  date = (text[: match.start()].removesuffix("t") + " " + text[match.end() :]).strip()
  hours, minutes, whole_s = (0, first, second) if third is None and not (date or half) else (first, second, third or 0)
  hours = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
  zone_s = 3600 * int(zone_h) + 60 * int(f"{zone_h[0]}{zone_min or 0}") if zone_h else 0
  return date_seconds(date, order) + 3600 * hours + 60 * int(minutes) + float(f"{whole_s}.{fraction or 0}") - zone_s


@functools.lru_cache(64)
def date_seconds(text: str, order: str) -> float:
  """0 if there is no date. Raises ValueError."""
  if not (parts := re.findall(r"\d+", text := re.sub(r"^\s*(\d{4})(\d\d)(\d\d)\s*$", r"\1 \2 \3", tidy(text)))):
    return 0.0
  if named := [number for number, name in enumerate(MONTHS, 1) if name in text]:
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
