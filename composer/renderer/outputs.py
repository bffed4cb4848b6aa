"""Everything that receives the finished sound."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

from ace_tiny.audio.files import AudioWriter, round_to_24_bits
from ace_tiny.audio.recording import Recording
from ace_tiny.units import Floats
from composer.archive.recorder import Recorder
from composer.renderer import pace
from composer.renderer.speaker import Speaker
from composer.renderer.spec import PIPE, Destination

STDOUT = 1

OpenFile = Callable[[Path], Recording | AudioWriter]


class Outputs:
  """Each gets the same samples, already rounded to 24 bits, so the digest holds for a lossless file too."""

  def __init__(self, destination: Destination, stack: contextlib.ExitStack, open_file: OpenFile):
    self.digest = hashlib.sha256()
    self.marked_sha256, self._until_mark = "", destination.mark_sample or 0
    self._sinks: list[Callable[[Floats], object]] = []
    self._speaker = stack.enter_context(Speaker(destination.speaker)) if destination.speaker else None
    self._pace = pace.Pace() if destination.realtime and not self._speaker else None
    self._late = 0
    self._recorder = Recorder(destination.archive, paced=destination.paced) if destination.archive else None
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
