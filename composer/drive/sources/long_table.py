"""A table with one reading a row, as OBD apps write it, turned into one with a column for each name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ace_tiny.errors import BadInput
from composer.drive.sources.columns import Column, recognise, words

NAME = re.compile(
  r"((obd|pid|parameter|param|signal|sensor|channel|metric|variable|field|measurement|data) )?"
  r"(name|pid|parameter|param|signal|sensor|channel|metric|variable|field|measurement|key|label|command|description|type|item|tag)"
)
VALUE = re.compile(r"(\w+ )?(value|val|reading)|result|data|wert|valeur|valor|valore")
UNIT = re.compile(r"(\w+ )?units?|uom|einheit|unite|unidad|unita")
SPEED_PID = re.compile(r"(0x)?(01 ?)?0d", re.IGNORECASE)  # SAE J1979 gives it in km/h.
MOST_NAMES = 4096

Row = list[str]


def is_long(headers: Sequence[str]) -> bool:
  return bool(_matching(NAME, headers) and _matching(VALUE, headers))


@dataclass(frozen=True)
class Pivot:
  headers: list[str]  # the table's own, and then one for each name that means something
  grouped: bool  # All the rows of one name come together, so the time starts again with each.
  width: int
  name_at: list[int]
  value_at: int
  unit_at: list[int]
  places: dict[tuple[str, str], int]

  def widen(self, rows: Iterator[Row]) -> Iterator[Row]:
    blanks = [""] * (len(self.headers) - self.width)
    for row in rows:
      wide = row[: self.width] + blanks
      for key in _keys(row, self.name_at, self.unit_at):
        if place := self.places.get(key):
          wide[place] = row[self.value_at]
      yield wide


def find_pivot(headers: Sequence[str], rows: Iterator[Row], choices: Sequence[Column]) -> Pivot | None:
  """None if no name means anything. It takes all the rows, since a sensor may first answer late in a drive."""
  name_at, unit_at = _matching(NAME, headers), _matching(UNIT, headers)[:1]
  value_at = min(_matching(VALUE, headers), key=lambda at: "raw" in words(headers[at]))
  runs, last = 0, None
  seen: dict[tuple[str, str], None] = {}
  for row in rows:
    if (keys := _keys(row, name_at, unit_at)) != last:
      runs, last = runs + 1, keys
      seen |= dict.fromkeys(keys)
      if len(seen) > MOST_NAMES:
        raise BadInput(f"It names over {MOST_NAMES} kinds of reading. Export only the speed and the position.")
  titles = list({words(title := _title(*key)): title for key in seen}.values())
  wanted = [titles[column.index] for column in recognise(titles, choices) if column.quantity != "time"]
  at_title = {words(title): len(headers) + at for at, title in enumerate(wanted)}
  places = {key: place for key in seen if (place := at_title.get(words(_title(*key))))}
  own = ["" if at in name_at else header for at, header in enumerate(headers)]
  return Pivot(own + wanted, 1 < runs <= len(seen), len(own), name_at, value_at, unit_at, places) if wanted else None


def _matching(pattern: re.Pattern[str], headers: Sequence[str]) -> list[int]:
  return [at for at, header in enumerate(headers) if pattern.fullmatch(words(header))]


def _keys(row: Row, name_at: list[int], unit_at: list[int]) -> list[tuple[str, str]]:
  """Each name with its unit. A row may have a code beside a name."""
  unit = row[unit_at[0]].strip() if unit_at else ""
  return [(row[at].strip(), unit) for at in name_at]


def _title(name: str, unit: str) -> str:
  if SPEED_PID.fullmatch(name):
    name, unit = "vehicle speed", unit or "km/h"
  return f"{name} ({unit})" if unit else name
