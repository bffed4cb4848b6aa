"""Reads LoRA, DoRA and LoKr adapters as PEFT, diffusers, ComfyUI, kohya and LyCORIS save them, and merges them into weights.

Every tensor is used, or the whole adapter is refused. Another trainer's spelling goes into KEY, SAME_PART and DIFFUSERS_NAMES.
Another kind of adapter is a new `Delta` class, and a case in `_delta`.

In the formulas W is a weight matrix of [outputs, inputs], and s is the adapter's strength.
"""

import contextlib
import hashlib
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.safetensors_reader import open_tensors
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.errors import BadInput, Setting, hint
from ace_tiny.kernels.quantization import Array
from ace_tiny.units import Floats

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
KEY = re.compile(
  r"(?:(?:base_model[._]model|diffusion_model|transformer|lycoris|lora_unet|lora_transformer)[._])*"
  r"(?P<module>.+?)\."
  r"(?P<part>lora[._](?:A|B|down|up)|lokr_w(?:1|2|2_a|2_b)|alpha|dora_scale|lora_magnitude_vector)(?:\.default)?(?:\.weight)?"
)
SAME_PART = {"lora_down": "lora_A", "lora_up": "lora_B", "lora_magnitude_vector": "dora_scale"}
DIFFUSERS_NAMES = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out_0": "o_proj"}

