"""Resolves a choice of Stable Audio 3 to weights on disk, downloading or seeding them if needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ace_tiny.checkpoint.locate import local_root, warn_untrained
from ace_tiny.checkpoint.model_choice import MINIATURE, POCKET, SA3_SMALL, SA3_VARIANTS, SEEDED, TRAINED, ModelChoice, sa3_variant
from ace_tiny.checkpoint.sa3 import seeded
from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint, model_config_in
from ace_tiny.checkpoint.sa3.config import ModelConfig
from ace_tiny.checkpoint.sa3.published import (
  CONFIG_FILE,
  REPOSITORY_PREFIX,
  TEXT_FILES,
  TEXT_FOLDER,
  WEIGHTS_FILE,
  model_config,
)
from ace_tiny.checkpoint.weights_cache import hold
from ace_tiny.errors import BadInput, Failure, Setting

if TYPE_CHECKING:
  from ace_tiny.checkpoint.hub import HubNetwork

REFUSED_STATUSES = (401, 403)
OR_DOWNLOAD = "or leave out ", Setting("model"), " to download it."


def locate(choice: ModelChoice) -> StableAudioCheckpoint:
  """Open the chosen checkpoint, after downloading or seeding what is not here yet."""
  if choice.adapter or choice.vae:
    raise BadInput("Stable Audio 3 takes no adapter and no other VAE. Leave it out, or use ACE-Step.")
  name = variant(choice)
  if choice.model.lower() in (MINIATURE, SEEDED):
    folder = seeded.seeded_folder(name, miniature=choice.model.lower() == MINIATURE)
  else:
    folder = _local_folder(choice) or _download(choice)
  checkpoint = StableAudioCheckpoint(folder)
  hold(checkpoint, [folder])
  if checkpoint.model.is_seeded:
    warn_untrained(choice.model)
  return checkpoint


def is_on_disk(choice: ModelChoice) -> bool:
  """Whether `locate` has nothing large to download or seed."""
  if choice.model.lower() in (MINIATURE, SEEDED):
    return choice.model.lower() == MINIATURE or seeded.has_full_size(variant(choice))
  return bool(_local_folder(choice)) or all(network.is_on_disk() for network in _hub_networks(choice))


def variant(choice: ModelChoice) -> str:
  """The published variant that the choice names, or else the first that its folder could hold, or else the small one."""
  if not sa3_variant(choice.dit) and choice.dit != ModelChoice().dit:
    raise BadInput(Setting("dit", choice.dit), f" is no variant of Stable Audio 3. Use one of: {', '.join(SA3_VARIANTS)}.")
  folder = None if choice.model.lower() in (MINIATURE, SEEDED) else _local_folder(choice)
  possible = _variants_like(model_config_in(folder)) if folder else SA3_VARIANTS
  if (named := sa3_variant(choice.dit)) and named not in possible:
    raise BadInput(f"{folder} holds {' or '.join(possible)}, and not ", Setting("dit", choice.dit), ". Leave that out.")
  return next((name for name in (named, sa3_variant(choice.model)) if name and name in possible), possible[0])


def _variants_like(config: ModelConfig) -> Sequence[str]:
  """The published variants with this size of DiT and this sampling. If there is none, it may go by any name."""

  def outline(config: ModelConfig) -> tuple[object, ...]:
    return config.dit.embed_dim, config.dit.depth, config.sampling

  like = [name for name in SA3_VARIANTS if outline(msgspec.convert(model_config(name), ModelConfig)) == outline(config)]
  return like or SA3_VARIANTS


def variants(choice: ModelChoice) -> list[str]:
  """What can be asked for, the chosen one first. A folder or another's repository holds only one."""
  has_all = choice.model.lower() in (MINIATURE, SEEDED) or _is_published(choice)
  return list(dict.fromkeys([variant(choice), *(SA3_VARIANTS if has_all else ())]))


def _is_published(choice: ModelChoice) -> bool:
  return choice.model == TRAINED or choice.model.lower() in (REPOSITORY_PREFIX + name for name in SA3_VARIANTS)


def repository(choice: ModelChoice) -> str:
  """The hub id. ACE-Step's is every command's default, so here it leaves the repository to the variant."""
  return REPOSITORY_PREFIX + variant(choice) if _is_published(choice) else choice.model


def _local_folder(choice: ModelChoice) -> Path | None:
  if choice.model.lower() == POCKET:
    raise BadInput("The pocket model is an ACE-Step. For Stable Audio 3, name a folder or miniature, ", *OR_DOWNLOAD)
  folder = local_root(choice, f"{CONFIG_FILE}, {WEIGHTS_FILE} and {TEXT_FOLDER}", REPOSITORY_PREFIX + SA3_SMALL)
  if folder and not (folder / CONFIG_FILE).exists():
    cause = "is in diffusers' layout, which is not read" if (folder / "model_index.json").exists() else f"has no {CONFIG_FILE}"
    raise BadInput(f"{folder} {cause}. Name a folder with Stable Audio 3's files as they are published, ", *OR_DOWNLOAD)
  return folder


def _hub_networks(choice: ModelChoice) -> list["HubNetwork"]:
  from ace_tiny.checkpoint.hub import HubNetwork  # The hub's libraries take half a second to import.

  parts = {"": (CONFIG_FILE,), TEXT_FOLDER: TEXT_FILES}
  return [HubNetwork(repository(choice), None, name, WEIGHTS_FILE, others) for name, others in parts.items()]


def _download(choice: ModelChoice) -> Path:
  from huggingface_hub import errors, get_token

  model, text = _hub_networks(choice)
  try:
    model.fetch()
    text.fetch()
  except Failure as error:
    cause = error.__cause__
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if not (isinstance(cause, errors.GatedRepoError) or (status in REFUSED_STATUSES and sa3_variant(model.repo))):
      raise
    token = "with the account that your token belongs to" if get_token() else "and then run `hf auth login` or set HF_TOKEN"
    raise Failure(
      f"The hub refused {model.repo} (HTTP {status}), which is gated. Accept its licence at https://huggingface.co/{model.repo} "
      f"{token}. Or give ",
      Setting("model"),
      " a folder that holds its files.",
    ) from error
  return model.root
