"""The archive's format: where its files are, and its log of events in JSON Lines.

Two processes append to the log, and either may be killed in mid-line. Retention replaces its start.
"""

import functools
import operator
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.system.files import read_at, rename
from ace_tiny.system.locks import Lock
from composer.events import Event, Spliced

VERSION = 2  # which numbers its takes and segments, since the first may have been deleted
LOG = "log.jsonl"
AUDIO = "audio"
LATENTS = LATENTS_KEY = "latents"  # the folder, and the tensor in each of its files
SUFFIXES = {AUDIO: ".flac", LATENTS: ".safetensors"}
FILE_NAME = re.compile(r"(?:\.\d+\.)?(\d{3}|[1-9]\d{3,})-(\d{6}|[1-9]\d{6,})(\.\w+)", re.ASCII)  # or that of its scratch file
MAX_LINE_BYTES = 1 << 22

Number = Annotated[int, msgspec.Meta(ge=0)]  # from 1. `read` counts on from the last where a line has none.


class TakePaths(msgspec.Struct, frozen=True):
  """Where a take's files are. Their names follow from numbers, so a log cannot point outside its folder."""

  folder: str
  take: int  # from 1

  @property
  def log(self) -> Path:
    return Path(self.folder, LOG)

  def segment(self, number: int) -> Path:
    return self._file(AUDIO, number)

  def lacks(self, segment: "Segment") -> bool:
    return not self.segment(segment.number).exists()

  def latents(self, serial: int) -> Path:
    return self._file(LATENTS, serial)

  def _file(self, subfolder: str, number: int) -> Path:
    return Path(self.folder, subfolder, f"{self.take:03}-{number:06}{SUFFIXES[subfolder]}")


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
  take: Number = 0
  composer: str
  model: str
  dit: str
  adapter: str | None = None
  adapter_scale: float = 1.0
  vae: str | None = None
  music: MusicOptions | None = None


class Segment(Event, frozen=True, kw_only=True):
  """The take's next FLAC file is whole, and on the disk."""

  number: Number = 0
  until_sample: int
  pcm_sha256: str  # of the take up to there
  own_sha256: str | None = None  # of this segment alone


def append(path: Path, event: Event) -> None:
  """Add an event to a log in one write, so that lines never interleave. A line that was cut off is ended first."""
  with Lock(path), path.open("a+b", buffering=0) as file:
    cut_off = file.tell() and read_at(file.fileno(), 1, file.tell() - 1) != b"\n"
    line = (b"\n" if cut_off else b"") + msgspec.json.encode(event) + b"\n"
    if file.write(line) != len(line):
      raise OSError("a write fell short")


def replace_start(path: Path, log: BinaryIO, start: Iterable[Event]) -> None:
  """Put events in place of all that has been read from an open log, and close it.

  Whoever appends meanwhile waits only for the last lines.
  """
  scratch = path.with_name(f".{LOG}")

  def copy_rest() -> None:
    with scratch.open("ab") as new:
      shutil.copyfileobj(log, new)
      new.flush()
      os.fsync(new.fileno())

  try:
    scratch.write_bytes(b"")
    shutil.copymode(path, scratch)
    scratch.write_bytes(msgspec.json.Encoder().encode_lines(start))
    copy_rest()
    with Lock(path):
      copy_rest()
      log.close()  # Windows replaces no open file.
      rename(scratch, path)
  finally:
    scratch.unlink(missing_ok=True)


def read(path: Path) -> Iterator[Event]:
  """Yield the events of a log. Lines that were cut off are left out."""
  with path.open("rb") as file:
    yield from read_open(file)


def read_open(file: BinaryIO) -> Iterator[Event]:
  """As `read`. The file stands just after the line of each event that is yielded."""
  decoder = msgspec.json.Decoder(functools.reduce(operator.or_, Event.__subclasses__()))
  take = segment = 0
  for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
    try:
      event = _validated(decoder.decode(line))
    except (msgspec.ValidationError, OverflowError) as error:
      raise BadInput(f"Line {number} of {file.name} is not an event: {error}. Restore the file, or upgrade ace-tiny.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
      continue
    if isinstance(event, Opened):
      if not 1 <= event.version <= VERSION:
        raise BadInput(f"{file.name} has version {event.version}, and this reads up to {VERSION}. Upgrade ace-tiny.")
      take, segment = event.take or take + 1, 0
      event = msgspec.structs.replace(event, take=take)
    elif isinstance(event, Segment):
      segment = event.number or segment + 1
      event = msgspec.structs.replace(event, number=segment)
    yield event


def _validated(event: Event) -> Event:
  msgspec.msgpack.encode(event)  # It refuses integers past 64 bits, which JSON allows and no float can hold.
  if isinstance(event, Spliced) and event.grid.sure and not (event.grid.bpm and event.grid.beats_s):
    raise msgspec.ValidationError("its grid is sure, and has no beats")
  return event
