"""Finding the clips of a folder or of a table, each with what is known of it."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from ace_tiny.audio.formats import INPUT_SUFFIXES
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.training import metadata
from ace_tiny.training import metadata as sidecars
from ace_tiny.training.metadata import NotATable, Tags
from ace_tiny.training.run_folder import RunFolder

log = logging.getLogger(__name__)

TABLES = (".csv", ".tsv", ".json", ".jsonl")
VIDEOS = (".mp4", ".webm")
MAX_FILES = 200_000


@dataclass(frozen=True)
class Clip:
  path: Path
  name: str  # its place within the data set
  tags: Tags

  @property
  def is_captioned(self) -> bool:
    return "caption" in self.tags or "custom_tag" in self.tags

  def prompt(self, guesses: Tags, caption: str | None) -> Prompt:
    """What the clip was given, then `caption`, then what was guessed, and last of all the words of its name."""
    words = " ".join(re.findall(r"[^\W_]+", self.path.stem)) or "music"
    return metadata.prompt_of(guesses | ({"caption": caption} if caption else {}) | self.tags, words)


@dataclass
class Dataset:
  clips: list[Clip] = field(default_factory=list)
  skipped: dict[str, str] = field(default_factory=dict)  # why, by name

  def skip(self, name: str, reason: object) -> None:
    log.warning("Skipping %s. %s", name, reason)
    self.skipped[name] = str(reason)


def find(source: Path) -> Dataset:
  """Every audio file under a folder, or those that a table lists. A clip's own sidecars win over a table."""
  if not source.is_dir() and source.suffix.lower() not in TABLES:
    raise BadInput(f"{source} is neither a folder nor a CSV or JSON table. Name the folder that holds the audio.")
  root, dataset = source if source.is_dir() else source.parent, Dataset()
  paths = list(_walk(root))
  files, audio = {_folded(path): path for path in paths}, [path for path in paths if path.suffix.lower() in INPUT_SUFFIXES]
  json_sidecars = {_folded(f"{stem}.json") for path in audio for stem in (path, path.with_suffix(""))}
  tables = [path for key, path in files.items() if path.suffix.lower() in TABLES and key not in json_sidecars]
  copies = _videos_with_audio(audio)
  listed = _listed(tables if source.is_dir() else [source], audio, copies, dataset, strict=not source.is_dir())

  for path in sorted({*audio} - copies | {*listed} if source.is_dir() else listed):
    name = _printable(path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name)
    try:
      dataset.clips.append(Clip(path, name, sidecars.with_sidecars(listed.get(path, {}), _sidecars(path, files))))
    except BadInput as error:
      dataset.skip(name, error)
  if not dataset.clips:
    raise BadInput(f"{source} has no audio to train on. Give it files such as WAV, FLAC, MP3 or M4A.")
  return dataset


def _walk(root: Path) -> Iterator[Path]:
  """Without hidden files, and without training runs, whose previews are audio too."""
  count = 0
  for folder, below, names in os.walk(root, onerror=lambda error: log.warning("Cannot read %s.", error.filename)):
    below[:] = sorted(name for name in below if name[0] != "." and not RunFolder(Path(folder, name)).is_run())
    if (count := count + len(names)) > MAX_FILES:
      raise BadInput(f"{root} holds more than {MAX_FILES:,} files. Put the music in a folder of its own.")
    yield from (path for name in sorted(names) if name[0] != "." and not (path := Path(folder, name)).is_fifo())


def _videos_with_audio(paths: list[Path]) -> set[Path]:
  """An audio file of the same name is a video's sound, taken out of it."""
  stems = {_folded(path.with_suffix("")) for path in paths if path.suffix.lower() not in VIDEOS}
  return {path for path in paths if path.suffix.lower() in VIDEOS and _folded(path.with_suffix("")) in stems}


def _folded(name: object) -> str:
  return unicodedata.normalize("NFC", str(name)).casefold()


def _printable(name: str) -> str:
  return name.encode(errors="replace").decode()


def _listed(tables: list[Path], audio: list[Path], copies: set[Path], dataset: Dataset, strict: bool) -> dict[Path, Tags]:
  """A table from another computer has other folders in it, so a file that is not where it says is sought by its name."""
  by_name, listed = defaultdict(list), dict[Path, Tags]()
  for path in audio:
    for name in (path.name,) if path in copies else (path.name, path.stem):
      by_name[_folded(name)].append(path)
  known = {os.path.abspath(path): path for path in audio}  # noqa: PTH100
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
      found = [known.get(place, Path(place))] if os.path.isfile(place) else by_name[_folded(PureWindowsPath(written).name)]  # noqa: PTH113
      if len(found) != 1:
        dataset.skip(_printable(written), f"{table} lists it, and {len(found) or 'no'} files have that name. Correct its path.")
        continue
      earlier = listed.setdefault(found[0], {})
      if differing := [name for name, value in tags.items() if earlier.setdefault(name, value) != value]:
        raise BadInput(f"{written} is listed again in {table}, with another {differing[0]}. Keep one of the two.")
  return listed


def _sidecars(audio: Path, files: dict[str, Path]) -> list[tuple[str, Path]]:
  """Each with its ending, in the order of `sidecars.ENDINGS`."""
  named = ((ending, Path(f"{stem}{ending}")) for ending in sidecars.ENDINGS for stem in (audio, audio.with_suffix("")))
  found = ((ending, files.get(_folded(path), path)) for ending, path in named)
  return [(ending, path) for ending, path in found if os.path.isfile(path)]  # noqa: PTH113
