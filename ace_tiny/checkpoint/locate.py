"""Resolves the names of a model, a DiT variant and a planner to weights on disk, downloading or seeding them if needed."""

import contextlib
import functools
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ace_tiny.checkpoint import download_memory, published, seeded
from ace_tiny.checkpoint.checkpoint import Checkpoint, NetworkWeights, open_planner
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.checkpoint.gguf_reader import architecture
from ace_tiny.checkpoint.model_choice import MINIATURE, POCKET, SEEDED, TRAINED, ModelChoice, is_stable_audio
from ace_tiny.checkpoint.published import (
  DIT,
  FILE_TYPES,
  KINDS,
  NAME,
  PLANNER,
  SILENCE_FILE,
  SUFFIX,
  TEXT,
  TEXT_FOLDER,
  VAE,
  VAE_FOLDER,
  NetworkKind,
  split_name,
)
from ace_tiny.checkpoint.weights_cache import hold
from ace_tiny.errors import BadInput, Setting, hint

if TYPE_CHECKING:
  from ace_tiny.checkpoint.hub import HubNetwork

log = logging.getLogger(__name__)

POCKET_FOLDER = Path(__file__).parent.parent / POCKET
BUILT_IN_FOLDERS = {POCKET: POCKET_FOLDER, MINIATURE: published.MINIATURE_FOLDER, SEEDED: None}
CONTENTS = f"{published.TURBO}, {VAE_FOLDER} and {TEXT_FOLDER}, as folders or GGUF files"


def locate(choice: ModelChoice, *, to_run: bool = True) -> Checkpoint:
  """Open the chosen checkpoint, after downloading or seeding what is not here yet. Only one `to_run` has to fit in memory."""
  if is_stable_audio(choice):
    raise BadInput(
      "This needs ACE-Step, and Stable Audio 3 was named. Choose another ", Setting("model"), " or ", Setting("dit"), "."
    )
  if root := local_root(choice):
    checkpoint = open_folder(root, choice.dit, choice.vae)
  elif choice.model.lower() == SEEDED:
    checkpoint = open_folder(seeded.full_size(_seeded_name(DIT, choice.dit)), choice.dit, choice.vae)
  else:
    if to_run and published.repository(choice.model) and not is_on_disk(choice):
      download_memory.require_memory(choice)
    checkpoint = Checkpoint(*(network.fetch() for network in _hub_networks(choice)))
  hold(checkpoint, (part.folder for part in (checkpoint.dit, checkpoint.vae, checkpoint.text)))
  if checkpoint.dit.is_seeded:
    warn_untrained(choice.model)
  return checkpoint


def locate_planner(choice: ModelChoice, name: str = "", requested: str = "") -> NetworkWeights[TextConfig]:
  """Open a planner, downloading or seeding it if needed. `name` is a size such as 4B, or a file's name.

  `requested` is a request's `lm_model`. Requests travel between machines, so a folder that lacks it gives its own planner.
  """
  root = local_root(choice)
  if root and requested and not name and not find_network(root, PLANNER, requested):
    name = pick_network(root, PLANNER).name
    log.warning(
      "The request names the planner %.100s, which %s lacks. Using %s.", requested, Setting("model", choice.model), name
    )
  name = name or requested
  if root:
    path = pick_network(root, PLANNER, name)
  elif choice.model.lower() == SEEDED:
    path = seeded.full_size_planner(_seeded_name(PLANNER, name))
  else:
    path = _hub_network(choice, PLANNER, name).fetch()
  planner = open_planner(path)
  hold(planner, [planner.folder])
  if planner.is_seeded:
    warn_untrained(choice.model)
  return planner


def fetch_network(model: str, name: str) -> list[Path]:
  """Download or seed a network by its short or full name, and check it. Any but a planner comes with a whole checkpoint."""
  if re.fullmatch(rf"({PLANNER.prefix})?[\d.]+B", split_name(name)[0], re.IGNORECASE):
    return [locate_planner(ModelChoice(model), name).store.path]
  if name.lower() in (VAE.default.lower(), TEXT.default.lower()):
    name = DIT.default
  checkpoint = locate(ModelChoice(model, name), to_run=False)
  return [part.store.path for part in (checkpoint.dit, checkpoint.vae, checkpoint.text)]


def has_planner(choice: ModelChoice) -> bool:
  """Whether the chosen model is a folder with a planner in it."""
  root = local_root(choice)
  return bool(root and networks_in(root, PLANNER))


def trained_planner_on_disk(choice: ModelChoice) -> NetworkWeights[TextConfig] | None:
  """The usual planner, if it is trained and needs no download."""
  root = local_root(choice)
  if root and networks_in(root, PLANNER):
    planner = open_planner(pick_network(root, PLANNER))
  elif not root and published.repository(choice.model) and _hub_network(choice, PLANNER, "").is_on_disk():
    planner = open_planner(_hub_network(choice, PLANNER, "").fetch())
  else:
    return None
  return None if planner.is_seeded else planner


def is_on_disk(choice: ModelChoice) -> bool:
  """Whether `locate` has nothing to download or seed."""
  if local_root(choice):
    return True
  if choice.model.lower() == SEEDED:
    return seeded.has_full_size(_seeded_name(DIT, choice.dit))
  return all(network.is_on_disk() for network in _hub_networks(choice))


