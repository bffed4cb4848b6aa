"""The race: each side in a process of its own, taking turns, and judged by its best run."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.choice import SEEDED, ModelChoice
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.cli.main import log_to_stderr
from ace_tiny.cli.options import model_options, print_json
from ace_tiny.cli.plan import planner_option
from evidence import results
from evidence.benchmarks.planner import workload
from evidence.cli.options import record_option
from evidence.gates.limits import distance, limit
from evidence.reference import require_peer
from evidence.reference.settings import TORCH_DEVICES, TUNED_MALLOC
from evidence.subprocess_proxy import isolated

ROWS = {"guided": 2, "unguided": 1}
TARGET = 1.5
AGREEMENT = 2 * limit("dit", "bf16").rel_rmse  # Either side may round as BF16 does.


@click.command()
@model_options(SEEDED)
@planner_option
@click.option("--tokens", type=click.IntRange(1, 1000), default=24, help="Audio codes in each run.")
@click.option("--repeats", type=click.IntRange(1, 100), default=3)
@click.option("--peer-setting", type=click.Choice(["bf16", "fp32"]), default="bf16")
@record_option
def race(choice: ModelChoice, planner: str, tokens: int, repeats: int, peer_setting: str, record: Path | None) -> None:
  """Time the planner's decoding beside transformers'. Exits with 1 if it is under 1.5 times as fast, or they disagree."""
  require_peer()
  part = locate_planner(choice, planner)
  with isolated("evidence.benchmarks.planner.ours:PlannerRunner", choice, planner) as ours:
    device, threads = (ours("describe")[key] for key in ("device", "threads"))
    arguments = part, TORCH_DEVICES[device.partition(":")[0]], threads, peer_setting
    with isolated("evidence.benchmarks.planner.transformers_baseline:TransformersBaseline", *arguments, env=TUNED_MALLOC) as peer:
      rows: list[dict[str, Any]] = [{"name": name, **_row(ours, peer, count, tokens, repeats)} for name, count in ROWS.items()]
      sides = {"provenance": ours("describe"), "peer": peer("describe") | {"setting": peer_setting}}
  passed = all(row["speedup"] >= TARGET and row["rel_rmse"] < AGREEMENT for row in rows)
  report = {
    "passed": passed,
    "planner": part.name,
    "prompt_tokens": workload.PROMPT_TOKENS,
    "tokens": tokens,
    **sides,
    "rows": rows,
  }
  if record:
    results.record(record, f"decoding {part.store.path.name}", ["python", "-m", "evidence.decoding", *sys.argv[1:]], report)
  print_json(report)
  sys.exit(0 if passed else 1)


def _row(ours: Callable[..., Any], peer: Callable[..., Any], rows: int, tokens: int, repeats: int) -> dict[str, float]:
  runs = [[ours("run", rows, tokens), *(peer("run", rows, tokens, partial) for partial in (False, True))] for _ in range(repeats)]
  own, theirs, with_partial_head = (tokens / min(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
  return {
    "tokens_per_s": own,
    "peer_tokens_per_s": theirs,
    "speedup": own / theirs,
    "speedup_over_partial_head": own / with_partial_head,
    "rel_rmse": distance(runs[0][0][1], runs[0][1][1]).rel_rmse,
  }


if __name__ == "__main__":
  log_to_stderr()
  race()
