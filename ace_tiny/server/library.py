"""The library on disk: a folder for each take, named by its id. An uploaded recording is a take with no request.

ID/take.json     a TakeRecord, and the only file that ever changes
ID/audio.wav     with the suffix of its format
ID/request.json  as the job gave it. This, latents.vae and lyrics.lrc may be absent

A take is written in a scratch folder, flushed, and renamed into place. So it is there whole or not at all, and several servers
can share a library.
"""

import contextlib
import filecmp
import hashlib
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from filelock import FileLock
from msgspec.structs import replace

from ace_tiny.audio.files import MAX_SECONDS, AudioReader
from ace_tiny.audio.transforms import in_blocks
from ace_tiny.errors import BadInput, Failure, Setting
from ace_tiny.system.files import rename, replacing
from ace_tiny.units import SAMPLE_RATE

FORMAT, VERSION = "ace-tiny take", 1
RECORD, REQUEST, LATENTS, LYRICS = "take.json", "request.json", "latents.vae", "lyrics.lrc"
LOCK, SCRATCH_PREFIX = ".lock", ".ace-tiny-"

ID = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{1,8}){0,3}")
MAX_NAME_CHARACTERS = 200
TRASH_DAYS = 30
ABANDONED_S = 86_400  # A scratch folder this old was left by a crash.
PEAKS = 1200
PEAK_STEP_SAMPLES = 240

Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARACTERS)]
TakeId = Annotated[str, msgspec.Meta(pattern=rf"\A{ID.pattern}\Z")]
Time = Annotated[datetime, msgspec.Meta(tz=True)]

log = logging.getLogger(__name__)


