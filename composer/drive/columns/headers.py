"""Recognises which quantity and unit each column holds, from its header or from --column."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ace_tiny.errors import BadInput

DEGREE = math.pi / 180
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86_400.0}
METRES = {"m": 1.0, "km": 1000.0, "mi": 1609.344, "ft": 0.3048}
DATE_ORDERS = ("dmy", "mdy")

NOT_A_VALUE = (
  "acc|accuracy|err|error|std|sigma|var|variance|valid|status|quality|limit|max|maximum|min|avg|average|target|desired|cmd|"
  "command|set|diff|difference|delta|ref|source|unit|units|uncertainty|confidence|mean|media|moyenne|durchschnitt\\w*"
)
TURNING = {"rad/s": 1.0, "deg/s": DEGREE}
COORDINATE = {"deg": 1.0, "e6": 1e-6, "e7": 1e-7, "rad": 1 / DEGREE, "semicircles": 180 / 2**31}
ANGLE = {"deg": 1.0, "rad": 1 / DEGREE}
SIGNAL = "blinker|blinkers|indicator|indicators|turn signal|turn signals|turnsignal|signal (left|right)|(left|right) signal"

SIDED = ("yaw_rate", "steering", "heading", "signal", "lane_change", "maneuver")

# Longer spellings first. They are matched against words, so km/h, km_h and "km h" are one.
SPELLINGS = {
  "km/h": "km (per )?hr?|kmh|kmph|kph|kilomet(er|re)s? (per )?hour|км ч",
  "mph": "mph|mi h|miles? (per )?hour",
  "cm/s": "cm s|cmps",
  "mm/s": "mm s|mmps",
  "m/s": "m (per )?(s|sec)|mps|ms 1|met(er|re)s? (per )?(s|sec|second)",
  "kn": "kn|kts?|knots?",
  "ft/s": "ft s",
  "rad/s": "rad(ians)? (per )?(s|sec|second)|rps|radps|rads",
  "deg/s": "deg(rees)? (per )?(s|sec|second)|dps|degps|degs",
  "rad": "rad|radians?",
  "deg": "deg|degrees?",
  "ms": "ms|msec|millis|milli ?seconds?",
  "us": "us|usec|micros|micro ?seconds?",
  "ns": "ns|nsec|nanos|nano ?seconds?",
  "s": "s|secs?|seconds?",
  "min": "min|mins|minutes",
  "h": "h|hours",
  "days": "days",
  "km": "km",
  "mi": "mi|miles",
  "ft": "ft|feet",
  "m": "m|met(er|re)s",
  "e6": "e6",
  "e7": "e7",
  "semicircles": "semicircles",
}

CHUNK_ROWS = 4096  # Tables are converted this many rows at a time.
IGNORED = "none"
MAX_CANDIDATES = 6  # for one quantity
MAX_HEADER_CHARACTERS = 200
SIDES = {"left": 1, "ccw": 1, "right": -1, "cw": -1}
BRACKETED = re.compile(r"[(\[][^(\[]*$")  # a unit, which --column may leave out
JOINED = re.compile(r"\b(location|logging|device|vehicle|obd|gps|gnss)(?=[a-z]{3})")  # as in LOCATIONSPEED
NEED_A_UNIT = ("remaining_time", "remaining_distance", "maneuver_distance")


Values = NDArray[np.float64]


class Quantity(NamedTuple):
  """Something that a column can hold: the headers that name it, and the factor for each of its units."""

  names: str  # A header holds one of these phrases, as a regular expression over its words.
  unlike: str = ""  # and none of these
  units: dict[str, float] = {}  # noqa: RUF012
  second_best: str = "gps"  # Others come before a header with one of these.


QUANTITIES = {
  "north_south": Quantity("^n s( indicator)?$|lat(itude)? (dir|direction|hemisphere)$"),
  "east_west": Quantity("^e w( indicator)?$|lon(g|gitude)? (dir|direction|hemisphere)$"),
  "remaining_time": Quantity("time remaining|remaining time|remaining$|eta|time to destination", "charge|fuel", SECONDS),
  "remaining_distance": Quantity("dist(ance)? remaining|remaining dist(ance)?|remaining$|distance to destination", "", METRES),
  "maneuver_distance": Quantity("maneuver dist(ance)?|maneuver$|distance to (maneuver|turn)", "", METRES),
  "maneuver": Quantity("maneuver( modifier| direction)?$"),
  "time": Quantity(
    "time|timestamp|datetime|stamp|^t$|^ts$|utc|epoch|elapsed|^$|date|(created|recorded) at|(uhr)?zeit|datum|temps|tiempo|tijd",
    "zone|lap|trip|run|since last|step|idle|moving|stationary|fix age|offset|60|100",
    SECONDS,
  ),
  "yaw_rate": Quantity(
    "yaw ?rate|yaw (velocity|vel|speed)|turn rate|rate of turn|gierrate|gyroz|z (gyro|rate of rotation)|"
    "(gyro?|gyroscope|rotation|angular)( rate| velocity| vel)? z",
    "",
    TURNING,
  ),
  "steering": Quantity("steer|steering|lenkwinkel", "rate|speed|torque|pressed|ratio|offset|velocity", ANGLE),
  "speed": Quantity(
    "speed|spd|velocity|vel|v ?ego|vss|sog|^v$|groundspeed|^$|"
    "\\w*geschwindigkeit|vitesse|velocidade?|velocita|snelheid|hastighet|predkosc|скорость",
    "engine|motor|rpm|wind|fan|turbo|shaft|vertical|vert|climb|angular|cruise|lateral|north|east|down|up|y|z|air|wiper|moteur|средняя",
    {"m/s": 1.0, "km/h": 1 / 3.6, "mph": 0.44704, "kn": 1852 / 3600, "ft/s": 0.3048, "cm/s": 0.01, "mm/s": 0.001},
    "gps|x|^v$",
  ),
  "heading": Quantity(
    "heading|course|bearing|cog|^(gps )?(track|direction)$|hdg|azimuth|kurs",
    "rate|name|id|wind|x|y|z|u ?t|[mu]?gauss|tesla|field|sun|destination|waypoint|home",
    ANGLE,
    "heading|hdg|azimuth|compass|magnetic",  # which way the phone points
  ),
  "latitude": Quantity("lat|latitude|breitengrad|latitud", "accel|acceleration|g|force|dir", COORDINATE),
  "longitude": Quantity("lon|lng|long|longt?itude|langengrad|longitud", "accel|acceleration|g|force|term|dir", COORDINATE),
  "left_blinker": Quantity(f"(?=.*\\bleft\\b).*({SIGNAL})"),
  "right_blinker": Quantity(f"(?=.*\\bright\\b).*({SIGNAL})"),
  "signal": Quantity(f"{SIGNAL}|^signal$", "left|right|fix|mode|gps"),
  "lane_change": Quantity("lane change( direction)?$"),
  "gear": Quantity("gear|gear shifter|shift state|prndl", "ratio"),
  "parked": Quantity("^(is )?parked$"),
  "alert": Quantity("^alert( sound| active)?$"),
}


@dataclass(frozen=True)
class Column:
  """A guess, or the user's statement, that the column at `index` holds a quantity."""

  quantity: str
  header: str
  index: int = -1
  unit: str | None = None
  leftward: int | None = None  # 1 if positive values are to the left, and -1 if to the right
  date_order: str | None = None
  chosen: bool = False  # by --column


