"""`python -m evidence.benchmarks.sa3`: times a continuation of Stable Audio 3 against the official PyTorch code."""

import contextlib
from typing import get_args

import click
from msgspec.structs import replace

from ace_tiny.checkpoint.model_choice import SEEDED, ModelChoice, as_stable_audio
from ace_tiny.checkpoint.sa3.locate import locate, variant
from ace_tiny.cli.options import model_options
from ace_tiny.engine.tolerances import Stage, distance
from ace_tiny.kernels.precision import Precision
from evidence.benchmarks.continuation.workload import Continuation
from evidence.benchmarks.harness import TUNED_MALLOC, alternate, best_seconds, compare_errors, compare_times, torch_device
from evidence.benchmarks.sa3.workload import SectionInputs
from evidence.reference import require_stable_audio
from evidence.results import Report, measuring_command, model_label
from evidence.subprocess_proxy import isolated

RUNNER = "evidence.benchmarks.sa3.ace_tiny_runner:StableAudioRunner"
BASELINE = "evidence.benchmarks.sa3.official_baseline:OfficialBaseline"
MIN_SPEEDUP = 1.5


@measuring_command("evidence.benchmarks.sa3")
@model_options(SEEDED, adapters=False)
@click.option("--also", type=click.Choice(get_args(Precision)), multiple=True, help="A further precision for the same run.")
@click.option("--repeats", type=click.IntRange(1, 100), default=3)
def main(choice: ModelChoice, also: tuple[Precision, ...], repeats: int) -> tuple[str, Report]:
  """Time a continuation beside the official code's. Exits with 1 if it is under 1.5 times as fast, or is not right."""
  require_stable_audio()
  choice = as_stable_audio(choice)
  checkpoint = locate(choice)
  with contextlib.ExitStack() as stack:
    precisions = choice.precision, *also
    runners = [stack.enter_context(isolated(RUNNER, checkpoint, replace(choice, precision=each))) for each in precisions]
    provenance = runners[0].describe()
    device = torch_device(provenance["device"])
    baseline = stack.enter_context(isolated(BASELINE, checkpoint, device, provenance["threads"], env=TUNED_MALLOC))
    exact = baseline.run().output
    baseline.tune()
    *all_runs, baseline_runs = alternate([*(runner.run for runner in runners), baseline.run], repeats)

    new_s, rows = SectionInputs(checkpoint.config).new_s, []
    for runner, runs in zip(runners, all_runs, strict=True):
      described = runner.describe()
      row = {name: described[name] for name in ("precision", "device_bytes")} | compare_times(runs, baseline_runs)
      row |= {"name": "continuation", "rtf": best_seconds(runs) / new_s, "all_seconds": [run.seconds for run in runs]}
      rows.append(row | compare_errors(_errors(runs[0].output, exact), {}, row["precision"]))
    # In BF16 the official code rounds the time before its Fourier features, so its own error is reported, and not judged.
    peer = {"errors": _errors(baseline_runs[0].output, exact), "all_seconds": [run.seconds for run in baseline_runs]}
    return f"bench sa3 {variant(choice)} {model_label(choice, checkpoint.fingerprint)}", {
      "passed": rows[0]["speedup"] >= MIN_SPEEDUP and all(row["agrees"] for row in rows),
      "provenance": provenance,
      "peer": baseline.describe() | peer,
      "new_s": new_s,
      "rows": rows,
    }


def _errors(got: Continuation, exact: Continuation) -> dict[Stage, float]:
  """Against the official code in FP32."""
  return {"dit": distance(got.latents, exact.latents).rel_rmse, "vae": distance(got.pcm, exact.pcm).rel_rmse}


if __name__ == "__main__":
  main()