class TakeNotes(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """What is known of a take, beside its sound and its request."""

  name: Name = ""  # Without one it goes by its caption.
  made_at: Time = msgspec.field(default_factory=lambda: datetime.now(UTC))
  favourite: bool = False
  deleted_at: Time | None = None  # since when it is in the trash
  parent: TakeId | None = None  # the take that it varies, or else its source
  source: TakeId | None = None
  reference: TakeId | None = None
  extend: float = 0  # as it was asked for. The request holds the region that came of it.
  left_open: tuple[str, ...] = ()  # the fields of its request that the model chose, and that another model should choose anew
  warnings: tuple[str, ...] = ()


class TakeRecord(TakeNotes, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """The content of take.json."""

  format: str
  version: int
  audio: Annotated[str, msgspec.Meta(pattern=r"\Aaudio\.[a-z0-9]{1,5}\Z")]  # its file's name
  seconds: float
  peaks: bytes  # the waveform, from 0 to 255


@dataclass(frozen=True, eq=False)
class Take:
  """A take as it was read from its folder."""

  folder: Path
  record: TakeRecord
  files: tuple[str, ...]  # those that a client may fetch
  request_text: str | None
  fields: dict[str, Any]  # of the request. They are not validated, so that a take outlasts any change to the rules.

  @property
  def id(self) -> str:
    return self.folder.name

  @property
  def audio_path(self) -> Path:
    return self.folder / self.record.audio

  @property
  def sounds(self) -> tuple[str, ...]:
    """The ids of the takes that are needed to make it again."""
    return tuple(filter(None, (self.record.source, self.record.reference)))

  @property
  def title(self) -> str:
    words = self.record.name or str(self.fields.get("caption") or self.fields.get("track") or "")
    return " ".join(words.split())[:MAX_NAME_CHARACTERS] or "Untitled"


class NoSuchTake(BadInput):
  """An id names no take that can be read."""


class Library:
  """Adds, reads, changes and erases takes. Its methods wait for the disk, and any thread may call them."""

  def __init__(self, folder: Path):
    self.folder = folder  # It is made when the first take needs it.
    self._read_before: dict[str, tuple[object, Take]] = {}  # by id, with the state of take.json at that time

  def takes(self) -> tuple[dict[str, Take], list[str]]:
    """Every take by its id, and what is wrong with each that cannot be read. Those are left as they are."""
    takes, faults = {}, []
    with self._as_failure("read"):
      for name in os.listdir(self.folder) if self.folder.exists() else ():  # noqa: PTH208 (a Path for each takes far longer)
        if ID.fullmatch(name):
          try:
            takes[name] = self.find(name)
          except NoSuchTake as error:
            faults += [str(error)] if (self.folder / name).exists() else []
    return takes, faults

  def find(self, id: str) -> Take:
    if not ID.fullmatch(id):
      raise NoSuchTake(f"{id!r:.60} is not the id of a take. Give one that /library lists.")
    try:
      found = (self.folder / id / RECORD).stat()
      state = found.st_ino, found.st_mtime_ns, found.st_size
      known = self._read_before.get(id)
      if known is None or known[0] != state:
        known = self._read_before[id] = state, _read_take(self.folder / id)
      return known[1]
    except (OSError, msgspec.DecodeError, ValueError, RecursionError) as error:
      if not (self.folder / id).exists():
        raise NoSuchTake(f"The library has no take {id}. It may have been erased: choose another.") from error
      raise NoSuchTake(f"The take {id} cannot be read ({error!s:.200}). Repair or remove its folder.") from error

  def require_writable(self) -> None:
    """Refuse a library that cannot be written, before the long work that would fill it."""
    with self._as_failure("write"), self._scratch():
      pass

  def add(self, id: str | None, notes: TakeNotes, audio: Path, suffix: str, others: Mapping[str, Path]) -> Take:
    """Copy a take in, with `others` by their names in its folder. Without an `id`, its sound gives it one.

    Adding it again changes nothing. If another take has the id, this one gets a longer one.
    """
    seconds, peaks = outline(audio, "the part `audio`")
    record = TakeRecord(
      **msgspec.structs.asdict(notes), format=FORMAT, version=VERSION, audio=f"audio{suffix}", seconds=seconds, peaks=peaks
    )
    with self._as_failure("write"), self._scratch() as scratch:
      files = {record.audio: audio, **others}
      for name, path in files.items():
        shutil.copyfile(path, scratch / name)
        _flush(scratch / name)
      _write_record(scratch / RECORD, record)
      _flush_folder(scratch)

      with audio.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
      id = id or digest[:16]
      with FileLock(self.folder / LOCK):
        for free in (id, f"{id[:16]}-{digest[:8]}", secrets.token_hex(8)):
          if self._holds(free, audio, others):
            break
          if not (self.folder / free).exists():
            rename(scratch, self.folder / free)
            _flush_folder(self.folder)
            break
    return self.find(free)

  def change(self, id: str, **changes: Any) -> Take:
    """Set fields of a take's record."""
    self.find(id)
    with self._as_failure("write"), FileLock(self.folder / LOCK):
      self._read_before.pop(id, None)
      record = replace(self.find(id).record, **changes)
      with replacing(self.folder / id / RECORD) as scratch:
        _write_record(scratch, record)
      self._read_before.pop(id, None)
    return self.find(id)

  def erase(self, id: str) -> None:
    """Remove a take for good. It must be in the trash."""
    self.find(id)
    with self._as_failure("write"), self._scratch() as scratch, FileLock(self.folder / LOCK):
      if not self.find(id).record.deleted_at:
        raise BadInput(f"The take {id} is not in the trash. Delete it first.")
      rename(self.folder / id, scratch / id)
      self._read_before.pop(id, None)

  def clear_out(self) -> None:
    """Erase what has lain in the trash for TRASH_DAYS and is no other take's source or timbre, and what a crash left."""
    try:
      takes = self.takes()[0].values()
      due = datetime.now(UTC) - timedelta(TRASH_DAYS)
      expired = {take.id for take in takes if take.record.deleted_at and take.record.deleted_at < due}
      while needed := expired & {id for take in takes if take.id not in expired for id in take.sounds}:
        expired -= needed
      for id in expired:
        self.erase(id)
      for path in self.folder.glob(f"{SCRATCH_PREFIX}*"):
        if path.stat().st_mtime < time.time() - ABANDONED_S:
          shutil.rmtree(path)
    except (Failure, OSError) as error:
      log.warning("The library's trash was not cleared out. %s", error)

  def _holds(self, id: str, audio: Path, others: Mapping[str, Path]) -> bool:
    """Whether the take of this id has this sound, and this request if one is given."""
    try:
      take = self.find(id)
      pairs = [(take.audio_path, audio), *([(take.folder / REQUEST, others[REQUEST])] if REQUEST in others else [])]
      filecmp.clear_cache()
      return all(filecmp.cmp(kept, new, shallow=False) for kept, new in pairs)
    except (NoSuchTake, FileNotFoundError):
      return False

  @contextlib.contextmanager
  def _scratch(self) -> Iterator[Path]:
    self.folder.mkdir(0o700, parents=True, exist_ok=True)
    (scratch := self.folder / f"{SCRATCH_PREFIX}{secrets.token_hex(8)}").mkdir()
    try:
      yield scratch
    finally:
      shutil.rmtree(scratch, ignore_errors=True)

  @contextlib.contextmanager
  def _as_failure(self, verb: str) -> Iterator[None]:
    try:
      yield
    except OSError as error:
      cause = f"Cannot {verb} the library {self.folder}: {error.strerror}. Make room, or name another folder with "
      raise Failure(cause, Setting("library"), ".") from error


def _read_take(folder: Path) -> Take:
  content = msgspec.json.decode((folder / RECORD).read_bytes(), type=dict)
  if content.get("format") != FORMAT:
    raise ValueError(f"{RECORD} is not a take's")
  if content.get("version") != VERSION:
    raise NoSuchTake(
      f"The take {folder.name} is of version {content.get('version')!r:.20}, and this reads {VERSION}. Upgrade ace-tiny."
    )
  record = msgspec.convert(content, TakeRecord)
  files = tuple(name for name in (record.audio, REQUEST, LATENTS, LYRICS) if (folder / name).is_file())
  text = (folder / REQUEST).read_bytes().decode() if REQUEST in files else None
  return Take(folder, record, files, text, msgspec.json.decode(text or "{}", type=dict))


def _write_record(path: Path, record: TakeRecord) -> None:
  path.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
  _flush(path)


def _flush(path: Path) -> None:
  """A browser drops its own copy of a take once the library has it, so a power cut must not undo that."""
  with path.open("r+b") as file:
    os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
  with contextlib.suppress(OSError):  # Windows cannot open a folder, and journals its names unasked.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
      os.fsync(descriptor)
    finally:
      os.close(descriptor)


def outline(audio: Path, name: str) -> tuple[float, bytes]:
  """The length in seconds, and PEAKS peaks as shares of the highest."""
  samples, steps = 0, []
  with AudioReader(audio, name) as reader:
    for block in in_blocks(reader.blocks(max_s=MAX_SECONDS + 1), SAMPLE_RATE):  # An MP3 of the longest track is a little longer.
      samples += len(block)
      steps.append(np.maximum.reduceat(np.abs(block), np.arange(0, len(block), PEAK_STEP_SAMPLES)).max(axis=1))
  levels = np.concatenate(steps)
  peaks = np.maximum.reduceat(levels, np.arange(PEAKS) * len(levels) // PEAKS)
  return samples / SAMPLE_RATE, np.round(255 * peaks / max(1e-3, peaks.max())).astype(np.uint8).tobytes()
