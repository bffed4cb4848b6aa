"""The race: the same steps by ace-tiny and by PyTorch with PEFT. Each side ends before the next begins."""

import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import SEEDED, ModelChoice
from ace_tiny.checkpoint.locate import locate
from ace_tiny.cli.main import log_to_stderr
from ace_tiny.cli.options import model_options, print_json
from ace_tiny.training.objective import Example
from ace_tiny.training.options import TrainingOptions
from ace_tiny.units import frames_in
from evidence import results
from evidence.cli.options import model_label, record_option
from evidence.gates.limits import limit
from evidence.gates.training import seeded_example, seeded_lora
from evidence.reference import require_peer
from evidence.reference.settings import TORCH_DEVICES, TUNED_MALLOC
from evidence.subprocess_proxy import isolated

log = logging.getLogger("evidence.training")

CONDITION_ROWS = 128  # an instrumental with a caption of a few lines
# The type of the frozen weights, and whether each layer is run again in the backward pass.
PEER_SETTINGS = {"bf16": ("bfloat16", False), "bf16-recompute": ("bfloat16", True), "fp32": ("float32", False)}
AGREEMENT = 2 * limit("dit", "bf16").rel_rmse  # Either side may round as BF16 does.


@click.command()
@model_options(SEEDED)
@click.option("--crop", "crop_s", type=click.IntRange(1, 600), default=40, help="Seconds in an example.")
@click.option("--examples", "count", type=click.IntRange(1, 256), default=1, help="In a step.")
@click.option("--repeats", type=click.IntRange(1, 100), default=3, help="Steps after the first, which is not counted.")
@click.option(
  "--peer-setting", "settings", type=click.Choice(list(PEER_SETTINGS)), multiple=True, default=("bf16", "bf16-recompute")
)
@click.option("--cache/--no-cache", default=True, help="Also time the preparation that the cache saves.")
@record_option
def race(
  choice: ModelChoice, crop_s: int, count: int, repeats: int, settings: tuple[str, ...], cache: bool, record: Path | None
) -> None:
  """Time a training step beside PEFT's. Exits with 1 if any setting of the peer is faster or smaller, or disagrees."""
  require_peer()
  checkpoint, frames = locate(choice), frames_in(crop_s)
  lora = seeded_lora(checkpoint, TrainingOptions.rank, 2 * TrainingOptions.rank)
  examples = [seeded_example(checkpoint, frames, CONDITION_ROWS, (i + 0.5) / count) for i in range(count)]
  with isolated("evidence.benchmarks.training.ours:Stepper", checkpoint, choice, lora) as side:
    ours = _steps("ace-tiny", side, examples, repeats)
  rows, device = [], TORCH_DEVICES[ours["device"].partition(":")[0]]
  for setting in settings:
    dtype, recompute = PEER_SETTINGS[setting]
    arguments = checkpoint, lora, dtype, device, recompute, ours["threads"]
    # Told to keep its memory, malloc is faster and holds more. The setting that is meant to be small runs without that.
    with isolated("evidence.reference.peft_model:PeftModel", *arguments, env={} if recompute else TUNED_MALLOC) as side:
      rows.append(_compared(ours, setting, _steps(f"PEFT in {setting}", side, examples, repeats)))
  report = {
    "passed": all(row["speedup"] >= 1 and row["memory_share"] < 1 and row["agrees"] for row in rows),
    "step": {"crop_s": crop_s, "examples": count, "condition_rows": CONDITION_ROWS, "rank": lora.rank},
    "provenance": ours,
    "rows": rows,
    "cache": _cache_gain(checkpoint, choice, frames, ours["seconds"] / count) if cache else None,
  }
  if record:
    kind = f"training {model_label(choice, checkpoint.fingerprint)} {count}x{crop_s}s"
    results.record(record, kind, ["python", "-m", "evidence.training", *sys.argv[1:]], report)
  print_json(report)
  sys.exit(0 if report["passed"] else 1)


def _steps(name: str, side: Callable[..., Any], examples: Sequence[Example], repeats: int) -> dict[str, Any]:
  """The first step compiles. Its loss and norm are those that the two sides must agree on."""
  (first_s, loss, norm), *later = (side("step", examples, TrainingOptions.learning_rate) for _ in range(1 + repeats))
  runs_s = [seconds for seconds, _, _ in later]
  log.info("A step takes %.2f s with %s.", min(runs_s), name)
  return {**side("describe"), "seconds": min(runs_s), "runs_s": runs_s, "first_seconds": first_s, "loss": loss, "grad_norm": norm}


def _compared(ours: dict[str, Any], setting: str, peer: dict[str, Any]) -> dict[str, Any]:
  memory = "device_bytes" if peer["device_bytes"] else "peak_host_bytes"
  return {
    "name": "step",
    "precision": ours["precision"],
    "seconds": ours["seconds"],
    "peer_setting": setting,
    "peer_seconds": peer["seconds"],
    "speedup": peer["seconds"] / ours["seconds"],
    "memory_share": ours[memory] / peer[memory],
    "agrees": all(abs(ours[key] / peer[key] - 1) < AGREEMENT for key in ("loss", "grad_norm")),
    "peer": peer,
  }


def _cache_gain(checkpoint: Checkpoint, choice: ModelChoice, frames: int, example_s: float) -> dict[str, float]:
  """How much longer a step would take if it prepared its examples anew, with kernels that are compiled already."""
  with isolated("evidence.benchmarks.training.ours:Preparer", checkpoint, choice) as preparer:
    preparer("seconds", min(frames, frames_in(10)))
    times: dict[str, float] = preparer("seconds", frames)
  return times | {"gain": (times["condition_s"] + times["encode_s"] + example_s) / (times["cached_s"] + example_s)}


if __name__ == "__main__":
  log_to_stderr()
  race()
