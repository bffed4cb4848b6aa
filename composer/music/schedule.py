"""A score's schedule: which state plays when, as a pure function of the time.

An entry with `at` begins a daypart. The entries after it that have no `at` take turns with it until the next daypart. If no entry
has `at`, they all take turns for ever.
"""

import bisect
import itertools
import math
import re
import zoneinfo
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple, Self

import msgspec

from ace_tiny.errors import BadInput
from composer.music.roles import match_name, normalize_name

DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
DAY_GROUPS = {"weekday": "mon-fri", "weekend": "sat-sun", "daily": "mon-sun", "every day": "mon-sun"}
NAMED_TIMES = {"noon": "12:00", "midday": "12:00", "midnight": "0:00", "24:00": "0:00", "24": "0:00"}
TIME = re.compile(r"(\d\d?)(?:[:.h]?(\d\d)(?::(\d\d))?)?(?:([ap])\.?(?:m\.?)?|h|uhr)?")
UNITS_S = {
  "s(?:ec(?:ond)?s?)?": 1,
  "m(?:in(?:ute)?s?)?": 60,
  "h(?:(?:ou)?rs?)?": 3600,
  "d(?:ays?)?": 86_400,
  "w(?:eeks?)?": 604_800,
}
ORIGIN = datetime(2001, 1, 1)  # a Monday
MAX_ENTRIES = 1000
MIN_TURN_S, MAX_TURN_S = 1, 366 * 86_400


class ScheduleEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """A [[schedule]] table of a score file."""

  state: str
  at: Any = None  # text, TOML's own time, or a whole hour
  days: str | list[str] | None = None
  duration: str | float | None = msgspec.field(default=None, name="for")


class Slot(NamedTuple):
  """A stretch of time in one state, in Unix seconds. `end_s` is the next slot's start."""

  state: str
  start_s: float
  end_s: float


class Turn(NamedTuple):
  """A state, and how long it plays before the next of its rotation."""

  state: str
  duration_s: float


@dataclass(frozen=True)
class Daypart:
  """A rotation that starts at a time of day."""

  at: time
  days: frozenset[int]  # Monday is 0
  turns: list[Turn]


@dataclass(frozen=True)
class Schedule:
  """States by time of day, or in rotation."""

  dayparts: tuple[Daypart, ...]  # by time of day
  rotation: tuple[Turn, ...]  # if there are no dayparts
  zone: zoneinfo.ZoneInfo | None  # None is the machine's

  @classmethod
  def of(cls, entries: Sequence[ScheduleEntry], timezone: str | None, states: Iterable[str]) -> Self:
    if len(entries) > MAX_ENTRIES:
      raise BadInput(f"Its schedule has {len(entries)} entries. Keep at most {MAX_ENTRIES}.")
    names = list(states)
    rotation: list[Turn] = []
    dayparts: list[Daypart] = []
    for entry in entries:
      if entry.at is not None:
        dayparts.append(Daypart(parse_time(entry.at), parse_days("daily" if entry.days is None else entry.days), []))
      elif entry.days is not None:
        raise BadInput(f'The schedule\'s {entry.state[:80]!r} has `days` and no time. Add one, such as at = "00:00".')
      turn = Turn(match_name("state", entry.state, names), math.inf if entry.duration is None else _turn_s(entry.duration))
      (dayparts[-1].turns if dayparts else rotation).append(turn)

    if rotation and dayparts:
      raise BadInput(f'The schedule\'s first entry, {rotation[0].state!r}, has no time. Add one, such as at = "06:00".')
    for turns in [daypart.turns for daypart in dayparts] or [rotation]:
      _require_a_next_turn(turns, timed=bool(dayparts))
    for one, other in itertools.combinations(dayparts, 2):
      if one.at == other.at and (both := one.days & other.days):
        raise BadInput(f"The schedule has two entries for {one.at:%H:%M} on {DAYS[min(both)].title()}. Give each its own `days`.")
    return cls(tuple(sorted(dayparts, key=lambda daypart: daypart.at)), tuple(rotation), _zone(timezone))

  @property
  def origin_s(self) -> float:
    """A fixed Monday's midnight. A rotation counts from it, so that a restart keeps its place."""
    return self._reached_s(ORIGIN)

  def at(self, unix_s: float) -> Slot:
    """The slot that holds this moment."""
    if not self.dayparts:
      return _turn_at(self.rotation, self.origin_s, math.inf, unix_s)
    today = datetime.fromtimestamp(unix_s, self.zone).date()
    start_s, daypart = next(
      (start_s, daypart)
      for days_ago in itertools.count(-1)
      for start_s, daypart in reversed(self._starts(today - timedelta(days_ago)))
      if start_s <= unix_s
    )
    end_s = next(end_s for days in itertools.count() for end_s, _ in self._starts(today + timedelta(days)) if end_s > unix_s)
    return _turn_at(daypart.turns, start_s, end_s, unix_s)

  def _starts(self, day: date) -> list[tuple[float, Daypart]]:
    return [(self._reached_s(datetime.combine(day, part.at)), part) for part in self.dayparts if day.weekday() in part.days]

  def _reached_s(self, local: datetime) -> float:
    """When the clock on the wall first shows `local` or later: it skips an hour in spring, and repeats one in autumn."""
    first_s, second_s = (int(local.replace(tzinfo=self.zone, fold=fold).timestamp()) for fold in (0, 1))
    if first_s <= second_s:
      return first_s
    around = range(second_s, first_s)
    return second_s + bisect.bisect_left(around, local, key=lambda s: datetime.fromtimestamp(s, self.zone).replace(tzinfo=None))


