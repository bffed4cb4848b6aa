"""Which column is which, from its header or from --column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from composer.drive.sources.quantities import DATE_ORDERS, NOT_A_VALUE, QUANTITIES, SIDED, unit_in, words
from device.errors import BadInput

IGNORED = "none"
MOST_CANDIDATES = 6  # for one quantity
MOST_HEADER_CHARACTERS = 200
SIDES = {"left": 1, "ccw": 1, "right": -1, "cw": -1}
BRACKETED = re.compile(r"[(\[][^(\[]*$")  # a unit, which --column may leave out
JOINED = re.compile(r"\b(location|logging|device|vehicle|obd|gps|gnss)(?=[a-z]{3})")  # as in LOCATIONSPEED
NEED_A_UNIT = ("remaining_time", "remaining_distance", "maneuver_distance")


@dataclass(frozen=True)
class Column:
  quantity: str
  header: str
  index: int = -1
  unit: str | None = None
  leftward: int | None = None  # 1 if positive values are to the left, and -1 if to the right
  date_order: str | None = None
  chosen: bool = False  # by --column


def parse_choice(text: str) -> Column:
  """QUANTITY=HEADER[:UNIT][:left|right]"""
  name, _, header = text.partition("=")
  if not header or (quantity := words(name).replace(" ", "_")) not in QUANTITIES:
    raise BadInput(f"--column {text} is not QUANTITY=HEADER[:UNIT][:left|right]. The quantities are {', '.join(QUANTITIES)}.")
  column = Column(quantity, header, chosen=True)
  while ":" in column.header:
    header, _, last = column.header.rpartition(":")
    unit, rest = unit_in(last := words(last), quantity)
    if unit and not rest:
      column = replace(column, header=header, unit=unit)
    elif last in SIDES and quantity in SIDED:
      column = replace(column, header=header, leftward=SIDES[last])
    elif last in DATE_ORDERS and quantity == "time":
      column = replace(column, header=header, date_order=last)
    else:
      break
  return column


def recognise(headers: Sequence[str], choices: Sequence[Column]) -> list[Column]:
  """The columns that may hold each quantity, the likeliest first. A chosen header that is not there is left out."""
  spelt = [words(header[:MOST_HEADER_CHARACTERS]) for header in headers]
  bare = [words(BRACKETED.sub("", header[:MOST_HEADER_CHARACTERS])) for header in headers] if choices else []
  chosen = []
  for choice in choices:
    if (name := words(choice.header)) in spelt + bare:
      index = (spelt + bare).index(name) % len(headers)
      found = _described(choice.quantity, headers[index], index)
      chosen.append(
        replace(choice, index=found.index, unit=choice.unit or found.unit, leftward=choice.leftward or found.leftward)
      )
  ranked = []
  for index, text in enumerate(spelt):
    if text and all(column.index != index for column in chosen) and (match := _quantity(JOINED.sub(r"\1 ", text))):
      ranked.append((match[1], _described(match[0], headers[index], index)))
  columns = [column for _, column in sorted(ranked, key=lambda pair: pair[0])]
  unchosen = [quantity for quantity in QUANTITIES if all(choice.quantity != quantity for choice in choices)]
  return chosen + [column for quantity in unchosen for column in [c for c in columns if c.quantity == quantity][:MOST_CANDIDATES]]


def with_unit(column: Column, text: str) -> Column:
  """From a row of units, or from beside a number."""
  return replace(column, unit=column.unit or unit_in(words(text), column.quantity)[0])


def _described(quantity: str, header: str, index: int) -> Column:
  text = words(header)
  sides = [sign for side, sign in SIDES.items() if quantity in SIDED and side in text.split()]
  return Column(quantity, header.strip(), index, unit_in(text, quantity)[0], sides[0] if len(sides) == 1 else None)


def _quantity(text: str) -> tuple[str, tuple[bool, int]] | None:
  """With a rank: the better sensor, then the plainest name."""
  for name, quantity in QUANTITIES.items():
    unit, rest = unit_in(text, name)
    if name in NEED_A_UNIT and not unit and rest in ("remaining", "maneuver", "eta"):
      continue
    if not rest and "^$" in quantity.names and unit not in ("min", "h", "days"):  # as in millis, or mph
      return name, (False, 1)
    if re.search(rf"\b({quantity.names})\b", rest) and not re.search(
      rf"\b({NOT_A_VALUE}{quantity.unlike and '|'}{quantity.unlike})\b", rest
    ):
      return name, (bool(re.search(rf"\b({quantity.second_best})\b", rest)), len(rest.split()))
  return None
