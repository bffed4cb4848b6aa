"""What an adapter's trainer says of its gains: in PEFT's config, or in the metadata of a diffusers or LyCORIS file."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from device.errors import BadInput

# Options that change the arithmetic and leave no trace in the tensors' names. The last is LyCORIS's.
UNSUPPORTED = ("use_qalora", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_bdlora", "rs_lora")
# PEFT's ways to start an adapter that also change the weights under it.
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Settings(msgspec.Struct, frozen=True):
  lora_alpha: float | None = None
  use_rslora: bool = False
  linear_dim: int | None = None
  use_dora: bool = False
  alpha_pattern: dict[str, float] | None = None  # `rank_pattern` is not needed: the factors' shapes tell each rank.

  def alpha(self, module: str) -> float | None:
    """As in PEFT, the first pattern that matches the end of the module's name, from a dot."""
    matching = (alpha for pattern, alpha in (self.alpha_pattern or {}).items() if _compiled(pattern).match(module))
    return next(matching, self.lora_alpha)

  def gains(self) -> dict[str, Any]:
    """For a fingerprint, which archives store. So it has no more than an adapter sets."""
    always = {"lora_alpha": self.lora_alpha, "use_rslora": self.use_rslora, "linear_dim": self.linear_dim}
    return always | ({"alpha_pattern": self.alpha_pattern} if self.alpha_pattern else {})


def read_settings(file: Path, config_file: Path | None, metadata: dict[str, str]) -> Settings:
  if config_file and not config_file.exists():
    raise BadInput(f"{file} has no {config_file.name} beside it, so its alpha is unknown. Copy the whole folder.")
  try:
    config = _config(config_file, metadata)
    settings = msgspec.convert(config, Settings, strict=False)
    for pattern in settings.alpha_pattern or {}:
      _compiled(pattern)
  except (OSError, ValueError, OverflowError, RecursionError, re.error, msgspec.ValidationError) as error:
    raise BadInput(f"Cannot read the settings of the adapter {file}: {error}. Save it again.") from error
  unsupported = [name for name in UNSUPPORTED if config.get(name)]
  if str(config.get("peft_type", "LORA")).upper() != "LORA":
    unsupported.append(f"peft_type {config['peft_type']}")
  if str(config.get("init_lora_weights")).lower().startswith(BASE_CHANGING_INITS):
    unsupported.append(f"init_lora_weights {config['init_lora_weights']}")
  if unsupported:
    raise BadInput(f"The adapter {file} uses {unsupported[0]}, which ace-tiny cannot merge. Train or export it as a plain LoRA.")
  return settings


def _config(config_file: Path | None, metadata: dict[str, str]) -> dict[str, Any]:
  """diffusers puts the name of the network before each setting."""
  text = config_file.read_bytes() if config_file else metadata.get("lora_adapter_metadata") or metadata.get("lokr_config", "{}")
  return {name.removeprefix("transformer."): value for name, value in msgspec.convert(json.loads(text), dict[str, Any]).items()}


def _compiled(pattern: str) -> re.Pattern[str]:
  return re.compile(rf"(.*\.)?({pattern})$")
