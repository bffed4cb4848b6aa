"""Lists the weights that are on this machine or can be downloaded, and deletes those that ace-tiny itself put there."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ace_tiny.checkpoint import hub, published
from ace_tiny.checkpoint.model_choice import SEEDED, TRAINED
from ace_tiny.checkpoint.published import KINDS, SUFFIX, UNTRAINED_MARKER
from ace_tiny.checkpoint.sa3.published import REPOSITORY_PREFIX
from ace_tiny.checkpoint.weights_cache import files_of, locked, marked_files
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.files import weights_folder
from ace_tiny.system.locks import Lock

State = Literal["downloaded", "partial", "official app", "seeded", "absent"]


@dataclass(frozen=True)
class StoredWeights:
  """A published network, a GGUF file, another repository or a seeded network."""

  name: str
  state: State
  path: Path | None = None
  files: tuple[Path, ...] = ()  # what removing it deletes, which is never a file of the official app
  root: Path | None = None  # whose lock its writer holds

  @property
  def size_bytes(self) -> int:
    """What removing it frees. A link to the Hugging Face cache counts for nothing."""
    return sum(status.st_size for file in self.files if not file.is_symlink() and (status := file.stat()).st_nlink == 1)

  def is_named(self, word: str) -> bool:
    """By its name, the short form of that, or the part before a slash."""
    names = {word.lower().rstrip("/"), *(kind.full_name(word).lower() for kind in KINDS)}
    names |= {REPOSITORY_PREFIX + word.lower()}
    return any(f"{self.name.lower()}/".startswith(f"{name}/") for name in names)


def stored_weights() -> list[StoredWeights]:
  networks = [hub.network(TRAINED, kind, name, "") for kind in KINDS for name in published.names(kind.prefix)]
  others = sorted(set(weights_folder("hub").glob("*--*/*/")) - {network.root for network in networks})
  return [*map(_published, networks), *(each for root in others for each in _other_repository(root)), *_seeded()]


def remove(words: Sequence[str]) -> list[tuple[str, int]]:
  """Delete the named weights, and give each one's name and the bytes freed. All are checked before any is deleted."""
  stored = stored_weights()
  chosen = dict.fromkeys(each for word in words for each in _removable(word, stored))
  gc.collect()  # A model that this process has dropped lets go of its weights.
  with contextlib.ExitStack() as held:
    for root in sorted({each.root for each in chosen if each.root}):
      held.enter_context(locked(root))
    for folder, name in {file.parent: each.name for each in chosen for file in each.files}.items():
      try:
        Lock(folder, wait=False).close()
      except BlockingIOError as error:
        raise Failure(f"A running program is using {name}. Stop it, and try again.") from error

    freed = [(each.name, each.size_bytes) for each in chosen]
    files = [file for each in chosen for file in each.files]
    for file in files:
      file.unlink(missing_ok=True)
    for folder in sorted({file.parent for file in files}, reverse=True):
      with contextlib.suppress(OSError):  # It holds something else.
        (folder / ".lock").unlink(missing_ok=True)
        folder.rmdir()
  return freed


def _removable(word: str, stored: list[StoredWeights]) -> list[StoredWeights]:
  named = [each for each in stored if each.is_named(word)]
  if own := [each for each in named if each.files]:
    return own
  if elsewhere := [each.path for each in named if each.path]:
    raise BadInput(f"{word} is in {elsewhere[0]}, where ace-tiny did not put it. Delete it yourself if nothing else needs it.")
  here = ", ".join(each.name for each in stored if each.files) or "nothing"
  raise BadInput(f"There is no {word:.100} to remove. What can be removed is: {here}.")


def _published(network: hub.HubNetwork) -> StoredWeights:
  folder = network.folder
  names = {*network.others, network.weights, *(file.name for file in marked_files(folder))}
  files = tuple(file for name in sorted(names) for file in files_of(folder / name)) if _is_ours(folder) else ()
  if network.is_downloaded():
    return StoredWeights(network.name, "downloaded", folder, files, network.root)
  if theirs := network.official_app_folder():
    return StoredWeights(network.name, "official app", theirs, files, network.root)
  return StoredWeights(network.name, "partial", folder, files, network.root) if files else StoredWeights(network.name, "absent")


def _other_repository(root: Path) -> Iterator[StoredWeights]:
  """Each of its GGUF files, or else the whole. It may also be a revision that an earlier release pinned."""
  name = root.parent.name.replace("--", "/", 1) + ("" if root.name == "main" else f"/{root.name}")
  marked = [file for folder, _, _ in os.walk(root) for file in marked_files(Path(folder))] if _is_ours(root) else []
  parts = {f"{name}/{file.name}": [file] for file in marked if file.suffix == SUFFIX} or {name: marked}
  for label, files in parts.items():
    if files and [file.name for file in files] != [hub.PIN]:
      state: State = "downloaded" if all(file.exists() for file in files) else "partial"
      path = root if label == name else files[0]
      yield StoredWeights(label, state, path, tuple(each for file in files for each in files_of(file)), root)


def _seeded() -> Iterator[StoredWeights]:
  for marker in sorted(weights_folder(SEEDED).glob(f"*/*/{UNTRAINED_MARKER}")):
    folder = marker.parent
    files = tuple(Path(each, name) for each, _, names in os.walk(folder) for name in names) if not folder.is_symlink() else ()
    yield StoredWeights(f"{SEEDED}/{folder.name}", "seeded", folder, files, folder.parent)


def _is_ours(folder: Path) -> bool:
  """False if a link in the cache leads to someone else's folder."""
  return folder.resolve().is_relative_to(weights_folder("hub").resolve())
