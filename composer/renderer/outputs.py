"""Writes the finished audio to a speaker, a pipe, a recording, stems and the archive. Encoders run on writer threads."""

import contextlib
import hashlib
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from ace_tiny.audio.files import AudioWriter, RecordingWriter, round_to_24_bits
from ace_tiny.audio.levels import Limiter
from ace_tiny.errors import Failure
from ace_tiny.system.streams import STDOUT, write_to_pipe
from ace_tiny.units import CHANNELS, Floats
from composer.archive.writer import AudioRecorder, WriterThread
from composer.protocol.renderer import Position
from composer.renderer.speaker import Pacer, Speaker
from composer.renderer.spec import PIPE, Destination

STEMS = ("music.flac", "gestures.flac")  # aligned with the mix. They add up to it wherever no limiter acts.
MAX_PACED_WRITES = 6000  # of 20 ms each: two minutes or 46 MB, as for the archive
MAX_JOINED_WRITES = 50
MAX_UNPACED_WRITES = 2  # of a second or more each, which is enough to keep the encoder busy

log = logging.getLogger(__name__)


class BackgroundEncoder:
  """Encodes one audio file on a writer thread, until `stack` is closed.

  A recording that fails or falls behind keeps what was written, and `error` says so while the music goes on.
  An `atomic` file appears whole or not at all, and its failure is raised.
  """

  def __init__(self, path: Path, stack: contextlib.ExitStack, *, paced: bool, atomic: bool):
    self._path = path
    self._atomic = atomic
    self._paced = paced
    self._waiting: deque[Floats] = deque()
    self._file: AudioWriter | RecordingWriter = (
      stack.enter_context(AudioWriter(path, keep_earlier=True)) if atomic else stack.enter_context(RecordingWriter(path))
    )
    self.thread = WriterThread(max_jobs=MAX_PACED_WRITES if paced else MAX_UNPACED_WRITES, paced=paced, on_stop=self._warn)
    stack.callback(self._raise_if_atomic)  # The stack unwinds in reverse: the queue drains, this runs, and the file closes.
    stack.callback(self.thread.close)

  @property
  def error(self) -> str | None:
    if isinstance(self._file, RecordingWriter) and self._file.error:
      return self._file.error
    return self.thread.error and f"The recording {self._path} stopped, and keeps what was written. {self.thread.error}"

  def write(self, pcm: Floats) -> None:
    if not self.thread.error:
      self._waiting.append(pcm)
      self.thread.submit(self._write_waiting)
    self._raise_if_atomic()

  def _write_waiting(self) -> None:
    """A paced writer that is behind joins its blocks, since each write costs a dozen system calls however short it is."""
    if count := min(len(self._waiting), MAX_JOINED_WRITES if self._paced else 1):
      self._file.write(np.concatenate([self._waiting.popleft() for _ in range(count)]))

  def _warn(self, reason: str) -> None:
    if not self._atomic:
      log.warning("%s The music goes on.", self.error)

  def _raise_if_atomic(self) -> None:
    if self._atomic and self.thread.error:
      raise Failure(self.thread.error)


class Outputs:
  """Opens a destination's outputs, until `stack` is closed, and gives each the same samples.

  The samples are already rounded to 24 bits, so `digest` holds for a lossless file too.
  """

  def __init__(self, destination: Destination, stack: contextlib.ExitStack, atomic: bool = False):
    self.digest = hashlib.sha256()
    self._marked_sha256 = ""
    self._until_mark = destination.mark_sample or 0
    self._clock = stack.enter_context(Speaker(destination.speaker)) if destination.speaker else Pacer()
    self._sinks: list[Callable[[Floats], object]] = []
    self._encoders: list[BackgroundEncoder] = []

    def open_encoder(path: Path) -> BackgroundEncoder:
      self._encoders.append(BackgroundEncoder(path, stack, paced=destination.paced, atomic=atomic))
      return self._encoders[-1]

    self._archive = AudioRecorder(destination.archive, paced=destination.paced) if destination.archive else None
    if self._archive:
      self._sinks.append(stack.enter_context(contextlib.closing(self._archive)).write)

    if destination.out == PIPE:
      self._sinks.append(lambda pcm: write_to_pipe(STDOUT, pcm.data))
    elif destination.out:
      self._sinks.append(open_encoder(Path(destination.out)).write)

    if destination.paced:  # last, since it blocks
      self._sinks.append(self._clock.write)

    if destination.stems:
      Path(destination.stems).mkdir(parents=True, exist_ok=True)
    self._stems = [(open_encoder(Path(destination.stems, name)), Limiter()) for name in STEMS if destination.stems]

  def report(self, position: Position) -> Position:
    """Add what the outputs know to the mixer's position."""
    errors = [position.error, *(encoder.error for encoder in self._encoders)]
    return msgspec.structs.replace(
      position,
      underruns=position.underruns + self._clock.underruns,
      latency_s=self._clock.latency_s,
      pcm_sha256=self.digest.hexdigest(),
      marked_sha256=self._marked_sha256,
      error=" ".join(filter(None, errors)) or None,
      archive_error=self._archive.error if self._archive else None,
      backlog=sum(encoder.thread.backlog for encoder in self._encoders) + (self._archive.backlog if self._archive else 0),
    )

  def write(self, pcm: Floats) -> None:
    """Write the mix. In a paced run, this blocks for as long as the audio lasts."""
    if not len(pcm):
      return
    pcm = round_to_24_bits(pcm)
    if 0 < self._until_mark <= len(pcm):
      marked = self.digest.copy()
      marked.update(pcm[: self._until_mark].data)
      self._marked_sha256 = marked.hexdigest()
    self._until_mark -= len(pcm)
    self.digest.update(pcm.data)

    for sink in self._sinks:
      sink(pcm)

  def write_stems(self, blocks: list[Floats]) -> None:
    """Write blocks from `Mixer.stems` to the stem files, if there are any, each through a limiter of its own."""
    if self._stems:
      stems = np.concatenate([np.pad(block, ((0, 0), (0, 2 * CHANNELS - block.shape[1]))) for block in blocks])
      for (encoder, limiter), pcm in zip(self._stems, np.hsplit(stems, 2), strict=True):
        encoder.write(limiter.process(pcm))

  def flush_stems(self) -> None:
    for encoder, limiter in self._stems:
      encoder.write(limiter.flush())
