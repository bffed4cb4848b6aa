"""`python -m evidence.benchmarks.planner`: times the decoding of audio codes against transformers."""

import click

from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.checkpoint.model_choice import SEEDED, ModelChoice
from ace_tiny.cli.options import model_options, planner_option
from ace_tiny.engine.tolerances import distance
from evidence.benchmarks.harness import TUNED_MALLOC, Row, alternate, best_seconds, tolerance, torch_device
from evidence.benchmarks.planner.workload import PROMPT_TOKENS
from evidence.reference import require_pytorch
from evidence.results import Report, measuring_command
from evidence.subprocess_proxy import Proxy, isolated

RUNNER = "evidence.benchmarks.planner.ace_tiny_runner:PlannerRunner"
BASELINE = "evidence.benchmarks.planner.transformers_baseline:TransformersBaseline"
SEQUENCES = {"guided": 2, "unguided": 1}  # that each row of the report decodes at once
MIN_SPEEDUP = 1.5


@measuring_command("evidence.benchmarks.planner")
@model_options(SEEDED)
@planner_option
@click.option("--tokens", type=click.IntRange(1, 1000), default=24, help="Audio codes in each run.")
@click.option("--repeats", type=click.IntRange(1, 100), default=3)
@click.option("--peer-setting", "setting", type=click.Choice(["bf16", "fp32"]), default="bf16")
def main(choice: ModelChoice, planner: str, tokens: int, repeats: int, setting: str) -> tuple[str, Report]:
  """Time the planner's decoding beside transformers'. Exits with 1 if it is under 1.5 times as fast, or they disagree."""
  require_pytorch()
  weights = locate_planner(choice, planner)
  with isolated(RUNNER, choice, planner) as runner:
    provenance = runner.describe()
    device = torch_device(provenance["device"])
    with isolated(BASELINE, weights, device, provenance["threads"], setting, env=TUNED_MALLOC) as baseline:
      rows = [_measure(name, runner, baseline, tokens, repeats) for name in SEQUENCES]
      return f"decoding {weights.store.path.name}", {
        "passed": all(row["speedup"] >= MIN_SPEEDUP and row["rel_rmse"] < tolerance("dit") for row in rows),
        "planner": weights.name,
        "prompt_tokens": PROMPT_TOKENS,
        "tokens": tokens,
        "provenance": runner.describe(),  # Again, for the memory that it holds by now.
        "peer": baseline.describe() | {"setting": setting},
        "rows": rows,
      }


def _measure(name: str, runner: Proxy, baseline: Proxy, tokens: int, repeats: int) -> Row:
  sequences = SEQUENCES[name]
  implementations = [
    lambda: runner.run(sequences, tokens),
    lambda: baseline.run(sequences, tokens, partial_head=False),
    lambda: baseline.run(sequences, tokens, partial_head=True),
  ]
  runs, baseline_runs, partial_head_runs = alternate(implementations, repeats)
  seconds, baseline_s, partial_head_s = map(best_seconds, (runs, baseline_runs, partial_head_runs))
  return {
    "name": name,
    "tokens_per_s": tokens / seconds,
    "peer_tokens_per_s": tokens / baseline_s,
    "speedup": baseline_s / seconds,
    "speedup_over_partial_head": partial_head_s / seconds,
    "rel_rmse": distance(runs[0].output, baseline_runs[0].output).rel_rmse,
  }


if __name__ == "__main__":
  main()
