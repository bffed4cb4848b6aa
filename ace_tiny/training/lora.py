"""A LoRA's factors on the host: their keys, shapes and initial values, and writing them as a PEFT folder."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ace_tiny.checkpoint.adapters import PEFT_CONFIG, PEFT_WEIGHTS
from ace_tiny.checkpoint.safetensors_writer import write_tensors
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.system.files import replacing
from ace_tiny.units import Floats

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")  # of self- and cross-attention, as in the official trainers

Factors = dict[str, Floats]  # by PEFT's keys; also the form of their gradients and moments


def factor_keys(weight_name: str) -> tuple[str, str]:
  """The keys of A, which is [rank, inputs], and of B, which is [outputs, rank], for a weight of the checkpoint."""
  module = "base_model.model." + weight_name.removeprefix("decoder.").removesuffix(".weight")
  return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def factor_shapes(shapes: Shapes, rank: int) -> Shapes:
  """The shapes of the factors for a DiT whose weights have `shapes`."""
  factors: Shapes = {}
  for name, shape in shapes.items():
    if re.fullmatch(rf"decoder\.layers\.\d+\.\w+\.({'|'.join(TARGETS)})\.weight", name):
      factors |= zip(factor_keys(name), [(rank, shape[1]), (shape[0], rank)], strict=True)
  return factors


@dataclass(frozen=True)
class Lora:
  """A low-rank adapter, which turns each weight W into W + (alpha / rank) B A."""

  factors: Factors
  rank: int
  alpha: int

  @staticmethod
  def fresh(shapes: Shapes, rank: int, alpha: int, seed: int) -> "Lora":
    """As PEFT starts one: A uniform within 1 / sqrt(inputs), and B zero, so that it changes nothing yet."""
    rng = np.random.default_rng(seed)
    factors = {}
    for key, shape in factor_shapes(shapes, rank).items():
      values = rng.uniform(-1, 1, shape) / np.sqrt(shape[1]) if ".lora_A." in key else np.zeros(shape)
      factors[key] = values.astype(np.float32)
    return Lora(factors, rank, alpha)

  def write(self, folder: Path) -> None:
    """Writes PEFT's config and weights into the folder."""
    config = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha, "lora_dropout": 0.0, "target_modules": TARGETS}
    with replacing(folder / PEFT_CONFIG) as scratch:
      scratch.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    write_floats(folder / PEFT_WEIGHTS, self.factors, {"format": "pt"})


def write_floats(path: Path, arrays: dict[str, Floats], metadata: dict[str, str]) -> None:
  """Writes safetensors atomically. The library's writers copy them all, or hide a full disk in an error of its own."""
  ordered = dict(sorted(arrays.items()))
  with replacing(path) as scratch:
    write_tensors(scratch, {key: ("F32", array.shape) for key, array in ordered.items()}, ordered.values(), metadata)
