"""The names that users give to files and folders, and the trash from which a deletion can be undone.

A name in a request never becomes a path unless it has been checked as a new name, or found among those that exist.
"""

import contextlib
import os
import re
import secrets
import shutil
import time
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from ace_tiny.errors import BadInput

MAX_NAME_BYTES = 120  # of a set or a run
MAX_FILE_NAME_BYTES = 220  # which leaves room for the ending of a sidecar
UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]')  # on any system, since folders travel
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
MAX_DEPTH = 8  # of the folders in a set
KEEP_TRASH_S = 7 * 24 * 3600


def folders_in(parent: Path) -> dict[str, Path]:
  """The subfolders that are not hidden, by name."""
  return {path.name: path for path in sorted(parent.glob("[!.]*"), key=lambda path: path.name.casefold()) if path.is_dir()}


def find_folder(parent: Path, name: str, kind: str) -> Path:
  if (path := folders_in(parent).get(name)) is None:
    raise web.HTTPNotFound(text=f"There is no {kind} named {name!r:.100}. It may have been renamed or deleted.")
  return path


def existing(folder: Path, name: str) -> Path | None:
  """What has this name in any letter case, since some disks would take the two for one."""
  return next((path for path in folder.glob("*") if _folded(path.name) == _folded(name)), None)


def new_folder_path(parent: Path, name: str, kind: str, *, renaming: Path | None = None) -> Path:
  """The place for a set or a run of this name, which must be free."""
  name = unicodedata.normalize("NFC", name).strip()
  if not name:
    raise BadInput(f"The {kind} has no name. Give it one.")
  if UNSAFE.search(name) or name[0] in ".~" or name[-1] == "." or WINDOWS_DEVICE.match(name):
    raise BadInput(f'{name!r:.100} cannot name a folder. Leave out / \\ : * ? " < > |, and a dot at either end.')
  if len(name.encode()) > MAX_NAME_BYTES:
    raise BadInput(f"The name {name[:30]!r}… is too long. Keep it within {MAX_NAME_BYTES} bytes.")
  if existing(parent, name) not in (None, renaming):
    raise web.HTTPConflict(text=f"There is a {kind} named {name!r} already. Choose another name.")
  parent.mkdir(0o700, parents=True, exist_ok=True)
  return parent / name


def file_name(given: str) -> str:
  """An uploaded file's name, with `_` for whatever a disk would refuse or hide."""
  name = UNSAFE.sub("_", unicodedata.normalize("NFC", given).strip())
  if len(name.encode()) > MAX_FILE_NAME_BYTES:
    raise BadInput(f"The name {name[:30]!r}… is too long. Keep it within {MAX_FILE_NAME_BYTES} bytes.")
  return f"_{name}" if name.startswith(".") or WINDOWS_DEVICE.match(name) else name


def subfolder(given: str) -> Path:
  """The place within a set for an upload's folders, which `/` separates."""
  if len(names := [name for name in given.split("/") if name.strip()]) > MAX_DEPTH:
    raise BadInput(f"{given!r:.100} is more than {MAX_DEPTH} folders deep. Drop the folder that holds the songs.")
  return Path(*(file_name(name).rstrip(". ") for name in names))


def without_folder(message: str, folder: Path) -> str:
  """The message, with the files in `folder` called by their names there."""
  return message.replace(f"{folder}{os.sep}", "")


def _folded(name: str) -> str:
  return unicodedata.normalize("NFC", name).casefold()


@dataclass
class Trash:
  """Keeps what was deleted for a week. Each deletion is a folder, whose name begins with its time."""

  folder: Path
  _origins: dict[str, list[tuple[Path, Path]]] = field(default_factory=dict)

  def put(self, paths: Iterable[Path]) -> str:
    """Moves files or folders of different names here, and returns the id for `restore`."""
    self.empty_old()
    id = f"{int(time.time())}-{secrets.token_hex(4)}"
    (self.folder / id).mkdir(0o700, parents=True)
    self._origins[id] = []
    for path in paths:
      self._origins[id].append((Path(shutil.move(path, self.folder / id / path.name)), path))
    return id

  def restore(self, id: str) -> None:
    if id not in self._origins:
      raise web.HTTPNotFound(text=f"That can no longer be undone here. Look for it in {self.folder}.")
    for _, origin in self._origins[id]:
      if existing(origin.parent, origin.name) or not origin.parent.is_dir():
        raise web.HTTPConflict(
          text=f"{origin.name!r} cannot go back, since its place is taken or gone. It is in {self.folder / id}."
        )
    for kept, origin in self._origins.pop(id):
      shutil.move(kept, origin)
    with contextlib.suppress(OSError):
      (self.folder / id).rmdir()

  def empty_old(self) -> None:
    for path in self.folder.glob("*"):
      if (made := re.fullmatch(r"(\d+)-[0-9a-f]{8}", path.name)) and time.time() - int(made[1]) > KEEP_TRASH_S:
        self._origins.pop(path.name, None)
        shutil.rmtree(path, ignore_errors=True)