@dataclass
class ColumnData:
  """A column's values, as every reader of a tabular log returns them."""

  column: Column
  values: Values = field(default_factory=lambda: np.zeros(0))  # NaN for a blank
  stamped: bool = False  # It held times as text, which are now seconds.
  grouped: bool = False  # Its rows come sensor by sensor, and not in order of time.
  unreadable: int = 0
  example: str = ""  # of an unreadable cell

  def count_unreadable(self, cell: str) -> None:
    self.unreadable += 1
    self.example = self.example or cell[:40]


def words(text: str) -> str:
  """Normalises text to lower-case, unaccented words, parted by single spaces."""
  text = re.sub("[°º]", " deg ", text).replace("µ", "u")
  text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", unicodedata.normalize("NFKD", text))
  return " ".join(re.findall(r"[^\W_]+", "".join(letter for letter in text if not unicodedata.combining(letter)).casefold()))


def unit_in(text: str, quantity: str) -> tuple[str | None, str]:
  """Returns the unit of this quantity that `text` names, if any, and the remaining words."""
  for unit, spellings in SPELLINGS.items():
    spellings += "|ms" if unit == "m/s" and text != "ms" else ""  # as in speed_ms
    if unit in QUANTITIES[quantity].units and (found := re.search(rf"\b({spellings})\b", text)):
      return unit, " ".join((text[: found.start()] + text[found.end() :]).split())
  return None, text


