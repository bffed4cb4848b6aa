"""Buffers decoded audio for playback, and loops the last bars when it runs dry."""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from ace_tiny.units import SAMPLE_RATE, Floats
from composer.protocol.renderer import Splice
from composer.renderer.effects import crossfade, matched_crossfade, silence

SEAM_SAMPLES = SAMPLE_RATE * 80 // 1000  # a loop's crossfade
KEPT_SAMPLES = 20 * SAMPLE_RATE  # behind the head, for the longest loop
LOOK_AHEAD_SAMPLES = SAMPLE_RATE


@dataclass(frozen=True)
class BufferedAudio:
  """What remains of one splice, from its start sample on the timeline."""

  start: int
  pcm: Floats
  gain_db: float
  power: float  # the mean square of the section that it was cut from

  @property
  def stop(self) -> int:
    return self.start + len(self.pcm)

  def until(self, stop: int) -> "BufferedAudio":
    """A small part is copied, or each change in a burst would keep a whole section in memory."""
    pcm = self.pcm[: stop - self.start]
    return replace(self, pcm=pcm.copy() if 2 * len(pcm) < len(self.pcm) else pcm)


class PlaybackBuffer:
  """The timeline's audio and the play head. `head`, `committed` and `end` are as `Position` describes them.

  When the music runs out, the head jumps back a few bars through a crossfade, while `committed` stays put.
  Fresh music is appended where the old ended, so the head simply runs on into it: the way back in has no seam.
  """

  def __init__(self) -> None:
    self._pieces: deque[BufferedAudio] = deque()
    self._seam = silence(0)  # the rest of a crossfade under way
    self.head = self.committed = self.end = self._loop_samples = 0
    self.revision = self.loops = self.underruns = self.skipped = 0
    self.final = self._starved = False

  def splice(self, splice: Splice) -> bool:
    """Replace everything after the splice's start sample. False if it is stale, too late, or would leave a hole."""
    if splice.revision <= self.revision:
      return splice.revision == self.revision
    fade = splice.fade_samples
    start = max(splice.at_sample, self.committed) if fade else splice.at_sample
    pcm = splice.pcm[start - splice.at_sample :]
    stop = start + len(pcm)
    looping = self.head < self.committed
    if not self.committed <= start <= self.end or len(pcm) < 2 * fade or (splice.keeps_rest and (looping or stop > self.end)):
      return False

    parts = [pcm]
    if fade:
      leaves_loop = looping and start == self.committed
      leaving = self._leave_loop(fade) if leaves_loop else self._running_on(start, fade)
      parts = [matched_crossfade(leaving, pcm[:fade]), pcm[fade:]]
    if splice.keeps_rest:
      parts[1:] = [pcm[fade:-fade], matched_crossfade(pcm[-fade:], self._between(stop - fade, stop))]

    pieces = [piece.until(start) for piece in self._pieces if piece.start < start]
    power = _power(pcm)
    for part in parts:
      pieces.append(BufferedAudio(start, part, splice.gain_db, power))
      start += len(part)
    if splice.keeps_rest:
      rest = [piece for piece in self._pieces if piece.stop > stop]
      pieces += [replace(piece, start=max(piece.start, stop), pcm=piece.pcm[max(0, stop - piece.start) :]) for piece in rest]
    else:
      self.end, self.final, self._loop_samples = stop, splice.final, splice.loop_samples
    self._pieces = deque(pieces)
    self.revision = splice.revision
    return True

  def read(self, samples: int) -> Floats:
    """Play this many samples. With nothing to play or to loop they are silence, which counts as an underrun."""
    parts = []
    while samples and len(part := self._next_part(samples)):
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

  @property
  def gain_db(self) -> float:
    """The gain that brings the playing section to the target loudness."""
    piece = self._playing()
    return piece.gain_db if piece else 0.0

  def softer_db(self) -> float:
    """How far the music that is about to play lies under the mean of its section."""
    piece = self._playing()
    return 10 * math.log10((piece.power if piece else 1) / _power(self._between(self.head, self.head + LOOK_AHEAD_SAMPLES)))

  def _running_on(self, start: int, samples: int) -> Floats:
    """What is queued from `start`. Where that ends it runs on backwards, which has no step in it."""
    queued = self._between(start, start + samples)
    mirrored = self._between(self.end - samples, self.end)[::-1]
    return np.concatenate([queued, mirrored, silence(samples)])[:samples]

  def _leave_loop(self, samples: int) -> Floats:
    """Move the head to the end of the loop, and return what it would have played next."""
    leaving = np.concatenate([self._seam, self._running_on(self.head + len(self._seam), samples)])[:samples]
    self.skipped += self.committed - self.head
    self.head, self._seam = self.committed, silence(0)
    return leaving

  def _playing(self) -> BufferedAudio | None:
    return next((piece for piece in reversed(self._pieces) if piece.start <= self.head), None)

  def _next_part(self, max_samples: int) -> Floats:
    if not len(self._seam):
      left = self.end - self.head
      loop_samples = min(self._loop_samples, self.end - SEAM_SAMPLES - self._pieces[0].start) if self._pieces else 0
      if self.final or loop_samples < 2 * SEAM_SAMPLES:
        return self._between(self.head, self.head + min(max_samples, left))
      if left > SEAM_SAMPLES:
        return self._between(self.head, self.head + min(max_samples, left - SEAM_SAMPLES))
      self._jump_back(loop_samples)
      if not len(self._seam):
        return self._next_part(max_samples)
    part, self._seam = self._seam[:max_samples], self._seam[max_samples:]
    return part

  def _jump_back(self, samples: int) -> None:
    self._seam = crossfade(self._between(self.head, self.end), self._between(self.head - samples, self.end - samples))
    self.head -= samples
    self.committed = self.end
    self.loops += 1

  def _between(self, start: int, stop: int) -> Floats:
    overlapping = (piece for piece in self._pieces if piece.start < stop and start < piece.stop)
    return np.concatenate([silence(0), *(piece.pcm[max(0, start - piece.start) : stop - piece.start] for piece in overlapping)])


def _power(pcm: Floats) -> float:
  return float(np.einsum("sc,sc->", pcm, pcm)) / max(pcm.size, 1) + 1e-12
