"""Refuses, before its download, a published model that this machine's memory cannot hold."""

import math
import os
import sys

import msgspec

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.checkpoint import SCRATCH_SHARE
from ace_tiny.checkpoint.config import DitConfig, VaeConfig
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tensor_shapes import dit_shapes, vae_shapes
from ace_tiny.errors import Failure, Part, Setting, hint
from ace_tiny.kernels.precision import PRECISIONS, SMALLEST, Precision
from ace_tiny.system import machine


def playing_bytes(choice: ModelChoice, precision: Precision) -> int:
  """As `resident_bytes`, from the published sizes alone. The files hold 16 bits a weight."""
  is_xl = "xl-" in f"{choice.model} {choice.dit}".lower()
  dit = dit_shapes(msgspec.convert(published.XL_TURBO_CONFIG if is_xl else published.TURBO_CONFIG, DitConfig))
  vae = vae_shapes(msgspec.convert(published.VAE_CONFIG, VaeConfig))
  dit_values, vae_values = (
    sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("decoder.")) for shapes in (dit, vae)
  )
  weights = (PRECISIONS[precision].weight_bytes or 2) * dit_values + (4 if precision == "fp32" else 2) * vae_values
  return int(weights * (1 + SCRATCH_SHARE))


def require_memory(choice: ModelChoice) -> None:
  """It opens no device, so it judges only where the device is sure to use the host's memory: on a Mac, or with DEV=CPU."""
  if sys.platform != "darwin" and os.environ.get("DEV", "").partition(":")[0].upper() != "CPU":
    return
  needed_bytes = playing_bytes(choice, SMALLEST if choice.precision == "auto" else choice.precision)
  if needed_bytes <= (usable_bytes := machine.usable_memory_bytes()):
    return
  cure: tuple[Part, ...]
  if playing_bytes(choice, SMALLEST) <= usable_bytes:
    cure = " Use ", Setting("precision", SMALLEST), ", which fits."
  else:
    cure = " Choose a smaller ", Setting("dit"), hint(", or try `", Setting("model", "pocket"), "`"), "."
  raise Failure(
    f"This model needs {needed_bytes / 1e9:.1f} GB of memory, and this machine can give it {usable_bytes / 1e9:.1f} GB, "
    "so it was not downloaded.",
    *cure,
  )
