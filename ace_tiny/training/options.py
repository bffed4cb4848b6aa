"""The options of a training run, and which of them may change when it resumes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ace_tiny.errors import BadInput
from ace_tiny.training.run_folder import RunRecord

FIXED_OPTIONS = {"rank": "--rank", "alpha": "--alpha", "seed": "--seed", "crop_s": "--crop"}  # for the whole of a run
RESUME_ADVICE = "Run it as before to resume, or give --out another folder."


@dataclass(frozen=True)
class TrainingOptions:
  """What the user asks of a run."""

  steps: int = 1000
  rank: int = 16
  alpha: int | None = None  # twice the rank
  learning_rate: float = 1e-4
  seed: int = 0
  crop_s: float | None = None  # These three are chosen from the memory found.
  batch: int | None = None
  accumulation: int | None = None
  checkpoint_every: int = 50
  preview_s: float = 10
  preview_caption: str | None = None
  caption: str | None = None
  auto_tag: bool = False
  planner: str = ""


def resumed_options(given: dict[str, Any], earlier: RunRecord, folder: Path) -> TrainingOptions:
  """The options that are not given are the earlier run's. Its steps and its learning rate may change on the way."""
  before = {name: getattr(earlier.settings, name) for name in (*FIXED_OPTIONS, "steps", "learning_rate")}
  for name, flag in FIXED_OPTIONS.items():
    if given.get(name, before[name]) != before[name]:
      raise BadInput(f"The run in {folder} has {flag} {before[name]}, not {given[name]}. {RESUME_ADVICE}")
  return replace(TrainingOptions(**before, preview_caption=earlier.preview_caption), **given)
