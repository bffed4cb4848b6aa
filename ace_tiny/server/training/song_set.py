"""A set of songs as the page shows and edits it. It is an ordinary data set folder, which `ace-tiny train` reads too."""

import contextlib
import filecmp
import functools
import itertools
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

from ace_tiny.audio.files import MAX_SECONDS, AudioReader
from ace_tiny.audio.formats import INPUT_SUFFIXES
from ace_tiny.errors import BadInput
from ace_tiny.prompt import require_text
from ace_tiny.server.training.folders import Trash, existing, without_folder
from ace_tiny.training import metadata
from ace_tiny.training.dataset import MIN_CLIP_S, TABLES, Clip, ClipFolder
from ace_tiny.training.edits import Edits, edits_path
from ace_tiny.training.metadata import Tags
from ace_tiny.units import SAMPLE_RATE

TEXT_SUFFIXES = (".txt", *metadata.TIMED, *TABLES)
EDITABLE = ("caption", "lyrics", "language", "bpm", "keyscale", "timesignature", "custom_tag")

log = logging.getLogger(__name__)


def is_audio(name: str) -> bool:
  """Whether an upload of this name is a song, and not text about songs. Any other is refused."""
  suffix = Path(name).suffix.lower()
  if suffix not in INPUT_SUFFIXES + TEXT_SUFFIXES:
    raise BadInput(
      f"{name!r:.100} is neither audio nor text about it. Add WAV, FLAC, MP3 or M4A files, and TXT, LRC, CSV or JSON."
    )
  return suffix in INPUT_SUFFIXES


def require_song(path: Path, name: str) -> None:
  """Decodes the whole file, so that a fault is found now and not in the middle of a run."""
  with AudioReader(path, name) as reader:
    if sum(map(len, reader.blocks(max_s=MAX_SECONDS))) < MIN_CLIP_S * SAMPLE_RATE:
      raise BadInput(f"{name} is shorter than {MIN_CLIP_S} s. Use a longer clip.")


