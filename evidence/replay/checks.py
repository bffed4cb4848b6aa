"""What a replay must show to pass."""

from collections import Counter
from typing import Any

from composer.archive.history import History
from composer.daemon import events
from composer.drive.recording import Recording
from composer.protocol.renderer import LATE_S
from evidence.music import checks as music
from evidence.music.features import Features
from evidence.replay.run import Fork
from evidence.soak.checks.verdict import Verdict, at_most, not_run, with_verdicts


def underruns(run: History) -> Verdict:
  return at_most(0, run.status.underruns, "times that the output had nothing to play")


def loops(run: History) -> Verdict:
  return at_most(0, run.status.fallback_loops, "fallback loops", loop_s=run.status.loop_s, min_buffer_s=run.status.min_buffer_s)


def gestures(run: History) -> Verdict:
  if not (sent := run.of(events.Gestured)):
    return not_run("nothing in this drive calls for a gesture")
  status, on_beat = run.status, sum(gesture.on_beat for gesture in sent)
  late = status.late_gestures + max(0, len(sent) - status.gestures)
  measure = f"gestures that were lost, or began over {1000 * LATE_S:g} ms behind their slot"
  return at_most(0, late, measure, gestures=len(sent), on_beat=on_beat, latest_s=status.latest_gesture_s)


def future(run: History) -> Verdict:
  early = [sensed.heard_s < sensed.event.t for sensed in run.of(events.Sensed)]
  early += [gesture.slot_s < gesture.cause_s for gesture in run.of(events.Gestured)]
  return at_most(0, sum(early), "events taken, and gestures played, before their time", of=len(early))


def ending(run: History) -> Verdict:
  rests, status = run.of(events.Rested), run.status
  if status.error or not rests or not any(sensed.event.kind == "end" for sensed in run.of(events.Sensed)):
    return Verdict("failed", f"the music ended at {status.seconds:g} s, before the drive did. {status.error or ''}".strip())
  return at_most(0, max(0.0, rests[-1].until_s - status.seconds), f"seconds of the closing {rests[-1].how} that were cut off")


def causality(run: History, fork: Fork | str) -> Verdict:
  """`fork` may be the reason why there is none."""
  if isinstance(fork, str):
    return not_run(fork)
  digest, other = (each.of(events.Heard)[-1].position.marked_sha256 for each in (run, fork.history))
  if not (digest and other):
    return Verdict("failed", f"a run ended before {fork.at_s:g} s. {fork.history.status.error or ''}".strip())
  differing = (digest != other) + (_requests(run, fork.at_s) != _requests(fork.history, fork.at_s))
  measure = f"of the sound and the requests before {fork.at_s:g} s, how many change when the drive after it does"
  return at_most(0, differing, measure, at_s=fork.at_s, pcm_sha256=digest, forked_pcm_sha256=other)


def _requests(run: History, before_s: float) -> list[events.Requested]:
  began_s = run.of(events.Playing)[0].t_s
  # The renderer runs up to one block ahead of the clock.
  return [request for request in run.of(events.Requested) if request.t_s - began_s < before_s - 0.02]


def report(run: History, fork: Fork | str, recording: Recording, features: Features) -> dict[str, Any]:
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
