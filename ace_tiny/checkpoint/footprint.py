"""The memory that a checkpoint takes while it plays, known before anything is loaded."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.tensors import TensorFiles

if TYPE_CHECKING:
  from device.kernels import Kernels

SCRATCH_SHARE = 0.1  # activations and cached keys of a continuation, against the weights


def device_bytes(part: TensorFiles, names: Iterable[str], ops: "Kernels") -> int:
  """FP32 arithmetic keeps weights as they are stored, and so do kernels that read blocks."""
  width = {"int8": 1, "int8-storage": 1, "fp16": 2, "bf16": 2}.get(ops.precision)
  return sum(
    part.exact_bytes(name) if not width or (ops.reads_blocks and part.is_blocks(name)) else width * math.prod(part.shapes[name])
    for name in names
  )


def resident_bytes(checkpoint: Checkpoint, ops: "Kernels") -> int:
  """The DiT and the VAE's decoder."""
  dit, vae = ([name for name in part.shapes if name.startswith("decoder.")] for part in (checkpoint.dit, checkpoint.vae))
  vae_bytes = (4 if ops.precision == "fp32" else 2) * sum(math.prod(checkpoint.vae.shapes[name]) for name in vae)
  return int((device_bytes(checkpoint.dit, dit, ops) + vae_bytes) * (1 + SCRATCH_SHARE))
