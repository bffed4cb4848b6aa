"""The daemon's half of an archive: it opens a take, and stores each event and each section's latents."""

import contextlib
import fcntl
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import safetensors.numpy

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.units import Floats
from composer.archive import log
from composer.archive.layout import AUDIO, LATENTS, LATENTS_KEY, LOG, Place
from composer.archive.scribe import Scribe, settle
from composer.archive.stored import Take, read_takes
from composer.daemon import events
from composer.protocol.worker import Section
from device.errors import BadInput
from device.storage import replacing

MOST_WAITING = 1024  # events

logger = logging.getLogger(__name__)


class Unwritable(BadInput):
  pass


class EventWriter:
  """A listener that stores the events and latents of a take."""

  def __init__(self, place: Place, *, paced: bool):
    self.place, self._scribe = place, Scribe(place, "events or latents", most_jobs=MOST_WAITING, paced=paced)

  def __call__(self, event: events.Event, section: Section | None) -> None:
    if section:
      self._scribe.do(functools.partial(_store_latents, self.place.latents(section.serial), section.state))
    self._scribe.do(functools.partial(log.append, self.place.log, event))

  @property
  def error(self) -> str | None:
    return self._scribe.error

  def close(self) -> None:
    self._scribe.do(functools.partial(settle, self.place.log))
    self._scribe.close()


class Journal(EventWriter):
  """Making one adds a take to the folder, and keeps any other `play` out until it is closed."""

  def __init__(
    self, folder: Path, composer: str, choice: ModelChoice, *, resumed: bool, paced: bool, music: log.Music | None = None
  ):
    try:
      folder.mkdir(parents=True, exist_ok=True)
      with _alone_in(folder) as lock:
        takes = _earlier_takes(folder, resumed)
        place = Place(str(folder.absolute()), len(takes) + 1)
        for name in (AUDIO, LATENTS):
          (folder / name).mkdir(exist_ok=True)
        model = {name: value for name, value in msgspec.structs.asdict(choice).items() if name in log.Opened.__struct_fields__}
        log.append(place.log, log.Opened(version=log.VERSION, composer=composer, music=music, **model))
        fcntl.flock(lock, fcntl.LOCK_SH)  # and so over to the scribe's lock, with no gap
        super().__init__(place, paced=paced)
    except OSError as error:
      cause = f"Cannot write an archive in {folder}: {error.strerror or error}."
      raise Unwritable(f"{cause} Make room, or name another place.") from error

  def judge(self, verdicts: events.Judged) -> None:
    """Once it is closed."""
    try:
      log.append(self.place.log, verdicts)
    except OSError as error:
      logger.warning("The archive lacks the verdicts: %s. Check that the disk has room.", error.strerror or error)


def require_room(folder: Path | None, *, resumed: bool = False) -> None:
  """Refuse, before a long download, a folder that a Journal would refuse."""
  if folder and os.access(folder, os.R_OK):
    with _alone_in(folder):
      _earlier_takes(folder, resumed)


def _earlier_takes(folder: Path, resumed: bool) -> list[Take]:
  takes = read_takes(folder) if (folder / LOG).exists() else []
  if not resumed and any(take.segments for take in takes):
    raise BadInput(f"{folder} already holds an archive. Name another folder: only `play` can go on with one.")
  return takes


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[int]:
  descriptor = os.open(folder, os.O_RDONLY)
  try:
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    yield descriptor
  except BlockingIOError as error:
    raise BadInput(f"Another `play` is still writing to {folder}. Let it end, or name another folder.") from error
  finally:
    os.close(descriptor)


def _store_latents(path: Path, rows: Floats) -> None:
  with replacing(path) as scratch:
    scratch.write_bytes(safetensors.numpy.save({LATENTS_KEY: rows}))
  settle(path)