def parse_time(value: object) -> time:
  """A time of day as people type it: 18:30, 18.30, 18h30, 1830, 6:30 pm, 6pm or noon."""
  if isinstance(value, time):
    return value.replace(microsecond=0)
  if isinstance(value, float) or (isinstance(value, int) and value > 24):  # 18.30 is 18.3, and YAML turns 18:30 into 1110.
    raise BadInput(f'The number {value!r:.40} could mean more than one time of day. Write it in quotes, such as "18:30".')
  text = "".join(str(value).lower().split())
  if match := TIME.fullmatch(NAMED_TIMES.get(text, text)):
    hour, minute, second = (int(part or 0) for part in match.groups()[:3])
    if minute < 60 and second < 60 and (1 <= hour <= 12 if match[4] else hour < 24):
      return time(hour % 12 + 12 * (match[4] == "p") if match[4] else hour, minute, second)
  raise BadInput(f'{str(value)!r:.40} is not a time of day. Write it as "18:30" or "6:30 pm".')


def parse_days(value: str | list[str]) -> frozenset[int]:
  """Days of the week, as in "mon-fri", "Sat, Sun", "fri-mon" or "weekends"."""
  days: set[int] = set()
  text = " ".join((value if isinstance(value, str) else ",".join(value)).lower().split())
  for group, span in DAY_GROUPS.items():
    text = re.sub(f"{group}s?", span, text)
  for span in re.split("(?:[ ,;/&]|and)+", re.sub(" ?[-–] ?| to ", "-", text)):
    ends = [[day for day, name in enumerate(DAYS) if f"{name}s".startswith(end.rstrip("."))] for end in span.split("-")]
    if len(ends) > 2 or any(len(end) != 1 for end in ends):
      raise BadInput(f'{value!r:.60} does not name days of the week. Write them as "mon-fri" or "sat, sun".')
    first, last = ends[0][0], ends[-1][0]
    days.update((first + ahead) % 7 for ahead in range((last - first) % 7 + 1))
  return frozenset(days)


def parse_duration_s(value: object) -> float:
  """A duration with its units, as in "90 s", "25 min", "1h 30m" or "7 days"."""
  text = "".join(str(value)[:100].lower().split())
  parts = re.findall(r"(\d+(?:\.\d+|,\d\d?)?)([a-z]+)", text)
  units_s = [next((unit_s for name, unit_s in UNITS_S.items() if re.fullmatch(name, unit)), 0) for _, unit in parts]
  if not parts or not all(units_s) or "".join(map("".join, parts)) != text:
    raise BadInput(f'{value!r:.40} is not a duration with a unit. Write it as "90 s", "25 min", "1 h 30 min" or "7 days".')
  return sum(float(number.replace(",", ".")) * unit_s for (number, _), unit_s in zip(parts, units_s, strict=True))


def _turn_s(value: object) -> int:
  """In whole seconds, so that the ends of slots are exact."""
  if not MIN_TURN_S <= (duration_s := parse_duration_s(value)) <= MAX_TURN_S:
    raise BadInput(f"A turn of {value!r:.40} is out of range. Use from a second to a year.")
  return round(duration_s)


def _require_a_next_turn(turns: list[Turn], timed: bool) -> None:
  """Only a daypart's last state may go without a duration: it then holds until the next daypart."""
  for turn in turns[:-1] if timed else turns:
    if turn.duration_s == math.inf:
      raise BadInput(f'The schedule does not say when {turn.state!r} ends. Add a duration, such as for = "25 min".')
  if timed and len(turns) == 1 and turns[0].duration_s < math.inf:
    raise BadInput(f"The schedule does not say what follows {turns[0].state!r}. Add an entry with no `at`, or leave out `for`.")


def _turn_at(turns: Sequence[Turn], start_s: float, end_s: float, unix_s: float) -> Slot:
  if (round_s := sum(turn.duration_s for turn in turns)) < math.inf:
    start_s += (unix_s - start_s) // round_s * round_s
  for turn in turns[:-1]:
    if unix_s < start_s + turn.duration_s:
      break
    start_s += turn.duration_s
  else:
    turn = turns[-1]
  return Slot(turn.state, start_s, min(start_s + turn.duration_s, end_s))


def _zone(name: str | None) -> zoneinfo.ZoneInfo | None:
  if name is None:
    return None
  for known in sorted(zoneinfo.available_timezones()):
    if normalize_name(known) == normalize_name(name):
      return zoneinfo.ZoneInfo(known)
  raise BadInput(
    f'There is no time zone {name[:80]!r}. Name one such as "Europe/Berlin", or leave it out for the machine\'s own.'
  )
