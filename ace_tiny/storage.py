"""What ace-tiny keeps on disk, for every front end: lists, downloads and removes weights, and clears caches."""

import os
from pathlib import Path
from typing import Any

from ace_tiny.checkpoint import inventory
from ace_tiny.checkpoint.locate import fetch_network
from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice, is_stable_audio
from ace_tiny.checkpoint.sa3 import locate as stable_audio
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.cache_limits import CACHES, files_in, trim
from ace_tiny.system.files import weights_folder

MUSIC = ("bank", "prepared")  # It took long to compose, so it is cleared only by name.


def list_models() -> dict[str, Any]:
  """The cache's `folder`, and the `weights` and `caches` with their sizes."""
  weights = [
    {"name": each.name, "state": each.state, "bytes": each.size_bytes, "path": each.path and str(each.path)}
    for each in inventory.stored_weights()
  ]
  caches = [
    {"name": name, "bytes": sum(file.size_bytes for file in files_in(name)), "max_bytes": cache.max_bytes, "holds": cache.holds}
    for name, cache in CACHES.items()
  ]
  return {"folder": str(weights_folder("")), "weights": weights, "caches": caches}


def download_models(*names: str, model: str | os.PathLike[str] = TRAINED) -> list[str]:
  """Download DiTs or planners ahead of their use, and give the paths. A DiT, by default turbo, brings all that it needs."""
  choices = [ModelChoice(os.fspath(model), name) for name in names or [ModelChoice().dit]]
  paths = [path for choice in choices for path in _fetched(choice)]
  return list(map(str, dict.fromkeys(paths)))


def _fetched(choice: ModelChoice) -> list[Path]:
  if is_stable_audio(choice):
    return [stable_audio.locate(choice).folder]
  return fetch_network(choice.model, choice.dit)


def remove_models(*names: str) -> dict[str, int]:
  """Delete weights that ace-tiny downloaded or seeded, by the names in `list_models`. Gives the bytes freed by each."""
  if not names:
    raise BadInput("No weights are named, so none are removed. Give their names, such as sft or 4B.")
  return dict(inventory.remove(names))


def clear_caches(*names: str) -> dict[str, int]:
  """Empty these caches, or all that hold no music and are not in use. Gives the bytes freed by each."""
  if unknown := [name for name in names if name.lower() not in CACHES]:
    raise BadInput(f"There is no cache {unknown[0]!r:.40}. Choose from: {', '.join(CACHES)}.")
  freed = {}
  for name in dict.fromkeys(map(str.lower, names)) or [name for name in CACHES if name not in MUSIC]:
    try:
      freed[name] = trim(name, 0)
    except BlockingIOError as error:
      if names:
        raise Failure(f"A running program needs the cache `{name}`. Try again once it has ended.") from error
  return freed
