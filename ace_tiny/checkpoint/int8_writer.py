from pathlib import Path

from ace_tiny.checkpoint import safetensors_writer
from ace_tiny.checkpoint.checkpoint import Checkpoint


def write_int8(checkpoint: Checkpoint, dit_name: str, root: Path) -> safetensors_writer.Int8Stats:
  return safetensors_writer.write_int8(checkpoint, root)
