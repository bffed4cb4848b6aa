"""Which model to run, and how, as plain data that can be sent to another process."""

import os
import re

import msgspec

from ace_tiny.kernels.precision import KernelChoice, Precision

TRAINED = "ACE-Step/Ace-Step1.5"
POCKET = "pocket"
MINIATURE = "miniature"
SEEDED = "seeded"
BUILT_IN = (POCKET, MINIATURE, SEEDED)

# Any of these makes the choice Stable Audio 3, and not ACE-Step.
SA3_SMALL = "small-music"
SA3_VARIANTS = (SA3_SMALL, "small-sfx", "medium", "small-music-base", "small-sfx-base", "medium-base")
SA3_CONFIG_FILE = "model_config.json"
SA3_HUB_ID = re.compile(r"[\w.-]+/[\w.-]*stable[-_]?audio[-_]?3[\w.-]*", re.IGNORECASE | re.ASCII)


class ModelChoice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """The checkpoint, precision, kernels and adapter that the user chose."""

  model: str = TRAINED  # a hub id, a folder, or one of BUILT_IN
  dit: str = "turbo"
  precision: Precision = "auto"
  kernels: KernelChoice = "auto"
  graphs: bool = True  # False launches kernel by kernel, for links on which captured graphs hang
  adapter: str | None = None  # a PEFT folder or a safetensors file, merged into the DiT
  adapter_scale: float = 1.0
  vae: str | None = None  # another decoder in the same model, by its file's or folder's name


def sa3_variant(name: str) -> str | None:
  """The Stable Audio 3 variant of a short or a full name, such as Medium or stable-audio-3-medium."""
  short = name.lower().rpartition("/")[2].removeprefix("stable-audio-3-")
  return short if short in SA3_VARIANTS else None


def is_stable_audio(choice: ModelChoice) -> bool:
  """Whether the choice names Stable Audio 3, by its variant, its folder or its hub id."""
  if sa3_variant(choice.dit):
    return True
  path = os.path.expanduser(choice.model)  # noqa: PTH111 (pathlib raises for an unknown ~user or an overlong name)
  if choice.model.lower() not in BUILT_IN and os.path.isdir(path):  # noqa: PTH112
    return os.path.isfile(os.path.join(path, SA3_CONFIG_FILE))  # noqa: PTH113, PTH118
  return bool(SA3_HUB_ID.fullmatch(choice.model))


def as_stable_audio(choice: ModelChoice) -> ModelChoice:
  """The choice, with the small model where it leaves the variant open."""
  is_open = choice.dit == ModelChoice().dit and not is_stable_audio(choice)
  return msgspec.structs.replace(choice, dit=SA3_SMALL) if is_open else choice
