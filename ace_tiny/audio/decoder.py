"""Decodes an open audio file with FFmpeg, which is given its bytes and no name, and can open nothing else.

A file that was joined from several is decoded part by part. Read as one stream, a joined MP3 has a gap at each join, and a
chained Ogg ends where its rate, channels or codec change.
"""

import contextlib
import errno
import itertools
import math
import mmap
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from ace_tiny.system.files import read_at
from ace_tiny.units import Floats

Span = tuple[int, int]  # of bytes

OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")  # version 0, the flag for a stream's beginning, and position 0
OGG_LATER_PAGE = re.compile(rb"OggS\0[\0\x01\x04\x05]")
ID3_TAG = re.compile(rb"ID3[\x02-\x04]\0[\0\x40\x80\xc0](?P<tag_size>[\0-\x7f]{4})")
MP3_START = re.compile(ID3_TAG.pattern + rb"|\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\0{9,32}(?:Xing|Info)", re.DOTALL)
CONTAINERS = (b"RIFF", b"RIFX", b"RF64", b"FORM", b"OggS")
WAV_PADDING = re.compile(rb"\0*+(?:TAG.{125})?", re.DOTALL)
WAV_CHUNK = re.compile(rb"\0?(?:ID3|TAG|[\w ]{4})")
MAX_WAV_SLACK_BYTES = 1024  # Some writers leave the header out of the size.

# FFmpeg's demuxers for files that hold their own sound. Playlists and scripts, such as hls, dash and concat, are not here.
FORMATS = (
  "aac,ac3,aiff,amr,ape,asf,au,avi,avr,caf,dsf,eac3,epaf,flac,flv,iff,ircam,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,nistsphere,ogg,"
  "pvf,sds,tak,tta,voc,w64,wav,wv,wve"
)
EXACT_LENGTH = ("aiff", "caf", "flac", "mov", "w64", "wav")  # The length that another format states may be a guess.
INDEXED = ("flac", "mov")  # Their header still tells the whole length when the file is cut off.
# The stated length ends these, since FFmpeg leaves AAC's padding in, and trims too much off ALAC in CAF and a short Vorbis file.
TRIMMED_HERE = (("mov", "aac"), ("caf", "alac"), ("ogg", "vorbis"))

MIN_LOSS_S = 0.1  # A stated length may include the encoder's delay and padding.

NO_AUDIO = "It has no audio stream of a known kind."

Options = dict[str, str]
Frame = tuple[int, Floats]  # a rate, and [samples, channels] in WAV's order


def container_start(data: mmap.mmap) -> int:
  """The offset of the container. Some taggers put an ID3v2 tag in front of one that has no place for it."""
  start = _tag_end(tag) if (tag := ID3_TAG.match(data)) else 0
  return start if data[start : start + 4] in CONTAINERS else 0


def ogg_links(data: mmap.mmap) -> Iterator[Span]:
  """Yields the byte range of each link of a chained Ogg. A link opens with one first page for each of its streams."""
  start = container_start(data)
  while (later := OGG_LATER_PAGE.search(data, start)) and (first := OGG_FIRST_PAGE.search(data, later.end())):
    yield start, first.start()
    start = first.start()
  if later:
    yield start, len(data)


def mp3_files(data: mmap.mmap) -> Iterator[Span]:
  """Yields the byte range of each MP3 in a joined one.

  Each opens with an ID3v2 tag, which is left out, or with the frame that says how much of it is padding.
  """
  start = searched = 0
  while found := MP3_START.search(data, searched):
    if start < found.start():
      yield start, found.start()
    start, searched = found.span()
    if found["tag_size"]:
      start = searched = _tag_end(found)
  if start < len(data):
    yield start, len(data)


def is_unfinished_wav(data: mmap.mmap) -> bool:
  """Whether sound goes on past the end that the header states, because the recorder never came back to correct it."""
  start = container_start(data)
  head = data[start : start + 28]
  is_rf64 = head[:4] == b"RF64"
  size = int.from_bytes(head[20:28] if is_rf64 else head[4:8], "big" if head[:4] == b"RIFX" else "little")
  if is_rf64 and not size:
    return True
  end = start + 8 + size
  return len(data) - end > MAX_WAV_SLACK_BYTES and not (WAV_CHUNK.match(data, end) or WAV_PADDING.fullmatch(data, end))


def _tag_end(tag: re.Match[bytes]) -> int:
  return tag.end() + sum(byte << 7 * place for place, byte in enumerate(reversed(tag["tag_size"])))


