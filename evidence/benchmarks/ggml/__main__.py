"""`python -m evidence.benchmarks.ggml`: times the sampler and the decoder against acestep.cpp."""

from pathlib import Path

import click

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import locate
from ace_tiny.cli.options import model_options
from ace_tiny.errors import Failure
from evidence.benchmarks.ggml.ggml_baseline import synthesize
from evidence.benchmarks.harness import Report, Row, benchmark_command, compare, tolerance
from evidence.subprocess_proxy import isolated

RUNNER = "evidence.benchmarks.ggml.ace_tiny_runner:StageRunner"
TOLERANCES = {"sampler": tolerance("dit"), "decoder": tolerance("vae")}


@benchmark_command("evidence.benchmarks.ggml")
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
