"""The music and the gestures as two files, aligned with the mix. They add up to it wherever no limiter acts."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ace_tiny.audio.limiter import Limiter
from ace_tiny.audio.recording import Recording
from ace_tiny.units import CHANNELS, Floats

STEMS = ("music.flac", "gestures.flac")


class Stems:
  def __init__(self, folder: Path, stack: contextlib.ExitStack, open_file: Callable[[Path], Recording]):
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