# Options that change the arithmetic and leave no trace in the tensors' names. The last is LyCORIS's.
UNSUPPORTED = ("use_qalora", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_bdlora", "rs_lora")
# PEFT's ways to start an adapter that also change the weights under it.
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
DORA_EPSILON = 2**-7  # LyCORIS adds BF16's, in which these are trained.

Parts = dict[str, Floats]  # the tensors of one layer's adapter, by their role


@dataclass(frozen=True)
class LoraDelta:
  """LoRA: W + s · gain · up · down"""

  down: Floats
  up: Floats
  gain: float

  @property
  def shape(self) -> tuple[int, int]:
    return len(self.up), self.down.shape[1]

  def merged(self, weight: Floats, strength: float) -> Floats:
    weight += (np.float32(strength * self.gain) * self.up) @ self.down
    return weight


@dataclass(frozen=True)
class DoraDelta:
  """DoRA: W + s · (V − W), where V is W + gain · up · down with each row brought to the length of its magnitude."""

  lora: LoraDelta
  magnitudes: Floats

  @property
  def shape(self) -> tuple[int, int]:
    return self.lora.shape

  def merged(self, weight: Floats, strength: float) -> Floats:
    adapted = self.lora.merged(weight.copy(), 1)
    lengths = np.linalg.norm(adapted, axis=1, keepdims=True)
    adapted *= strength * self.magnitudes.reshape(-1, 1) / np.where(lengths, lengths, 1)
    weight *= 1 - strength
    weight += adapted
    return weight


@dataclass(frozen=True)
class LokrDelta:
  """LoKr: W + s · gain · (w1 ⊗ w2). With `magnitudes` (DoRA), s instead moves each row's length towards its magnitude."""

  w1: Floats
  w2: Floats
  gain: float
  magnitudes: Floats | None

  @property
  def shape(self) -> tuple[int, int]:
    return len(self.w1) * len(self.w2), self.w1.shape[1] * self.w2.shape[1]

  def merged(self, weight: Floats, strength: float) -> Floats:
    weight += np.kron(np.float32(self.gain * (strength if self.magnitudes is None else 1)) * self.w1, self.w2)
    if self.magnitudes is not None:
      lengths = np.linalg.norm(weight, axis=1, keepdims=True) + DORA_EPSILON
      weight *= strength * self.magnitudes.reshape(-1, 1) / lengths + 1 - strength
    return weight


Delta = LoraDelta | DoraDelta | LokrDelta


class AdapterConfig(msgspec.Struct, frozen=True):
  """The trainer's settings that decide an adapter's gains."""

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


@dataclass(frozen=True)
class Adapter:
  """A validated adapter: its change to each of the DiT's weights, at one strength."""

  deltas: dict[str, Delta]  # by the name of the weight in the checkpoint
  strength: float
  fingerprint: str

  def merged(self, name: str, weight: Array) -> Array:
    """The weight with its change merged in, in FP32, since 16 bits would round away much of a small change."""
    return self.deltas[name].merged(weight.astype(np.float32), self.strength) if name in self.deltas else weight


def chosen_adapter(choice: ModelChoice, shapes: Shapes) -> Adapter | None:
  """Read the adapter that `choice` names, if it names one."""
  return read_adapter(Path(choice.adapter), shapes, choice.adapter_scale) if choice.adapter else None


def require_adapter(path: Path, strength: float) -> None:
  """Refuse what can be told from the header alone, before a model is downloaded to try it on."""
  if not math.isfinite(strength):
    raise BadInput(f"An adapter's strength of {strength} is not a finite number. Use 1 for its full effect.")
  file = weights_file(path)
  with open_tensors(file) as tensors:
    _read_config(file, tensors)
    keys = sorted(tensors.keys())
  if not keys:
    raise BadInput(f"{file} holds no tensors. Save the adapter again.")
  if unknown := [key for key in keys if not KEY.fullmatch(key)]:
    raise BadInput(
      f"{file} holds {unknown[0]:.120}, which is no part of a LoRA or of a LoKr with a whole w1. Export it as one of those."
    )


def read_adapter(path: Path, shapes: Shapes, strength: float = 1.0) -> Adapter:
  """Read an adapter, and check it against the `shapes` of the DiT's file."""
  require_adapter(path, strength)
  file = weights_file(path)
  # LyCORIS and kohya write dots as underscores, which cannot be undone, so all names are compared in that form.
  targets = {
    _flat_name(name.removesuffix(".weight")): name
    for name, shape in shapes.items()
    if name.startswith("decoder.") and len(shape) == 2
  }
  modules: dict[str, Parts] = defaultdict(dict)
  with open_tensors(file) as tensors:
    settings = _read_config(file, tensors)
    keys = sorted(tensors.keys())
    places = {key: _resolve_key(file, key, targets) for key in keys}  # One that does not fit is refused before it is read.
    alphas = {name: settings.alpha(module) for name, _, module in places.values()}
    digest = hashlib.sha256(msgspec.json.encode([settings.gains(), float(strength)]))
    for key, (name, part, _) in places.items():
      if part in modules[name]:
        raise BadInput(f"{file} holds {part} of {name} twice. Save one adapter in a file.")
      modules[name][part] = values = _read_floats(file, tensors, key)
      digest.update(key.encode() + values.tobytes())

  deltas = {
    name: _delta(f"{name.removesuffix('.weight')} in {file}", parts, alphas[name], settings) for name, parts in modules.items()
  }
  for name, delta in deltas.items():
    if delta.shape != shapes[name]:
      raise BadInput(
        f"{file} makes {name} {list(delta.shape)}, but in this model it is {list(shapes[name])}. "
        "Choose the model on which the adapter was trained",
        hint(", with ", Setting("model"), " and ", Setting("dit")),
        ".",
      )
  return Adapter(deltas if strength else {}, strength, digest.hexdigest()[:32])


def adapters_in(folder: Path) -> list[Path]:
  """The files and subfolders that look like adapters, without reading them."""
  found = []
  for path in sorted(folder.glob("[!.]*")):
    with contextlib.suppress(BadInput, OSError):
      found += [path] if weights_file(path).suffix.lower() == ".safetensors" else []
  return found


def weights_file(path: Path) -> Path:
  """The safetensors file of an adapter that is given as a file or as a folder."""
  if not path.exists():
    raise BadInput(f"There is no adapter at {path}. Give a PEFT folder or a .safetensors file.")
  if not path.is_dir():
    return path
  files = [path / PEFT_WEIGHTS] if (path / PEFT_WEIGHTS).exists() else sorted(path.glob("[!.]*.safetensors"))
  if len(files) != 1:
    raise BadInput(f"{path} holds no {PEFT_WEIGHTS}, and {len(files)} other .safetensors files. Name the adapter's own file.")
  return files[0]


def _read_config(file: Path, tensors: Any) -> AdapterConfig:
  """From PEFT's config beside the file, or from the metadata of a diffusers or LyCORIS file."""
  config_file = file.with_name(PEFT_CONFIG) if file.name == PEFT_WEIGHTS else None
  if config_file and not config_file.exists():
    raise BadInput(f"{file} has no {config_file.name} beside it, so its alpha is unknown. Copy the whole folder.")
  try:
    config = _raw_config(config_file, tensors.metadata() or {})
    settings = msgspec.convert(config, AdapterConfig, strict=False)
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


def _raw_config(config_file: Path | None, metadata: dict[str, str]) -> dict[str, Any]:
  """diffusers puts the name of the network before each setting."""
  text = config_file.read_bytes() if config_file else metadata.get("lora_adapter_metadata") or metadata.get("lokr_config", "{}")
  return {name.removeprefix("transformer."): value for name, value in msgspec.convert(json.loads(text), dict[str, Any]).items()}


def _compiled(pattern: str) -> re.Pattern[str]:
  return re.compile(rf"(.*\.)?({pattern})$")


def _flat_name(module: str) -> str:
  flat = module.replace(".", "_").removeprefix("decoder_")
  return next(
    (flat.removesuffix(suffix) + replacement for suffix, replacement in DIFFUSERS_NAMES.items() if flat.endswith(suffix)), flat
  )


def _resolve_key(file: Path, key: str, targets: dict[str, str]) -> tuple[str, str, str]:
  """The weight that a tensor changes, which part of the change it is, and the module's name as its trainer knew it."""
  if not (match := KEY.fullmatch(key)) or _flat_name(match["module"]) not in targets:
    raise BadInput(f"{file} holds {key:.120}, which matches no linear layer of this DiT. Use an adapter made for this model.")
  part = match["part"].replace(".", "_")
  return targets[_flat_name(match["module"])], SAME_PART.get(part, part), match["module"]


def _read_floats(file: Path, tensors: Any, key: str) -> Floats:
  kind = tensors.get_slice(key).get_dtype()
  if kind not in ("F64", "F32", "F16", "BF16") and not (key.endswith(".alpha") and kind.startswith("I")):
    raise BadInput(f"{key} in {file} is {kind}. Save the adapter in F32, F16 or BF16.")
  values = np.asarray(tensors.get_tensor(key), np.float32)
  if not np.isfinite(values).all():
    raise BadInput(f"{key} in {file} is not finite. Use an earlier checkpoint of the training run.")
  return values


def _delta(where: str, parts: Parts, config_alpha: float | None, settings: AdapterConfig) -> Delta:
  """Build the change to one weight from its tensors."""
  alpha, magnitudes = parts.pop("alpha", None), parts.pop("dora_scale", None)
  if any(values.ndim != 2 or not values.size for values in parts.values()) or (alpha is not None and alpha.size != 1):
    raise BadInput(f"{where} has factors that are not matrices, or an alpha that is not one number. Export a plain LoRA.")

  def gain(rank: int) -> float:
    given = config_alpha if alpha is None else float(alpha.item())
    return (rank if given is None else given) / (math.sqrt(rank) if settings.use_rslora else rank)

  delta: Delta
  match sorted(parts):
    case ["lora_A", "lora_B"] if len(parts["lora_A"]) == parts["lora_B"].shape[1]:
      lora = LoraDelta(parts["lora_A"], parts["lora_B"], gain(len(parts["lora_A"])))
      delta = lora if magnitudes is None else DoraDelta(lora, magnitudes)
    case ["lokr_w1", "lokr_w2_a", "lokr_w2_b"] if len(parts["lokr_w2_b"]) == parts["lokr_w2_a"].shape[1]:
      delta = LokrDelta(parts["lokr_w1"], parts["lokr_w2_a"] @ parts["lokr_w2_b"], gain(len(parts["lokr_w2_b"])), magnitudes)
    case ["lokr_w1", "lokr_w2"]:
      # With both factors whole, LyCORIS itself stores alpha = rank and applies no gain, so a file needs no config.
      delta = LokrDelta(parts["lokr_w1"], parts["lokr_w2"], gain(settings.linear_dim) if settings.linear_dim else 1, magnitudes)
    case _:
      held = ", ".join(f"{part} {list(values.shape)}" for part, values in sorted(parts.items())) or "no factors"
      raise BadInput(f"{where} has {held}, which make no whole LoRA or LoKr. Export the adapter again.")
  if magnitudes is None and settings.use_dora:
    raise BadInput(f"{where} has no lora_magnitude_vector, though its config says use_dora. Export the adapter again.")
  if magnitudes is not None and magnitudes.shape not in ((delta.shape[0],), (delta.shape[0], 1)):
    raise BadInput(
      f"{where} has DoRA magnitudes of shape {list(magnitudes.shape)}, not one for each output. Train it with wd_on_out."
    )
  return delta
