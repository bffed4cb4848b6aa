"""Deletes the oldest part of an archive, for `play --keep`: its audio, its latents and its lines of the log.

The files go first, which makes room on a full disk. An archive opens without them, so a crash at any point does no harm.
"""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from composer import events
from composer.archive import schema
from composer.music.schedule import parse_duration_s
from composer.protocol.control import MAX_QUEUE

SIZE = re.compile(r"(\d+(?:\.\d+|,\d\d?)?) ?([kmgt](?=i?b)|[gt])(i?)b?")
MIN_AGE_S, MIN_BYTES = 60, 50 * 10**6
STEP = 0.02  # of the limit, between two prunings. Each lists the files and copies the log.
MIN_STEP_S = 10.0
MAX_BYTES_PER_S = 1.1 * 3 * CHANNELS * SAMPLE_RATE  # noise, which FLAC cannot shorten, with its log
UNSTORED_S = 20.0  # of sound that may reach the disk after a pruning was due
SPARED_FILES = 2  # The newest segment is what a restart goes on from, and one more may be half written.
RESUME_SAMPLES = 90 * SAMPLE_RATE  # A restart may reach back this far, past an outro.
# The last of each of these says how the run stands. A request may still be in flight.
STANDING = (
  *(events.Began, events.BankOpened, events.WorkerReady, events.Requested, events.Composed, events.Playing, events.Heard),
  *(events.QueueMoved, events.ClockError, events.Rested, events.ArchiveStopped, events.Ending, events.Ended, events.Judged),
)


@dataclass(frozen=True)
class Retention:
  """How much of an archive to keep."""

  max_age_s: float = math.inf
  max_bytes: float = math.inf

  @classmethod
  def parse(cls, limits: Iterable[str]) -> Self:
    """From ages such as 7d and sizes such as 50GB. The strictest of each holds."""
    ages_s, sizes = [math.inf], [math.inf]
    for limit in limits:
      text = limit.strip().lower()
      if size := SIZE.fullmatch(text):
        sizes.append(float(size[1].replace(",", ".")) * (1024 if size[3] else 1000) ** ("kmgt".index(size[2]) + 1))
      elif re.fullmatch(r"[\d.,]+ ?m", text):
        raise BadInput(f"--keep {limit[:40]} could be minutes, months or megabytes. Write min, d or MB.")
      else:
        try:
          ages_s.append(parse_duration_s(text))
        except BadInput as error:
          raise BadInput(f"--keep {limit[:40]!r} is neither an age nor a size. Write it as 12h, 7d or 50GB.") from error
    if min(ages_s) < MIN_AGE_S or min(sizes) < MIN_BYTES:
      raise BadInput(f"--keep leaves too little to go on from. Keep at least {MIN_AGE_S} s and {MIN_BYTES // 10**6} MB.")
    return cls(min(ages_s), min(sizes))

  @property
  def step_s(self) -> float:
    """How much is played between two prunings."""
    return max(MIN_STEP_S, STEP * min(self.max_age_s, self.max_bytes / MAX_BYTES_PER_S))

  @property
  def pruned_bytes(self) -> float:
    """The size that leaves room for all that can be stored before the next pruning."""
    return self.max_bytes - (self.step_s + UNSTORED_S) * MAX_BYTES_PER_S


class StoredFile(NamedTuple):
  """A segment or a section's latents, or what a crash left of one."""

  take: int
  number: int
  path: str
  size: int
  written_s: float


def prune(folder: Path, last_take: int, retention: Retention, now_s: float) -> None:
  """Delete what is too old or too much. Only files with the very names of the takes up to `last_take` are counted or touched."""
  log = folder / schema.LOG
  audio, latents = (_stored_files(folder / name, suffix, last_take) for name, suffix in schema.SUFFIXES.items())
  if not audio:
    return
  rest_bytes = log.stat().st_size + sum(file.size for file in latents)
  too_old = len(list(itertools.takewhile(lambda file: file.written_s < now_s - retention.max_age_s, audio)))
  if not too_old and rest_bytes + sum(file.size for file in audio) <= retention.pruned_bytes:
    return
  share_bytes = rest_bytes / (len(audio) + _deleted_by_hand(log, audio[0]))  # for each segment
  sizes = itertools.accumulate(file.size + share_bytes for file in reversed(audio))
  too_many = sum(size > retention.pruned_bytes for size in sizes)
  count = max(0, min(max(too_many, too_old), len(audio) - SPARED_FILES))
  _delete(audio[:count])
  _forget_before(audio[count], log, latents)
  if too_many and count:  # The latents that a restart needs have stayed, which the shares leave out.
    prune(folder, last_take, retention, now_s)


