"""From `--model` and the name of a variant to weights on disk."""

import functools
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ace_tiny.checkpoint import catalogue, published, seeded
from ace_tiny.checkpoint.checkpoint import Checkpoint, NetworkWeights, open_planner
from ace_tiny.checkpoint.choice import MINIATURE, POCKET, SEEDED, TRAINED, ModelChoice
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.checkpoint.naming import DIT, KINDS, PLANNER, SUFFIX, TEXT, VAE, NetworkKind, split_name
from ace_tiny.checkpoint.published import NAME, SILENCE_FILE, TEXT_FOLDER, VAE_FOLDER
from ace_tiny.errors import BadInput

if TYPE_CHECKING:
  from ace_tiny.checkpoint.hub import HubNetwork

log = logging.getLogger(__name__)

POCKET_FOLDER = Path(__file__).parent.parent / POCKET
CONTENTS = f"{published.TURBO}, {VAE_FOLDER} and {TEXT_FOLDER}, as folders or GGUF files"


def locate(choice: ModelChoice) -> Checkpoint:
  """Open the chosen checkpoint, after downloading or seeding what is not here yet."""
  if root := _local_root(choice):
    checkpoint = open_folder(root, choice.dit, choice.vae)
  elif choice.model.lower() == SEEDED:
    checkpoint = open_folder(seeded.full_size(_seeded_name(DIT, choice.dit)), choice.dit, choice.vae)
  else:
    checkpoint = Checkpoint(*(network.fetch() for network in _hub_networks(choice)))
  if seeded.is_untrained(checkpoint):
    _warn_untrained(choice.model)
  return checkpoint


def locate_planner(choice: ModelChoice, name: str = "", requested: str = "") -> NetworkWeights[TextConfig]:
  """The same for a planner: `name` is a size such as 4B, or a file's name.

  `requested` is a request's `lm_model`. Requests travel between machines, so a folder that lacks it gives its own planner.
  """
  root = _local_root(choice)
  if root and requested and not name and not catalogue.find(root, PLANNER, requested):
    name = catalogue.pick(root, PLANNER).name
    log.warning("The request names the planner %.100s, which --model %s lacks. Using %s.", requested, choice.model, name)
  name = name or requested
  if root:
    path = catalogue.pick(root, PLANNER, name)
  elif choice.model.lower() == SEEDED:
    path = seeded.full_size_planner(_seeded_name(PLANNER, name))
  else:
    path = _hub_network(choice, PLANNER, name).fetch()
  if seeded.is_seeded(planner := open_planner(path)):
    _warn_untrained(choice.model)
  return planner


def has_planner(choice: ModelChoice) -> bool:
  """Whether `--model` is a folder with a planner in it."""
  root = _local_root(choice)
  return bool(root and catalogue.networks(root, PLANNER))


def trained_planner_here(choice: ModelChoice) -> NetworkWeights[TextConfig] | None:
  """The usual planner, if it is trained and needs no download."""
  if root := _local_root(choice):
    if not catalogue.networks(root, PLANNER):
      return None
    planner = open_planner(catalogue.pick(root, PLANNER))
  elif published.repository(choice.model) and (network := _hub_network(choice, PLANNER, "")).is_here():
    planner = open_planner(network.path)
  else:
    return None
  return None if seeded.is_seeded(planner) else planner


def is_here(choice: ModelChoice) -> bool:
  """Whether `locate` has nothing to download or seed."""
  if _local_root(choice):
    return True
  if choice.model.lower() == SEEDED:
    return seeded.has_full_size(_seeded_name(DIT, choice.dit))
  return all(network.is_here() for network in _hub_networks(choice))


def names(choice: ModelChoice) -> dict[str, list[str]]:
  """What can be asked for, by the kind of network. Of a hub repository that is not the official one, only the usual."""
  if root := _local_root(choice):
    return {kind.key: [path.name for path in catalogue.networks(root, kind)] for kind in KINDS}
  if choice.model.lower() == SEEDED:
    return {kind.key: seeded.names(kind.prefix) for kind in KINDS}
  if published.repository(choice.model):
    return {kind.key: published.names(kind.prefix) for kind in KINDS}
  return {kind.key: [_hub_network(choice, kind, choice.dit if kind == DIT else "").path.name] for kind in KINDS}


def open_folder(root: Path, dit: str, vae: str | None = None) -> Checkpoint:
  if (root / SILENCE_FILE).exists():
    raise BadInput(f"{root} holds only the DiT. Give --model the folder above it, and --dit {root.absolute().name}.")
  if not catalogue.networks(root, DIT):
    raise BadInput(f"{root} is not a checkpoint. Give --model the folder that holds {CONTENTS}.")
  return Checkpoint(catalogue.pick(root, DIT, dit), catalogue.pick(root, VAE, vae or ""), catalogue.pick(root, TEXT))


def _local_root(choice: ModelChoice) -> Path | None:
  """The folder that `--model` names, or None if it is `seeded` or a hub id."""
  if choice.model.lower() == POCKET:
    return POCKET_FOLDER
  if choice.model.lower() == MINIATURE:
    return seeded.MINIATURE_FOLDER
  if choice.model.lower() == SEEDED:
    return None
  # os.path, unlike pathlib, answers rather than raises for an unknown ~user or an overlong name.
  path = os.path.expanduser(choice.model)  # noqa: PTH111
  if os.path.isdir(path):  # noqa: PTH112
    return Path(path)
  if os.path.exists(path):  # noqa: PTH110
    option = ", and --dit or --planner the file's name" if path.lower().endswith(SUFFIX) else ""
    raise BadInput(f"--model {choice.model} is a file. Give it the folder that holds {CONTENTS}{option}.")
  # `checkpoints/typo` has the form of a hub id too, but its first part is a folder here.
  if re.fullmatch(f"{NAME}/{NAME}", path, re.ASCII) and (published.repository(path) or not Path(path).parent.is_dir()):
    return None
  raise BadInput(
    f"--model {choice.model}: there is no such folder. Give a folder, a hub id such as {TRAINED}, pocket, miniature or seeded."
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
  raise catalogue.not_among(kind, wanted, SEEDED, list(known.values()))


@functools.cache
def _warn_untrained(model: str) -> None:
  log.warning("--model %s has untrained weights, so it makes noise, not music", model)
