"""What a report shows of a run, its charts, and the HTML for them. The page has no script, and loads nothing from outside."""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Literal

import jinja2
import msgspec
import numpy as np

MAX_POINTS = 4000  # of a line
CLOCK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 86_400)
MAX_TICKS = 10  # on a screen

Point = tuple[float, float]
Tick = tuple[float, str]

Outcome = Literal["passed", "failed", "unfinished", "no verdict"]


@dataclass(frozen=True)
class Series:
  """The points of one line."""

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
  """One row of a chart: lines, marks or an image."""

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
  """Lanes that share one horizontal axis. Places are percentages, so the page lays them out at any width without a script."""

  title: str
  end: float
  label: Callable[[float], str]
  steps: Sequence[float] = ()  # between ticks; by default 1, 2 or 5 times a power of ten
  screens: float = 1  # A long run scrolls.
  start: float = 0
  lanes: list[Lane] = field(default_factory=list)

  def place(self, x: float) -> float:
    """Where `x` lies on the axis, in percent."""
    return round(100 * min(max((x - self.start) / (self.end - self.start), 0), 1), 3)

  @property
  def ticks(self) -> list[Tick]:
    min_step = max(1, (self.end - self.start) / MAX_TICKS / self.screens)
    step = next((step for step in self.steps if step >= min_step), round_up(min_step))
    steps = int((self.end - self.start) / step)
    return [(self.place(self.start + i * step), self.label(self.start + i * step)) for i in range(steps + 1)]

  def plot(self, name: str, unit: str, *series: Series, from_zero: bool = True) -> None:
    """Adds a lane of lines. One with nothing to draw is left out."""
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
    """Adds a lane of marks, if there are any."""
    if marks := [mark for mark in marks if not self.start or (mark.stop or mark.start) >= self.start]:
      self.lanes.append(Lane(name, marks=marks))


def round_up(value: float, digits: Sequence[float] = (1, 2, 5)) -> float:
  """Up to one of `digits` times a power of ten."""
  if value <= 0:
    return 1.0
  power = 10.0 ** math.floor(math.log10(value))
  return next(digit * power for digit in (*digits, 10) if digit * power >= value)


def thinned(points: Sequence[Point]) -> Sequence[Point]:
  """At most `MAX_POINTS` of the points, with the lowest and the highest of each stretch."""
  if len(points) <= MAX_POINTS:
    return points
  values = np.array([y for _, y in points])
  stretches = np.array_split(np.arange(len(points)), MAX_POINTS // 2)
  return [points[i] for part in stretches for i in sorted({part[values[part].argmin()], part[values[part].argmax()]})]


def clock(seconds: float) -> str:
  """As 2:05 or 1:02:05."""
  minutes, second = divmod(int(seconds), 60)
  return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"


class Check(msgspec.Struct, frozen=True):
  """A row of the table of verdicts."""

  name: str
  status: Literal["passed", "failed", "not run"]
  measure: str
  value: float | None = None
  limit: float | None = None


@dataclass(frozen=True)
class Excerpt:
  """A piece of audio that the page can play."""

  title: str
  caption: str
  mp3: bytes


@dataclass(frozen=True, kw_only=True)
class RunReport:
  """All that a page shows of one run."""

  title: str
  outcome: Outcome
  subtitle: str = ""
  notices: Sequence[str] = ()
  checks: Sequence[Check] = ()
  figures: Mapping[str, object] = field(default_factory=dict)
  chart: Chart | None = None
  timings: Sequence[tuple[str, float, float]] = ()  # a name, ace-tiny's seconds and the baseline's
  rows: Sequence[Mapping[str, object]] = ()
  excerpts_title: str = ""
  excerpts: Sequence[Excerpt] = ()
  provenance: Mapping[str, object]
  details: Mapping[str, object] = field(default_factory=dict)


def data_url(data: bytes, mime: str) -> str:
  return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def formatted(value: object, name: str = "") -> str:
  """Formats a value for the page. `name` says whether a number is of bytes."""
  match value:
    case None:
      return "–"
    case bool():
      return "yes" if value else "no"
    case int() | float() if name.endswith("_bytes") and abs(value) < 1e18:
      return f"{value / 1e6:,.0f} MB"
    case float():
      return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
    case list() | tuple():
      return ", ".join(formatted(each) for each in value)
  return str(value)


def render(runs: Sequence[RunReport]) -> Iterator[str]:
  """The HTML, in pieces."""
  templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
  )
  templates.filters.update(formatted=formatted, data_url=data_url)
  sheets = files("ace_tiny.web") / "static" / "shell.css", files(__package__) / "report.css"
  style = "".join(sheet.read_text(encoding="utf-8") for sheet in sheets)
  return templates.get_template("report.html").generate(runs=runs, style=style)
