"""Encodes PCM with libsndfile. soundfile has no public call for libsndfile's commands, or for the cause of an error."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator

import numpy as np
import soundfile

from ace_tiny.audio.formats import AudioFormat
from ace_tiny.audio.transforms import OGG_ORDER
from ace_tiny.units import Floats

BLOCK_SAMPLES = 1 << 14  # The Vorbis encoder overflows its stack on much larger writes.
INTEGER_BITS = {"PCM_16": 16, "PCM_24": 24}
WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
SFC_UPDATE_HEADER_NOW, SFC_RF64_AUTO_DOWNGRADE = 0x1060, 0x1210


def rounded(pcm: Floats, bits: int) -> Floats:
  """Quantizes to an integer format of this many bits, and keeps the samples as floats."""
  full_scale = 1 << (bits - 1)
  steps: Floats = np.clip(np.rint(pcm * full_scale), -full_scale, full_scale - 1)
  return steps / np.float32(full_scale) + np.float32(0)  # Adding zero clears the sign of -0.0, for digests.


class AudioEncoder:
  """Encodes to a descriptor, which it leaves open, or to a buffer. Each failure is an OSError."""

  def __init__(self, target: int | io.BytesIO, format: AudioFormat):
    self._format, kind = format, format.kind
    self.samples = 0
    settings = {"compression_level": format.compression, "bitrate_mode": "CONSTANT" if format.name == "mp3" else None}
    with _as_os_error():
      self._file = soundfile.SoundFile(
        target, "w", format.rate, format.channels, kind.subtype, format=kind.container, closefd=False, **settings
      )
    if kind.container == "RF64":  # It is a plain WAV while it is under 4 GiB.
      self._command(SFC_RF64_AUTO_DOWNGRADE)

  def write(self, pcm: Floats) -> None:
    kind = self._format.kind
    if kind.container == "OGG" and (order := OGG_ORDER.get(self._format.channels)):
      pcm = pcm.take(order, axis=1)
    for start in range(0, len(pcm), BLOCK_SAMPLES):
      block = pcm[start : start + BLOCK_SAMPLES]
      with _as_os_error():
        if bits := INTEGER_BITS.get(kind.subtype):
          self._file.write((rounded(block, bits) * 2.0**31).astype(np.int32))
        else:
          self._file.write(block if kind.subtype == "FLOAT" else rounded(block, 24))
      self.samples += len(block)

  def update_wav_header(self) -> None:
    """Writes the current length into the header."""
    self._command(SFC_UPDATE_HEADER_NOW)

  def close(self) -> None:
    with _as_os_error():
      self._file.close()

  def _command(self, number: int) -> None:
    with _as_os_error():
      soundfile._snd.sf_command(self._file._file, number, soundfile._ffi.NULL, 1)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
  """libsndfile names no cause for a write that fails, and does not report one that fails as it closes. errno tells of both."""
  soundfile._ffi.errno = 0
  try:
    yield
  except (soundfile.LibsndfileError, AssertionError) as error:  # soundfile asserts that a write was whole.
    number = soundfile._ffi.errno or errno.EIO
    raise OSError(number, os.strerror(number)) from error
  if (number := soundfile._ffi.errno) in WRITE_ERRORS:
    raise OSError(number, os.strerror(number))
