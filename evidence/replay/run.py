"""The two runs of a replay: the drive as it was, and the same drive with another future."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ace_tiny.audio.files import read_blocks
from ace_tiny.units import SAMPLE_RATE
from composer.archive.history import History
from composer.daemon.brief import Brief
from composer.daemon.session import Session, Setup
from composer.drive.events import RESTS
from composer.drive.feeds import RecordedFeed
from composer.drive.reading import Reading
from composer.drive.recording import Recording, watch, without_rests
from composer.gestures.performer import GESTURES
from composer.renderer.spec import Destination
from composer.renderer.stems import STEMS
from evidence.music.features import FeatureExtractor, Features

LATEST_FORK_S = 90.0  # The second run has to compose this much again.
HEARD_WITHIN_S = 1.0  # of its event, for a gesture

Runner = Callable[[Session], object]


@dataclass(frozen=True)
class Fork:
  at_s: float
  history: History


def fork_s(recording: Recording) -> float:
  """In the first half of the first trip, and just after a gesture if there is one: that is when a glance ahead would show."""
  latest_s = min(LATEST_FORK_S, recording.duration_s / 2, *(event.t for event in recording.events if event.kind in RESTS))
  heard_s = [event.t + HEARD_WITHIN_S for event in recording.events if event.kind in GESTURES]
  return max((t_s for t_s in heard_s if t_s <= latest_s), default=latest_s)


def play(recording: Recording, brief: Brief, setup: Setup, mark_s: float, runner: Runner) -> History:
  history = History(events=[])
  setup = replace(
    setup,
    feed=RecordedFeed(without_rests(recording.events)),
    destination=msgspec.structs.replace(setup.destination, mark_sample=int(mark_s * SAMPLE_RATE)),
    listeners=(*setup.listeners, lambda event, _: history.events.append(event)),
  )
  runner(Session(brief, setup))
  return history


def play_and_listen(recording: Recording, brief: Brief, setup: Setup, mark_s: float, runner: Runner) -> tuple[History, Features]:
  """The music is judged by its own stem, without the gestures."""
  with tempfile.TemporaryDirectory() as scratch:
    stems, extractor = setup.destination.stems or scratch, FeatureExtractor()
    destination = msgspec.structs.replace(setup.destination, stems=stems)
    history = play(recording, brief, replace(setup, destination=destination), mark_s, runner)
    for pcm in read_blocks(music) if (music := Path(stems, STEMS[0])).exists() and history.status.seconds else ():
      extractor.add(pcm)
  return history, extractor.finish()


def play_fork(readings: Iterable[Reading], brief: Brief, setup: Setup, at_s: float, runner: Runner) -> Fork:
  """From the readings again, with a new worker and renderer, and to no output."""
  unheard = replace(setup, destination=Destination(), listeners=())
  return Fork(at_s, play(watch(_forked(readings, at_s)), brief, unheard, at_s, runner))


def _forked(readings: Iterable[Reading], at_s: float) -> Iterator[Reading]:
  """After `at_s`, two seconds in which everything happens at once."""
  yield from itertools.takewhile(lambda reading: reading.t <= at_s, readings)
  for step in range(20):
    yield Reading(
      t=at_s + 1e-4 + step / 10, speed_mps=45.0, yaw_rate_rps=-1.0, left_blinker=True, remaining_s=9.0, alert=step < 9
    )
