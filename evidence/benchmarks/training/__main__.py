"""`python -m evidence.benchmarks.training`: times a training step against PEFT.

The implementations do not alternate: each process ends before the next begins, so that it has the memory to itself.
"""

import logging
from collections.abc import Sequence
from typing import Any

import click

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import SEEDED, ModelChoice
from ace_tiny.cli.options import model_options
from ace_tiny.training.objective import Example
from ace_tiny.training.run_folder import TrainingOptions
from ace_tiny.units import frames_in
from evidence.benchmarks.harness import TUNED_MALLOC, Row, best_seconds, tolerance, torch_device
from evidence.reference import require_pytorch
from evidence.results import Report, measuring_command, model_label
from evidence.seeded_inputs import seeded_example, seeded_lora
from evidence.subprocess_proxy import Proxy, isolated

log = logging.getLogger("evidence.benchmarks.training")

STEP_RUNNER = "evidence.benchmarks.training.ace_tiny_runner:StepRunner"
PREPROCESSING_RUNNER = "evidence.benchmarks.training.ace_tiny_runner:PreprocessingRunner"
BASELINE = "evidence.benchmarks.training.peft_baseline:PeftBaseline"
CONDITION_ROWS = 128  # an instrumental with a caption of a few lines
# The type of the frozen weights, and whether each layer is run again in the backward pass.
BASELINE_SETTINGS = {"bf16": ("bfloat16", False), "bf16-recompute": ("bfloat16", True), "fp32": ("float32", False)}


@measuring_command("evidence.benchmarks.training")
@model_options(SEEDED)
@click.option("--crop", "crop_s", type=click.IntRange(1, 600), default=40, help="Seconds in an example.")
@click.option("--examples", "count", type=click.IntRange(1, 256), default=1, help="In a step.")
@click.option("--repeats", type=click.IntRange(1, 100), default=3, help="Steps after the first, which is not counted.")
@click.option(
  "--peer-setting", "settings", type=click.Choice(list(BASELINE_SETTINGS)), multiple=True, default=("bf16", "bf16-recompute")
)
@click.option("--cache/--no-cache", default=True, help="Also time the preprocessing that the cache saves.")
def main(
  choice: ModelChoice, crop_s: int, count: int, repeats: int, settings: tuple[str, ...], cache: bool
) -> tuple[str, Report]:
  """Time a training step beside PEFT's. Exits with 1 if any setting of PEFT is faster or smaller, or disagrees."""
  require_pytorch()
  checkpoint = locate(choice)
  frames = frames_in(crop_s)
  lora = seeded_lora(checkpoint, TrainingOptions.rank, 2 * TrainingOptions.rank)
  examples = [seeded_example(checkpoint, frames, CONDITION_ROWS, (i + 0.5) / count) for i in range(count)]
  with isolated(STEP_RUNNER, checkpoint, choice, lora) as runner:
    measured = _time_steps("ace-tiny", runner, examples, repeats)

  rows = []
  for setting in settings:
    dtype, recompute = BASELINE_SETTINGS[setting]
    arguments = checkpoint, lora, dtype, torch_device(measured["device"]), recompute, measured["threads"]
    # Told to keep its memory, malloc is faster and holds more. The setting that is meant to be small runs without that.
    with isolated(BASELINE, *arguments, env={} if recompute else TUNED_MALLOC) as baseline:
      rows.append(compare_steps(measured, setting, _time_steps(f"PEFT in {setting}", baseline, examples, repeats)))

  return f"training {model_label(choice, checkpoint.fingerprint)} {count}x{crop_s}s", {
    "passed": all(row["speedup"] >= 1 and row["memory_share"] < 1 and row["agrees"] for row in rows),
    "step": {"crop_s": crop_s, "examples": count, "condition_rows": CONDITION_ROWS, "rank": lora.rank},
    "provenance": measured,
    "rows": rows,
    "cache": _cache_gain(checkpoint, choice, frames, measured["seconds"] / count) if cache else None,
  }


def compare_steps(measured: dict[str, Any], setting: str, baseline: dict[str, Any]) -> Row:
  """Compares speed, the loss and the gradient norm, and memory where the weights are."""
  memory = "device_bytes" if baseline["device_bytes"] else "peak_host_bytes"
  return {
    "name": "step",
    "precision": measured["precision"],
    "seconds": measured["seconds"],
    "peer_setting": setting,
    "peer_seconds": baseline["seconds"],
    "speedup": baseline["seconds"] / measured["seconds"],
    "memory_share": measured[memory] / baseline[memory],
    "agrees": all(abs(measured[key] / baseline[key] - 1) < tolerance("dit") for key in ("loss", "grad_norm")),
    "peer": baseline,
  }


def _time_steps(name: str, implementation: Proxy, examples: Sequence[Example], repeats: int) -> dict[str, Any]:
  """The first step compiles. Its loss and gradient norm are those that the implementations must agree on."""
  first, *runs = (implementation.step(examples, TrainingOptions.learning_rate) for _ in range(1 + repeats))
  log.info("A step takes %.2f s with %s.", best_seconds(runs), name)
  times = {"seconds": best_seconds(runs), "runs_s": [run.seconds for run in runs], "first_seconds": first.seconds}
  return {**implementation.describe(), **times, **first.output}


def _cache_gain(checkpoint: Checkpoint, choice: ModelChoice, frames: int, example_s: float) -> dict[str, float]:
  """How much longer a step would take if it preprocessed its examples anew, with kernels that are compiled already."""
  with isolated(PREPROCESSING_RUNNER, checkpoint, choice) as runner:
    runner.run(min(frames, frames_in(10)))
    times: dict[str, float] = runner.run(frames)
  return times | {"gain": (times["condition_s"] + times["encode_s"] + example_s) / (times["cached_s"] + example_s)}


if __name__ == "__main__":
  main()
