"""What a column can hold, and the units that it can come in."""

import math
import re
import unicodedata
from typing import NamedTuple

DEGREE = math.pi / 180
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86_400.0}
METRES = {"m": 1.0, "km": 1000.0, "mi": 1609.344, "ft": 0.3048}
DATE_ORDERS = ("dmy", "mdy")


class Quantity(NamedTuple):
  names: str  # A header holds one of these phrases, as a regular expression over its words.
  unlike: str = ""  # and none of these
  units: dict[str, float] = {}  # noqa: RUF012
  second_best: str = "gps"  # Others come before a header with one of these.


NOT_A_VALUE = (
  "acc|accuracy|err|error|std|sigma|var|variance|valid|status|quality|limit|max|maximum|min|avg|average|target|desired|cmd|"
  "command|set|diff|difference|delta|ref|source|unit|units|uncertainty|confidence|mean|media|moyenne|durchschnitt\\w*"
)
TURNING = {"rad/s": 1.0, "deg/s": DEGREE}
COORDINATE = {"deg": 1.0, "e6": 1e-6, "e7": 1e-7, "rad": 1 / DEGREE, "semicircles": 180 / 2**31}
ANGLE = {"deg": 1.0, "rad": 1 / DEGREE}
SIGNAL = "blinker|blinkers|indicator|indicators|turn signal|turn signals|turnsignal|signal (left|right)|(left|right) signal"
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


def words(text: str) -> str:
  """Lower case, unaccented, and parted by single spaces."""
  text = re.sub("[°º]", " deg ", text).replace("µ", "u")
  text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", unicodedata.normalize("NFKD", text))
  return " ".join(re.findall(r"[^\W_]+", "".join(letter for letter in text if not unicodedata.combining(letter)).casefold()))


def unit_in(text: str, quantity: str) -> tuple[str | None, str]:
  """The unit of this quantity that some words name, and the other words."""
  for unit, spellings in SPELLINGS.items():
    spellings += "|ms" if unit == "m/s" and text != "ms" else ""  # as in speed_ms
    if unit in QUANTITIES[quantity].units and (found := re.search(rf"\b({spellings})\b", text)):
      return unit, " ".join((text[: found.start()] + text[found.end() :]).split())
  return None, text