def parse_column_option(text: str) -> Column:
  """Parses the value of --column: QUANTITY=HEADER[:UNIT][:left|right]."""
  name, _, header = text.partition("=")
  quantity = words(name).replace(" ", "_")
  if not header or quantity not in QUANTITIES:
    raise BadInput(f"--column {text} is not QUANTITY=HEADER[:UNIT][:left|right]. The quantities are {', '.join(QUANTITIES)}.")

  column = Column(quantity, header, chosen=True)
  while ":" in column.header:
    header, _, suffix = column.header.rpartition(":")
    last = words(suffix)
    unit, rest = unit_in(last, quantity)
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
  """Returns the columns that may hold each quantity, the likeliest first. A chosen header that is not there is left out."""
  normalized = [words(header[:MAX_HEADER_CHARACTERS]) for header in headers]
  without_units = [words(BRACKETED.sub("", header[:MAX_HEADER_CHARACTERS])) for header in headers] if choices else []

  chosen = []
  for choice in choices:
    if (name := words(choice.header)) in normalized + without_units:
      index = (normalized + without_units).index(name) % len(headers)
      found = _column_from_header(choice.quantity, headers[index], index)
      chosen.append(
        replace(choice, index=found.index, unit=choice.unit or found.unit, leftward=choice.leftward or found.leftward)
      )

  ranked = []
  for index, text in enumerate(normalized):
    if text and all(column.index != index for column in chosen) and (match := _match_quantity(JOINED.sub(r"\1 ", text))):
      ranked.append((match[1], _column_from_header(match[0], headers[index], index)))

  columns = [column for _, column in sorted(ranked, key=lambda pair: pair[0])]
  unchosen = [quantity for quantity in QUANTITIES if all(choice.quantity != quantity for choice in choices)]
  return chosen + [column for quantity in unchosen for column in [c for c in columns if c.quantity == quantity][:MAX_CANDIDATES]]


def with_unit(column: Column, text: str) -> Column:
  """Gives a column that has no unit the one in `text`, which is from a row of units or from beside a number."""
  return replace(column, unit=column.unit or unit_in(words(text), column.quantity)[0])


def _column_from_header(quantity: str, header: str, index: int) -> Column:
  text = words(header)
  sides = [sign for side, sign in SIDES.items() if quantity in SIDED and side in text.split()]
  return Column(quantity, header.strip(), index, unit_in(text, quantity)[0], sides[0] if len(sides) == 1 else None)


def _match_quantity(text: str) -> tuple[str, tuple[bool, int]] | None:
  """Returns the quantity that a header names, with a rank: the better sensor first, then the plainest name."""
  for name, quantity in QUANTITIES.items():
    unit, rest = unit_in(text, name)
    if name in NEED_A_UNIT and not unit and rest in ("remaining", "maneuver", "eta"):
      continue
    if not rest and "^$" in quantity.names and unit not in ("min", "h", "days"):  # as in millis, or mph
      return name, (False, 1)
    excluded = f"{NOT_A_VALUE}|{quantity.unlike}".rstrip("|")
    if re.search(rf"\b({quantity.names})\b", rest) and not re.search(rf"\b({excluded})\b", rest):
      return name, (bool(re.search(rf"\b({quantity.second_best})\b", rest)), len(rest.split()))
  return None
