"""Starts or resumes a run from its options. `train` and the page's process both come through here."""

import logging
from pathlib import Path
from typing import Any

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import INTEGER_PRECISIONS
from ace_tiny.progress import Progress
from ace_tiny.prompt import Prompt
from ace_tiny.training.dataset import find_clips
from ace_tiny.training.run_folder import RunFolder, TrainingOptions, resumed_options
from ace_tiny.units import frames_in

log = logging.getLogger(__name__)


def train(source: Path, out: Path, choice: ModelChoice, given: dict[str, Any], progress: Progress) -> dict[str, Any]:
  """Trains on the clips of `source` to the last step, and returns the report. `given` has some fields of TrainingOptions."""
  if choice.precision in INTEGER_PRECISIONS:
    raise BadInput(f"Training needs floating-point weights, not --precision {choice.precision}. Leave it out.")
  for name in {"caption", "preview_caption"} & given.keys():
    Prompt(given[name])

  dataset = find_clips(source)
  folder = RunFolder(out)
  with folder.claimed():
    options = resumed_options(given, folder.record(), out) if folder.is_run() else TrainingOptions(**given)
    if (unnamed := sum(not clip.is_captioned for clip in dataset.clips)) and not (options.caption or options.auto_tag):
      log.warning("Clips with no caption: %d. Their file names serve. Add .caption.txt files, --caption or --auto-tag.", unnamed)
    checkpoint = locate(choice)
    checkpoint.require_frames(frames_in(options.preview_s))

    from ace_tiny.training.trainer import TrainingRun  # Only now, so that bad input is refused at once.

    return TrainingRun(checkpoint, choice, folder, options, progress).train(dataset)
