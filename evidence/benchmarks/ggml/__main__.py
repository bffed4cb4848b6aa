"""The race: both sides read the same GGUF files, take turns, and are judged by their best run of each stage."""

import sys
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import locate
from ace_tiny.cli.main import log_to_stderr
from ace_tiny.cli.options import model_options, print_json
from ace_tiny.errors import Failure
from ace_tiny.units import Floats
from evidence import results
from evidence.benchmarks.ggml.ggml_baseline import synthesize
from evidence.cli.options import record_option
from evidence.gates.limits import distance, limit
from evidence.subprocess_proxy import isolated

# Either side may round as BF16 does.
AGREEMENT = {"sampler": 2 * limit("dit", "bf16").rel_rmse, "decoder": 2 * limit("vae", "bf16").rel_rmse}
Run = tuple[float, Floats]


@click.command()
@click.argument("ace_synth", type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path))
@model_options("models", adapters=False)
@click.option("--duration", type=click.IntRange(6, 600), default=40, help="Seconds of music.")
@click.option("--repeats", type=click.IntRange(1, 100), default=2)
@record_option
def race(ace_synth: Path, choice: ModelChoice, duration: int, repeats: int, record: Path | None) -> None:
  """Time a track beside acestep.cpp's program ACE_SYNTH. Exits with 1 if a stage is slower, or they disagree."""
  try:
    report = _race(ace_synth, choice, duration, repeats)
  except Failure as error:
    raise click.ClickException(str(error)) from error
  if record:
    results.record(record, f"ggml {report['dit']}", ["python", "-m", "evidence.ggml", *sys.argv[1:]], report)
  print_json(report)
  sys.exit(0 if report["passed"] else 1)


def _race(program: Path, choice: ModelChoice, duration_s: int, repeats: int) -> dict[str, Any]:
  checkpoint, own, theirs = locate(choice), [], []
  dit = checkpoint.dit.store.path
  with isolated("evidence.benchmarks.ggml.ours:StageRunner", checkpoint, choice) as ours:
    provenance = ours("describe")
    threads = provenance["threads"]
    for _ in range(repeats):
      track = synthesize(program, dit, duration_s)
      if provenance["device"].startswith("CPU") and track.threads < threads:
        raise Failure(f"{program} takes {track.threads} of the {threads} threads that ace-tiny has. Give both the same number.")
      theirs.append(track.stages)
      own.append(ours("run", track.condition, track.stages["sampler"][1]))
  rows = [_row(stage, [run[stage] for run in own], [run[stage] for run in theirs]) for stage in AGREEMENT]
  return {
    "passed": all(row["speedup"] > 1 and row["agrees"] for row in rows),
    "dit": dit.stem,
    "duration_s": duration_s,
    "speedup": sum(row["peer_seconds"] for row in rows) / sum(row["seconds"] for row in rows),
    "provenance": provenance,
    "peer": {"backend": track.backend, "threads": track.threads},
    "rows": rows,
  }


def _row(stage: str, own: list[Run], theirs: list[Run]) -> dict[str, Any]:
  seconds, peer_seconds = (min(seconds for seconds, _ in side) for side in (own, theirs))
  rel_rmse = distance(own[0][1], theirs[0][1]).rel_rmse
  times = {"seconds": seconds, "peer_seconds": peer_seconds, "speedup": peer_seconds / seconds}
  return {"name": stage, **times, "rel_rmse": rel_rmse, "agrees": rel_rmse < AGREEMENT[stage]}


if __name__ == "__main__":
  log_to_stderr()
  race()
