"""`python -m evidence.benchmarks.quantizer`: compares the K-quants with those of acestep.cpp's `quantize`, tensor by tensor."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import click
import gguf
import numpy as np
import psutil

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.gguf_writer import write_gguf
from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.published import DIT, MINIATURE_FOLDER, TEXT_FOLDER, TURBO, VAE_FOLDER
from ace_tiny.checkpoint.seeded import seed_checkpoint
from ace_tiny.engine.dit_input import MIN_FRAMES, build_input
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import Failure
from ace_tiny.prompt import Prompt
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.units import Floats
from evidence.results import Report, measuring_command

FILE_TYPES = ("Q4_K_M", "Q5_K_M", "Q6_K")
NARROW = {"hidden_size": 512, "intermediate_size": 1536, "fsq_dim": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
TIMES = np.linspace(1, 0.125, 8).tolist()


def seeded_dit(root: Path) -> Checkpoint:
  """The published DiT at a quarter of its width, with the miniature's other networks."""
  vae, text = (json.loads((MINIATURE_FOLDER / name / "config.json").read_bytes()) for name in (VAE_FOLDER, TEXT_FOLDER))
  config = published.TURBO_CONFIG | NARROW | {"text_hidden_dim": text["hidden_size"]}
  return open_folder(seed_checkpoint(root, {TURBO: config}, vae, text), TURBO)


def squared_errors(path: Path, original: Path) -> dict[str, tuple[str, float]]:
  """Each tensor's type and squared error, as the gguf package reads it."""
  errors = {}
  exact = {tensor.name: tensor for tensor in gguf.GGUFReader(original).tensors}
  for tensor in gguf.GGUFReader(path).tensors:
    got, want = (gguf.dequantize(each.data, each.tensor_type).ravel() for each in (tensor, exact[tensor.name]))
    errors[tensor.name] = tensor.tensor_type.name, float(np.square(got - want).sum(dtype=np.float64))
  return errors


def velocities(dit: Path, others: Checkpoint) -> Floats:
  """The condition's encoders and the DiT, in FP32, at some times."""
  engine = Engine(Checkpoint(dit, others.vae.store.path, others.text.store.path), ModelChoice(precision="fp32"))
  inputs = build_input(others.silence, engine.condition(Prompt("warm synthwave"), "text2music", 30), MIN_FRAMES)
  each = (engine.denoiser.velocity(philox_noise(i, MIN_FRAMES), inputs.context, inputs.condition, t) for i, t in enumerate(TIMES))
  return np.stack(list(each))


def compared(program: Path, checkpoint: Checkpoint, original: Path, file_type: str, exact: Floats) -> Report:
  folder = original.parent / file_type
  started_s = time.process_time()
  ours, theirs = folder / write_gguf({DIT: checkpoint.dit}, file_type, folder)[0], folder / "theirs.gguf"
  cpu_s, started_s = time.process_time() - started_s, psutil.Process().cpu_times().children_user
  run = subprocess.run([program.absolute(), original, theirs, file_type], capture_output=True, text=True, check=False)
  if run.returncode:
    raise Failure(f"{program} wrote no {file_type} ({run.stderr.strip()[-200:]}). Give acestep.cpp's `quantize`.")
  peer_cpu_s = psutil.Process().cpu_times().children_user - started_s

  errors, peer_errors = squared_errors(ours, original), squared_errors(theirs, original)
  pairs = np.array([(errors[name][1], error) for name, (_, error) in peer_errors.items() if error])
  moved, peer_moved = (np.linalg.norm(velocities(path, checkpoint) - exact) / np.linalg.norm(exact) for path in (ours, theirs))
  return {
    "name": file_type,
    "same_types": all(errors[name][0] == kind for name, (kind, _) in peer_errors.items()),
    "rounded_tensors": len(pairs),
    "error_ratio": float(np.sqrt(pairs[:, 0].sum() / pairs[:, 1].sum())),
    "worst_error_ratio": float(np.sqrt((pairs[:, 0] / pairs[:, 1]).max())),
    "dit_rel_rmse": float(moved),
    "peer_dit_rel_rmse": float(peer_moved),
    "cpu_s": cpu_s,
    "peer_cpu_s": peer_cpu_s,
  }


@measuring_command("evidence.benchmarks.quantizer")
@click.argument("quantize", type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path))
def main(quantize: Path) -> tuple[str, Report]:
  """Quantize a seeded DiT beside acestep.cpp's program QUANTIZE. Exits with 1 if a tensor has another type or a larger error."""
  with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
    checkpoint, folder = seeded_dit(Path(name, "seeded")), Path(name, "gguf")
    original = folder / write_gguf({DIT: checkpoint.dit}, "BF16", folder)[0]
    exact = velocities(original, checkpoint)
    rows = [compared(quantize, checkpoint, original, file_type, exact) for file_type in FILE_TYPES]
  return "k-quants", {"passed": all(row["same_types"] and row["worst_error_ratio"] <= 1 for row in rows), "rows": rows}


if __name__ == "__main__":
  main()
