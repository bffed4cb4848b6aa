"""The model that a request asks for, by `synth_model`, `vae` and `adapter`."""

import logging
import re
from pathlib import Path

from msgspec.structs import replace

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import is_here, locate
from ace_tiny.tasks.request import Request
from device.errors import BadInput

log = logging.getLogger(__name__)

PUBLISHED_DIT = re.compile(r"(?:acestep-v15-)?(?P<xl>xl-)?(?P<kind>turbo|sft|base)(?:-[\w.-]+)?", re.IGNORECASE)


def choose(request: Request, base: ModelChoice, adapters: Path = Path()) -> ModelChoice:
  """What the request leaves open is as in `base`. Its adapter is a name in the folder `adapters`, or a path."""
  choice = replace(base, dit=request.synth_model or base.dit, vae=request.vae or base.vae)
  if request.adapter:
    choice = replace(choice, adapter=str(_find_adapter(request.adapter, adapters)), adapter_scale=1.0)
  return choice if request.adapter_scale is None or not choice.adapter else replace(choice, adapter_scale=request.adapter_scale)


def _find_adapter(name: str, folder: Path) -> Path:
  try:
    return next(path for path in (folder / name, Path(name)) if path.exists()).resolve()
  except (StopIteration, OSError) as error:
    raise BadInput(f"`adapter` is {name:.200}, which is not in {folder.absolute()}. Name its folder with --adapters.") from error


def is_turbo_name(dit: str) -> bool:
  return (match := PUBLISHED_DIT.fullmatch(dit)) is not None and match["kind"].lower() == "turbo"


def locate_or_stand_in(choice: ModelChoice, base: ModelChoice) -> Checkpoint:
  """Where a published variant is absent, that of `base` stands in if it is of the same size, and like it turbo or not."""
  try:
    return locate(choice)
  except BadInput as error:
    if choice.dit == base.dit:
      raise
    default, asked = replace(choice, dit=base.dit), PUBLISHED_DIT.fullmatch(choice.dit)
    if asked and is_here(default):
      dit = (checkpoint := locate(default)).dit
      if (dit.config.is_xl, dit.config.is_turbo) == (bool(asked["xl"]), is_turbo_name(choice.dit)):
        log.warning("Using %s, since the request's %s is not to be had: %s", dit.name, choice.dit, error)
        return checkpoint
    raise BadInput(f"The request's `synth_model` cannot be used. {error} --dit overrides the request.") from error