def _forget_before(first: StoredFile, log: Path, latents: list[StoredFile]) -> None:
  """Delete the latents and the lines of the log that only the sound before this segment needed."""
  take, number = first[:2]
  _delete(file for file in latents if file.take < take)
  with log.open("rb") as old:
    read, before = 0, list[events.Event]()
    for event in schema.read_open(old):
      read += 1
      if isinstance(event, schema.Opened):
        before = []
      before.append(event)
      if isinstance(before[0], schema.Opened) and (before[0].take, _number(event)) == (take, number - 1):
        break
    else:
      return
    kept = _still_needed(before)
    unneeded = _spliced_serials(before) - _spliced_serials(kept)
    _delete(file for file in latents if file.take == take and file.number in unneeded)
    if len(kept) < read:
      schema.replace_start(log, old, kept)


def _deleted_by_hand(log: Path, first: StoredFile) -> int:
  """How many segments before the first have left their latents and lines. A pruned log still names one."""
  take = count = 0
  for event in schema.read(log):
    if isinstance(event, schema.Opened):
      take = event.take
    elif isinstance(event, schema.Segment):
      if (take, event.number) >= first[:2]:
        break
      count += 1
  return max(0, count - 1)


def _number(event: events.Event) -> int | None:
  """How many segments of a take are stored once this event is logged, if it says."""
  return event.number if isinstance(event, schema.Segment) else 0 if isinstance(event, schema.Opened) else None


def _still_needed(before: list[events.Event]) -> list[events.Event]:
  """Of a take's events up to its last deleted segment, those that tell where it stood then."""
  opened = msgspec.structs.replace(before[0], version=schema.VERSION)
  if not isinstance(last := before[-1], schema.Segment):
    return [opened]
  heard = [(index, event.position) for index, event in enumerate(before) if isinstance(event, events.Heard)]
  # A segment is logged once it is on the disk, so the events just before it may be about later sound.
  stop, head = next(((index + 1, at.committed) for index, at in reversed(heard) if at.played <= last.until_sample), (0, 0))

  serials, later_sample = set(), math.inf
  for event in reversed(before[:stop]):
    if isinstance(event, events.Spliced) and event.at_sample < later_sample and later_sample > head - RESUME_SAMPLES:
      serials.add(event.serial)
      later_sample = event.at_sample
  latest = {subject: index for index, event in enumerate(before[:stop]) for subject in _subjects(event, serials)}
  standing = [before[index] for index in sorted(set(latest.values()))]
  return [opened, *standing, *(event for event in before[max(stop, 1) : -1] if not isinstance(event, schema.Segment)), last]


def _subjects(event: events.Event, serials: set[int]) -> list[Hashable]:
  """What an event is the last word on, unless a later one has the same subject."""
  match event:
    case events.Requested() | events.Composed() | events.Spliced() if event.serial in serials:
      return [(type(event), event.serial)]
    case events.Commanded(steer, _, target):
      given = [name for name in steer.__struct_fields__ if getattr(steer, name) is not None]
      return [*given, *(["target"] if target else [])]
    case events.Queued(number):
      return [(events.Queued, number % MAX_QUEUE)]
    case events.Sensed(sensed) if sensed.kind == "departure":
      return [sensed.kind]
  return [type(event)] if isinstance(event, STANDING) else []


def _spliced_serials(logged: list[events.Event]) -> set[int]:
  return {event.serial for event in logged if isinstance(event, events.Spliced)}


def _stored_files(folder: Path, suffix: str, last_take: int) -> list[StoredFile]:
  """Oldest first."""
  files = []
  with os.scandir(folder) as entries:
    for entry in entries:
      if (name := schema.FILE_NAME.fullmatch(entry.name)) and name[3] == suffix and 1 <= int(name[1]) <= last_take:
        with contextlib.suppress(FileNotFoundError):  # A scratch file has just been given its name.
          stat = entry.stat()
          files.append(StoredFile(int(name[1]), int(name[2]), entry.path, stat.st_size, stat.st_mtime))
  return sorted(files)


def _delete(files: Iterable[StoredFile]) -> None:
  for file in files:
    Path(file.path).unlink(missing_ok=True)
