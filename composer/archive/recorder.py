"""The renderer's half of an archive: the sound as it was played."""

import functools
import hashlib

import numpy as np

from ace_tiny.audio.files import AudioWriter
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.archive import log
from composer.archive.layout import Place
from composer.archive.scribe import Scribe, settle

SEGMENT_SAMPLES = 10 * SAMPLE_RATE  # the most that a power cut loses
MOST_WAITING = 12  # segments, or 46 MB


class Recorder:
  def __init__(self, place: Place, *, paced: bool):
    self._place, self._scribe = place, Scribe(place, "sound", most_jobs=MOST_WAITING, paced=paced)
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
    settle(path)
    self._digest.update(pcm.data)
    self._segments, self._stored = self._segments + 1, self._stored + len(pcm)
    log.append(self._place.log, log.Segment(until_sample=self._stored, pcm_sha256=self._digest.hexdigest()))
    settle(self._place.log)
