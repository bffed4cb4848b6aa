"""The status of a run, as a fold over its log."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.music.timeline import BeatMap
from composer.protocol.control import Status
from composer.protocol.renderer import Position
from composer.protocol.worker import Section

BEATS_AHEAD_S = 4.0
MOST_LOOP_SHARE = 0.1
MOST_WARM_UP_SHARE = 0.5


def judged(status: Status) -> Status:
  """With `passed` and `failed` as its other fields say."""
  failing = {
    "error": status.error,
    "underruns": status.underruns,
    "archive": status.archive_error,
    "loops": status.loop_s > MOST_LOOP_SHARE * status.seconds,
    "warm_up": status.phase == "ended" and status.warm_up_s > MOST_WARM_UP_SHARE * status.seconds,
  }
  failed = tuple(name for name, fails in failing.items() if fails)
  return msgspec.structs.replace(status, passed=not failed, failed=failed)


class StatusTracker:
  def __init__(self) -> None:
    self._latest: dict[str, Any] = {}
    self._counts: Counter[str] = Counter()
    self._position, self._paused, self._resting = Position(), False, False
    self._queued: list[tuple[int, events.Spliced]] = []  # numbered, from the one that is playing
    self._pulse = BeatMap()
    self._looped_samples = 0  # with all of the loop that is playing
    self._compose_s = self._busy_s = self._new_s = 0.0
    self._asked_s: float | None = None  # when the work in hand was requested

  @classmethod
  def of(cls, log: Iterable[events.Event]) -> Self:
    summary = cls()
    for event in log:
      summary(event)
    return summary

  def __call__(self, event: events.Event, section: Section | None = None) -> None:
    latest = self._latest
    match event:
      case events.Began():
        latest.update(seed=event.seed, modelled_rtf=event.modelled_rtf)
      case events.WorkerStarted(pid):
        latest["worker_pid"] = pid
      case events.WorkerReady():
        latest.update(provenance=event.provenance, worker_ready=True)
        latest.setdefault("cold_start_s", event.after_s)
        latest.setdefault("phase", "buffering")
      case events.WorkerLost():
        latest.update(worker_pid=None, worker_ready=False)
        self._counts["worker_restarts"] += 1
      case events.Requested() | events.Discarded():
        self._count_cancelled(event.t_s)
        self._asked_s = event.t_s if isinstance(event, events.Requested) else None
      case events.Composed():
        self._asked_s = None
        self._compose_s += event.timing.prepare_s + event.timing.compose_s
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
        self._counts.update(sections=1, trimmed_sections=int(event.trimmed))
        self._new_s += event.new_s
        self._pulse = self._pulse.spliced(event.at_sample / SAMPLE_RATE, event.grid, event.key, self._position.head / SAMPLE_RATE)
        self._queued = [(number, old) for number, old in self._queued if old.at_sample < event.at_sample]
        self._queued.append((self._counts["sections"], event))
      case events.Playing(dry_in_s):
        latest.update(phase="playing", predicted_dry_s=dry_in_s)
      case events.Predicted(dry_at_s) if not self._position.fallback_loops:
        latest["predicted_dry_s"] = dry_at_s
      case events.Heard(position):
        if position.fallback_loops > self._position.fallback_loops:
          self._count_loops(position)
        self._position = position
        while len(self._queued) > 1 and self._queued[1][1].at_sample < position.committed:
          del self._queued[0]
      case events.Commanded(steer):
        self._paused = self._paused if steer.paused is None else steer.paused
        latest.update({name: value for name in ("gain_db", "lowpass_hz") if (value := getattr(steer, name)) is not None})
      case events.Rested():
        self._resting = True
      case events.Sensed(sensed) if sensed.kind == "departure":
        self._resting = False
      case events.ArchiveStopped(reason):
        latest["archive_error"] = reason
      case events.Ending():
        latest["phase"] = "ending"
      case events.Ended(error):
        latest.update(phase="ended", error=error, worker_pid=None, worker_ready=False)

  def status(self) -> Status:
    position = self._position
    fields: dict[str, Any] = {"error": position.error, "archive_error": position.archive_error, **self._latest, **self._counts}
    if (self._paused or self._resting) and fields.get("phase") not in ("ending", "ended"):
      fields["phase"] = "paused" if self._paused else "parked"
    if self._queued and position.committed:
      number, playing = self._queued[0]
      fields.update(section=number, caption=playing.caption, role=playing.role, state=playing.state)
      grid, key = playing.grid, playing.key
      fields.update(bpm=grid.bpm if grid.sure else None, beat_confidence=grid.confidence)
      fields.update(key=key.name if key.sure else None, key_confidence=key.confidence)
      if fields.get("phase") in ("playing", "ending"):
        fields["beats_s"], fields["downbeats_s"] = self._coming_beats()
    if self._new_s and self._busy_s:
      fields.update(rtf=self._compose_s / self._new_s, buffer_slope=self._new_s / self._busy_s - 1)
    status = Status(
      seconds=position.played / SAMPLE_RATE,
      buffer_s=(position.queued - position.committed) / SAMPLE_RATE,
      min_buffer_s=(position.min_buffer or 0) / SAMPLE_RATE,
      warm_up_s=position.warm_up / SAMPLE_RATE,
      underruns=position.underruns,
      fallback_loops=position.fallback_loops,
      loop_s=max(0, self._looped_samples - (position.committed - position.head)) / SAMPLE_RATE,
      gestures=position.timed_cues,
      late_gestures=position.late_cues,
      latest_gesture_s=position.latest_cue / SAMPLE_RATE,
      pcm_sha256=position.pcm_sha256,
      **fields,
    )
    return judged(status)

  def _count_loops(self, position: Position) -> None:
    """Each puts the output further ahead of the timeline. The first overrules a prediction that missed it."""
    before = self._position
    self._looped_samples += (position.played - position.warm_up - position.head) - (before.played - before.warm_up - before.head)
    if not before.fallback_loops:
      predicted_s, dry_s = self._latest.get("predicted_dry_s"), position.committed / SAMPLE_RATE
      self._latest["predicted_dry_s"] = dry_s if predicted_s is None else min(predicted_s, dry_s)

  def _count_cancelled(self, now_s: float) -> None:
    """Work that is thrown away counts too. How long it really took is known only in a paced run."""
    if self._asked_s is not None:
      self._busy_s += now_s - self._asked_s
      self._compose_s += 0.0 if self._latest.get("modelled_rtf") else now_s - self._asked_s

  def _coming_beats(self) -> list[tuple[float, ...]]:
    """And downbeats, on the clock of `seconds`."""
    head_s, offset_s = self._position.head / SAMPLE_RATE, (self._position.played - self._position.head) / SAMPLE_RATE
    return [tuple(round(t_s + offset_s, 3) for t_s in times) for times in self._pulse.between(head_s, head_s + BEATS_AHEAD_S)]
