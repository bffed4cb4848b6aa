"""An archive read back. It holds what its log vouches for: a file that was still being written does not count."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ace_tiny.audio.files import read_audio
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.archive import log
from composer.archive.history import History
from composer.archive.layout import LOG, Place
from composer.protocol.control import Status
from device.errors import BadInput, Failure

COUNTS = (
  "sections",
  "underruns",
  "fallback_loops",
  "loop_s",
  "worker_restarts",
  "rejected_sections",
  "trimmed_sections",
  "late_splices",
  "reanchors",
  "gestures",
  "late_gestures",
)


class Damaged(Failure):
  def __init__(self, cause: str):
    super().__init__(f"The archive is damaged: {cause}. Restore it from a copy.")


@dataclass(frozen=True, kw_only=True)
class Take(History):
  place: Place
  opened: log.Opened

  @property
  def segments(self) -> list[log.Segment]:
    return self.of(log.Segment)

  @property
  def samples(self) -> int:
    return max((segment.until_sample for segment in self.segments), default=0)

  @property
  def whole(self) -> bool:
    """The run ended, and all that it played is here."""
    return self.status.phase == "ended" and self.status.seconds == self.samples / SAMPLE_RATE

  def sound(self) -> Iterator[Floats]:
    """A segment at a time, each checked before it is given out."""
    digest = hashlib.sha256()
    for number, segment in enumerate(self.segments, 1):
      try:
        pcm = read_audio(path := self.place.segment(number))
      except BadInput as error:
        raise Damaged(f"{path} is missing, or cannot be read") from error
      digest.update(pcm.data)
      if digest.hexdigest() != segment.pcm_sha256:
        raise Damaged(f"{path} does not match its digest in the log")
      yield pcm
    if self.segments and self.whole and digest.hexdigest() != self.status.pcm_sha256:
      raise Damaged(f"take {self.place.take} does not match the digest of what was played")


def read_takes(folder: Path) -> list[Take]:
  takes: list[Take] = []
  try:
    for event in log.read(folder / LOG):
      if isinstance(event, log.Opened):
        takes.append(Take(place=Place(str(folder), len(takes) + 1), opened=event, events=[]))
      elif not takes:
        raise Damaged(f"{folder / LOG} has lost its first line")
      else:
        takes[-1].events.append(event)
  except OSError as error:
    raise BadInput(f"Cannot read {folder / LOG}: {error.strerror}. Name a folder that `play --archive` made.") from error
  return takes


def sounding_takes(folder: Path) -> list[Take]:
  if not (takes := [take for take in read_takes(folder) if take.segments]):
    raise BadInput(f"The archive {folder} holds no sound: its run ended before the first segment. Play again.")
  return takes


def joined_status(takes: list[Take]) -> Status:
  """The last take's, with the counts and the failures of them all, and the seconds that are stored."""
  each = [take.status for take in takes]
  failed = tuple(dict.fromkeys(name for take in takes for name in (*take.failed, *([] if take.whole else ["archive"]))))
  return msgspec.structs.replace(
    each[-1],
    passed=not failed,
    failed=failed,
    error=next((status.error for status in reversed(each) if status.error), None),
    seconds=sum(take.samples for take in takes) / SAMPLE_RATE,
    min_buffer_s=min(status.min_buffer_s for status in each),
    worker_pid=None,
    **{name: sum(getattr(status, name) for status in each) for name in COUNTS},
  )
