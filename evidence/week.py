"""Plays a week of radio on the virtual clock, with a schedule, requests, retention and restarts, and checks that nothing grows.

  python -m evidence.week --record results

It runs in one process, in minutes, so no sound is computed. These run as in `play`: the scheduler and its policy, steering, the
schedule and the queue, the playback buffer, the status, the page's state, the archive's log and latents, retention and resuming.
These are scripted: the model (a constant), the analysis of a section (a steady level and beat), the mixer (left out) and the
audio's encoder (each segment is the same 10 s of silence). The clock steps by up to 5 s, and there is no bank. The soak covers
the sound and the processes.
"""

import contextlib
import hashlib
import itertools
import os
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from zoneinfo import ZoneInfo

import click
import msgspec
import numpy as np
import psutil

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.audio.files import audio_bytes
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import Finite
from ace_tiny.errors import Failure
from ace_tiny.prompt import Prompt
from ace_tiny.system.heap import limit_heap_growth
from ace_tiny.system.machine import open_handles
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from composer import events
from composer.archive import schema
from composer.archive.reader import read_takes
from composer.archive.resume import last_take
from composer.archive.retention import Retention
from composer.archive.writer import SEGMENT_SAMPLES, ArchiveWriter
from composer.backends.base import GEOMETRY
from composer.cli.resume import resumption, with_digest
from composer.cli.run_options import chosen_score
from composer.daemon import clocks
from composer.daemon.drive_scoring import DriveScorer
from composer.daemon.run_config import RunConfig
from composer.daemon.scheduler import Scheduler
from composer.daemon.session import LOG_POSITION_EVERY_S
from composer.daemon.steering import Steering
from composer.daemon.supervisor import Delivered
from composer.drive.event_feeds import RecordedFeed
from composer.live.page_state import PageState
from composer.music import acceptance
from composer.music.acceptance import CheckedSection
from composer.music.loudness import BandPowers
from composer.protocol.control import Steer
from composer.protocol.renderer import Advance, Position, Sound, Splice, ToRenderer
from composer.protocol.worker import Compose, Geometry, Ready, Section, Timing
from composer.renderer.playback_buffer import PlaybackBuffer
from composer.status import StatusTracker
from evidence.results import Report, measuring_command
from evidence.verdict import Verdict, at_most, report_of

ZONE = ZoneInfo("Europe/Berlin")
START = datetime(2026, 3, 23, tzinfo=ZONE)  # a Monday. The clocks skip from 02:00 to 03:00 on the Sunday.
SCORE = """
timezone = "Europe/Berlin"
key = "A minor"
schedule = [
  { at = "02:30", state = "night" },
  { at = "6 am", days = "mon-fri", state = "work", for = "40 min" },
  { state = "rest", for = "20 min" },
  { at = "09:00", days = "weekends", state = "rest" },
  { at = "18:30", state = "evening" },
]
[states]
night = { caption = "ambient", bpm = 64 }
work = { caption = "minimal techno", bpm = 124 }
rest = { caption = "acoustic guitar", bpm = 72 }
evening = { caption = "jazz trio", bpm = 100 }
"""
DAY_S = 86_400
TAKES = (0.5, 0.25, 0.75, 5.0, 0.5)  # the lengths of the runs, in days of a week. Each ends as in a power cut.
OUTAGE_S = 60.0
STEP_S = 5.0
READINGS = 168
LISTEN_EVERY_S, LISTEN_AT_S = 600, 300  # The schedule changes on multiples of the first.
REQUEST_EVERY_S, REQUEST_AT_S, HOLD_S = 3600, 2730, 60.0
RTF = 0.3
COUNTS = ("sections", "faults", "resumed", "listened", "off_schedule", "requests", "requests_heard")
MAX_GROWTH = 0.05
MAX_NEW_OBJECTS = 2000  # A week has ten times as many sections.

SCRIPTED = msgspec.structs.replace(GEOMETRY, state_width=3)
PROVENANCE = {"backend": "scripted", "untrained": "yes"}


def scheduled_state(unix_s: float) -> str:
  """What SCORE says, worked out from the clock on the wall alone."""
  wall = datetime.fromtimestamp(unix_s, ZONE)
  hour, weekend = wall.hour + wall.minute / 60, wall.weekday() >= 5
  if not 2.5 <= hour < 18.5:
    return "evening"
  if hour < (9 if weekend else 6):
    return "night"
  return "rest" if weekend or wall.minute >= 40 else "work"


