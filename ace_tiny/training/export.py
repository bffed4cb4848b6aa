"""Exports an adapter for other programs, as one file for ComfyUI or merged into a whole checkpoint."""

from pathlib import Path

import numpy as np

from ace_tiny.checkpoint import adapters
from ace_tiny.checkpoint.adapters import Adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.safetensors_writer import TensorSpecs, copy_with_dit
from ace_tiny.checkpoint.tensors import FLOAT_TYPES
from ace_tiny.errors import BadInput
from ace_tiny.training.lora import write_floats
from ace_tiny.units import Floats


def write_comfyui(adapter: Adapter, path: Path) -> None:
  """Writes a LoRA with ComfyUI's keys. The strength goes into each alpha."""
  arrays: dict[str, Floats] = {}
  for name, delta in adapter.deltas.items():
    if not isinstance(delta, adapters.LoraDelta):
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
  type_names = {dtype: name for name, dtype in FLOAT_TYPES.items()}
  if files := [part.store.path for part in (dit, checkpoint.vae, checkpoint.text) if part.store.path.is_file()]:
    raise BadInput(f"--merged copies the hub's layout, and {files[0]} is GGUF. Merge into the original, then use `quantize`.")
  plan: TensorSpecs = {
    name: ("F32" if name in adapter.deltas else type_names[dit.read(name).dtype], shape) for name, shape in dit.shapes.items()
  }
  copy_with_dit(checkpoint, root, plan, (adapter.merged(name, dit.read(name)) for name in plan), {"format": "pt"})
