"""Writes a take to an archive: the daemon stores its events and latents, and the renderer its audio.

Encoding and disk writes run on a `WriterThread`, so that neither the audio thread nor the daemon waits for them.
"""

import functools
import hashlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.audio.files import AudioWriter
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.files import replacing, sync_to_disk
from ace_tiny.system.locks import Lock
from ace_tiny.units import SAMPLE_RATE, Floats
from composer import events
from composer.archive import schema
from composer.archive.reader import Take, read_takes
from composer.archive.retention import MAX_BYTES_PER_S, Retention, prune
from composer.protocol.worker import Section

SEGMENT_SAMPLES = 10 * SAMPLE_RATE  # the most that a power cut loses
MAX_QUEUED_SEGMENTS = 12  # 46 MB
MAX_QUEUED_EVENTS = 1024

log = logging.getLogger(__name__)


class WriterThread:
  """Runs jobs in order, from a bounded queue. After one fails it runs no more, so what is stored has no holes.

  With `max_jobs` waiting, a paced caller goes on: those jobs are still run, and no more are taken. Any other caller slows
  down to the disk's speed. `on_stop` is told why the writer has stopped, on whichever thread finds out.
  """

  def __init__(self, *, max_jobs: int, paced: bool, on_stop: Callable[[str], None]):
    self._max_jobs = max_jobs
    self._paced = paced
    self._on_stop = on_stop
    self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue(0 if paced else max_jobs)
    self.error: str | None = None  # why it has stopped
    self._thread = threading.Thread(target=self._run_jobs, name="writer", daemon=True)
    self._thread.start()

  @property
  def backlog(self) -> int:
    """How many jobs are waiting."""
    return self._jobs.qsize()

  def submit(self, job: Callable[[], object]) -> None:
    if self._paced and not self.error and self.backlog >= self._max_jobs:
      self._stop("The disk does not keep up.")
    if not self.error:
      self._jobs.put(job)

  def close(self) -> None:
    """Wait for the jobs that are queued."""
    self._jobs.put(None)
    self._thread.join()

  def _run_jobs(self) -> None:
    try:
      while job := self._jobs.get():
        job()
      return
    except OSError as error:
      self._stop(f"{error.strerror or error}. Check that the disk has room.")
    except Failure as error:
      self._stop(str(error))
    except Exception as error:
      log.exception("A write failed.")
      self._stop(f"A write failed: {error!r}.")

    while self._jobs.get():  # If the queue stayed full, an unpaced caller would wait for ever.
      pass

  def _stop(self, reason: str) -> None:
    if not self.error:
      self.error = reason
      self._on_stop(reason)


class UnwritableArchive(BadInput):
  """The archive's folder cannot be written, as on a full disk."""


class _TakeWriter(WriterThread):
  """Stores one part of a take on a writer thread. Its shared lock on the folder keeps any other `play` out."""

  def __init__(self, paths: schema.TakePaths, contents: str, *, max_jobs: int, paced: bool):
    self.paths = paths
    self._lock = Lock(Path(paths.folder), shared=True)
    warn = functools.partial(log.warning, "The archive %s stores no more %s, and the music goes on. %s", paths.folder, contents)
    super().__init__(max_jobs=max_jobs, paced=paced, on_stop=warn)

  def close(self) -> None:
    super().close()
    self._lock.close()


class AudioRecorder(_TakeWriter):
  """Stores a take's audio as FLAC segments, and logs each segment once it is on the disk."""

  def __init__(self, paths: schema.TakePaths, *, paced: bool):
    super().__init__(paths, "sound", max_jobs=MAX_QUEUED_SEGMENTS, paced=paced)
    self._blocks: list[Floats] = []  # of the segment that is being filled
    self._missing_samples = SEGMENT_SAMPLES
    # Only the writer thread uses the rest.
    self._digest = hashlib.sha256()
    self._stored_segments = self._stored_samples = 0

  def write(self, pcm: Floats) -> None:
    while len(pcm):
      block, pcm = pcm[: self._missing_samples], pcm[self._missing_samples :]
      self._blocks.append(block)
      self._missing_samples -= len(block)
      if not self._missing_samples:
        self._submit_segment()

  def close(self) -> None:
    if self._blocks:
      self._submit_segment()
    super().close()

  def _submit_segment(self) -> None:
    self.submit(functools.partial(self._store_segment, self._blocks))
    self._blocks = []
    self._missing_samples = SEGMENT_SAMPLES

  def _store_segment(self, blocks: list[Floats]) -> None:
    pcm = np.concatenate(blocks)
    path = self.paths.segment(self._stored_segments + 1)
    with AudioWriter(path) as writer:
      writer.write(pcm)
    sync_to_disk(path)

    self._digest.update(pcm.data)
    self._stored_segments += 1
    self._stored_samples += len(pcm)
    segment = schema.Segment(
      number=self._stored_segments,
      until_sample=self._stored_samples,
      pcm_sha256=self._digest.hexdigest(),
      own_sha256=hashlib.sha256(pcm.data).hexdigest(),
    )
    schema.append(self.paths.log, segment)
    sync_to_disk(self.paths.log)


