"""The gate case of training: a batch, a LoRA, and their loss and gradients by PyTorch with PEFT in FP32.

`python -m evidence.gates.training FOLDER` makes it again, on the miniature.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import save_file

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import MINIATURE, ModelChoice
from ace_tiny.checkpoint.locate import locate
from ace_tiny.training.lora import Lora, factor_shapes
from ace_tiny.training.objective import Example
from evidence.gates.cases import VERSION, Case
from evidence.gates.limits import Array, Stage
from evidence.seeded_inputs import normal
from evidence.subprocess_proxy import isolated

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine

RANK, ALPHA = 4, 6
# Frames, rows of condition and t. One is longer than the sliding window reaches; the other ends in half a token, and is padded.
BATCH = (300, 37, 0.7), (41, 20, 0.25)
FIELDS = ("clean", "noise", "t", "condition")


def seeded_lora(checkpoint: Checkpoint, rank: int, alpha: int) -> Lora:
  """B is not zero, as it is in a fresh one, or the gradient of every A would be."""
  shapes = factor_shapes(checkpoint.dit.shapes, rank).items()
  return Lora({key: normal(i, *shape) * 0.3 / max(shape) ** 0.5 for i, (key, shape) in enumerate(shapes)}, rank, alpha)


def seeded_example(checkpoint: Checkpoint, frames: int, rows: int, t: float) -> Example:
  return Example(1.45 * normal(1, frames), normal(2, frames), t, normal(3, rows, checkpoint.dit.config.condition_width))


def compute(checkpoint: Checkpoint) -> dict[str, Array]:
  """The case's tensors, with PEFT's loss and gradients."""
  lora = seeded_lora(checkpoint, RANK, ALPHA)
  examples = [seeded_example(checkpoint, *sizes) for sizes in BATCH]
  with isolated("evidence.reference.peft_model:PeftModel", checkpoint, lora) as reference:
    loss = reference.differentiate(examples)
    gradients = reference.gradients()
  given = {f"{field}_{i}": getattr(example, field) for i, example in enumerate(examples) for field in FIELDS}
  tensors = given | lora.factors | {"alpha": ALPHA, "loss": loss} | {f"{key}.grad": value for key, value in gradients.items()}
  return {key: np.asarray(value, np.float32)[None] for key, value in tensors.items()}


def read(case: Case) -> tuple[Lora, list[Example]]:
  factors = {key: case[key] for key in case.shapes if key.endswith(".weight")}
  rank = min(case.shapes[key][1] for key in factors)
  count = sum(key.startswith("clean_") for key in case.shapes)
  examples = [
    Example(case[f"clean_{i}"], case[f"noise_{i}"], float(case[f"t_{i}"]), case[f"condition_{i}"]) for i in range(count)
  ]
  return Lora(factors, rank, int(case["alpha"])), examples


def outputs(engine: "Engine", case: Case) -> Iterator[tuple[str, Stage, Array, Array]]:
  """In FP32 each factor's gradient is judged alone. In 16 bits, all those of A are judged together, and all those of B."""
  from ace_tiny.training.loss import LossFunction

  lora, examples = read(case)
  shape = max(len(example.clean) for example in examples), max(len(example.condition) for example in examples)
  loss_function = LossFunction(engine.checkpoint, engine.ops, lora, [shape])
  yield "loss", "dit", np.array(loss_function.differentiate([examples])), case["loss"]
  gradients = loss_function.adapters.to_host(loss_function.gradients)
  for name in gradients if engine.ops.precision == "fp32" else ("lora_A", "lora_B"):
    pairs = [(gradient.ravel(), case[f"{key}.grad"].ravel()) for key, gradient in gradients.items() if name in key]
    got, want = map(np.concatenate, zip(*pairs, strict=True))
    yield f"{name}.grad", "dit", got, want


if __name__ == "__main__":
  miniature = locate(ModelChoice(MINIATURE))
  save_file(
    compute(miniature), Path(sys.argv[1]) / "train.safetensors", {"version": str(VERSION), "weights": miniature.fingerprint}
  )
