"""Reports on a take of an archive (a replay, a soak or plain `play`): its verdicts, its timeline and its sound."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from ace_tiny.checkpoint.model_choice import MINIATURE, SEEDED
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.archive.reader import DamagedArchive, RunHistory, Take
from composer.backends.base import MODEL_BACKENDS
from composer.drive.schema import EventKind
from composer.protocol.control import Status
from composer.status import shortcomings
from evidence.music.features import surviving_splices
from evidence.reports.page import CLOCK_STEPS_S, Chart, Check, Excerpt, Mark, Outcome, RunReport, Series, clock, formatted
from evidence.reports.spectrogram import ExcerptCutter, Spectrogram, choose_excerpts
from evidence.results import LOCAL_FOLDERS

AROUND_JOIN_S = 3
AROUND_JOIN_SAMPLES = AROUND_JOIN_S * SAMPLE_RATE
SCREEN_S, MAX_SCREENS, SCREEN_COLUMNS = 900, 12, 1600

GLYPHS = {"left": "◀", "right": "▶", None: "●"}
# Kinds that share a lane differ in shape.
SHAPES = {"stop": "■", "pause": "□", "arrival": "◆", "departure": "◇", "maneuver_ahead": "○", "approach": "△", "reroute": "✕"}
DIRECTION_STYLES = {"left": "cool", "right": "accent", None: "faint"}
ROLE_STYLES = {"verse": "cool", "prechorus": "good", "chorus": "accent", "bridge": "warn"}
# The lane of each event that is drawn. The others only say when one of these is over.
LANES: dict[EventKind, str] = {
  "curve": "Curves",
  "signal": "Signals",
  "lane_change": "Lane changes",
  "alert": "Alerts",
  **dict.fromkeys(("maneuver_ahead", "maneuver", "approach", "reroute"), "Navigation"),
  **dict.fromkeys(("stop", "go", "arrival", "pause", "departure"), "Stops and starts"),
}


@dataclass(frozen=True)
class SectionSpan:
  """When a section played, or what a later splice left of it."""

  start_s: float
  stop_s: float
  spliced: events.Spliced

  @property
  def name(self) -> str:
    return self.spliced.state or self.spliced.role or f"section {self.spliced.serial}"


def figures(status: Status) -> Mapping[str, object]:
  """The headline figures of a run."""
  loops = {"In loops": f"{formatted(status.loop_s)} s"} if status.loop_s else {}
  counts = {"Gestures": status.gestures, "Worker restarts": status.worker_restarts, "Rejected sections": status.rejected_sections}
  return {
    "Played": clock(status.seconds),
    "Sections made": status.sections,
    "Measured RTF": status.rtf,
    "Least buffer": f"{formatted(status.min_buffer_s)} s",
    "Underruns": status.underruns,
    "Fallback loops": status.fallback_loops,
    **loops,
  } | {name: count for name, count in counts.items() if count}


def read(take: Take, name: str) -> RunReport:
  status, opened, judged = take.status, take.opened, take.of(events.Judged)
  end_s = max(status.seconds, take.samples / SAMPLE_RATE)
  start_s = take.start_sample / SAMPLE_RATE if take.segments else 0
  sections = [section for section in _section_spans(take, end_s) if section.stop_s >= start_s]
  screens = min(max(1, (end_s - start_s) / SCREEN_S), MAX_SCREENS)
  chart = Chart("Timeline", end_s or 1, clock, CLOCK_STEPS_S, screens, start_s)
  joins = [pair for pair in pairwise(sections) if pair[1].start_s * SAMPLE_RATE < take.samples]
  _add_event_lanes(chart, take, sections)
  excerpts = _scan_audio(take, chart, choose_excerpts(joins)) if take.segments else []
  _add_buffer_lanes(chart, take, sections)

  notices = [words for name, words in shortcomings(status).items() if name == "error" or name in take.failed]
  if not take.whole:
    kept = clock((take.samples - take.start_sample) / SAMPLE_RATE)
    notices.append(f"The run was cut off or is still going. The archive has {kept} of its sound.")
  if take.start_sample:
    notices.append(
      f"The sound before {clock(take.start_sample / SAMPLE_RATE)} has been deleted, and some counts may start there."
    )
  if opened.composer in MODEL_BACKENDS and opened.model in (MINIATURE, SEEDED):
    notices.append("These weights are untrained. They make noise, not music.")
  some = f"{len(excerpts)} of the {len(joins)} joins" if len(excerpts) < len(joins) else "Each join"
  return RunReport(
    title=f"{'Play' if not judged else 'Replay' if take.of(events.Sensed) else 'Soak'}: {name}",
    subtitle=sections[0].spliced.caption if sections else "",
    outcome=_outcome(take),
    notices=notices,
    checks=_checks(judged[-1].checks) if judged else [],
    figures=figures(status),
    chart=chart,
    excerpts_title=f"{some}, from {AROUND_JOIN_S} s before",
    excerpts=excerpts,
    provenance={
      "composer": opened.composer,
      "model": LOCAL_FOLDERS.sub("", opened.model),
      **({"dit": opened.dit} if opened.composer == "ace" else {}),
      **status.provenance,
      "seed": status.seed,
      "clock": f"virtual, with a modelled RTF of {status.modelled_rtf:g}" if status.modelled_rtf else "real",
      "pcm_sha256": status.pcm_sha256 or None,
    },
  )


def _outcome(take: Take) -> Outcome:
  """It fails whatever `replay --stored` does, but for a run that may still be going."""
  judged, ended = take.of(events.Judged), take.status.phase == "ended"
  if take.failed or (judged and not judged[-1].passed) or ((judged or ended) and not take.whole):
    return "failed"
  return "passed" if judged else "no verdict" if ended else "unfinished"


def _checks(stored: list[dict[str, Any]]) -> list[Check]:
  try:
    return msgspec.convert(stored, list[Check])
  except msgspec.ValidationError as error:
    raise DamagedArchive(f"its verdicts cannot be read ({error})") from error


def _scan_audio(take: Take, chart: Chart, joins: list[tuple[SectionSpan, SectionSpan]]) -> list[Excerpt]:
  """Adds the spectrogram to the chart, and returns an excerpt of each join."""
  middles = [round(new.start_s * SAMPLE_RATE) for _, new in joins]
  at_sample = first = take.start_sample
  cutter = ExcerptCutter([(max(first, at - AROUND_JOIN_SAMPLES), min(at + AROUND_JOIN_SAMPLES, take.samples)) for at in middles])
  spectrogram = Spectrogram(round(chart.end * SAMPLE_RATE) - first, round(SCREEN_COLUMNS * chart.screens))
  for pcm in take.sound():
    cutter.add(at_sample, pcm)
    spectrogram.add(at_sample - first, pcm)
    at_sample += len(pcm)
  chart.lanes.append(spectrogram.lane())
  return [
    Excerpt(f"{clock(new.start_s)} · {old.name} → {new.name}", new.spliced.caption, mp3)
    for (old, new), mp3 in zip(joins, cutter.mp3s, strict=True)
  ]


def _section_spans(take: RunHistory, end_s: float) -> list[SectionSpan]:
  kept = surviving_splices(take)
  warm_up = take.positions[-1].warm_up
  starts_s = [max(take.output_sample(each.at_sample), warm_up + each.at_sample) / SAMPLE_RATE for each in kept]
  spans = zip(pairwise([*starts_s, end_s]), kept, strict=True)
  return [SectionSpan(start_s, min(stop_s, end_s), spliced) for (start_s, stop_s), spliced in spans if start_s < end_s]


def _add_event_lanes(chart: Chart, take: RunHistory, sections: list[SectionSpan]) -> None:
  """Adds the lanes of the drive, and of what the composer made of it."""
  sensed = take.of(events.Sensed)
  speeds = [(each.heard_s, 3.6 * (each.event.speed_mps or 0)) for each in sensed if each.event.kind == "speed"]
  chart.plot("Speed", "km/h", Series("", speeds))
  for lane in dict.fromkeys(LANES.values()):
    in_lane = [each for each in sensed if LANES.get(each.event.kind) == lane]
    chart.mark(lane, [_moment(each.heard_s, each.event.kind, each.event.direction) for each in in_lane])
  chart.mark("Gestures", [_moment(each.slot_s, each.name, each.direction) for each in take.of(events.Gestured)])
  chart.mark("Steering and faults", list(_incidents(take)))
  chart.mark("Sections", [_span(each) for each in sections])


def _add_buffer_lanes(chart: Chart, take: RunHistory, sections: list[SectionSpan]) -> None:
  """Adds the lanes of how far ahead the music was, and how fast it was made."""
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


def _moment(t_s: float, kind: str, direction: str | None) -> Mark:
  return _mark(
    t_s, SHAPES.get(kind, GLYPHS[direction]), f"{kind.replace('_', ' ')} {direction or ''}".strip(), DIRECTION_STYLES[direction]
  )


def _mark(t_s: float, glyph: str, meaning: str, style: str, detail: str = "") -> Mark:
  return Mark(t_s, None, glyph, meaning, f"{clock(t_s)} {meaning}{detail and ': '}{detail}", style)


def _span(section: SectionSpan) -> Mark:
  spliced = section.spliced
  heard = ([f"{spliced.grid.bpm:.0f} BPM"] if spliced.grid.sure else []) + ([str(spliced.key.name)] if spliced.key.sure else [])
  hint = ", ".join([f"{clock(section.start_s)} {section.name}", *heard]) + f": {spliced.caption}"
  meaning = spliced.role or "a section with no role"
  return Mark(section.start_s, section.stop_s, section.name, meaning, hint, ROLE_STYLES.get(spliced.role, "faint"))


def _incidents(take: RunHistory) -> Iterator[Mark]:
  """Faults and commands. Each is placed from the position before it, as the log's own clock also counts the prebuffering."""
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
      case events.Commanded(steer, source=source) if source != "move":
        given = (f"{name} {value}" for name in steer.__struct_fields__ if (value := getattr(steer, name)) is not None)
        yield _mark(t_s, "◆", "steered" if source == "listener" else f"steered by the {source}", "cool", ", ".join(given))