SPLITTERS = {"mp3": mp3_files, "ogg": ogg_links}


class AudioDecoder:
  """Decodes a file or a pipe into frames of PCM.

  `rate` and `channels` are those at the start. A file that was joined from several may change them.

  What cannot be decoded raises a ValueError, whose message is a sentence.
  """

  def __init__(self, descriptor: int, last_s: float = math.inf):
    """With `last_s`, what a file's header puts before that much of the end is skipped, so more or less may be left."""
    self._descriptor, self._last_s = descriptor, math.inf
    self.stated_s = None
    self.lost_s = 0.0  # the sound that damage has taken, once all frames are read
    with _as_value_error():
      if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
        if not status.st_size:
          raise ValueError("It is empty.")
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
          with contextlib.closing(_StreamPart(descriptor, {"start": str(container_start(data))})) as whole:
            self._format, self._last_s, self.stated_s = whole.format, last_s, whole.stated_s
          self._later_parts = self._open_parts(self._split(data)[0 if last_s == math.inf else -1 :])
      else:
        self._format, self._later_parts = "", iter([_StreamPart(descriptor, {})])
      if not (first := next(self._later_parts, None)):
        raise ValueError(NO_AUDIO)
    self._part, self.rate, self.channels = first, first.rate, first.channels
    self.is_length_exact = self._format in EXACT_LENGTH

  def close(self) -> None:
    self._part.close()

  def frames(self) -> Iterator[Frame]:
    with _as_value_error():
      for part in itertools.chain([self._part], self._later_parts):
        self._part = part
        yield from part.frames(self._last_s)
        self.lost_s += part.lost_s
        part.close()

  def _split(self, data: mmap.mmap) -> list[Options]:
    """FFmpeg's options for each part of the file."""
    if not (split := SPLITTERS.get(self._format)):
      return [{"start": str(container_start(data)), "ignore_length": str(int(self._format == "wav" and is_unfinished_wav(data)))}]
    parts = [{"start": str(start), "end": str(end)} for start, end in split(data)]
    if len(parts) > 1:
      try:
        _StreamPart(self._descriptor, parts[-1], self._format).close()
      except (av.FFmpegError, ValueError):  # The file is cut off before the last part's sound begins.
        parts.pop()
    return parts

  def _open_parts(self, parts: list[Options]) -> Iterator["_StreamPart"]:
    for options in parts:
      try:
        yield _StreamPart(self._descriptor, options, self._format)
      except av.InvalidDataError:
        if self._format != "mp3":  # There, it is padding or a tag between two files.
          raise


class _Interrupted(Exception):
  """Carries Ctrl-C or a request to exit out of a read. PyAV passes on only an Exception, and would print those and read on."""


class _Reader:
  """FFmpeg reads through Python, because on Windows it has another C library, and so other descriptors."""

  def __init__(self, descriptor: int):
    self._descriptor = descriptor
    self._is_interrupted = False

  def read(self, size: int) -> bytes:
    try:
      return b"" if self._is_interrupted else self._read(size)
    except (KeyboardInterrupt, SystemExit) as stop:
      self._is_interrupted = True
      raise _Interrupted(stop) from None

  def _read(self, size: int) -> bytes:
    return os.read(self._descriptor, size)


class _RangeReader(_Reader):
  """Reads and seeks in a file's bytes from `start` to `end`. An `end` of 0 is the file's."""

  def __init__(self, descriptor: int, start: int, end: int):
    super().__init__(descriptor)
    self._start, self._size, self._position = start, (end or os.fstat(descriptor).st_size) - start, 0

  def _read(self, size: int) -> bytes:
    size = min(size, self._size - self._position)
    data = read_at(self._descriptor, size, self._start + self._position) if size > 0 else b""
    self._position += len(data)
    return data

  def seek(self, offset: int, whence: int) -> int:
    """FFmpeg takes a negative result for a refusal."""
    position = offset + (0, self._position, self._size)[whence]
    if position < 0:
      return -errno.EINVAL
    self._position = position
    return position

  def tell(self) -> int:
    return self._position


