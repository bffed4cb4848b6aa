"""`python -m evidence.benchmarks.quantizer`: compares the K-quants with those of acestep.cpp's `quantize`, tensor by tensor."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import click
import gguf
import numpy as np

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
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.units import Floats
from evidence.results import Report, measuring_command

FILE_TYPES = ("Q4_K_M", "Q5_K_M", "Q6_K")
SMALL = {"hidden_size": 256, "intermediate_size": 512, "fsq_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"num_hidden_layers": 4} | {
  f"num_{name}_hidden_layers": 1 for name in ("lyric_encoder", "timbre_encoder", "attention_pooler")
}
CONDITION_ROWS = 64
TIMES = np.linspace(1, 0.125, 8).tolist()


def seeded_dit(root: Path, seed: int) -> Checkpoint:
  """A DiT as wide as one block, with the miniature's other networks."""
  vae, text = (json.loads((MINIATURE_FOLDER / name / "config.json").read_bytes()) for name in (VAE_FOLDER, TEXT_FOLDER))
  config = published.TURBO_CONFIG | SMALL | {"text_hidden_dim": text["hidden_size"]}
  return open_folder(seed_checkpoint(root, {TURBO: config}, vae, text, seed), TURBO)


def squared_errors(path: Path, original: Path) -> dict[str, tuple[str, float]]:
  """Each tensor's type and squared error, as the gguf package reads it."""
  errors = {}
  exact = {tensor.name: tensor for tensor in gguf.GGUFReader(original).tensors}
  for tensor in gguf.GGUFReader(path).tensors:
    got, want = (gguf.dequantize(each.data, each.tensor_type).ravel() for each in (tensor, exact[tensor.name]))
    errors[tensor.name] = tensor.tensor_type.name, float(np.square(got - want).sum(dtype=np.float64))
  return errors


def velocities(dit: Path, others: Checkpoint) -> Floats:
  """The DiT's output in FP32, for a random condition and noise at some times."""
  choice = ModelChoice(precision="fp32", kernels="tuned")
  engine = Engine(Checkpoint(dit, others.vae.store.path, others.text.store.path), choice)
  inputs = build_input(others.silence, philox_noise(0, CONDITION_ROWS * 4).reshape(CONDITION_ROWS, -1), MIN_FRAMES)
  each = (engine.denoiser.velocity(philox_noise(i, MIN_FRAMES), inputs.context, inputs.condition, t) for i, t in enumerate(TIMES))
  return np.stack(list(each))


class Comparison(NamedTuple):
  """One file of each quantizer. Pairs are ours, and then theirs."""

  same_types: bool
  squared_errors: list[tuple[float, float]]  # of each tensor that is rounded
  dit_errors: tuple[float, float]


def compared(program: Path, checkpoint: Checkpoint, original: Path, file_type: str, exact: Floats) -> Comparison:
  folder = original.parent / file_type
  ours, theirs = folder / write_gguf({DIT: checkpoint.dit}, file_type, folder)[0], folder / "theirs.gguf"
  run = subprocess.run([program.absolute(), original, theirs, file_type], capture_output=True, text=True, check=False)
  if run.returncode:
    raise Failure(f"{program} wrote no {file_type} ({run.stderr.strip()[-200:]}). Give acestep.cpp's `quantize`.")

  errors, peer_errors = squared_errors(ours, original), squared_errors(theirs, original)
  moved = [float(np.linalg.norm(velocities(path, checkpoint) - exact) / np.linalg.norm(exact)) for path in (ours, theirs)]
  return Comparison(
    all(errors[name][0] == kind for name, (kind, _) in peer_errors.items()),
    [(errors[name][1], error) for name, (_, error) in peer_errors.items() if error],
    (moved[0], moved[1]),
  )


def summary(file_type: str, comparisons: list[Comparison]) -> Report:
  tensors = np.concatenate([each.squared_errors for each in comparisons])
  dit = np.array([each.dit_errors for each in comparisons])
  return {
    "name": file_type,
    "same_types": all(each.same_types for each in comparisons),
    "tensors": len(tensors),
    "error_ratio": float(np.sqrt(tensors[:, 0].sum() / tensors[:, 1].sum())),
    "worst_error_ratio": float(np.sqrt((tensors[:, 0] / tensors[:, 1]).max())),
    "dit_rel_rmse": float(dit[:, 0].mean()),
    "peer_dit_rel_rmse": float(dit[:, 1].mean()),
    "dit_difference_standard_error": float(np.diff(dit).std(ddof=1) / np.sqrt(len(dit))),
  }


@measuring_command("evidence.benchmarks.quantizer")
@click.argument("quantize", type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path))
@click.option("--models", type=click.IntRange(2, 1000), default=8, help="One model's output error is mostly chance.")
def main(quantize: Path, models: int) -> tuple[str, Report]:
  """Quantize seeded DiTs beside acestep.cpp's program QUANTIZE. Exits with 1 if a tensor has another type or a larger error."""
  found: dict[str, list[Comparison]] = {file_type: [] for file_type in FILE_TYPES}
  for seed in range(models):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
      checkpoint, folder = seeded_dit(Path(name, "seeded"), seed), Path(name, "gguf")
      original = folder / write_gguf({DIT: checkpoint.dit}, "BF16", folder)[0]
      exact = velocities(original, checkpoint)
      for file_type, comparisons in found.items():
        comparisons.append(compared(quantize, checkpoint, original, file_type, exact))
  rows = [summary(*each) for each in found.items()]
  passed = all(row["same_types"] and row["worst_error_ratio"] <= 1 for row in rows)
  return "k-quants", {"passed": passed, "models": models, "rows": rows}


if __name__ == "__main__":
  main()
