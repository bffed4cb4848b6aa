"""The bank's folder: a file for each clip under the key of its content, within a limit of size.

A file is written under a scratch name, renamed once it is whole, and never changed. Several processes therefore share the
folder with no lock, and each treats a file that has gone as one that never was.
"""

import contextlib
import errno
import functools
import logging
import math
import os
import shutil
import time
from pathlib import Path

from ace_tiny.errors import BadInput
from ace_tiny.system.files import replacing
from composer.bank.clip import Clip, Sound, read_clip, read_sound, to_bytes

LIMIT_SETTING = "ACE_TINY_BANK_GB"
DEFAULT_LIMIT_GB = 8.0  # about eleven hours
SPARE_BYTES = 200e6  # of the disk, which `prepare` leaves to the archive and to other programs
# Nobody has asked for what `play` banks, so it leaves the lesser of these. Under a tenth, openpilot deletes its drives.
PLAY_SPARE_SHARE, PLAY_SPARE_BYTES = 0.1, 10e9
ABANDONED_S = 600.0  # A scratch file of this age was left by a process that died.
PREPARED, PLAYED = ".prepared.safetensors", ".played.safetensors"

log = logging.getLogger(__name__)


def limit_bytes() -> int:
  """The most that the bank may hold."""
  text = os.environ.get(LIMIT_SETTING, "").strip()
  with contextlib.suppress(ValueError):
    if 0 <= (limit_gb := float(text.lower().removesuffix("gb")) if text else DEFAULT_LIMIT_GB) < math.inf:
      return round(limit_gb * 1e9)
  raise BadInput(f"{LIMIT_SETTING} is {text[:40]!r}. Set it to a number of gigabytes, such as 8 or 0.5.")


class ClipFolder:
  """Lists, reads and writes clips.

  At the limit, what `play` has banked goes first, the least recently used first. Only `prepare` displaces prepared music.
  """

  def __init__(self, path: Path, max_bytes: int):
    self.path = path
    self.max_bytes = max_bytes
    self._listed: dict[str, dict[str, Clip | None]] = {}  # by key and file name, oldest first. None is a file to pass over.

  def clips(self, key: str) -> list[Clip]:
    """The clips that are under a key now, oldest first."""
    folder = self.path / key
    if key not in self._listed:
      with contextlib.suppress(OSError):
        os.utime(folder)  # This is what counts as a use.
    names = {name for name in _names(folder) if not name.startswith(".")}
    listed = {name: clip for name, clip in self._listed.get(key, {}).items() if name in names}
    for name in sorted(names - listed.keys(), key=lambda name: (_stat(folder / name)[0], name)):
      clip = read_clip(folder / name)
      listed[name] = clip if clip and name in (clip.id + PREPARED, clip.id + PLAYED) else None
    self._listed = self._listed | {key: listed}  # replaced and not changed, since another thread may be reading it
    return [clip for clip in listed.values() if clip]

  def holds(self, clip_id: str) -> bool:
    """Whether a clip was there when its key was last listed."""
    return any(listed.get(clip_id + PREPARED) or listed.get(clip_id + PLAYED) for listed in self._listed.values())

  def read(self, clip: Clip) -> Sound | None:
    """The clip's sound. If that is damaged or gone the answer is None, and the clip is no longer listed."""
    for key, listed in self._listed.items():
      for name in listed.keys() & (clip.id + PREPARED, clip.id + PLAYED):
        with contextlib.suppress(OSError):
          if sound := read_sound(clip, (self.path / key / name).read_bytes()):
            return sound
          log.warning("A clip in the bank is damaged, and is dropped. `ace-tiny prepare` composes what is missing.")
          (self.path / key / name).unlink()
        listed[name] = None
    return None

  def write(self, key: str, clip: Clip, sound: Sound, *, prepared: bool) -> Clip:
    """Store a clip, and return it with its id. It raises OSError if there is no room."""
    clip, content = to_bytes(clip, sound)
    self._make_room(len(content), prepared)
    self.path.mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(self.path)
    spare_bytes = max(SPARE_BYTES, 0 if prepared else min(PLAY_SPARE_SHARE * disk.total, PLAY_SPARE_BYTES))
    if disk.free < len(content) + spare_bytes:
      raise OSError(errno.ENOSPC, f"It leaves the disk's last {spare_bytes / 1e9:.2g} GB free")
    (self.path / key).mkdir(exist_ok=True)
    with replacing(self.path / key / (clip.id + (PREPARED if prepared else PLAYED))) as scratch:
      scratch.write_bytes(content)
    with contextlib.suppress(OSError):
      self._make_room(0, prepared)  # Another process may have counted on the same room.
    self.clips(key)
    return clip

  def keep(self, key: str) -> None:
    """Count all that `play` has banked under a key as prepared."""
    for path in (self.path / key).glob(f"[!.]*{PLAYED}"):
      with contextlib.suppress(OSError):
        path.rename(path.with_name(path.name.removesuffix(PLAYED) + PREPARED))

  def _make_room(self, needed_bytes: int, prepared: bool) -> None:
    files = []
    for folder in (self.path / name for name in _names(self.path)):
      used_s = _stat(folder)[0]
      for name in _names(folder):
        written_s, size = _stat(folder / name)
        if not name.startswith("."):
          files.append((name.endswith(PREPARED), used_s, written_s, size, folder / name))
        elif time.time() - written_s > ABANDONED_S:
          (folder / name).unlink(missing_ok=True)

    excess = needed_bytes + sum(size for *_, size, _ in files) - self.max_bytes
    files = sorted(file for file in files if prepared or not file[0])
    if excess > sum(size for *_, size, _ in files):
      raise OSError(errno.EDQUOT, f"It has reached its limit of {self.max_bytes / 1e9:g} GB")
    for was_prepared, used_s, _, size, path in files:
      if excess <= 0:
        break
      if was_prepared:
        _warn_of_eviction()
      excess -= size
      path.unlink(missing_ok=True)
      with contextlib.suppress(OSError):
        os.utime(path.parent, (used_s, used_s))  # Losing a file is no use of the rest.
        path.parent.rmdir()  # if it is empty


@functools.cache
def _warn_of_eviction() -> None:
  log.warning("The bank is full, so the prepared music that was used longest ago makes way. Raise %s to keep it.", LIMIT_SETTING)


def _names(folder: Path) -> list[str]:
  try:
    return os.listdir(folder)  # noqa: PTH208 (a path for each name would take most of the time of a look-up)
  except OSError:
    return []


def _stat(path: Path) -> tuple[float, int]:
  """When it was written, and its size."""
  try:
    found = path.stat()
  except OSError:
    return 0.0, 0
  return found.st_mtime, found.st_size