class _StreamPart:
  """The main audio stream in a range of the file's bytes, or in a pipe."""

  def __init__(self, descriptor: int, options: Options, format: str | None = None):
    source = (
      _RangeReader(descriptor, int(options["start"]), int(options.get("end", 0))) if "start" in options else _Reader(descriptor)
    )
    self._container = av.open(
      source,
      "r",
      format,
      container_options={"protocol_whitelist": "none", "format_whitelist": FORMATS, **options},
      options={"max_pixels": "1"},  # Probing would decode a cover, however large.
      metadata_errors="ignore",
    )
    stream = self._container.streams.best("audio")
    if not (isinstance(stream, av.AudioStream) and stream.codec_context and stream.rate and stream.channels):
      self.close()
      raise ValueError(NO_AUDIO)

    self._stream, self.rate, self.channels = stream, stream.rate, stream.channels
    self.format = self._container.format.name.partition(",")[0]
    self._length = self._samples(stream.duration or 0)
    self.stated_s = self._length / self.rate if self._length > 0 else None
    self._is_trimmed_here = bool(self.stated_s) and (self.format, stream.codec_context.name) in TRIMMED_HERE
    self._damaged = False
    self.lost_s = 0.0

  def close(self) -> None:
    self._container.close()

  def frames(self, last_s: float) -> Iterator[Frame]:
    """Yields the frames of the last `last_s`. Each is held back until the next, so that the last one can be trimmed."""
    start_s = int(max(0, (self.stated_s or 0) - last_s))  # From a whole second, a resampler is in step with the whole file's.
    origin, position, held = self._stream.start_time or 0, 0, None
    if start_s:
      self._container.seek(start_s * av.time_base)
    for frame in self._decoded():
      stamp = position if frame.pts is None else self._samples(frame.pts - origin)
      if held:
        yield held
        self._damaged |= self.format == "flac" and stamp != position  # Its parser drops a bad frame with no error.
      elif start_s:
        position = stamp
      held = frame.sample_rate, _to_pcm(frame)[max(0, start_s * self.rate - position) :]
      position += frame.samples

    if self._damaged and self.format in INDEXED and position < self._length:
      raise ValueError("It is cut off or damaged.")
    if (lacking_s := (self._samples_before_damage() - position) / self.rate) > MIN_LOSS_S:
      self.lost_s = lacking_s
    if held:
      rate, pcm = held
      is_padded = self._is_trimmed_here and 0 < position - self._length <= len(pcm)
      yield rate, pcm[: self._length - position] if is_padded else pcm

  def _samples_before_damage(self) -> int:
    """The length that the file had when it was whole, or 0 if it does not tell for sure. Ask once it is decoded."""
    codec, start = self._stream.codec_context.name, self._samples(self._stream.start_time or 0)
    if self.format == "ogg":  # Its demuxer skips a bad page with no error, and counts Opus from the start of a broadcast.
      return {"vorbis": self._length, "opus": self._length - start}.get(codec, 0)
    has_length_frame = self.format == "mp3" and start > 0  # Without it FFmpeg guesses the length, and knows of no delay.
    return self._length if has_length_frame and self._damaged else 0

  def _decoded(self) -> Iterator[av.AudioFrame]:
    """A packet that cannot be decoded is skipped, as players do: it is often a tag, or the last of an unfinished file."""
    codec = self._stream.codec_context
    without_trim = self._is_trimmed_here and codec.name != "aac"  # AAC needs its start trimmed.
    if self.format == "flac":
      codec.options = {"err_detect": "crccheck+explode"}
    for packet in self._container.demux(self._stream):
      self._damaged |= packet.is_corrupt
      try:
        yield from codec.decode(_without_side_data(packet) if without_trim and packet.size else packet)
      except av.InvalidDataError:
        self._damaged = True

  def _samples(self, ticks: int) -> int:
    return round(ticks * (self._stream.time_base or 0) * self.rate)


def _without_side_data(packet: "av.Packet[Any]") -> "av.Packet[Any]":
  """Copies a packet without the side data in which FFmpeg notes how much to trim."""
  bare = av.Packet(bytes(packet))
  bare.pts = packet.pts
  return bare


@np.errstate(over="ignore")  # The reader refuses what is not finite.
def _to_pcm(frame: av.AudioFrame) -> Floats:
  stored = frame.to_ndarray()
  pcm: Floats = (stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)).astype(np.float32, order="C")
  if stored.dtype.kind != "f":
    pcm /= 2.0 ** (frame.format.bits - 1)
  return pcm - 1 if stored.dtype.kind == "u" else pcm


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
  try:
    yield
  except _Interrupted as carrier:
    raise carrier.args[0] from None
  except av.FFmpegError as error:
    raise ValueError("It is of another kind, cut off or damaged.") from error
