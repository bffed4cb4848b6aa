"""Reads, writes and records audio files. PCM in memory is 48 kHz stereo float32, unless another shape is asked for."""

import contextlib
import functools
import io
import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from ace_tiny.audio.encoder import BLOCK_SAMPLES, AudioEncoder, rounded
from ace_tiny.audio.formats import AudioFormat, format_name_of
from ace_tiny.audio.transforms import in_blocks, resampled
from ace_tiny.errors import BadInput, Failure, TooLong
from ace_tiny.system.files import move_aside, read_at, replacing, require_writable, write_at, writing
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats

MAX_SECONDS = 600.0  # The model's longest song, and 230 MB of PCM.
MAX_LEVEL = 1e3  # 60 dB over full scale: integers stored as floats, or bytes that were never audio.
MAX_CLASSIC_WAV_BYTES = 2**32 - 64

HEADER_BYTES = 4096  # more than any encoder rewrites as it closes
FLAC_BLOCK_SIZE, FLAC_SAMPLE_COUNT = slice(8, 10), slice(21, 26)  # in STREAMINFO. The count is the low 36 bits.

log = logging.getLogger(__name__)


class AudioReader:
  """Streams a file in bounded memory. The content tells the format. Errors call it by `name`.

  With `last_s` it starts about that long before the end, where the file allows it.
  """

  def __init__(self, path: Path, name: str | None = None, *, last_s: float = math.inf):
    self._path, self._last_s = path, last_s
    self._name = name or str(path)

  def __enter__(self) -> Self:
    from ace_tiny.audio.decoder import AudioDecoder  # Late, so that only a command that reads audio waits for FFmpeg.

    with self._as_bad_input(), contextlib.ExitStack() as stack:
      file = stack.enter_context(self._path.open("rb"))
      self._decoder = stack.enter_context(contextlib.closing(AudioDecoder(file.fileno(), self._last_s)))
      self._resources = stack.pop_all()
    self.rate, self.channels = self._decoder.rate, self._decoder.channels
    self.stated_s = self._decoder.stated_s  # the length by the header, which may be a guess
    return self

  def __exit__(self, *raised: object) -> None:
    self._resources.close()

  def blocks(self, rate: int = SAMPLE_RATE, channels: int = CHANNELS, *, max_s: float = math.inf) -> Iterator[Floats]:
    """Yields the PCM at this rate and channel count. Raises TooLong past `max_s`, and BadInput if there is none."""
    too_long = TooLong(f"{self._name} is longer than the limit of {max_s:g} s. Cut it shorter.")
    if (self.stated_s or 0) > max_s and self._decoder.is_length_exact:
      raise too_long
    samples = 0
    for block in self._conformed(rate, channels):
      if (samples := samples + len(block)) > max_s * rate:
        raise too_long
      if len(block):
        yield block
    if not samples:
      raise BadInput(f"{self._name} holds no sound. Use another file.")
    if self._decoder.lost_s:
      _warn_of_loss(self._name, self._decoder.lost_s)

  def _conformed(self, rate: int, channels: int) -> Iterator[Floats]:
    with self._as_bad_input():
      frames = self._decoder.frames()
      for (stored_rate, _), alike in itertools.groupby(frames, lambda frame: (frame[0], frame[1].shape[1])):
        blocks = in_blocks((pcm for _, pcm in alike), min(BLOCK_SAMPLES, stored_rate))
        yield from resampled(map(self._require_finite, blocks), stored_rate, rate, channels)

  def _require_finite(self, block: Floats) -> Floats:
    if not (np.abs(block) < MAX_LEVEL).all():
      raise BadInput(f"{self._name} holds samples that are not finite, or far over full scale. Export it again.")
    return block

  @contextlib.contextmanager
  def _as_bad_input(self) -> Iterator[None]:
    try:
      yield
    except OSError as error:
      raise BadInput(f"Cannot read {self._name}: {error.strerror}. Check the name and its permissions.") from error
    except ValueError as error:
      raise BadInput(f"Cannot read {self._name} as audio: {error} Use a whole WAV, FLAC, MP3, M4A or Ogg file.") from error


@functools.lru_cache(maxsize=1)  # Some commands read their input twice.
def _warn_of_loss(name: str, lost_s: float) -> None:
  log.warning("%s is damaged, and about %.1f s of it cannot be read. Use a whole copy, if there is one.", name, lost_s)


def read_blocks(path: Path, *, max_s: float = math.inf) -> Iterator[Floats]:
  with AudioReader(path) as reader:
    yield from reader.blocks(max_s=max_s)


def read_audio(path: Path, *, max_s: float = MAX_SECONDS) -> Floats:
  """The whole file, which may be at most `max_s` long."""
  with AudioReader(path) as reader:
    return np.concatenate(list(reader.blocks(max_s=max_s)))


def read_tail(path: Path, tail_s: float) -> Floats:
  """The last `tail_s` seconds of a file of any length, or all of a shorter one."""
  wanted = round(tail_s * SAMPLE_RATE)
  if path.is_file():
    with contextlib.suppress(BadInput), AudioReader(path, last_s=tail_s + 2) as reader:
      tail = _last_samples(reader.blocks(), wanted + SAMPLE_RATE)  # The decoder's first second after a seek is dropped.
      if len(tail) == wanted + SAMPLE_RATE:
        return tail[SAMPLE_RATE:]
  return _last_samples(read_blocks(path), wanted)  # It is short, or its header overstates its length.


