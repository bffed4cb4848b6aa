"""Reads an archive back. It holds what its log lists: a file that was still being written does not count.

Its oldest sound may be gone, by retention or by hand. Any other missing file is damage.
"""

import bisect
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from ace_tiny.audio.files import read_audio
from ace_tiny.errors import BadInput, Failure
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.archive import schema
from composer.events import Event, Heard, Judged
from composer.protocol.control import Status
from composer.protocol.renderer import Position
from composer.status import StatusTracker

COUNTS = (  # the fields of a status that add up over takes
  "sections",
  "underruns",
  "fallback_loops",
  "loop_s",
  "worker_restarts",
  "rejected_sections",
  "trimmed_sections",
  "late_splices",
  "reanchors",
  "banked_sections",
  "banked_s",
  "gestures",
  "late_gestures",
)

EventT = TypeVar("EventT", bound=Event)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunHistory:
  """The events of a run that is over, and what follows from them."""

  events: list[Event]

  def of(self, kind: type[EventT]) -> list[EventT]:
    return [event for event in self.events if isinstance(event, kind)]

  @functools.cached_property
  def status(self) -> Status:
    """The status as `play` reported it, or would have when it was cut off."""
    return StatusTracker.of(self.events).status()

  @property
  def failed(self) -> list[str]:
    """The checks that a soak or a replay failed, and what the run itself found wrong that none of them has judged."""
    checks = {str(check.get("name")): check.get("status") for judged in self.of(Judged)[-1:] for check in judged.checks}
    return [name for name, status in (dict.fromkeys(self.status.failed, "failed") | checks).items() if status == "failed"]

  @functools.cached_property
  def positions(self) -> list[Position]:
    """The renderer's positions, from the start of the run."""
    return [Position(), *(heard.position for heard in self.of(Heard))]

  def output_sample(self, timeline_sample: int) -> int:
    """When a sample of the timeline was first played. Each fallback loop puts the output further ahead of the timeline."""
    before = self.positions[bisect.bisect_right(self.positions, timeline_sample, key=lambda position: position.committed) - 1]
    return timeline_sample + before.played - before.head


class DamagedArchive(Failure):
  """An archive's files are missing, or do not match its log."""

  def __init__(self, cause: str):
    super().__init__(f"The archive is damaged: {cause}. Restore it from a copy.")


class DeletedMeanwhile(Failure):
  """An archive's oldest sound was deleted after its log had been read."""

  def __init__(self) -> None:
    super().__init__("The archive's oldest sound was deleted while it was read, as --keep does. Try again, or use a copy of it.")


@dataclass(frozen=True, kw_only=True)
class Take(RunHistory):
  """One run of `play` in an archive: its events and its stored audio."""

  paths: schema.TakePaths
  opened: schema.Opened
  start_sample: int = 0  # The sound before this has been deleted.

  @property
  def segments(self) -> list[schema.Segment]:
    """Those that are still kept."""
    return [segment for segment in self.of(schema.Segment) if segment.until_sample > self.start_sample]

  @property
  def samples(self) -> int:
    """Where its sound ends."""
    return max((segment.until_sample for segment in self.of(schema.Segment)), default=0)

  @property
  def whole(self) -> bool:
    """The run ended, and all that it played was stored."""
    return self.status.phase == "ended" and self.status.seconds == self.samples / SAMPLE_RATE

  def sound(self) -> Iterator[Floats]:
    """Yield the audio from `start_sample`, a segment at a time, each after checking it against the log.

    Version 1 has digests only from a take's start. Without that, its segments are checked by their lengths.
    """
    digest, at_sample = hashlib.sha256(), self.start_sample
    for segment in self.segments:
      path = self.paths.segment(segment.number)
      try:
        pcm = read_audio(path)
      except BadInput as error:
        if not any(take.paths == self.paths and segment in take.segments for take in read_takes(Path(self.paths.folder))):
          raise DeletedMeanwhile from error
        raise DamagedArchive(f"{path} is missing, or cannot be read") from error
      if self.start_sample:
        at_sample += len(pcm)
        intact = at_sample == segment.until_sample and segment.own_sha256 in (None, hashlib.sha256(pcm.data).hexdigest())
      else:
        digest.update(pcm.data)
        intact = digest.hexdigest() == segment.pcm_sha256
      if not intact:
        raise DamagedArchive(f"{path} does not match its digest in the log")
      yield pcm
    if self.segments and not self.start_sample and self.whole and digest.hexdigest() != self.status.pcm_sha256:
      raise DamagedArchive(f"take {self.paths.take} does not match the digest of what was played")


def read_takes(folder: Path) -> list[Take]:
  takes: list[Take] = []
  try:
    for event in schema.read(folder / schema.LOG):
      if isinstance(event, schema.Opened):
        takes.append(Take(paths=schema.TakePaths(str(folder), event.take), opened=event, events=[]))
      elif not takes:
        raise DamagedArchive(f"{folder / schema.LOG} has lost its first line")
      else:
        takes[-1].events.append(event)
    return _without_deleted_sound(takes)
  except OSError as error:
    raise BadInput(f"Cannot read {folder / schema.LOG}: {error.strerror}. Name a folder that `play --archive` made.") from error


def _without_deleted_sound(takes: list[Take]) -> list[Take]:
  """Each take starts after those of its segments that are missing from the archive's start."""
  for index, take in enumerate(takes):
    logged = take.of(schema.Segment)
    gone = list(itertools.takewhile(take.paths.lacks, logged))
    takes[index] = replace(take, start_sample=gone[-1].until_sample if gone else 0)
    if len(gone) < len(logged):
      break
  return takes


def sounding_takes(folder: Path) -> list[Take]:
  """The takes that hold audio. There must be one."""
  takes = [take for take in read_takes(folder) if take.segments]
  if not takes:
    raise BadInput(f"The archive {folder} holds no sound: its run ended before the first segment, or it was deleted. Play again.")
  if takes[0].start_sample:
    log.warning("The sound before %.0f s of take %d has been deleted.", takes[0].start_sample / SAMPLE_RATE, takes[0].paths.take)
  return takes


def joined_status(takes: list[Take]) -> Status:
  """The last take's status, with the counts and the failures of them all, and the seconds that are stored."""
  statuses = [take.status for take in takes]
  failed = tuple(dict.fromkeys(name for take in takes for name in (*take.failed, *([] if take.whole else ["archive"]))))
  return msgspec.structs.replace(
    statuses[-1],
    passed=not failed,
    failed=failed,
    error=next((status.error for status in reversed(statuses) if status.error), None),
    seconds=sum(take.samples - take.start_sample for take in takes) / SAMPLE_RATE,
    min_buffer_s=min(status.min_buffer_s for status in statuses),
    worker_pid=None,
    **{name: sum(getattr(status, name) for status in statuses) for name in COUNTS},
  )
