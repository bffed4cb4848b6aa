"""The networks in a folder, be they folders or GGUF files, and the one that a name means."""

import contextlib
import logging
from pathlib import Path

from ace_tiny.checkpoint.gguf_reader import architecture
from ace_tiny.checkpoint.naming import DIT, FILE_TYPES, KINDS, SUFFIX, NetworkKind, split_name
from ace_tiny.checkpoint.published import SILENCE_FILE
from ace_tiny.errors import BadInput

log = logging.getLogger(__name__)


def networks(root: Path, kind: NetworkKind) -> list[Path]:
  """The most precise first: folders, then GGUF files by their type."""
  ranks = {file_type: rank for rank, file_type in enumerate(FILE_TYPES)}
  found = [path for path in sorted(root.glob("[!.]*")) if _kind_of(path) == kind]
  return sorted(found, key=lambda path: -1 if path.is_dir() else ranks.get(split_name(path.name)[1], len(ranks)))


def _kind_of(path: Path) -> NetworkKind | None:
  is_gguf = path.suffix.lower() == SUFFIX
  if not (is_gguf or (path / "config.json").exists()):
    return None
  if named := [kind for kind in KINDS if path.name.lower().startswith(kind.prefix.lower())]:
    return named[0]
  if not is_gguf:
    return DIT if (path / SILENCE_FILE).exists() else None
  with contextlib.suppress(BadInput):  # Another program's file may lie here too.
    return {kind.architecture: kind for kind in KINDS}.get(str(architecture(path)))
  return None


def find(root: Path, kind: NetworkKind, wanted: str) -> Path | None:
  """By a short or full name, with or without a type. Of the same checkpoint in other types, the most precise."""
  found, (name, file_type) = networks(root, kind), split_name(wanted)
  names = name.lower(), kind.full_name(name).lower()
  same = [path for path in found if split_name(path.name)[0].lower() in names]
  return min(same, key=lambda path: bool(file_type) and split_name(path.name)[1] != file_type, default=None)


def pick(root: Path, kind: NetworkKind, wanted: str = "") -> Path:
  """With no name, the usual network of that kind, or else the first."""
  found = networks(root, kind)
  if path := find(root, kind, wanted or kind.default):
    if (file_type := split_name(wanted)[1]) and path.is_file() and split_name(path.name)[1] != file_type:
      log.warning("%s has no %s of %s. Using %s.", root, file_type, split_name(path.name)[0], path.name)
    return path
  if not found:
    raise BadInput(f"{root} holds no {kind.default}, as a folder or a GGUF file. Put one there, or choose another --model.")
  if wanted:
    raise not_among(kind, wanted, root, [path.name for path in found])
  return found[0]


def not_among(kind: NetworkKind, wanted: str, model: Path | str, names: list[str]) -> BadInput:
  prefix = kind.prefix if kind.prefix.endswith("-") else ""
  short = [name.removesuffix(SUFFIX).removeprefix(prefix) for name in names]
  return BadInput(f"{kind.label} {wanted:.100} is not in {model}. Choose from: {', '.join(short)}.")
