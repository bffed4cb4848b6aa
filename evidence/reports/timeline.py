"""A take's log as lanes, all on the clock of its output."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.archive.reader import RunHistory
from composer.drive.events import Kind
from evidence.reports.charts import Chart, Mark, Series, clock

GLYPHS = {"left": "◀", "right": "▶", None: "●"}
# Kinds that share a lane differ in shape.
SHAPES = {"stop": "■", "pause": "□", "arrival": "◆", "departure": "◇", "maneuver_ahead": "○", "approach": "△", "reroute": "✕"}
STYLES = {"left": "cool", "right": "accent", None: "faint"}
ROLES = {"verse": "cool", "prechorus": "good", "chorus": "accent", "bridge": "warn"}
# The lane of each event that is drawn. The others only say when one of these is over.
LANES: dict[Kind, str] = {
  "curve": "Curves",
  "signal": "Signals",
  "lane_change": "Lane changes",
  "alert": "Alerts",
  **dict.fromkeys(("maneuver_ahead", "maneuver", "approach", "reroute"), "Navigation"),
  **dict.fromkeys(("stop", "go", "arrival", "pause", "departure"), "Stops and starts"),
}


@dataclass(frozen=True)
class Played:
  """A section, or what a later splice left of it."""

  start_s: float
  stop_s: float
  spliced: events.Spliced

  @property
  def name(self) -> str:
    return self.spliced.state or self.spliced.role or f"section {self.spliced.serial}"


def played_sections(take: RunHistory, end_s: float) -> list[Played]:
  kept: list[events.Spliced] = []
  for spliced in take.of(events.Spliced):
    while kept and kept[-1].at_sample >= spliced.at_sample:
      kept.pop()
    kept.append(spliced)
  warm_up = take.positions[-1].warm_up
  starts_s = [max(take.output_sample(each.at_sample), warm_up + each.at_sample) / SAMPLE_RATE for each in kept]
  spans = zip(pairwise([*starts_s, end_s]), kept, strict=True)
  return [Played(start_s, min(stop_s, end_s), spliced) for (start_s, stop_s), spliced in spans if start_s < end_s]


def add_causes(chart: Chart, take: RunHistory, sections: list[Played]) -> None:
  """The drive, and what the composer made of it."""
  sensed, marks = take.of(events.Sensed), defaultdict[str, list[Mark]](list)
  speeds = [(each.heard_s, 3.6 * (each.event.speed_mps or 0)) for each in sensed if each.event.kind == "speed"]
  chart.plot("Speed", "km/h", Series("", speeds))
  for each in sensed:
    if (kind := each.event.kind) in LANES:
      marks[LANES[kind]].append(_moment(each.heard_s, kind, each.event.direction))
  for name in dict.fromkeys(LANES.values()):
    chart.mark(name, marks[name])
  chart.mark("Gestures", [_moment(each.slot_s, each.name, each.direction) for each in take.of(events.Gestured)])
  chart.mark("Steering and faults", list(_incidents(take)))
  chart.mark("Sections", [_span(each) for each in sections])


def add_supply(chart: Chart, take: RunHistory, sections: list[Played]) -> None:
  """How far ahead the music was, and how fast it was made."""
  heard = [position for position in take.positions if position.played]
  buffered = [(each.played / SAMPLE_RATE, (each.queued - each.committed) / SAMPLE_RATE) for each in heard]
  chart.plot("Buffer", "seconds", Series("", buffered, "good"))
  took_s = {each.serial: each.timing.prepare_s + each.timing.compose_s for each in take.of(events.Composed)}
  measured = [
    (t_s, took_s[each.spliced.serial] / each.spliced.new_s)
    for each in sections
    if each.spliced.serial in took_s and each.spliced.new_s > 0
    for t_s in (each.start_s, each.stop_s)
  ]
  modelled = take.status.modelled_rtf
  level = Series("modelled" if modelled else "real time", [(t_s, modelled or 1) for t_s in (0, chart.end)], "faint dashed")
  chart.plot("RTF", "", Series("measured", measured, "accent"), level)


def _moment(t_s: float, kind: str, side: str | None) -> Mark:
  return _mark(t_s, SHAPES.get(kind, GLYPHS[side]), f"{kind.replace('_', ' ')} {side or ''}".strip(), STYLES[side])


def _mark(t_s: float, glyph: str, meaning: str, style: str, detail: str = "") -> Mark:
  return Mark(t_s, None, glyph, meaning, f"{clock(t_s)} {meaning}{detail and ': '}{detail}", style)


def _span(section: Played) -> Mark:
  spliced = section.spliced
  heard = ([f"{spliced.grid.bpm:.0f} BPM"] if spliced.grid.sure else []) + ([str(spliced.key.name)] if spliced.key.sure else [])
  hint = ", ".join([f"{clock(section.start_s)} {section.name}", *heard]) + f": {spliced.caption}"
  meaning = spliced.role or "a section with no role"
  return Mark(section.start_s, section.stop_s, section.name, meaning, hint, ROLES.get(spliced.role, "faint"))


def _incidents(take: RunHistory) -> Iterator[Mark]:
  """Each is placed from the last position before it, since the log's own clock also counts the prebuffering."""
  last, began = events.Heard(take.positions[0]), False
  for event in take.events:
    t_s = last.position.played / SAMPLE_RATE + (event.t_s - last.t_s if began else 0)
    match event:
      case events.Playing():
        last, began = events.Heard(last.position, t_s=event.t_s), True
      case events.Heard(now):
        for glyph, what, count in (("▼", "underrun", "underruns"), ("▲", "fallback loop", "fallback_loops")):
          if getattr(now, count) > getattr(last.position, count):
            yield _mark(t_s, glyph, what, "bad")
        last = event
      case events.WorkerLost(reason):
        yield _mark(t_s, "✕", "worker lost", "bad", reason)
      case events.Rejected(_, reason):
        yield _mark(t_s, "●", "section rejected", "warn", reason)
      case events.Late():
        yield _mark(t_s, "○", "a splice came too late", "warn")
      case events.Commanded(steer):
        given = (f"{name} {value}" for name in steer.__struct_fields__ if (value := getattr(steer, name)) is not None)
        yield _mark(t_s, "◆", "steered", "cool", ", ".join(given))