class ScriptedMusic:
  """Stands in for the model, and for the checks that read a section's samples."""

  def __init__(self) -> None:
    self._pcm = np.full((max(SCRIPTED.window_frames) * SCRIPTED.frame_samples, CHANNELS), 0.1, np.float32)
    self._bands = BandPowers.of(np.random.default_rng(0).normal(0, 0.1, (2 * SAMPLE_RATE, CHANNELS)).astype(np.float32)).bands

  def compose(self, request: Compose) -> Section:
    start, stop = request.span(SCRIPTED)
    state = np.full((request.kept_frames - start, SCRIPTED.state_width), request.serial, np.float32)
    pcm = self._pcm[: (stop - start) * SCRIPTED.frame_samples]
    return Section(serial=request.serial, state=state, pcm=pcm, timing=Timing(0.0))

  def measured(self, section: Section, request: Compose, geometry: Geometry) -> CheckedSection:
    return CheckedSection(section, BandPowers(self._bands.copy()), request.final)

  @staticmethod
  def analysed(checked: CheckedSection, prompt: Prompt, start_s: float, previous: BeatGrid) -> CheckedSection:
    bpm = prompt.bpm or 120
    beats_s = start_s + np.arange(0, len(checked.section.pcm) / SAMPLE_RATE, 60 / bpm)
    return replace(checked, grid=BeatGrid(bpm, tuple(beats_s.tolist()), confidence=1.0, bar_confidence=1.0))


