"""The archive's format: where its files are, and its log of events in JSON Lines.

Two processes append to the log, and either may be killed in mid-line.
"""

import functools
import operator
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.events import Event, Spliced

VERSION = 1
LOG = "log.jsonl"
AUDIO = "audio"
LATENTS = LATENTS_KEY = "latents"  # the folder, and the tensor in each of its files
MAX_LINE_BYTES = 1 << 22


class TakePaths(msgspec.Struct, frozen=True):
  """Where a take's files are. Their names follow from numbers, so a log cannot point outside its folder."""

  folder: str
  take: int  # from 1

  @property
  def log(self) -> Path:
    return Path(self.folder, LOG)

  def segment(self, number: int) -> Path:
    return Path(self.folder, AUDIO, f"{self.take:03}-{number:06}.flac")

  def latents(self, serial: int) -> Path:
    return Path(self.folder, LATENTS, f"{self.take:03}-{serial:06}.safetensors")


class MusicOptions(msgspec.Struct, frozen=True, kw_only=True):
  """What a command line says to play, kept so that a restart can tell whether it says something new."""

  prompt: Prompt | None = None
  score: str | None = None  # a shipped score's name, or an absolute path
  score_sha256: str | None = None  # of the captions, tempos, keys and roles that it gave
  state: str | None = None
  role: str | None = None
  src_audio: str | None = None


class Opened(Event, frozen=True, kw_only=True):
  """The first line of each take. A take is one run of `play`."""

  version: int
  composer: str
  model: str
  dit: str
  adapter: str | None = None
  adapter_scale: float = 1.0
  vae: str | None = None
  music: MusicOptions | None = None


class Segment(Event, frozen=True, kw_only=True):
  """The take's next FLAC file is whole, and on the disk."""

  until_sample: int
  pcm_sha256: str  # of the take up to there


def append(path: Path, event: Event) -> None:
  """Add an event to a log in one write, so that lines never interleave. A line that was cut off is ended first."""
  with path.open("a+b", buffering=0) as file:
    cut_off = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
    line = (b"\n" if cut_off else b"") + msgspec.json.encode(event) + b"\n"
    if file.write(line) != len(line):
      raise OSError("a write fell short")


def read(path: Path) -> Iterator[Event]:
  """Yield the events of a log. Lines that were cut off are left out."""
  decoder = msgspec.json.Decoder(functools.reduce(operator.or_, Event.__subclasses__()))
  with path.open("rb") as file:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
      try:
        event = _validated(decoder.decode(line))
      except (msgspec.ValidationError, OverflowError) as error:
        raise BadInput(f"Line {number} of {path} is not an event: {error}. Restore the file, or upgrade ace-tiny.") from error
      except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        continue
      if isinstance(event, Opened) and event.version != VERSION:
        raise BadInput(f"{path} has version {event.version}, and this reads {VERSION}. Upgrade ace-tiny.")
      yield event


def _validated(event: Event) -> Event:
  msgspec.msgpack.encode(event)  # It refuses integers past 64 bits, which JSON allows and no float can hold.
  if isinstance(event, Spliced) and event.grid.sure and not (event.grid.bpm and event.grid.beats_s):
    raise msgspec.ValidationError("its grid is sure, and has no beats")
  return event
