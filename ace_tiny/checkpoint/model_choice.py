"""Which model to run, and how, as plain data that can be sent to another process."""

import msgspec

from ace_tiny.kernels.precision import KernelChoice, Precision

TRAINED = "ACE-Step/Ace-Step1.5"
POCKET = "pocket"
MINIATURE = "miniature"
SEEDED = "seeded"
BUILT_IN = (POCKET, MINIATURE, SEEDED)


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
