"""Replays a recorded drive, and judges the run.

A replay plays the drive as it was, and then its start again with another future. If the sound before the fork differs, the
composer has looked ahead.
"""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ace_tiny.audio.files import read_blocks
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.archive.reader import RunHistory
from composer.cli.terminal import run_session
from composer.daemon.run_config import RunConfig
from composer.daemon.session import Session, SessionSetup
from composer.drive.event_feeds import RecordedDrive, RecordedFeed, detect_events, without_rests
from composer.drive.schema import RESTS, Reading
from composer.music.gestures import GESTURES
from composer.protocol.renderer import LATE_S
from composer.renderer.outputs import STEMS
from composer.renderer.spec import Destination
from evidence.music import checks as music
from evidence.music.features import FeatureExtractor, Features
from evidence.verdict import Verdict, at_most, not_run, underruns, with_verdicts

LATEST_FORK_S = 90.0  # The second run has to compose this much again.
HEARD_WITHIN_S = 1.0  # of its event, for a gesture


@dataclass(frozen=True)
class Fork:
  """The second run of a replay, whose drive is the same until `at_s`."""

  at_s: float
  history: RunHistory


def fork_s(recording: RecordedDrive) -> float:
  """Where to fork: in the first half of the first trip, and just after any gesture, which is when a look ahead would show."""
  latest_s = min(LATEST_FORK_S, recording.duration_s / 2, *(event.t for event in recording.events if event.kind in RESTS))
  heard_s = [event.t + HEARD_WITHIN_S for event in recording.events if event.kind in GESTURES]
  return max((t_s for t_s in heard_s if t_s <= latest_s), default=latest_s)


def play(recording: RecordedDrive, config: RunConfig, setup: SessionSetup, mark_s: float) -> RunHistory:
  """Play a drive. The sound before `mark_s` gets a digest of its own."""
  history = RunHistory(events=[])
  setup = replace(
    setup,
    feed=RecordedFeed(without_rests(recording.events)),
    destination=msgspec.structs.replace(setup.destination, mark_sample=int(mark_s * SAMPLE_RATE)),
    listeners=(*setup.listeners, lambda event, _: history.events.append(event)),
  )
  run_session(Session(config, setup))
  return history


def play_and_measure(
  recording: RecordedDrive, config: RunConfig, setup: SessionSetup, mark_s: float
) -> tuple[RunHistory, Features]:
  """Play a drive, and measure its music. That is judged by its own stem, without the gestures."""
  with tempfile.TemporaryDirectory() as scratch:
    stems = setup.destination.stems or scratch
    destination = msgspec.structs.replace(setup.destination, stems=stems)
    history = play(recording, config, replace(setup, destination=destination), mark_s)
    extractor = FeatureExtractor()
    music_stem = Path(stems, STEMS[0])
    for pcm in read_blocks(music_stem) if music_stem.exists() and history.status.seconds else ():
      extractor.add(pcm)
  return history, extractor.finish()


def play_fork(readings: Iterable[Reading], config: RunConfig, setup: SessionSetup, at_s: float) -> Fork:
  """Play the forked drive from its readings, with a new worker and renderer, and to no output."""
  unheard = replace(setup, destination=Destination(), listeners=())
  return Fork(at_s, play(detect_events(_forked(readings, at_s)), config, unheard, at_s))


def _forked(readings: Iterable[Reading], at_s: float) -> Iterator[Reading]:
  """After `at_s`, two seconds in which everything happens at once."""
  yield from itertools.takewhile(lambda reading: reading.t <= at_s, readings)
  for step in range(20):
    yield Reading(
      t=at_s + 1e-4 + step / 10, speed_mps=45.0, yaw_rate_rps=-1.0, left_blinker=True, remaining_s=9.0, alert=step < 9
    )


def loops(run: RunHistory) -> Verdict:
  return at_most(0, run.status.fallback_loops, "fallback loops", loop_s=run.status.loop_s, min_buffer_s=run.status.min_buffer_s)


def gestures(run: RunHistory) -> Verdict:
  """Every gesture was played, and in its slot."""
  if not (sent := run.of(events.Gestured)):
    return not_run("nothing in this drive calls for a gesture")
  status = run.status
  on_beat = sum(gesture.on_beat for gesture in sent)
  late = status.late_gestures + max(0, len(sent) - status.gestures)
  measure = f"gestures that were lost, or began over {1000 * LATE_S:g} ms behind their slot"
  return at_most(0, late, measure, gestures=len(sent), on_beat=on_beat, latest_s=status.latest_gesture_s)


def future(run: RunHistory) -> Verdict:
  """By the log's own account, nothing was answered before it happened."""
  early = [sensed.heard_s < sensed.event.t for sensed in run.of(events.Sensed)]
  early += [gesture.slot_s < gesture.cause_s for gesture in run.of(events.Gestured)]
  return at_most(0, sum(early), "events taken, and gestures played, before their time", of=len(early))


def ending(run: RunHistory) -> Verdict:
  """The music lasted to the end of the drive, and its ending was played out."""
  rests = run.of(events.Rested)
  status = run.status
  if status.error or not rests or not any(sensed.event.kind == "end" for sensed in run.of(events.Sensed)):
    return Verdict("failed", f"the music ended at {status.seconds:g} s, before the drive did. {status.error or ''}".strip())
  return at_most(0, max(0.0, rests[-1].until_s - status.seconds), f"seconds of the closing {rests[-1].how} that were cut off")


def causality(run: RunHistory, fork: Fork | str) -> Verdict:
  """Nothing before the fork depends on what came after it. `fork` may be the reason why there is none."""
  if isinstance(fork, str):
    return not_run(fork)
  digest, other = (each.of(events.Heard)[-1].position.marked_sha256 for each in (run, fork.history))
  if not (digest and other):
    return Verdict("failed", f"a run ended before {fork.at_s:g} s. {fork.history.status.error or ''}".strip())
  differing = (digest != other) + (_requests(run, fork.at_s) != _requests(fork.history, fork.at_s))
  measure = f"of the sound and the requests before {fork.at_s:g} s, how many change when the drive after it does"
  return at_most(0, differing, measure, at_s=fork.at_s, pcm_sha256=digest, forked_pcm_sha256=other)


def _requests(run: RunHistory, before_s: float) -> list[events.Requested]:
  began_s = run.of(events.Playing)[0].t_s
  # The renderer runs up to one block ahead of the clock.
  return [request for request in run.of(events.Requested) if request.t_s - began_s < before_s - 0.02]


def report(run: RunHistory, fork: Fork | str, recording: RecordedDrive, features: Features) -> dict[str, Any]:
  """The run's status with every verdict, and a summary of the drive."""
  verdicts = {check.__name__: check(run) for check in (underruns, loops, gestures, future, ending)}
  verdicts["causality"] = causality(run, fork)
  verdicts |= music.verdicts(run, features)
  rests = run.of(events.Rested)
  return with_verdicts(run.status, verdicts) | {
    "drive_s": round(recording.duration_s, 3),
    "skipped_s": recording.skipped_s,
    "events": dict(Counter(event.kind for event in recording.notable)),
    "ending": rests[-1].how if rests else None,
  }