def _last_samples(blocks: Iterable[Floats], wanted: int) -> Floats:
  kept, samples = deque[Floats](), 0
  for block in blocks:
    kept.append(block)
    samples += len(block)
    while samples - len(kept[0]) >= wanted:
      samples -= len(kept.popleft())
  return np.concatenate(kept)[-wanted:]


def round_to_24_bits(pcm: Floats) -> Floats:
  """The samples exactly as a lossless file gives them back."""
  return rounded(pcm, 24)


def require_audio_output(path: Path) -> None:
  """Refuse an output before the long work that would fill it."""
  format_name_of(path)
  require_writable(path)


class AudioWriter:
  """A file that takes the place of a path when the `with` block ends well, or the same bytes in a buffer.

  It takes PCM at the format's rate and channel count. The caller keeps levels under full scale: only wav32 holds more.
  `keep_earlier` is for a path that the user named: a file that is there is moved aside.
  """

  def __init__(self, target: Path | io.BytesIO, format: AudioFormat | None = None, *, keep_earlier: bool = False):
    if isinstance(target, Path):
      format = format or AudioFormat.of(target)
      require_writable(target)
    self._target, self._format = target, format or AudioFormat("flac")
    self._open_scratch = writing if keep_earlier else replacing

  def __enter__(self) -> Self:
    with self._as_failure(), contextlib.ExitStack() as stack:
      if isinstance(self._target, Path):
        scratch = stack.enter_context(self._open_scratch(self._target))
        self._encoder = AudioEncoder(stack.enter_context(scratch.open("wb")).fileno(), self._format)
      else:
        self._encoder = AudioEncoder(self._target, self._format)
      stack.callback(self._encoder.close)
      self._resources = stack.pop_all()
    return self

  def write(self, pcm: Floats) -> None:
    if self._format.name == "wav16" and 2 * (self._encoder.samples + len(pcm)) * self._format.channels > MAX_CLASSIC_WAV_BYTES:
      raise Failure(f"{self._target} would pass the 4 GiB that wav16 can hold. Use wav24 or FLAC, which have no such limit.")
    with self._as_failure():
      self._encoder.write(pcm)

  def __exit__(self, *raised: object) -> None:
    with self._as_failure():
      self._resources.__exit__(*raised)  # type: ignore[arg-type]

  @contextlib.contextmanager
  def _as_failure(self) -> Iterator[None]:
    try:
      yield
    except OSError as error:
      raise Failure(f"Cannot write {self._target}: {error.strerror}. Make room, or name another place.") from error


def audio_bytes(blocks: Iterable[Floats], format: AudioFormat) -> bytes:
  """Encodes a whole file in memory."""
  with AudioWriter(buffer := io.BytesIO(), format) as writer:
    for block in blocks:
      writer.write(block)
  return buffer.getvalue()


class RecordingWriter(contextlib.AbstractContextManager["RecordingWriter"]):
  """Records live output to a file that survives a crash or a full disk.

  The file has its own name from the first sample, and is valid after each write, so a killed process leaves one. A write that
  fails raises nothing. The file goes back to the last whole write and takes no more, and `error` says so.
  """

  def __init__(self, path: Path):
    self._path, self._format = path, AudioFormat.of(path)
    self._file: io.FileIO | None = None
    self._encoder: AudioEncoder | None = None
    self._header, self._size, self._samples = b"", 0, 0  # after the last whole write
    self.error: str | None = None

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
    """Updates the length in the header, and notes the state to go back to. Ogg and MP3 need no length."""
    if self._format.suffix == ".wav":
      encoder.update_wav_header()
    elif self._format.name == "flac":
      _update_flac_header(descriptor, encoder.samples)
    self._header = read_at(descriptor, HEADER_BYTES, 0)
    self._size, self._samples = os.fstat(descriptor).st_size, encoder.samples

  def _stop(self, cause: OSError) -> None:
    """Sets `error`, and takes the file back to the last whole write."""
    kept = f"after {self._samples / self._format.rate:.1f} s, and keeps what was written" if self._samples else "with no sound"
    self.error = f"The recording {self._path} stopped {kept}: {cause.strerror}. Make room, or name another place."
    with contextlib.suppress(OSError):
      if self._encoder:
        self._encoder.close()
    if not self._file or self._file.closed:
      return
    with contextlib.suppress(OSError), self._file as file:
      file.truncate(self._size)
      write_at(file.fileno(), self._header, 0)
      if not self._samples:
        file.close()
        self._path.unlink()


def _update_flac_header(descriptor: int, samples: int) -> None:
  """libFLAC states the length only as it closes, and some readers need it. It holds a block back until the next one begins."""
  header = read_at(descriptor, FLAC_SAMPLE_COUNT.stop, 0)
  block = int.from_bytes(header[FLAC_BLOCK_SIZE])
  written = (samples - 1) // block * block
  field = int.from_bytes(header[FLAC_SAMPLE_COUNT]) >> 36 << 36 | (written if written < 1 << 36 else 0)
  write_at(descriptor, field.to_bytes(5), FLAC_SAMPLE_COUNT.start)
