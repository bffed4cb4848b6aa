"""The timeline's PCM, and the head that reads it."""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.protocol.renderer import Splice

SEAM_SAMPLES = SAMPLE_RATE * 80 // 1000
KEPT_SAMPLES = 20 * SAMPLE_RATE  # behind the head, for the longest loop
LOOK_AHEAD_SAMPLES = SAMPLE_RATE


def silence(samples: int) -> Floats:
  return np.zeros((samples, CHANNELS), np.float32)


def crossfade(leaving: Floats, coming: Floats, start: float = 0.0, stop: float = 1.0) -> Floats:
  """At equal power. `start` and `stop` say which part of a longer fade this is."""
  angle = np.linspace(start, stop, len(leaving), endpoint=False, dtype=np.float32)[:, None].clip(0, 1) * np.float32(np.pi / 2)
  mixed: Floats = leaving * np.cos(angle) + coming * np.sin(angle)
  return mixed


def _power(pcm: Floats) -> float:
  return float(np.einsum("sc,sc->", pcm, pcm)) / max(pcm.size, 1) + 1e-12


@dataclass(frozen=True)
class BufferedAudio:
  start: int
  pcm: Floats
  gain_db: float
  power: float  # the mean square of the section that it was cut from

  @property
  def stop(self) -> int:
    return self.start + len(self.pcm)


class PlaybackBuffer:
  """When the music runs out, the head jumps back a few bars through a crossfade, while `committed` stays put.

  Fresh music is appended where the old ended, so the head simply runs on into it: the way back in has no seam.
  """

  def __init__(self) -> None:
    self._pieces: deque[BufferedAudio] = deque()
    self._seam = silence(0)  # the rest of a crossfade under way
    self._loop_samples, self._starved = 0, False
    self.head = self.committed = self.end = self.revision = self.loops = self.underruns = 0
    self.final = False

  def splice(self, splice: Splice) -> bool:
    if splice.revision <= self.revision:
      return splice.revision == self.revision
    if not self.committed <= splice.at_sample <= self.end:
      return False
    while self._pieces and self._pieces[-1].stop > splice.at_sample:
      if (last := self._pieces.pop()).start < splice.at_sample:
        self._pieces.append(replace(last, pcm=last.pcm[: splice.at_sample - last.start]))
    self._pieces.append(BufferedAudio(splice.at_sample, splice.pcm, splice.gain_db, _power(splice.pcm)))
    self.end, self.revision, self.final = self._pieces[-1].stop, splice.revision, splice.final
    self._loop_samples = splice.loop_samples
    return True

  @property
  def gain_db(self) -> float:
    return piece.gain_db if (piece := self._playing()) else 0.0

  def softer_db(self) -> float:
    """How far the music that is about to play lies under the mean of its section."""
    piece, coming = self._playing(), self._between(self.head, self.head + LOOK_AHEAD_SAMPLES)
    return 10 * math.log10((piece.power if piece else 1) / _power(coming))

  def _playing(self) -> BufferedAudio | None:
    return next((piece for piece in reversed(self._pieces) if piece.start <= self.head), None)

  def read(self, samples: int) -> Floats:
    parts = []
    while samples and len(part := self._next(samples)):
      parts.append(part)
      samples -= len(part)
      self.head += len(part)
      self.committed = max(self.committed, self.head)
    starved = samples > 0 and not self.final
    self.underruns += starved and not self._starved
    self._starved = starved
    while self._pieces and self._pieces[0].stop < self.head - KEPT_SAMPLES:
      self._pieces.popleft()
    return np.concatenate([*parts, silence(samples)])

  def _next(self, most: int) -> Floats:
    if not len(self._seam):
      left = self.end - self.head
      reach = min(self._loop_samples, self.end - SEAM_SAMPLES - self._pieces[0].start) if self._pieces else 0
      if self.final or reach < 2 * SEAM_SAMPLES:
        return self._between(self.head, self.head + min(most, left))
      if left > SEAM_SAMPLES:
        return self._between(self.head, self.head + min(most, left - SEAM_SAMPLES))
      self._jump_back(reach)
      if not len(self._seam):
        return self._next(most)
    part, self._seam = self._seam[:most], self._seam[most:]
    return part

  def _jump_back(self, samples: int) -> None:
    self._seam = crossfade(self._between(self.head, self.end), self._between(self.head - samples, self.end - samples))
    self.head, self.committed, self.loops = self.head - samples, self.end, self.loops + 1

  def _between(self, start: int, stop: int) -> Floats:
    overlapping = (piece for piece in self._pieces if piece.start < stop and start < piece.stop)
    return np.concatenate([silence(0), *(piece.pcm[max(0, start - piece.start) : stop - piece.start] for piece in overlapping)])
