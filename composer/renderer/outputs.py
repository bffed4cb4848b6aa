"""Everything that receives the finished sound.

The music and the gestures as two files, aligned with the mix. They add up to it wherever no limiter acts.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ace_tiny.audio.files import AudioWriter, round_to_24_bits
from ace_tiny.audio.levels import Limiter
from ace_tiny.audio.recording import RecordingWriter
from ace_tiny.units import CHANNELS, Floats
from composer.archive.writer import AudioRecorder
from composer.renderer.pace import Pace
from composer.renderer.speaker import Speaker
from composer.renderer.spec import PIPE, Destination

STEMS = ("music.flac", "gestures.flac")


class Stems:
  def __init__(self, folder: Path, stack: contextlib.ExitStack, open_file: Callable[[Path], RecordingWriter]):
    folder.mkdir(parents=True, exist_ok=True)
    self._files = [(stack.enter_context(open_file(folder / name)), Limiter()) for name in STEMS]

  def write(self, blocks: list[Floats]) -> None:
    """As the mixer gives them."""
    stems = np.concatenate([np.pad(block, ((0, 0), (0, 2 * CHANNELS - block.shape[1]))) for block in blocks])
    for (file, limiter), pcm in zip(self._files, np.hsplit(stems, 2), strict=True):
      file.write(limiter.process(pcm))

  def flush(self) -> None:
    for file, limiter in self._files:
      file.write(limiter.flush())


STDOUT = 1

OpenFile = Callable[[Path], RecordingWriter | AudioWriter]


class Outputs:
  """Each gets the same samples, already rounded to 24 bits, so the digest holds for a lossless file too."""

  def __init__(self, destination: Destination, stack: contextlib.ExitStack, open_file: OpenFile):
    self.digest = hashlib.sha256()
    self.marked_sha256, self._until_mark = "", destination.mark_sample or 0
    self._sinks: list[Callable[[Floats], object]] = []
    self._speaker = stack.enter_context(Speaker(destination.speaker)) if destination.speaker else None
    self._pace = Pace() if destination.realtime and not self._speaker else None
    self._late = 0
    self._recorder = AudioRecorder(destination.archive, paced=destination.paced) if destination.archive else None
    if self._recorder:
      self._sinks.append(stack.enter_context(contextlib.closing(self._recorder)).write)
    if destination.out == PIPE:
      pipe = stack.enter_context(open(STDOUT, "wb", closefd=False))  # noqa: SIM115
      self._sinks += [lambda pcm: pipe.write(pcm.data), lambda _: pipe.flush()]
    elif destination.out:
      stack.enter_context(file := open_file(Path(destination.out)))
      self._sinks.append(file.write)

  @property
  def underruns(self) -> int:
    return self._speaker.underruns if self._speaker else self._late

  @property
  def archive_error(self) -> str | None:
    return self._recorder.error if self._recorder else None

  @property
  def latency_s(self) -> float:
    return self._speaker.latency_s if self._speaker else 0.0

  def write(self, pcm: Floats) -> None:
    """Blocks for as long as the sound lasts, if the run is paced."""
    if not len(pcm):
      return
    pcm = round_to_24_bits(pcm)
    if 0 < self._until_mark <= len(pcm):
      marked = self.digest.copy()
      marked.update(pcm[: self._until_mark].data)
      self.marked_sha256 = marked.hexdigest()
    self._until_mark -= len(pcm)
    self.digest.update(pcm.data)
    for sink in self._sinks:
      sink(pcm)
    if self._speaker:
      self._speaker.write(pcm)
    elif self._pace:
      self._late += self._pace.wait(len(pcm))