def names(choice: ModelChoice) -> dict[str, list[str]]:
  """What can be asked for, by the kind of network. Of a hub repository that is not the official one, only the usual."""
  if root := local_root(choice):
    return {kind.key: [path.name for path in networks_in(root, kind)] for kind in KINDS}
  if choice.model.lower() == SEEDED:
    return {kind.key: seeded.names(kind.prefix) for kind in KINDS}
  if published.repository(choice.model):
    return {kind.key: published.names(kind.prefix) for kind in KINDS}
  return {kind.key: [_hub_network(choice, kind, choice.dit if kind == DIT else "").path.name] for kind in KINDS}


def open_folder(root: Path, dit: str, vae: str | None = None) -> Checkpoint:
  """Open the checkpoint in a folder, with the DiT and the VAE of these names."""
  if (root / SILENCE_FILE).exists():
    raise BadInput(
      f"{root} holds only the DiT. Give ",
      Setting("model"),
      " the folder above it, and ",
      Setting("dit", root.absolute().name),
      ".",
    )
  if not networks_in(root, DIT):
    raise BadInput(f"{root} is not a checkpoint. Give ", Setting("model"), f" the folder that holds {CONTENTS}.")
  return Checkpoint(pick_network(root, DIT, dit), pick_network(root, VAE, vae or ""), pick_network(root, TEXT))


def networks_in(root: Path, kind: NetworkKind) -> list[Path]:
  """The networks of a kind in a folder, the most precise first: folders, then GGUF files by their type."""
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


def find_network(root: Path, kind: NetworkKind, wanted: str) -> Path | None:
  """Find a network by its short or full name. If the wanted file type is not there, the most precise one is taken."""
  found = networks_in(root, kind)
  name, file_type = split_name(wanted)
  names = name.lower(), kind.full_name(name).lower()
  same = [path for path in found if split_name(path.name)[0].lower() in names]
  return min(same, key=lambda path: bool(file_type) and split_name(path.name)[1] != file_type, default=None)


def pick_network(root: Path, kind: NetworkKind, wanted: str = "") -> Path:
  """As `find_network`, but it fails if there is none. With no name it takes the default network, or else the first."""
  found = networks_in(root, kind)
  if path := find_network(root, kind, wanted or kind.default):
    if (file_type := split_name(wanted)[1]) and path.is_file() and split_name(path.name)[1] != file_type:
      log.warning("%s has no %s of %s. Using %s.", root, file_type, split_name(path.name)[0], path.name)
    return path
  if not found and root == POCKET_FOLDER:
    raise BadInput(Setting("model", POCKET), " has no planner. Choose a model that has one, such as the default.")
  if not found:
    raise BadInput(
      f"{root} holds no {kind.default}, as a folder or a GGUF file. Put one there, or choose another ", Setting("model"), "."
    )
  if wanted:
    raise kind.not_among(wanted, root, [path.name for path in found])
  return found[0]


def local_root(choice: ModelChoice, contents: str = CONTENTS, others: str = f"{TRAINED}, pocket") -> Path | None:
  """The folder that the chosen model names, or None if it is `seeded` or a hub id. The other two are for messages."""
  if choice.model.lower() in BUILT_IN_FOLDERS:
    return BUILT_IN_FOLDERS[choice.model.lower()]

  # os.path, unlike pathlib, answers rather than raises for an unknown ~user or an overlong name.
  path = os.path.expanduser(choice.model)  # noqa: PTH111
  if os.path.isdir(path):  # noqa: PTH112
    return Path(path)
  if os.path.exists(path):  # noqa: PTH110
    by_name = ", and ", Setting("dit"), hint(" or ", Setting("planner")), " the file's name"
    advice = by_name if path.lower().endswith(SUFFIX) else ()
    raise BadInput(Setting("model", choice.model), f" is a file. Give it the folder that holds {contents}", *advice, ".")
  # `checkpoints/typo` has the form of a hub id too, but its first part is a folder here.
  if re.fullmatch(f"{NAME}/{NAME}", path, re.ASCII) and (published.repository(path) or not Path(path).parent.is_dir()):
    return None
  raise BadInput(
    Setting("model", choice.model),
    f": there is no such folder. Give a folder, a hub id such as {others}, miniature or seeded.",
  )


def _hub_networks(choice: ModelChoice) -> list["HubNetwork"]:
  return [_hub_network(choice, kind, name) for kind, name in ((DIT, choice.dit), (VAE, choice.vae or ""), (TEXT, ""))]


def _hub_network(choice: ModelChoice, kind: NetworkKind, name: str) -> "HubNetwork":
  from ace_tiny.checkpoint import hub  # The hub's libraries take half a second to import.

  return hub.network(choice.model, kind, name, choice.dit)


def _seeded_name(kind: NetworkKind, wanted: str) -> str:
  known = {name.lower(): name for name in seeded.names(kind.prefix)}
  if name := known.get(kind.full_name(split_name(wanted or kind.default)[0]).lower()):
    return name
  raise kind.not_among(wanted, SEEDED, list(known.values()))


@functools.cache
def warn_untrained(model: str) -> None:
  log.warning("%s has untrained weights, so it makes noise, not music", Setting("model", model))
