"""`python -m evidence.benchmarks.ggml`: times the sampler and the decoder against acestep.cpp, on the same GGUF files."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import model_options
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import Failure
from ace_tiny.kernels import internals
from ace_tiny.units import Floats
from evidence.benchmarks.continuation.workload import SEED
from evidence.benchmarks.harness import TUNED_MALLOC, Row, TimedRun, compare, timed, tolerance
from evidence.results import Report, measuring_command
from evidence.subprocess_proxy import isolated

RUNNER = "evidence.benchmarks.ggml:StageRunner"
TOLERANCES = {"sampler": tolerance("dit"), "decoder": tolerance("vae")}
LOG = re.compile(
  r"DiT backend: (?P<backend>\S+) \(CPU threads: (?P<threads>\d+)\)"
  r".*\[DiT-Generate\] Total: (?P<sampler>[\d.]+) ms"
  r".*\[VAE-Decode Batch0\] Decode: (?P<decoder>[\d.]+) ms",
  re.DOTALL,
)


@dataclass(frozen=True)
class GgmlResult:
  """What `ace-synth` logged and dumped."""

  backend: str
  threads: int
  condition: Floats
  stages: dict[str, TimedRun]  # the sampler and the decoder


def synthesize(program: Path, dit: Path, duration_s: int) -> GgmlResult:
  """Makes a track with `ace-synth`, whose own log gives the times without loading.

  The other networks are those in the folder of `dit`.
  """
  fields = {"caption": "warm synthwave, night drive", "lyrics": "[Instrumental]", "output_format": "wav32"}
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    request = folder / "request.json"
    request.write_text(json.dumps(fields | {"duration": duration_s, "seed": SEED, "synth_model": dit.name}))
    command = [program.absolute(), "--models", dit.parent, "--request", request, "--dump", folder]
    run = subprocess.run(list(map(str, command)), env=os.environ | TUNED_MALLOC, capture_output=True, text=True, check=False)

    log = LOG.search(run.stderr)
    if run.returncode or not log:
      last = run.stderr.strip().rpartition("\n")[2] or f"exit code {run.returncode}"
      raise Failure(f"{program} timed no track ({last}). Give acestep.cpp's ace-synth, and --model full-size GGUF files.")
    outputs = {"sampler": _read_dump(folder / "dit_output.bin"), "decoder": _read_dump(folder / "vae_audio.bin").T}
    stages = {stage: TimedRun(float(log[stage]) / 1000, output) for stage, output in outputs.items()}
    return GgmlResult(log["backend"], int(log["threads"]), _read_dump(folder / "enc_hidden.bin"), stages)


def _read_dump(path: Path) -> Floats:
  """The number of axes and their sizes, as int32, come before the values."""
  words = np.fromfile(path, np.int32)
  return words[1 + words[0] :].view(np.float32).reshape(words[1 : 1 + words[0]])


class StageRunner:
  """Times ace-tiny's sampler and decoder. Each is given the input that the baseline's had, so their outputs can be compared."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self._engine = Engine(checkpoint, choice)

  def describe(self) -> dict[str, str | int]:
    return {**self._engine.provenance(), "threads": internals.cpu_threads()}

  def run(self, condition: Floats, baseline_latents: Floats) -> dict[str, TimedRun]:
    frames = len(baseline_latents)
    self._engine.warm([frames], len(condition))
    return {
      "sampler": timed(lambda: self._engine.compose(condition, frames, SEED)),
      "decoder": timed(lambda: np.concatenate(list(self._engine.decode(baseline_latents)))),
    }


@measuring_command("evidence.benchmarks.ggml")
@click.argument("ace_synth", type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path))
@model_options("models", adapters=False)
@click.option("--duration", type=click.IntRange(6, 600), default=40, help="Seconds of music.")
@click.option("--repeats", type=click.IntRange(1, 100), default=2)
def main(ace_synth: Path, choice: ModelChoice, duration: int, repeats: int) -> tuple[str, Report]:
  """Time a track beside acestep.cpp's program ACE_SYNTH. Exits with 1 if a stage is slower, or they disagree."""
  checkpoint = locate(choice)
  dit = checkpoint.dit.store.path
  rounds = []
  with isolated(RUNNER, checkpoint, choice) as runner:
    provenance = runner.describe()
    threads = provenance["threads"]
    for _ in range(repeats):  # The baseline goes first in each round, since its dumps are ace-tiny's inputs.
      track = synthesize(ace_synth, dit, duration)
      if provenance["device"].startswith("CPU") and track.threads < threads:
        raise Failure(f"{ace_synth} takes {track.threads} of the {threads} threads that ace-tiny has. Give both the same number.")
      rounds.append((runner.run(track.condition, track.stages["sampler"].output), track.stages))

  rows: list[Row] = []
  for stage, max_rel_rmse in TOLERANCES.items():
    runs, baseline_runs = zip(*((stages[stage], baseline[stage]) for stages, baseline in rounds), strict=True)
    rows.append({"name": stage, **compare(runs, baseline_runs, max_rel_rmse)})
  return f"ggml {dit.stem}", {
    "passed": all(row["speedup"] > 1 and row["agrees"] for row in rows),
    "dit": dit.stem,
    "duration_s": duration,
    "speedup": sum(row["peer_seconds"] for row in rows) / sum(row["seconds"] for row in rows),
    "provenance": provenance,
    "peer": {"backend": track.backend, "threads": track.threads},
    "rows": rows,
  }


if __name__ == "__main__":
  main()