class EventWriter(_TakeWriter):
  """An event listener that stores the events and latents of a take that is already open."""

  def __init__(self, paths: schema.TakePaths, *, paced: bool):
    super().__init__(paths, "events or latents", max_jobs=MAX_QUEUED_EVENTS, paced=paced)

  def __call__(self, event: events.Event, section: Section | None) -> None:
    if section:
      self.submit(functools.partial(_store_latents, self.paths.latents(section.serial), section.state))
    self.submit(functools.partial(schema.append, self.paths.log, event))

  def close(self) -> None:
    self.submit(functools.partial(sync_to_disk, self.paths.log))
    super().close()


class Pruner:
  """Applies a retention to an archive as its sound is played, on a thread of its own."""

  def __init__(self, paths: schema.TakePaths, retention: Retention, wall_clock: Callable[[], float], *, paced: bool):
    self._folder, self._take = Path(paths.folder), paths.take
    self._retention, self._wall_clock, self._paced = retention, wall_clock, paced
    self._pruned_sample = self._latents_bytes = 0  # The latents are those since the last pruning.
    self.prune()  # before the take opens, for which a full disk would have no room
    self._thread = WriterThread(max_jobs=2, paced=paced, on_stop=functools.partial(log.warning, "--keep has stopped. %s"))

  def on_latents(self, size: int) -> None:
    """They bring the next pruning nearer, since those of some back ends are larger than the sound."""
    self._latents_bytes += size

  def on_played(self, sample: int) -> None:
    stored_s = (sample - self._pruned_sample) / SAMPLE_RATE + self._latents_bytes / MAX_BYTES_PER_S
    if stored_s >= self._retention.step_s and not (self._paced and self._thread.backlog):
      self._pruned_sample, self._latents_bytes = sample, 0
      self._thread.submit(self.prune)

  def close(self) -> None:
    self._thread.close()
    self.prune()

  def prune(self) -> None:
    """A failure is tried again next time."""
    try:
      prune(self._folder, self._take, self._retention, self._wall_clock())
    except OSError as error:
      log.warning("Cannot delete the oldest part of %s: %s. Check its permissions and its disk.", self._folder, error.strerror)


class ArchiveWriter(EventWriter):
  """Opens a new take in a folder and stores its events. It keeps any other `play` out until it is closed.

  Nothing is ever deleted without a `retention`.
  """

  def __init__(
    self,
    folder: Path,
    composer: str,
    choice: ModelChoice,
    *,
    resumed: bool,
    paced: bool,
    music: schema.MusicOptions | None = None,
    retention: Retention | None = None,
    wall_clock: Callable[[], float] = time.time,
  ):
    model = {name: value for name, value in msgspec.structs.asdict(choice).items() if name in schema.Opened.__struct_fields__}
    try:
      folder.mkdir(parents=True, exist_ok=True)
      with _exclusive_lock(folder) as lock:
        takes = _earlier_takes(folder, resumed)
        paths = schema.TakePaths(str(folder.absolute()), takes[-1].paths.take + 1 if takes else 1)
        for name in (schema.AUDIO, schema.LATENTS):
          (folder / name).mkdir(exist_ok=True)
        self._pruner = retention and Pruner(paths, retention, wall_clock, paced=paced)
        schema.append(paths.log, schema.Opened(version=schema.VERSION, take=paths.take, composer=composer, music=music, **model))
        lock.share()  # so that the writer's own lock takes over with no gap
        super().__init__(paths, paced=paced)
    except OSError as error:
      cause = error.strerror or error
      raise UnwritableArchive(f"Cannot write an archive in {folder}: {cause}. Make room, or name another place.") from error

  def __call__(self, event: events.Event, section: Section | None) -> None:
    super().__call__(event, section)
    if self._pruner and section:
      self._pruner.on_latents(section.state.nbytes)
    if self._pruner and isinstance(event, events.Heard):
      self._pruner.on_played(event.position.played)

  def close(self) -> None:
    if self._pruner:
      self._pruner.close()
    super().close()

  def judge(self, verdicts: events.Judged) -> None:
    """Append a soak's or a replay's verdicts to the log. Call it after `close`."""
    try:
      schema.append(self.paths.log, verdicts)
    except OSError as error:
      log.warning("The archive lacks the verdicts: %s. Check that the disk has room.", error.strerror or error)


def require_available(folder: Path | None, *, resumed: bool = False) -> None:
  """Refuse, before a long download, a folder that is in use or that holds an archive which is not being resumed."""
  if folder and os.access(folder, os.R_OK):
    with _exclusive_lock(folder):
      _earlier_takes(folder, resumed)


def _earlier_takes(folder: Path, resumed: bool) -> list[Take]:
  takes = read_takes(folder) if (folder / schema.LOG).exists() else []
  if not resumed and any(take.samples for take in takes):
    raise BadInput(f"{folder} already holds an archive. Name another folder: only `play` can go on with one.")
  return takes


def _exclusive_lock(folder: Path) -> Lock:
  try:
    return Lock(folder, wait=False)
  except BlockingIOError as error:
    raise BadInput(f"Another `play` is still writing to {folder}. Let it end, or name another folder.") from error


def _store_latents(path: Path, rows: Floats) -> None:
  with replacing(path) as scratch:
    scratch.write_bytes(safetensors.numpy.save({schema.LATENTS_KEY: rows}))
  sync_to_disk(path)
