"""What a replay must show to pass.

The two runs of a replay: the drive as it was, and the same drive with another future.
"""

import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ace_tiny.audio.files import read_blocks
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.archive.reader import RunHistory
from composer.daemon.run_config import RunConfig
from composer.daemon.session import Session, SessionSetup
from composer.drive.events import RESTS
from composer.drive.feeds import RecordedDrive, RecordedFeed, watch, without_rests
from composer.drive.reading import Reading
from composer.music.gestures import GESTURES
from composer.protocol.renderer import LATE_S
from composer.renderer.outputs import STEMS
from composer.renderer.spec import Destination
from evidence.music import checks as music
from evidence.music.features import FeatureExtractor, Features
from evidence.verdict import Verdict, at_most, not_run, with_verdicts

LATEST_FORK_S = 90.0  # The second run has to compose this much again.
HEARD_WITHIN_S = 1.0  # of its event, for a gesture

Runner = Callable[[Session], object]


@dataclass(frozen=True)
class Fork:
  at_s: float
  history: RunHistory


def fork_s(recording: RecordedDrive) -> float:
  """In the first half of the first trip, and just after a gesture if there is one: that is when a glance ahead would show."""
  latest_s = min(LATEST_FORK_S, recording.duration_s / 2, *(event.t for event in recording.events if event.kind in RESTS))
  heard_s = [event.t + HEARD_WITHIN_S for event in recording.events if event.kind in GESTURES]
  return max((t_s for t_s in heard_s if t_s <= latest_s), default=latest_s)


def play(recording: RecordedDrive, brief: RunConfig, setup: SessionSetup, mark_s: float, runner: Runner) -> RunHistory:
  history = RunHistory(events=[])
  setup = replace(
    setup,
    feed=RecordedFeed(without_rests(recording.events)),
    destination=msgspec.structs.replace(setup.destination, mark_sample=int(mark_s * SAMPLE_RATE)),
    listeners=(*setup.listeners, lambda event, _: history.events.append(event)),
  )
  runner(Session(brief, setup))
  return history


def play_and_listen(
  recording: RecordedDrive, brief: RunConfig, setup: SessionSetup, mark_s: float, runner: Runner
) -> tuple[RunHistory, Features]:
  """The music is judged by its own stem, without the gestures."""
  with tempfile.TemporaryDirectory() as scratch:
    stems, extractor = setup.destination.stems or scratch, FeatureExtractor()
    destination = msgspec.structs.replace(setup.destination, stems=stems)
    history = play(recording, brief, replace(setup, destination=destination), mark_s, runner)
    for pcm in read_blocks(stem) if (stem := Path(stems, STEMS[0])).exists() and history.status.seconds else ():
      extractor.add(pcm)
  return history, extractor.finish()


def play_fork(readings: Iterable[Reading], brief: RunConfig, setup: SessionSetup, at_s: float, runner: Runner) -> Fork:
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


def underruns(run: RunHistory) -> Verdict:
  return at_most(0, run.status.underruns, "times that the output had nothing to play")


def loops(run: RunHistory) -> Verdict:
  return at_most(0, run.status.fallback_loops, "fallback loops", loop_s=run.status.loop_s, min_buffer_s=run.status.min_buffer_s)


def gestures(run: RunHistory) -> Verdict:
  if not (sent := run.of(events.Gestured)):
    return not_run("nothing in this drive calls for a gesture")
  status, on_beat = run.status, sum(gesture.on_beat for gesture in sent)
  late = status.late_gestures + max(0, len(sent) - status.gestures)
  measure = f"gestures that were lost, or began over {1000 * LATE_S:g} ms behind their slot"
  return at_most(0, late, measure, gestures=len(sent), on_beat=on_beat, latest_s=status.latest_gesture_s)


def future(run: RunHistory) -> Verdict:
  early = [sensed.heard_s < sensed.event.t for sensed in run.of(events.Sensed)]
  early += [gesture.slot_s < gesture.cause_s for gesture in run.of(events.Gestured)]
  return at_most(0, sum(early), "events taken, and gestures played, before their time", of=len(early))


def ending(run: RunHistory) -> Verdict:
  rests, status = run.of(events.Rested), run.status
  if status.error or not rests or not any(sensed.event.kind == "end" for sensed in run.of(events.Sensed)):
    return Verdict("failed", f"the music ended at {status.seconds:g} s, before the drive did. {status.error or ''}".strip())
  return at_most(0, max(0.0, rests[-1].until_s - status.seconds), f"seconds of the closing {rests[-1].how} that were cut off")


def causality(run: RunHistory, fork: Fork | str) -> Verdict:
  """`fork` may be the reason why there is none."""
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
