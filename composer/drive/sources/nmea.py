"""Reads NMEA 0183 as columns. The sentences that share a time make one row, whichever talker sent them."""

import array
import datetime
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ace_tiny.errors import BadInput
from composer.drive.columns.cells import DAY_S, blank_huge
from composer.drive.columns.headers import QUANTITIES, Column, ColumnData
from composer.drive.sources.text import lines_of, open_text

ANY_SENTENCE = re.compile(r"\$[A-Z]{5},")
# Wherever it is in a line: loggers put their own time before or after it, and receivers their binary messages.
SENTENCE = re.compile(r"(\$[A-OQ-Z][A-Z](?:RMC|GGA|GLL|GNS|VTG),[-+.,0-9A-Za-z]*)(\*[0-9A-Fa-f]{2})?")
COLUMNS = (
  Column("time", "time", unit="s"),
  Column("latitude", "latitude", unit="deg"),
  Column("longitude", "longitude", unit="deg"),
  Column("speed", "speed", unit="kn"),
  Column("heading", "course", unit="deg"),
)
KNOTS_PER_KMH = QUANTITIES["speed"].units["km/h"] / QUANTITIES["speed"].units["kn"]
CORRECTION_S = 60.0  # A receiver's clock steps back by the leap seconds once it has learnt them.

log = logging.getLogger(__name__)


def read_nmea(path: Path) -> list[ColumnData]:
  clock, fixed = _FixClock(), False
  columns = t, *measures = [array.array("d") for _ in COLUMNS]
  for sentence in _sentences(path):
    if sentence.msgID != "VTG":  # which has no time, and belongs to the fix before it
      if not (fixed := _has_fix(sentence)):
        continue
      if clock.advance(sentence.time):
        for column in columns:
          column.append(math.nan)
      t[-1] = clock.seconds(getattr(sentence, "date", None))
    if fixed and _has_fix(sentence):
      for column, value in zip(measures, _measures(sentence), strict=True):
        if math.isnan(column[-1]):
          column[-1] = value

  if not t:
    raise BadInput("It has no RMC, GGA, GLL or GNS sentence with a fix, a time and a right checksum. Log again under open sky.")
  return [ColumnData(column, blank_huge(np.array(values))) for column, values in zip(COLUMNS, columns, strict=True)]


def _sentences(path: Path) -> Iterator[Any]:
  """Yields the parsed sentences. Checksums are optional, but in a log that has them, one without is cut off."""
  import pynmeagps  # Late, since its tables take a while to load.

  with open_text(path) as file:
    checked = any(match[2] for line in lines_of(file) for match in SENTENCE.finditer(line))

  good = damaged = 0
  with open_text(path) as file:
    for body, checksum in (parts for line in lines_of(file) for parts in SENTENCE.findall(line)):
      try:
        yield pynmeagps.NMEAReader.parse(body + (checksum or "*"), validate=pynmeagps.VALCKSUM if checked else pynmeagps.VALNONE)
        good += 1
      except (pynmeagps.NMEAParseError, pynmeagps.NMEATypeError):
        damaged += 1
  if good and damaged:
    log.warning("Skipped %d of %d sentences, which are cut off or have a wrong checksum.", damaged, good + damaged)


def _has_fix(sentence: Any) -> bool:
  """Whether the sentence is valid, and has its time. GNS has a mode for each constellation."""
  mode = getattr(sentence, "posMode", "")
  void = getattr(sentence, "status", "") == "V" or getattr(sentence, "quality", 1) == 0 or set(mode) == {"N"}
  return not void and (sentence.msgID == "VTG" or isinstance(getattr(sentence, "time", None), datetime.time))


def _measures(sentence: Any) -> tuple[float, float, float, float]:
  """The latitude, longitude, knots and course, or NaN."""

  def first(*names: str) -> float:
    return next((value for name in names if isinstance(value := getattr(sentence, name, None), float)), math.nan)

  knots = first("spd", "sogn")
  placed = getattr(sentence, "NS", "") in ("N", "S") and getattr(sentence, "EW", "") in ("E", "W")
  latitude, longitude = (first("lat"), first("lon")) if placed else (math.nan, math.nan)
  return latitude, longitude, first("sogk") * KNOTS_PER_KMH if math.isnan(knots) else knots, first("cog", "cogt")


class _FixClock:
  """Seconds since the first fix. Most sentences give only the time of day, so a date serves just to count whole days."""

  def __init__(self) -> None:
    self._t = 0.0
    self._of_day_s: float | None = None
    self._origin_s: float | None = None  # of the dates

  def advance(self, time: datetime.time) -> bool:
    """Moves to this time of day, and returns whether it is a new one."""
    before_s = self._of_day_s
    self._of_day_s = 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6
    if before_s is not None:
      self._t += (self._of_day_s - before_s + CORRECTION_S) % DAY_S - CORRECTION_S
    return self._of_day_s != before_s

  def seconds(self, date: object) -> float:
    """Returns the current time, after adding any whole days that `date` shows to have passed."""
    if isinstance(date, datetime.date) and self._of_day_s is not None:
      origin_s = date.toordinal() * DAY_S + self._of_day_s - self._t
      self._origin_s = self._origin_s or origin_s
      self._t += DAY_S * max(0, round((origin_s - self._origin_s) / DAY_S))
    return self._t
