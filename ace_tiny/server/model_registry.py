"""The models and adapters that a client may name, and `/props`, which lists them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ace_tiny import __version__
from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.adapters import chosen_adapter, weights_file
from ace_tiny.checkpoint.locate import locate, locate_planner, names
from ace_tiny.checkpoint.published import DIT, PLANNER, TEXT, VAE, NetworkKind, split_name
from ace_tiny.errors import BadInput
from ace_tiny.request import Request
from ace_tiny.server.messages import ServerSettings

MAX_BATCH = 9  # plans or tracks from one job, as in ace-server
PEAK_CLIP = 10  # ace-server's default
NAME_FIELDS = ("synth_model", "lm_model", "vae", "adapter")
PRESETS = {
  "turbo": {"inference_steps": 8, "guidance_scale": 1.0, "shift": 3.0},
  "sft": {"inference_steps": 50, "guidance_scale": 1.0, "shift": 1.0},
}


@dataclass
class ModelRegistry:
  """Knows the names of the server's networks and adapters. Call `open` before any request is served."""

  settings: ServerSettings

  def open(self) -> None:
    """Fetch the default model if need be, and refuse one that is wrong. No weight is read."""
    settings = self.settings
    checkpoint = locate(settings.choice)
    chosen_adapter(settings.choice, checkpoint.dit.shapes)

    self._untrained = checkpoint.dit.is_seeded
    self._names = names(settings.choice)
    self._defaults = {DIT: checkpoint.dit.store.path.name, VAE: checkpoint.vae.store.path.name}
    self._defaults[PLANNER] = locate_planner(settings.choice, settings.planner).store.path.name if settings.planner else ""

  @property
  def has_planner(self) -> bool:
    return bool(self._names[PLANNER.key])

  def adapters(self) -> list[str]:
    """The adapters' names. The folder is read afresh, so that one just trained can be used at once."""
    found = []
    for path in sorted(Path(self.settings.adapters).glob("[!.]*")):
      with contextlib.suppress(BadInput, OSError):
        found += [path.name] if weights_file(path).suffix == ".safetensors" else []
    return found

  def require_names(self, request: Request) -> None:
    """Refuse unknown names, and paths. On the command line an adapter may be a path, but here nothing may."""
    for field in NAME_FIELDS:
      if (name := getattr(request, field)).startswith((".", "~")) or any(mark in name for mark in "/\\:\0"):
        raise BadInput(f"`{field}` is {name!r:.100}, which is a path. Give one of the names that /props lists.")

    if request.adapter and request.adapter not in (known := self.adapters()):
      cure = f"Choose from: {', '.join(known):.400}." if known else "Start the server with --adapters, naming its folder."
      raise BadInput(f"There is no adapter {request.adapter!r:.100}. {cure}")

    planners = self._names[PLANNER.key]
    if request.lm_model and request.lm_model not in planners and not _is_planner_name(request.lm_model):
      raise BadInput(f"There is no planner {request.lm_model!r:.100}. Choose from: {', '.join(planners)}.")

  def props(self) -> dict[str, Any]:
    """The answer to `GET /props`."""
    kinds = {"lm": PLANNER, "embedding": TEXT, "dit": DIT, "vae": VAE}
    scale = self.settings.choice.adapter_scale if self.settings.choice.adapter else 1.0
    return {
      "version": __version__,
      "models": {key: self._listed(kind) for key, kind in kinds.items()},
      "adapters": self.adapters(),
      "cli": {"max_batch": MAX_BATCH},
      "default": msgspec.structs.asdict(Request(task_type="text2music", peak_clip=PEAK_CLIP, adapter_scale=scale)),
      "presets": PRESETS,
      "untrained": self._untrained,
    }

  def _listed(self, kind: NetworkKind) -> list[str]:
    """The names of one kind of network. The default is first, which is where clients look for it."""
    default = split_name(self._defaults.get(kind) or kind.default)[0]
    return sorted(self._names[kind.key], key=lambda name: (name != self._defaults.get(kind), split_name(name)[0] != default))


def _is_planner_name(name: str) -> bool:
  """A published planner that is absent has a stand-in, since requests travel between machines."""
  return PLANNER.full_name(split_name(name)[0]).lower() in {known.lower() for known in published.names(PLANNER.prefix)}
