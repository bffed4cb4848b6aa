"""A LoRA's factors on the host, and exporting an adapter: as a PEFT folder, for ComfyUI, or merged into a checkpoint."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ace_tiny.checkpoint.adapters import PEFT_CONFIG, PEFT_WEIGHTS, Adapter, LoraDelta
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.safetensors_writer import TensorSpecs, copy_with_dit, write_tensors
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.checkpoint.tensors import TYPE_NAMES
from ace_tiny.errors import BadInput
from ace_tiny.system.files import replacing
from ace_tiny.units import Floats

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")  # of self- and cross-attention, as in the official trainers
MLP = ("gate_proj", "up_proj", "down_proj")

Factors = dict[str, Floats]  # by PEFT's keys; also the form of their gradients and moments


def factor_keys(weight_name: str) -> tuple[str, str]:
  """The keys of A, which is [rank, inputs], and of B, which is [outputs, rank], for a weight of the checkpoint."""
  module = "base_model.model." + weight_name.removeprefix("decoder.").removesuffix(".weight")
  return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def factor_shapes(shapes: Shapes, rank: int, mlp: bool = False) -> Shapes:
  """The shapes of the factors for a DiT whose weights have `shapes`. They cover the attention, and with `mlp` the MLP too."""
  targets = ATTENTION + MLP if mlp else ATTENTION
  factors: Shapes = {}
  for name, shape in shapes.items():
    if re.fullmatch(rf"decoder\.layers\.\d+\.\w+\.({'|'.join(targets)})\.weight", name):
      factors |= zip(factor_keys(name), [(rank, shape[1]), (shape[0], rank)], strict=True)
  return factors


@dataclass(frozen=True)
class Lora:
  """A low-rank adapter, which turns each weight W into W + (alpha / rank) B A."""

  factors: Factors
  rank: int
  alpha: int

  @staticmethod
  def fresh(shapes: Shapes, rank: int, alpha: int, seed: int, mlp: bool = False) -> "Lora":
    """As PEFT starts one: A uniform within 1 / sqrt(inputs), and B zero, so that it changes nothing yet."""
    rng = np.random.default_rng(seed)
    factors = {}
    for key, shape in factor_shapes(shapes, rank, mlp).items():
      values = rng.uniform(-1, 1, shape) / np.sqrt(shape[1]) if ".lora_A." in key else np.zeros(shape)
      factors[key] = values.astype(np.float32)
    return Lora(factors, rank, alpha)

  @property
  def targets(self) -> list[str]:
    """The names of the layers that it covers, as PEFT's `target_modules`."""
    return [name for name in ATTENTION + MLP if any(f".{name}." in key for key in self.factors)]

  def write(self, folder: Path) -> None:
    """Writes PEFT's config and weights into the folder."""
    config = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha, "lora_dropout": 0.0, "target_modules": self.targets}
    with replacing(folder / PEFT_CONFIG) as scratch:
      scratch.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    write_floats(folder / PEFT_WEIGHTS, self.factors, {"format": "pt"})


def write_floats(path: Path, arrays: dict[str, Floats], metadata: dict[str, str]) -> None:
  """Writes safetensors atomically. The library's writers copy them all, or hide a full disk in an error of its own."""
  ordered = dict(sorted(arrays.items()))
  with replacing(path) as scratch:
    write_tensors(scratch, {key: ("F32", array.shape) for key, array in ordered.items()}, ordered.values(), metadata)


def write_comfyui(adapter: Adapter, path: Path) -> None:
  """Writes a LoRA with ComfyUI's keys. The strength goes into each alpha."""
  arrays: dict[str, Floats] = {}
  for name, delta in adapter.deltas.items():
    if not isinstance(delta, LoraDelta):
      raise BadInput("This adapter is a LoKr or a DoRA, which --comfyui cannot write. Use its own file, or --merged.")
    module = "diffusion_model." + name.removesuffix(".weight")
    arrays |= {
      f"{module}.lora_down.weight": delta.down,
      f"{module}.lora_up.weight": delta.up,
      f"{module}.alpha": np.array(adapter.strength * delta.gain * len(delta.down), np.float32),
    }
  write_floats(path, arrays, {"format": "pt"})


def write_merged(checkpoint: Checkpoint, adapter: Adapter, root: Path) -> None:
  """Writes a copy of the checkpoint. The matrices that change are in FP32, since 16 bits would round away much of the change."""
  dit = checkpoint.dit
  if files := [part.store.path for part in (dit, checkpoint.vae, checkpoint.text) if part.store.path.is_file()]:
    raise BadInput(f"--merged copies the hub's layout, and {files[0]} is GGUF. Merge into the original, then use `quantize`.")
  plan: TensorSpecs = {
    name: ("F32" if name in adapter.deltas else TYPE_NAMES[dit.read(name).dtype], shape) for name, shape in dit.shapes.items()
  }
  copy_with_dit(checkpoint, root, plan, (adapter.merged(name, dit.read(name)) for name in plan), {"format": "pt"})
