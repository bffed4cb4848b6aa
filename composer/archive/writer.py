"""The daemon's half of an archive: it opens a take, and stores each event and each section's latents.

The renderer's half of an archive: the sound as it was played.

A thread that waits for the disk, so that the music does not.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.audio.files import AudioWriter
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.files import replacing
from ace_tiny.units import SAMPLE_RATE, Floats
from composer import events
from composer.archive import schema
from composer.archive.reader import Take, read_takes
from composer.archive.schema import AUDIO, LATENTS, LATENTS_KEY, LOG, TakePaths
from composer.protocol.worker import Section

log = logging.getLogger(__name__)


class WriterThread:
  """Does its jobs in order. After one fails it does no more, so what is stored has no holes.

  It holds a shared lock on the folder, which tells another `play` that the archive is in use.
  """

  def __init__(self, place: TakePaths, what: str, *, most_jobs: int, paced: bool):
    self._place, self._what, self._most_jobs, self._paced = place, what, most_jobs, paced
    self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue(0 if paced else most_jobs)
    self.error: str | None = None  # why it has stopped
    self._lock = os.open(place.folder, os.O_RDONLY)
    fcntl.flock(self._lock, fcntl.LOCK_SH)
    self._thread = threading.Thread(target=self._work, daemon=True)
    self._thread.start()

  def do(self, job: Callable[[], None]) -> None:
    """A paced run never waits here. Any other slows down to the disk's speed."""
    if self._paced and not self.error and self._jobs.qsize() >= self._most_jobs:
      self._stop("The disk does not keep up.")
    if not self.error:
      self._jobs.put(job)

  def close(self) -> None:
    self._jobs.put(None)
    self._thread.join()
    os.close(self._lock)

  def _work(self) -> None:
    while job := self._jobs.get():
      try:
        if not self.error:
          job()
      except OSError as error:
        self._stop(f"{error.strerror or error}. Check that the disk has room.")
      except Failure as error:
        self._stop(str(error))

  def _stop(self, reason: str) -> None:
    self.error = reason
    log.warning("The archive %s stores no more %s, and the music goes on. %s", self._place.folder, self._what, reason)


def sync_to_disk(path: Path) -> None:
  """Put a file and its name on the disk itself, before the log speaks of them."""
  for part in (path, path.parent):
    descriptor = os.open(part, os.O_RDONLY)
    try:
      os.fsync(descriptor)
    finally:
      os.close(descriptor)


SEGMENT_SAMPLES = 10 * SAMPLE_RATE  # the most that a power cut loses
MAX_QUEUED_SEGMENTS = 12  # segments, or 46 MB


class AudioRecorder:
  def __init__(self, place: TakePaths, *, paced: bool):
    self._place, self._scribe = place, WriterThread(place, "sound", most_jobs=MAX_QUEUED_SEGMENTS, paced=paced)
    self._blocks: list[Floats] = []
    self._room = SEGMENT_SAMPLES
    self._digest, self._segments, self._stored = hashlib.sha256(), 0, 0  # the scribe's

  @property
  def error(self) -> str | None:
    return self._scribe.error

  def write(self, pcm: Floats) -> None:
    while len(pcm):
      block, pcm = pcm[: self._room], pcm[self._room :]
      self._blocks.append(block)
      self._room -= len(block)
      if not self._room:
        self._hand_over()

  def close(self) -> None:
    if self._blocks:
      self._hand_over()
    self._scribe.close()

  def _hand_over(self) -> None:
    self._scribe.do(functools.partial(self._store, self._blocks))
    self._blocks, self._room = [], SEGMENT_SAMPLES

  def _store(self, blocks: list[Floats]) -> None:
    pcm, path = np.concatenate(blocks), self._place.segment(self._segments + 1)
    with AudioWriter(path) as writer:
      writer.write(pcm)
    sync_to_disk(path)
    self._digest.update(pcm.data)
    self._segments, self._stored = self._segments + 1, self._stored + len(pcm)
    schema.append(self._place.log, schema.Segment(until_sample=self._stored, pcm_sha256=self._digest.hexdigest()))
    sync_to_disk(self._place.log)


MAX_QUEUED_EVENTS = 1024

logger = logging.getLogger(__name__)


class Unwritable(BadInput):
  pass


class EventWriter:
  """A listener that stores the events and latents of a take."""

  def __init__(self, place: TakePaths, *, paced: bool):
    self.place, self._scribe = place, WriterThread(place, "events or latents", most_jobs=MAX_QUEUED_EVENTS, paced=paced)

  def __call__(self, event: events.Event, section: Section | None) -> None:
    if section:
      self._scribe.do(functools.partial(_store_latents, self.place.latents(section.serial), section.state))
    self._scribe.do(functools.partial(schema.append, self.place.log, event))

  @property
  def error(self) -> str | None:
    return self._scribe.error

  def close(self) -> None:
    self._scribe.do(functools.partial(sync_to_disk, self.place.log))
    self._scribe.close()


class ArchiveWriter(EventWriter):
  """Making one adds a take to the folder, and keeps any other `play` out until it is closed."""

  def __init__(
    self, folder: Path, composer: str, choice: ModelChoice, *, resumed: bool, paced: bool, music: schema.Music | None = None
  ):
    try:
      folder.mkdir(parents=True, exist_ok=True)
      with _alone_in(folder) as lock:
        takes = _earlier_takes(folder, resumed)
        place = TakePaths(str(folder.absolute()), len(takes) + 1)
        for name in (AUDIO, LATENTS):
          (folder / name).mkdir(exist_ok=True)
        model = {name: value for name, value in msgspec.structs.asdict(choice).items() if name in schema.Opened.__struct_fields__}
        schema.append(place.log, schema.Opened(version=schema.VERSION, composer=composer, music=music, **model))
        fcntl.flock(lock, fcntl.LOCK_SH)  # and so over to the scribe's lock, with no gap
        super().__init__(place, paced=paced)
    except OSError as error:
      cause = f"Cannot write an archive in {folder}: {error.strerror or error}."
      raise Unwritable(f"{cause} Make room, or name another place.") from error

  def judge(self, verdicts: events.Judged) -> None:
    """Once it is closed."""
    try:
      schema.append(self.place.log, verdicts)
    except OSError as error:
      logger.warning("The archive lacks the verdicts: %s. Check that the disk has room.", error.strerror or error)


def require_room(folder: Path | None, *, resumed: bool = False) -> None:
  """Refuse, before a long download, a folder that a Journal would refuse."""
  if folder and os.access(folder, os.R_OK):
    with _alone_in(folder):
      _earlier_takes(folder, resumed)


def _earlier_takes(folder: Path, resumed: bool) -> list[Take]:
  takes = read_takes(folder) if (folder / LOG).exists() else []
  if not resumed and any(take.segments for take in takes):
    raise BadInput(f"{folder} already holds an archive. Name another folder: only `play` can go on with one.")
  return takes


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[int]:
  descriptor = os.open(folder, os.O_RDONLY)
  try:
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    yield descriptor
  except BlockingIOError as error:
    raise BadInput(f"Another `play` is still writing to {folder}. Let it end, or name another folder.") from error
  finally:
    os.close(descriptor)


def _store_latents(path: Path, rows: Floats) -> None:
  with replacing(path) as scratch:
    scratch.write_bytes(safetensors.numpy.save({LATENTS_KEY: rows}))
  sync_to_disk(path)
