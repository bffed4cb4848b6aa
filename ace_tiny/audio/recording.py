"""A file of sound that cannot be played a second time."""

import contextlib
import io
import logging
import os
from pathlib import Path
from typing import Self

from ace_tiny.audio.encoder import AudioEncoder
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.system.files import move_aside
from ace_tiny.units import Floats

HEADER_BYTES = 4096  # more than any encoder rewrites as it closes
FLAC_BLOCK_SIZE, FLAC_SAMPLE_COUNT = slice(8, 10), slice(21, 26)  # in STREAMINFO. The count is the low 36 bits.

log = logging.getLogger(__name__)


class RecordingWriter:
  """It has its own name from the first sample, and is a valid file after each write, so a killed process leaves one.

  A write that fails raises nothing. The file goes back to the last whole write and takes no more, and `error` says so.
  """

  def __init__(self, path: Path):
    self._path, self._format = path, AudioFormat.of(path)
    self._file: io.FileIO | None = None
    self._encoder: AudioEncoder | None = None
    self._header, self._size, self._samples = b"", 0, 0  # after the last whole write
    self.error: str | None = None

  def __enter__(self) -> Self:
    return self

  def write(self, pcm: Floats) -> None:
    if self.error or not len(pcm):
      return
    try:
      if not (self._file and self._encoder):  # Only now, so that a run with no sound leaves an earlier file in its place.
        move_aside(self._path)
        self._file = self._path.open("w+b", buffering=0)
        self._encoder = AudioEncoder(self._file.fileno(), self._format)
      self._encoder.write(pcm)
      self._commit(self._file.fileno(), self._encoder)
    except OSError as error:
      self._stop(error)
      log.warning("%s The music goes on.", self.error)

  def __exit__(self, *raised: object) -> None:
    try:
      if self._encoder:
        self._encoder.close()
      if self._file:
        self._file.close()
    except OSError as error:
      self._stop(error)

  def _commit(self, descriptor: int, encoder: AudioEncoder) -> None:
    """Ogg and MP3 need no length in their header."""
    if self._format.suffix == ".wav":
      encoder.update_wav_header()
    elif self._format.name == "flac":
      _update_flac_header(descriptor, encoder.samples)
    self._header, self._size, self._samples = os.pread(descriptor, HEADER_BYTES, 0), os.fstat(descriptor).st_size, encoder.samples

  def _stop(self, cause: OSError) -> None:
    kept = f"after {self._samples / self._format.rate:.1f} s, and keeps what was written" if self._samples else "with no sound"
    self.error = f"The recording {self._path} stopped {kept}: {cause.strerror}. Make room, or name another place."
    with contextlib.suppress(OSError):
      if self._encoder:
        self._encoder.close()
    if not self._file or self._file.closed:
      return
    with contextlib.suppress(OSError), self._file as file:
      file.truncate(self._size)
      os.pwrite(file.fileno(), self._header, 0)
      if not self._samples:
        self._path.unlink()


def _update_flac_header(descriptor: int, samples: int) -> None:
  """libFLAC states the length only as it closes, and some readers need it. It holds a block back until the next one begins."""
  header = os.pread(descriptor, FLAC_SAMPLE_COUNT.stop, 0)
  block = int.from_bytes(header[FLAC_BLOCK_SIZE])
  written = (samples - 1) // block * block
  field = int.from_bytes(header[FLAC_SAMPLE_COUNT]) >> 36 << 36 | (written if written < 1 << 36 else 0)
  os.pwrite(descriptor, field.to_bytes(5), FLAC_SAMPLE_COUNT.start)
