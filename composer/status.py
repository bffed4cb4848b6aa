"""Computes the status of a run from its log, judges it, and puts it into words."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.music.timeline import BeatMap
from composer.phases import Phase, RunState
from composer.protocol.control import Status
from composer.protocol.renderer import Position
from composer.protocol.worker import Section

BEATS_AHEAD_S = 4.0
MAX_LOOP_SHARE = 0.1
MAX_WARM_UP_SHARE = 0.5


def judged(status: Status) -> Status:
  """Set `passed` and `failed` from the other fields."""
  failing = {
    "error": status.error,
    "underruns": status.underruns,
    "archive": status.archive_error,
    "loops": status.loop_s > MAX_LOOP_SHARE * status.seconds,
    "warm_up": status.phase == "ended" and status.warm_up_s > MAX_WARM_UP_SHARE * status.seconds,
  }
  failed = tuple(name for name, fails in failing.items() if fails)
  return msgspec.structs.replace(status, passed=not failed, failed=failed)


def shortcomings(status: Status) -> dict[str, str]:
  """The cause and the cure for each name in `failed`."""
  of_all = f"of the {status.seconds:.0f} s"
  words = {
    "error": str(status.error),
    "underruns": "The sound had gaps (underruns). Check the speaker's link, and that the machine was not paused or overloaded.",
    "archive": f"The archive stopped before the music did. {status.archive_error}",
    "loops": f"Loops filled {status.loop_s:.0f} {of_all}, as composing fell behind. Play with --bank, or on a faster device.",
    "warm_up": f"{status.warm_up_s:.0f} {of_all} were warm-up sound. Play for longer, or keep a worker running.",
  }
  return {name: words[name] for name in status.failed}


def status_line(status: Status) -> str:
  """The status in one line, for a terminal."""
  minutes, seconds = divmod(int(status.seconds), 60)
  parts = [f"{status.phase} {minutes}:{seconds:02}", f"section {status.section} {status.role or ''}".rstrip()]
  parts += ["from the bank"] * status.banked
  parts.append(f"buffer {status.buffer_s:.1f} s")
  if status.rtf is not None:
    parts += [f"RTF {status.rtf:.2f}", f"slope {status.buffer_slope:+.2f}{' (modelled)' if status.modelled_rtf else ''}"]
  counts = {"loops": status.fallback_loops, "underruns": status.underruns, "restarts": status.worker_restarts}
  return printable(" | ".join(parts + [f"{name} {count}" for name, count in counts.items() if count]))


def printable(text: str) -> str:
  """Replace control characters with spaces. Captions and names come from anywhere, and must not drive the terminal."""
  return "".join(character if character.isprintable() else " " for character in text)


@dataclass
class StatusTracker:
  """A listener that folds events into a `Status`. A stored log gives the same status as the run that wrote it."""

  _latest: dict[str, Any] = field(default_factory=dict)  # fields of the status, as an event last set them
  _counts: Counter[str] = field(default_factory=Counter)  # and those that count events
  _state: RunState = field(default_factory=RunState)  # The log records transitions that were taken, so none is checked.
  _position: Position = field(default_factory=Position)
  _queued: list[tuple[int, events.Spliced]] = field(default_factory=list)  # numbered, from the one that is playing
  _beats: BeatMap = field(default_factory=BeatMap)
  _looped_samples: int = 0  # with all of the loop that is playing
  _banked_samples: int = 0  # before the section that is playing
  _compose_s: float = 0.0  # the worker's real time
  _busy_s: float = 0.0  # the same work, on the run's clock
  _new_s: float = 0.0  # the music that was kept of it
  _requested_s: float | None = None  # when the request in flight was sent
  _unjudged_s: tuple[float, float] = (0.0, 0.0)  # the part of those two times whose music has yet to be kept or dropped

  @classmethod
  def of(cls, log: Iterable[events.Event]) -> Self:
    tracker = cls()
    for event in log:
      tracker(event)
    return tracker

  def __call__(self, event: events.Event, section: Section | None = None) -> None:
    latest = self._latest
    if isinstance(event, events.Spliced | events.Rejected | events.Late | events.Requested | events.Ended):
      self._unjudged_s = 0.0, 0.0
    match event:
      case events.Began():
        latest.update(seed=event.seed, modelled_rtf=event.modelled_rtf)
      case events.WorkerStarted(pid):
        latest["worker_pid"] = pid
      case events.WorkerReady():
        latest.update(provenance=event.provenance, worker_ready=True)
        latest.setdefault("cold_start_s", event.after_s)
        self._state.phase = Phase.BUFFERING if self._state.phase is Phase.WARMING else self._state.phase
      case events.WorkerLost():
        latest.update(worker_pid=None, worker_ready=False)
        self._counts["worker_restarts"] += 1
      case events.Discarded(for_bank=True):
        self._requested_s = None
      case events.Banked():
        self._compose_s += event.timing.prepare_s + event.timing.compose_s
        self._busy_s += event.busy_s
        self._new_s += event.new_s
      case events.Requested() | events.Discarded():
        self._count_cancelled(event.t_s)
        self._requested_s = event.t_s if isinstance(event, events.Requested) else None
      case events.Composed():
        self._requested_s = None
        self._unjudged_s = event.timing.prepare_s + event.timing.compose_s, event.busy_s
        self._compose_s += self._unjudged_s[0]
        self._busy_s += event.busy_s
        latest["worker_peak_bytes"] = max(event.peak_host_bytes, latest.get("worker_peak_bytes", 0))
        latest["device_bytes"] = event.device_bytes
      case events.Rejected():
        self._counts["rejected_sections"] += 1
      case events.Late():
        self._counts["late_splices"] += 1
      case events.Reanchored():
        self._counts["reanchors"] += 1
      case events.Spliced():
        self._counts.update(sections=1, trimmed_sections=int(event.trimmed), banked_sections=int(event.banked))
        self._new_s += event.new_s
        self._beats = self._beats.spliced(event.at_sample / SAMPLE_RATE, event.grid, event.key, self._position.head / SAMPLE_RATE)
        self._queued = [(number, old) for number, old in self._queued if old.at_sample < event.at_sample]
        self._queued.append((self._counts["sections"], event))
      case events.Playing(dry_in_s):
        self._state.phase = Phase.PLAYING
        latest["predicted_dry_s"] = dry_in_s
      case events.Predicted(dry_at_s) if not self._position.fallback_loops:
        latest["predicted_dry_s"] = dry_at_s
      case events.Heard(position):
        if position.fallback_loops > self._position.fallback_loops:
          self._count_loops(position)
        self._position = position
        while not self._state.paused and len(self._queued) > 1 and self._queued[1][1].at_sample < position.committed:
          _, played = self._queued.pop(0)
          self._banked_samples += self._queued[0][1].at_sample - played.at_sample if played.banked else 0
      case events.Commanded(steer):
        self._state.paused = self._state.paused if steer.paused is None else steer.paused
        latest.update({name: value for name in ("gain_db", "lowpass_hz") if (value := getattr(steer, name)) is not None})
        latest["intensity"] = latest.get("intensity") if steer.intensity is None else steer.intensity
      case events.ClockError(error_s):
        latest["clock_error_s"] = error_s
      case events.Rested():
        self._state.parked = True
      case events.Sensed(sensed) if sensed.kind == "departure":
        self._state.parked = False
      case events.ArchiveStopped(reason):
        latest["archive_error"] = reason
      case events.Ending(outro):
        self._state.phase = Phase.OUTRO if outro else Phase.FADING
      case events.Ended(error):
        self._state.phase = Phase.ENDED
        latest.update(error=error, worker_pid=None, worker_ready=False)

  def status(self) -> Status:
    position = self._position
    fields: dict[str, Any] = {"error": position.error, "archive_error": position.archive_error, **self._latest, **self._counts}
    if self._queued and position.committed:
      number, playing = self._queued[0]
      fields.update(section=number, caption=playing.caption, role=playing.role, state=playing.state)
      banked_samples = self._banked_samples + (position.committed - playing.at_sample if playing.banked else 0)
      fields.update(banked=playing.banked, banked_s=banked_samples / SAMPLE_RATE)
      if target := playing.target:
        fields.update(blend=target.blend, weight=target.weight, adapter=target.adapter, adapter_scale=target.adapter_scale)
      fields.update(bpm=playing.grid.bpm if playing.grid.sure else None, beat_confidence=playing.grid.confidence)
      fields.update(key=playing.key.name if playing.key.sure else None, key_confidence=playing.key.confidence)
      if self._state.label in ("playing", "ending"):
        fields["beats_s"], fields["downbeats_s"] = self._coming_beats()
    compose_s, busy_s = self._compose_s - self._unjudged_s[0], self._busy_s - self._unjudged_s[1]
    if self._new_s and busy_s:
      fields.update(rtf=compose_s / self._new_s, buffer_slope=self._new_s / busy_s - 1)

    status = Status(
      phase=self._state.label,
      seconds=position.played / SAMPLE_RATE,
      buffer_s=(position.queued - position.committed) / SAMPLE_RATE,
      min_buffer_s=(position.min_buffer or 0) / SAMPLE_RATE,
      warm_up_s=position.warm_up / SAMPLE_RATE,
      underruns=position.underruns,
      fallback_loops=position.fallback_loops,
      loop_s=max(0, self._looped_samples - position.skipped - (position.committed - position.head)) / SAMPLE_RATE,
      gestures=position.timed_cues,
      late_gestures=position.late_cues,
      latest_gesture_s=position.latest_cue / SAMPLE_RATE,
      pcm_sha256=position.pcm_sha256,
      **fields,
    )
    return judged(status)

  def _count_loops(self, position: Position) -> None:
    """Each loop puts the output further ahead of the timeline. The first overrules a prediction that missed it."""
    before = self._position
    behind_before, behind_now = (each.played - each.warm_up - each.head + each.skipped for each in (before, position))
    self._looped_samples += behind_now - behind_before
    if not before.fallback_loops:
      predicted_s = self._latest.get("predicted_dry_s")
      dry_s = position.committed / SAMPLE_RATE
      self._latest["predicted_dry_s"] = dry_s if predicted_s is None else min(predicted_s, dry_s)

  def _count_cancelled(self, now_s: float) -> None:
    """Work that is thrown away counts too. How long it really took is known only in a paced run."""
    if self._requested_s is not None:
      self._busy_s += now_s - self._requested_s
      self._compose_s += 0.0 if self._latest.get("modelled_rtf") else now_s - self._requested_s

  def _coming_beats(self) -> list[tuple[float, ...]]:
    """The next beats and the next downbeats, on the clock of `seconds`."""
    head_s = self._position.head / SAMPLE_RATE
    offset_s = (self._position.played - self._position.head) / SAMPLE_RATE
    return [tuple(round(t_s + offset_s, 3) for t_s in times) for times in self._beats.between(head_s, head_s + BEATS_AHEAD_S)]