class ScriptedRenderer:
  """Plays through the real buffer, with no mixer, and stores each segment as silence."""

  def __init__(self, paths: schema.TakePaths, began_s: float):
    self._paths, self._began_s = paths, began_s
    self._buffer = PlaybackBuffer()
    self._played = self._refused = self._segments = 0
    silence = np.zeros((SEGMENT_SAMPLES, CHANNELS), np.float32)
    self._flac, self._sha256 = audio_bytes([silence], AudioFormat("flac")), hashlib.sha256(silence.data).hexdigest()

  def take(self, message: ToRenderer) -> None:
    if isinstance(message, Splice) and not self._buffer.splice(message):
      self._refused = message.revision
    while isinstance(message, Advance) and self._played < message.until_sample:
      self._played += len(self._buffer.read(min(SAMPLE_RATE // 2, message.until_sample - self._played)))
    while (self._segments + 1) * SEGMENT_SAMPLES <= self._played:
      self._store_segment()

  def position(self) -> Position:
    buffer = self._buffer
    return Position(
      played=self._played,
      head=buffer.head,
      committed=buffer.committed,
      queued=buffer.end,
      accepted_revision=buffer.revision,
      refused_revision=self._refused,
      fallback_loops=buffer.loops,
      underruns=buffer.underruns,
    )

  def _store_segment(self) -> None:
    self._segments += 1
    until_sample = self._segments * SEGMENT_SAMPLES
    (path := self._paths.segment(self._segments)).write_bytes(self._flac)
    os.utime(path, (0, self._began_s + until_sample / SAMPLE_RATE))
    segment = schema.Segment(number=self._segments, until_sample=until_sample, pcm_sha256=self._sha256, own_sha256=self._sha256)
    schema.append(self._paths.log, segment)


class Reading(NamedTuple):
  """What the process and the archive hold at one time."""

  at_s: float  # from START
  take: int
  memory_bytes: int
  objects: int  # Python's allocated blocks, in which a small leak shows long before it does in the memory
  handles: int  # files and threads
  disk_bytes: int
  files: int


@dataclass
class Station:
  """Plays one take after another into an archive, and notes what the checks need."""

  folder: Path
  seconds: float
  retention: Retention | None
  listeners: Sequence[events.Listener] = ()
  now_s: float = field(default_factory=START.timestamp)
  readings: list[Reading] = field(default_factory=list)
  counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
  _music: ScriptedMusic = field(default_factory=ScriptedMusic)

  @property
  def archive(self) -> Path:
    return self.folder / "archive"

  def play(self) -> None:
    (self.folder / "radio.toml").write_text(SCORE)
    music = self._music
    with (
      mock.patch.multiple(
        acceptance, measured=music.measured, analysed=music.analysed, trimmed_to_sound=lambda kept, *_, **__: kept
      ),
      mock.patch.object(clocks, "MAX_STEP_S", STEP_S),
    ):
      for share in itertools.accumulate(days / sum(TAKES) for days in TAKES):
        self._play_take(until_s=START.timestamp() + share * self.seconds)
        with (self.archive / schema.LOG).open("ab") as file:
          file.write(b'{"kind":"heard","posi')
        self.now_s += OUTAGE_S

  def _config(self) -> tuple[RunConfig, schema.MusicOptions]:
    """As `play` starts: from the archive's end, in the schedule's state."""
    music, resumed = schema.MusicOptions(score=str(self.folder / "radio.toml")), None
    if take := last_take(self.archive):
      music, score, resumed = resumption(take, music, None)
      self.counts["resumed"] += len(resumed.rows) == SCRIPTED.prefix_frames
    else:
      score = chosen_score(None, None, music.score)
      music = with_digest(music, score)
    assert score.schedule
    score = replace(score, opening=score.state(score.schedule.at(self.now_s).state)[0])
    return RunConfig(score=score, seed=0, resumed=resumed, schedule_start_s=self.now_s), music

  def _play_take(self, until_s: float) -> None:
    began_s = self.now_s
    config, music = self._config()
    writer = ArchiveWriter(
      self.archive,
      "ace",
      ModelChoice(),
      resumed=True,
      paced=False,
      music=music,
      retention=self.retention,
      wall_clock=self._wall_s,
    )
    renderer, clock = ScriptedRenderer(writer.paths, began_s), clocks.VirtualClock(RTF)
    tracker, page, feed = StatusTracker(), PageState(), RecordedFeed([])
    run_log = events.EventLog(clock.now_s, [tracker, writer, lambda event, _: page.on_event(event), *self.listeners])
    delivered: list[Delivered] = [Ready(geometry=SCRIPTED, provenance=PROVENANCE, timbre=None, prepare_s=0.0)]
    scheduler = Scheduler(config, run_log, lambda request: delivered.append(self._music.compose(request)), renderer.take)
    steering, drive = Steering(scheduler, feed, paced=True, wall_clock=None), DriveScorer(scheduler, feed)
    run_log.add(events.Began(seed=0, modelled_rtf=RTF, target=events.TargetRecord.of(config.score.opening)))
    run_log.add(events.WorkerReady(geometry=SCRIPTED, provenance=PROVENANCE, after_s=0.0))

    with contextlib.closing(writer):
      while self.now_s < until_s:
        arrived, delivered = delivered, []
        clock.step(scheduler, drive, arrived, renderer.position(), steering)
        position = renderer.position()
        if not scheduler.offer and began_s + position.played / SAMPLE_RATE >= self.now_s + LOG_POSITION_EVERY_S:
          before_s, self.now_s = self.now_s, began_s + position.played / SAMPLE_RATE
          scheduler.on_position(position)
          run_log.add(events.Heard(position))
          self._on_time(before_s, writer.paths.take, tracker, page, steering)
    status = tracker.status()
    self.counts["sections"] += status.sections
    self.counts["faults"] += status.underruns + status.fallback_loops + bool(writer.error)

  def _wall_s(self) -> float:
    return self.now_s

  def _on_time(self, before_s: float, take: int, tracker: StatusTracker, page: PageState, steering: Steering) -> None:
    """Do what has come due since `before_s`."""

    def due(every_s: float, at_s: float = 0.0) -> bool:
      return (before_s - START.timestamp() - at_s) // every_s < (self.now_s - START.timestamp() - at_s) // every_s

    if due(60):
      status = tracker.status()
      page.on_sound(Sound(np.zeros((0, CHANNELS), np.float32), round(status.seconds * SAMPLE_RATE)))
      page.on_status(status)
    if due(LISTEN_EVERY_S, LISTEN_AT_S):
      self.counts["listened"] += 1
      self.counts["off_schedule"] += tracker.status().state != scheduled_state(self.now_s)
    if due(REQUEST_EVERY_S, REQUEST_AT_S):
      self.counts["requests"] += 1
      steering.steer(Steer(caption=f"request {self.counts['requests']}", queue=True, hold_s=HOLD_S), latency_s=0.0)
    if due(REQUEST_EVERY_S, REQUEST_AT_S + HOLD_S):
      self.counts["requests_heard"] += tracker.status().caption == f"request {self.counts['requests']}"
    if due(self.seconds / READINGS):
      self.readings.append(self._reading(take))

  def _reading(self, take: int) -> Reading:
    process = psutil.Process()
    held = process.memory_info().rss, sys.getallocatedblocks(), open_handles(process) + threading.active_count()
    disk_bytes = files = 0
    for folder in (self.archive, self.archive / schema.AUDIO, self.archive / schema.LATENTS):
      with os.scandir(folder) as entries:
        for entry in entries:
          with contextlib.suppress(FileNotFoundError):  # Retention is at work.
            disk_bytes += entry.stat().st_size if entry.is_file() and not entry.name.startswith(".") else 0
            files += 1
    return Reading(self.now_s - START.timestamp(), take, *held, disk_bytes, files)


def memory_checks(readings: list[Reading]) -> dict[str, Verdict]:
  """A restart would hide a leak, so these compare the second fifth of the longest take with its last.

  Each takes the least reading, since one that meets retention at work also counts its list of files.
  """
  longest = [reading for reading in readings if reading.take == 1 + TAKES.index(max(TAKES))]
  fifth = len(longest) // 5

  def ends(name: str) -> dict[str, float]:
    parts = {"early": longest[fifth : 2 * fifth], "late": longest[-fifth:]}
    return {when: min(getattr(reading, name) for reading in part) for when, part in parts.items()}

  memory, objects, handles = ends("memory_bytes"), ends("objects"), ends("handles")
  return {
    "memory": at_most(MAX_GROWTH, memory["late"] / memory["early"] - 1, "the share by which resident memory grew", **memory),
    "objects": at_most(MAX_NEW_OBJECTS, objects["late"] - objects["early"], "Python objects that were added", **objects),
    "handles": at_most(1, handles["late"] - handles["early"], "open files and threads that were added", **handles),
  }


def disk_checks(readings: list[Reading]) -> dict[str, Verdict]:
  """Retention has set in by the second seventh. Nothing later may be larger."""
  seventh = len(readings) // 7
  verdicts = {}
  for name, words in (("disk_bytes", "size"), ("files", "number of files")):
    early, late = (max(getattr(each, name) for each in part) for part in (readings[: 2 * seventh], readings[2 * seventh :]))
    verdicts[name] = at_most(
      MAX_GROWTH, late / early - 1, f"the share by which the archive's peak {words} grew", early=early, late=late
    )
  return verdicts


def archive_check(station: Station) -> Verdict:
  """The archive opens, its oldest sound is intact, and it holds what retention was to keep."""
  try:
    takes = [take for take in read_takes(station.archive) if take.segments]
    list(itertools.islice(takes[0].sound(), 2))
  except Failure as error:
    return Verdict("failed", str(error))
  kept_s = sum(take.samples - take.start_sample for take in takes) / SAMPLE_RATE
  wanted_s = station.retention.max_age_s if station.retention else station.seconds
  return at_most(
    OUTAGE_S + 2 * SEGMENT_SAMPLES / SAMPLE_RATE, abs(kept_s - wanted_s), "seconds off the sound to keep", kept_s=kept_s
  )


def judge(station: Station) -> Report:
  counts = station.counts
  verdicts = {
    **memory_checks(station.readings),
    **disk_checks(station.readings),
    "archive": archive_check(station),
    "schedule": at_most(0, counts["off_schedule"], "times that another state was playing", of=counts["listened"]),
    "requests": at_most(
      0, counts["requests"] - counts["requests_heard"], "requests not playing a minute later", of=counts["requests"]
    ),
    "restarts": at_most(0, len(TAKES) - 1 - counts["resumed"], "restarts that did not go on from the archive", of=len(TAKES) - 1),
    "sound": at_most(0, counts["faults"], "underruns, fallback loops and failures of the archive"),
  }
  return report_of(
    verdicts,
    clock=f"virtual, with a modelled RTF of {RTF:g}",
    scripted="the model, the analysis of sections, the mixer and the audio's encoder",
    days=station.seconds / DAY_S,
    sections=counts["sections"],
    sevenths=[reading._asdict() for reading in station.readings[:: -READINGS // 7][::-1]],
  )


@measuring_command("evidence.week")
@click.option(
  "--days", type=Finite(0.04, 366), default=7.0, help="How long to play. The restarts and the retention scale with it."
)
@click.option("--keep/--keep-all", default=True, help="Keep the last seventh, or else everything, which must fail.")
def main(days: float, keep: bool) -> tuple[str, Report]:
  """Play a week of radio on the virtual clock, and check that memory and disk stay flat."""
  limit_heap_growth()
  with tempfile.TemporaryDirectory(prefix="week-") as folder:
    station = Station(Path(folder), days * DAY_S, Retention(max_age_s=days * DAY_S / 7) if keep else None)
    station.play()
    return "week", judge(station) | {"cpu_s": round(time.process_time())}


if __name__ == "__main__":
  main()
