"""What was typed and guessed for a clip in the page. It is kept in a sidecar of its own, so the user's files stay as they are."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from ace_tiny.errors import BadInput
from ace_tiny.system.files import replacing
from ace_tiny.training.metadata import Tags, json_object, tags_of

ENDING = ".tags.json"
FORMAT, VERSION = "ace-tiny tags", 1


def edits_path(audio: Path) -> Path:
  return audio.with_name(audio.name + ENDING)


@dataclass(frozen=True)
class Edits:
  """What was typed wins over the clip's other files, and they win over what was guessed."""

  typed: Tags = field(default_factory=dict)  # "" for a tag that was cleared
  guessed: Tags = field(default_factory=dict)

  def given(self, from_files: Tags) -> Tags:
    """The tags that are not guesses."""
    return {name: value for name, value in (from_files | self.typed).items() if value}

  @staticmethod
  def read(path: Path) -> "Edits":
    if not os.path.isfile(path):  # noqa: PTH113 (Path raises if the name is too long)
      return Edits()
    record = json_object(path)
    if (version := record.get("version", VERSION)) != VERSION:
      raise BadInput(f"{path} is of version {version!r:.20}, and this release reads {VERSION}. Upgrade ace-tiny.")
    typed, guessed = record.get("typed", {}), record.get("guessed", {})
    if not (isinstance(typed, dict) and isinstance(guessed, dict)):
      raise BadInput(f"In {path}, `typed` or `guessed` is not an object. Correct it, or delete the file.")
    return Edits(dict.fromkeys(typed, "") | tags_of(typed, str(path)), tags_of(guessed, str(path)))

  def write(self, path: Path) -> None:
    record = {"format": FORMAT, "version": VERSION, "typed": self.typed, "guessed": self.guessed}
    with replacing(path) as scratch:
      scratch.write_text(json.dumps(record, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