@dataclass(frozen=True)
class SongSet:
  """Each call reads the folder afresh, so files may also be put there by hand. Calls that write must not overlap."""

  path: Path
  trash: Trash

  def describe(self) -> dict[str, Any]:
    """Its songs and tables, and what is wrong with any of them."""
    folder = self._folder()
    try:
      dataset = folder.dataset()
      clips, problems = {clip.name: clip for clip in dataset.clips}, dataset.skipped
      notes = [f"{name}: {reason}" for name, reason in problems.items() if name not in folder.audio]
    except BadInput as error:
      clips, problems, notes = {}, {}, [str(error)]

    def song(name: str, path: Path) -> dict[str, Any]:
      clip = clips.get(name, Clip(path, name, {}))
      problem = without_folder(problems.get(name, ""), self.path)
      return {"name": name, "seconds": _stated_s(path), "tags": clip.tags, "guessed": clip.guessed, "problem": problem}

    return {
      "songs": [song(name, path) for name, path in folder.audio.items()],
      "tables": list(self._tables(folder)),
      "notes": [without_folder(note, self.path) for note in notes],
    }

  def audio(self, name: str) -> Path:
    return self._song(self._folder(), name)

  def add(self, upload: Path, place: Path) -> str:
    """Moves an upload to a place in the set, and returns its name there.

    A song never replaces another. Text does, and the earlier text goes to the trash.
    """
    name, folder = place.name, self.path
    for part in place.parent.parts:
      folder = existing(folder, part) or folder / part
    if folder == self.path and not is_audio(name):
      folder = self._folder_for_text(name)
    earlier = existing(folder, name)
    if earlier and earlier.is_file() and filecmp.cmp(earlier, upload, shallow=False):
      return self._name(earlier)
    if earlier and (is_audio(name) or earlier.is_dir()):
      raise web.HTTPConflict(text=f"The set has another {self._name(earlier)!r}. Rename this one, or remove that one first.")

    folder.mkdir(parents=True, exist_ok=True)
    replaced = self.trash.put([earlier]) if earlier else None
    path = upload.replace(folder / name)
    try:
      if not is_audio(name):
        self._require_readable(path)
    except BadInput as error:
      path.unlink()
      if replaced:
        self.trash.restore(replaced)
      raise BadInput(without_folder(str(error), self.path)) from error
    return self._name(path)

  def _folder_for_text(self, name: str) -> Path:
    """A sidecar is read only beside its song, which may have come in a folder."""
    folders = {
      audio.parent
      for audio in self._folder().audio.values()
      for stem, ending in itertools.product((audio.name, audio.stem), metadata.SIDECAR_ENDINGS)
      if f"{stem}{ending}".casefold() == name.casefold()
    }
    if len(folders) > 1 and self.path not in folders:
      raise BadInput(f"{name} fits songs in {len(folders)} folders. Drop it in its folder, or type its words here.")
    return folders.pop() if len(folders) == 1 else self.path

  def _require_readable(self, text: Path) -> None:
    """Refuses a table with a fault, or a sidecar that makes its song unusable."""
    folder = self._folder()

    def is_its_song(audio: Path) -> bool:
      return text.name.casefold().startswith(audio.stem.casefold())

    if text.suffix.lower() in TABLES or any(map(is_its_song, folder.audio.values())):
      for name, reason in folder.dataset(only=is_its_song).skipped.items():
        if name in folder.audio and str(text) in reason:
          raise BadInput(reason)

  def remove(self, name: str) -> str:
    """Moves a table, or a song with the sidecars that are its alone, to the trash. Returns the id that undoes it."""
    folder = self._folder()
    if table := self._tables(folder).get(name):
      return self.trash.put([table])
    audio = self._song(folder, name)
    namesakes = [other for other in folder.audio.values() if other != audio and other.stem.casefold() == audio.stem.casefold()]
    shared = {path for other in namesakes for _, path in folder.sidecars(other)}
    own = {path for _, path in folder.sidecars(audio)} - shared
    return self.trash.put([audio, *own, *filter(Path.exists, [folder.edits_path(audio)])])

  def edit(self, name: str, typed: dict[str, str]) -> Tags:
    """Sets some of a song's tags, and returns them as they are stored. Empty text clears one."""
    for field, text in typed.items():
      if field not in EDITABLE:
        raise BadInput(f"A song has no {field!r:.40}. It has {', '.join(EDITABLE)}.")
      require_text(field, text)
    folder = self._folder()
    path, tags = folder.edits_path(self._song(folder, name)), dict.fromkeys(typed, "") | metadata.typed_tags(typed)
    earlier = Edits.read(path)
    Edits(earlier.typed | tags, {field: value for field, value in earlier.guessed.items() if field not in tags}).write(path)
    return tags

  def fill_in(self, name: str, guesses: Tags) -> None:
    """Keeps the guesses for a song, if it is still there. They show wherever it has no tag of its own."""
    if not (guesses and (audio := (folder := self._folder()).audio.get(name))):
      return
    try:
      earlier = Edits.read(path := folder.edits_path(audio))
      Edits(earlier.typed, metadata.tags_of(guesses, f"the guesses for {name}") | earlier.guessed).write(path)
    except BadInput as error:
      log.warning("%s The guesses are left out.", error)

  def copy_to(self, target: Path, trigger: str) -> None:
    """Makes a data set of the songs as they are now, which later edits leave alone. With hard links it takes no room."""
    folder = self._folder()
    dataset = folder.dataset()
    if wrong := [name for name in dataset.skipped if name in folder.audio]:
      raise BadInput(f"{wrong[0]} cannot be used. {without_folder(dataset.skipped[wrong[0]], self.path)}")
    if not dataset.clips:
      raise BadInput("The set has no songs. Add some first.")

    for clip in dataset.clips:
      copy = target / clip.path.relative_to(self.path)
      copy.parent.mkdir(parents=True, exist_ok=True)
      try:
        copy.hardlink_to(clip.path.resolve())
      except OSError:
        shutil.copyfile(clip.path, copy)
      Edits(clip.tags | metadata.typed_tags({"custom_tag": trigger})).write(edits_path(copy))

  def _folder(self) -> ClipFolder:
    return ClipFolder(self.path, confined=True)

  def _tables(self, folder: ClipFolder) -> dict[str, Path]:
    return {self._name(path): path for path in folder.tables()}

  def _name(self, path: Path) -> str:
    return path.relative_to(self.path).as_posix()

  def _song(self, folder: ClipFolder, name: str) -> Path:
    if name not in folder.audio:
      raise web.HTTPNotFound(text=f"The set has no song named {name!r:.100}. It may have been removed.")
    return folder.audio[name]


def _stated_s(path: Path) -> float | None:
  with contextlib.suppress(OSError, BadInput):
    return _read_stated_s(path, path.stat().st_mtime_ns)
  return None


@functools.lru_cache(maxsize=10_000)
def _read_stated_s(path: Path, modified_ns: int) -> float | None:
  with AudioReader(path) as reader:
    return reader.stated_s
