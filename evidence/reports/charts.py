"""Lanes that share one horizontal axis. Places are percentages, so the page lays them out at any width without a script."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

MOST_POINTS = 4000  # of a line, which then keeps the lowest and highest of each stretch
CLOCK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 86_400)
TICKS = 10  # at most, on a screen

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Series:
  name: str
  points: Sequence[Point]
  style: str = "cool"  # classes of the style sheet


@dataclass(frozen=True)
class Mark:
  """A span, or with no `stop` a moment."""

  start: float
  stop: float | None
  text: str
  meaning: str  # for the legend
  hint: str  # of this one mark
  style: str = ""


@dataclass(frozen=True)
class Lane:
  name: str
  unit: str = ""
  ticks: Sequence[Tick] = ()  # from the top
  lines: Sequence[Series] = ()  # in percentages
  marks: Sequence[Mark] = ()
  image: str = ""  # a data URL

  @property
  def legend(self) -> list[tuple[str, str, str]]:
    """The sign, the style and the meaning of each kind of mark. A span has no sign but its colour."""
    meanings = defaultdict[tuple[str, str], set[str]](set)
    for mark in self.marks:
      meanings[mark.text if mark.stop is None else "", mark.style].add(mark.meaning)
    return [(sign, style, " or ".join(sorted(words))) for (sign, style), words in meanings.items()]


@dataclass
class Chart:
  title: str
  end: float
  label: Callable[[float], str]
  steps: Sequence[float] = ()  # between ticks; by default 1, 2 or 5 times a power of ten
  screens: float = 1  # A long run scrolls.
  lanes: list[Lane] = field(default_factory=list)

  def place(self, x: float) -> float:
    return round(100 * min(max(x / self.end, 0), 1), 3)

  @property
  def ticks(self) -> list[Tick]:
    least = max(1, self.end / TICKS / self.screens)
    step = next((step for step in self.steps if step >= least), round_up(least))
    return [(self.place(i * step), self.label(i * step)) for i in range(int(self.end / step) + 1)]

  def plot(self, name: str, unit: str, *series: Series, from_zero: bool = True) -> None:
    """A lane with nothing to draw is left out."""
    if drawn := [each for each in series if each.points]:
      values = [y for each in drawn for _, y in each.points]
      low, high = 0 if from_zero else min(values), max(values)
      grain = round_up((high - low) / 10)
      low = grain * math.floor(low / grain)
      span = 2 * round_up((high - low) / 2, (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8))
      lines = [
        Series(each.name, [(self.place(x), round(100 - 100 * (y - low) / span, 2)) for x, y in thinned(each.points)], each.style)
        for each in drawn
      ]
      self.lanes.append(Lane(name, unit, [(top, f"{low + span * (1 - top / 100):g}") for top in (0, 50, 100)], lines))

  def mark(self, name: str, marks: Sequence[Mark]) -> None:
    if marks:
      self.lanes.append(Lane(name, marks=marks))


def round_up(value: float, digits: Sequence[float] = (1, 2, 5)) -> float:
  if value <= 0:
    return 1.0
  power = 10.0 ** math.floor(math.log10(value))
  return next(digit * power for digit in (*digits, 10) if digit * power >= value)


def thinned(points: Sequence[Point]) -> Sequence[Point]:
  if len(points) <= MOST_POINTS:
    return points
  values = np.array([y for _, y in points])
  stretches = np.array_split(np.arange(len(points)), MOST_POINTS // 2)
  return [points[i] for part in stretches for i in sorted({part[values[part].argmin()], part[values[part].argmax()]})]


def clock(seconds: float) -> str:
  minutes, second = divmod(int(seconds), 60)
  return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"
