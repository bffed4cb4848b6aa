"""Finds the audio clips of a folder or a table, and matches each with its metadata."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from ace_tiny.audio.formats import INPUT_SUFFIXES
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.training import edits, metadata
from ace_tiny.training.metadata import NotATable, Tags
from ace_tiny.training.run_folder import RunFolder

log = logging.getLogger(__name__)

TABLES = (".csv", ".tsv", ".json", ".jsonl")
VIDEOS = (".mp4", ".webm")
MAX_FILES = 200_000
MIN_CLIP_S = 1


@dataclass(frozen=True)
class Clip:
  """An audio file to train on, and its tags."""

  path: Path
  name: str  # its place within the data set
  tags: Tags
  guessed: Sequence[str] = ()  # the names of the tags that were guessed on the page, and that nobody has corrected

  @property
  def is_captioned(self) -> bool:
    return "caption" in self.tags or "custom_tag" in self.tags

  def prompt(self, guesses: Tags, caption: str | None) -> Prompt:
    """The clip's prompt: from its own tags, then `caption`, then what was guessed, and last of all the words of its name."""
    words = " ".join(re.findall(r"[^\W_]+", self.path.stem)) or "music"
    return metadata.prompt_of(guesses | ({"caption": caption} if caption else {}) | self.tags, words)


@dataclass
class Dataset:
  """The clips to train on, and those that are skipped."""

  clips: list[Clip] = field(default_factory=list)
  skipped: dict[str, str] = field(default_factory=dict)  # why, by name

  def skip(self, name: str, reason: object) -> None:
    log.warning("Skipping %s. %s", name, reason)
    self.skipped[name] = str(reason)


def find_clips(source: Path) -> Dataset:
  """Finds every audio file under a folder, or those that a table lists. A clip's own sidecars win over a table."""
  is_folder = source.is_dir()
  if not is_folder and source.suffix.lower() not in TABLES:
    raise BadInput(f"{source} is neither a folder nor a CSV or JSON table. Name the folder that holds the audio.")
  dataset = ClipFolder(source).dataset() if is_folder else ClipFolder(source.parent).dataset(source)
  if not dataset.clips:
    raise BadInput(f"{source} has no audio to train on. Give it files such as WAV, FLAC, MP3 or M4A.")
  return dataset


class ClipFolder:
  """The files under a folder at one moment: its audio, its tables and its sidecars."""

  def __init__(self, root: Path, *, confined: bool = False):
    """A table may list audio anywhere on the computer, unless the folder is `confined`."""
    self.root = root
    self._confined = confined
    paths = list(_walk(root))
    self._files = {_folded(path): path for path in paths}
    self._all_audio = [path for path in paths if path.suffix.lower() in INPUT_SUFFIXES]
    self._copies = _videos_with_audio(self._all_audio)
    self.audio = {self._name(path): path for path in sorted({*self._all_audio} - self._copies)}

  def tables(self) -> list[Path]:
    sidecars = {_folded(f"{stem}.json") for path in self._all_audio for stem in (path, path.with_suffix(""))}
    found = (path for key, path in self._files.items() if key not in sidecars and not key.endswith(edits.ENDING))
    return [path for path in found if path.suffix.lower() in TABLES]

  def sidecars(self, audio: Path) -> list[tuple[str, Path]]:
    """The clip's sidecar files, each with its ending, in the order of `metadata.SIDECAR_ENDINGS`."""
    named = ((ending, Path(f"{stem}{ending}")) for ending in metadata.SIDECAR_ENDINGS for stem in (audio, audio.with_suffix("")))
    found = ((ending, self._files.get(_folded(path), path)) for ending, path in named)
    return [(ending, path) for ending, path in found if os.path.isfile(path)]  # noqa: PTH113

  def edits_path(self, audio: Path) -> Path:
    """The file with what was typed and guessed for the clip, or where that would be."""
    path = edits.edits_path(audio)
    return self._files.get(_folded(path), path)

  def dataset(self, table: Path | None = None, only: Callable[[Path], bool] = lambda path: True) -> Dataset:
    """All of its clips, or those that `table` lists. With `only`, the sidecars of the others are not read."""
    dataset = Dataset()
    listed = self._read_tables([table] if table else self.tables(), dataset, strict=bool(table))
    for path in filter(only, sorted(listed if table else {*self.audio.values(), *listed})):
      try:
        edited = edits.Edits.read(self.edits_path(path))
        given = edited.given(metadata.with_sidecars(listed.get(path, {}), self.sidecars(path)))
        dataset.clips.append(Clip(path, self._name(path), edited.guessed | given, sorted(edited.guessed.keys() - given.keys())))
      except BadInput as error:
        dataset.skip(self._name(path), error)
    return dataset

  def _name(self, path: Path) -> str:
    return _printable(path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else path.name)

  def _read_tables(self, tables: list[Path], dataset: Dataset, strict: bool) -> dict[Path, Tags]:
    """The tags that the tables give each file. One that is not at its path, as on another computer, is sought by its name."""
    by_name = defaultdict(list)
    for path in self._all_audio:
      for name in (path.name,) if path in self._copies else (path.name, path.stem):
        by_name[_folded(name)].append(path)
    known = {os.path.abspath(path): path for path in self._all_audio}  # noqa: PTH100

    listed: dict[Path, Tags] = {}
    for table in tables:
      try:
        rows = metadata.read_table(table)
      except NotATable as error:
        if strict or table.stem.lower() in ("metadata", "dataset"):
          raise
        log.warning("Ignoring a file. %s", error)
        continue
      for written, tags in rows:
        place = os.path.abspath(table.parent / written.replace("\\", "/"))  # noqa: PTH100
        is_there = place in known if self._confined else os.path.isfile(place)  # noqa: PTH113
        found = [known.get(place, Path(place))] if is_there else by_name[_folded(PureWindowsPath(written).name)]
        if len(found) != 1:
          dataset.skip(_printable(written), f"{table} lists it, and {len(found) or 'no'} files have that name. Correct its path.")
          continue
        earlier = listed.setdefault(found[0], {})
        if differing := [name for name, value in tags.items() if earlier.setdefault(name, value) != value]:
          raise BadInput(f"{written} is listed again in {table}, with another {differing[0]}. Keep one of the two.")
    return listed


def _walk(root: Path) -> Iterator[Path]:
  """The files under a folder, without hidden ones, and without training runs, whose previews are audio too."""
  count = 0
  for folder, below, names in os.walk(root, onerror=lambda error: log.warning("Cannot read %s.", error.filename)):
    below[:] = sorted(name for name in below if name[0] != "." and not RunFolder(Path(folder, name)).is_run())
    count += len(names)
    if count > MAX_FILES:
      raise BadInput(f"{root} holds more than {MAX_FILES:,} files. Put the music in a folder of its own.")
    yield from (Path(folder, name) for name in sorted(names) if name[0] != "." and not Path(folder, name).is_fifo())


def _videos_with_audio(paths: list[Path]) -> set[Path]:
  """An audio file of the same name is a video's sound, taken out of it."""
  stems = {_folded(path.with_suffix("")) for path in paths if path.suffix.lower() not in VIDEOS}
  return {path for path in paths if path.suffix.lower() in VIDEOS and _folded(path.with_suffix("")) in stems}


def _folded(name: object) -> str:
  return unicodedata.normalize("NFC", str(name)).casefold()


def _printable(name: str) -> str:
  return name.encode(errors="replace").decode()
