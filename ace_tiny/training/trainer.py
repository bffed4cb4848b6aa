"""The loop: steps, the watch for gradients that are not finite, checkpoints and previews.

A few seconds of music from the DiT that is in training: the same weights in memory, and the adapters as they are now.
"""

import gc
import logging
import math
import time
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

import numpy as np

from ace_tiny.audio.files import AudioWriter
from ace_tiny.audio.levels import limited
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import Failure
from ace_tiny.kernels import memory
from ace_tiny.kernels.plain import Kernels
from ace_tiny.progress import Progress
from ace_tiny.training.loss import LossFunction
from ace_tiny.training.objective import Examples
from ace_tiny.training.optimizer import AdamW, learning_rate
from ace_tiny.training.preprocessing import CachedTensor
from ace_tiny.training.run_folder import CheckpointEntry, Hyperparameters, RunFolder, StepEntry, TrainingState

log = logging.getLogger(__name__)


def render(
  checkpoint: Checkpoint, choice: ModelChoice, condition: CachedTensor, frames: int, seed: int, denoiser: Denoiser, path: Path
) -> None:
  """The VAE's decoder is loaded for this call alone."""
  engine = Engine(checkpoint, choice)
  engine.denoiser = denoiser
  blocks = list(engine.decode(engine.compose(condition.read(), frames, seed)))
  del engine
  gc.collect()
  memory.release_spare()
  if not all(np.isfinite(block).all() for block in blocks):
    log.warning("There is no preview %s, because its audio is not finite.", path)
    return
  with AudioWriter(path) as writer:
    for block in limited(blocks):
      writer.write(block)


MAX_SKIPS = 20  # in a row
FIXED_EXAMPLES = 4
LOG_EVERY_S = 30

Render = Callable[[Denoiser, Path], None]


class Trainer:
  def __init__(
    self,
    checkpoint: Checkpoint,
    ops: Kernels,
    folder: RunFolder,
    settings: Hyperparameters,
    examples: Examples,
    state: TrainingState,
  ):
    self._folder, self._settings, self._examples, self._step = folder, settings, examples, state.step
    self._learner = LossFunction(checkpoint, ops, state.lora, examples.shapes())
    adapters = self._learner.adapters
    means, squares = adapters.to_device(state.means), adapters.to_device(state.squares)
    self._optimizer = AdamW(ops, adapters.tensors, means, squares, state.updates)
    steps = [entry for entry in folder.entries() if isinstance(entry, StepEntry)]
    self._skips = len(list(takewhile(lambda entry: entry.skipped, reversed(steps)))) % MAX_SKIPS
    self._logged_s = -math.inf

  def run(self, checkpoint_every: int, render: Render | None, progress: Progress) -> None:
    """Up to the last step, after which the folder holds the result."""
    steps = self._settings.steps
    while True:
      if self._step % checkpoint_every == 0 or self._step == steps:
        self._save()
      preview = self._folder.preview(self._step)
      if render and self._is_saved() and not preview.exists():
        render(self._learner.denoiser, preview)
      if self._step == steps:
        break
      progress("training", self._step, steps)
      self._advance()
      if self._skips == MAX_SKIPS:
        self._save()
        raise self._stopped(f"{MAX_SKIPS} steps in a row had gradients that were not finite")
    if not self._is_saved():
      raise self._stopped("the loss is no longer finite")
    self._learner.adapters.lora().write(self._folder.path)

  def _advance(self) -> None:
    settings, started = self._settings, time.monotonic()
    examples = [self._examples.draw(self._step * settings.examples + i) for i in range(settings.examples)]
    try:
      loss = self._learner.differentiate([examples[i : i + settings.batch] for i in range(0, len(examples), settings.batch)])
    except KeyboardInterrupt:  # Nothing has changed since the last step, so that can still be saved.
      log.info("Saving step %d, from which the same command resumes. Interrupt again to lose it.", self._step)
      self._save()
      raise
    rate, names = learning_rate(self._step + 1, settings.steps, settings.learning_rate), [example.name for example in examples]
    norm = self._optimizer.step(self._learner.gradients, rate)
    self._step, skipped, now = self._step + 1, not math.isfinite(norm), time.monotonic()
    self._skips = self._skips + 1 if skipped else 0
    self._folder.append(StepEntry(self._step, loss, norm, rate, skipped, round(now - started, 3), names))
    if skipped:
      log.warning("Skipping step %d, whose gradients are not finite. Its clips: %s.", self._step, ", ".join(names))
    elif now - self._logged_s > LOG_EVERY_S:
      log.info("Step %d of %d: loss %.4f, gradient norm %.3g, %.1f s.", self._step, settings.steps, loss, norm, now - started)
      self._logged_s = now

  def _is_saved(self) -> bool:
    return self._folder.checkpoint(self._step).exists()

  def _save(self) -> None:
    """Unless the adapters have gone bad, so that every checkpoint is a good one. That of step 0 changes nothing in the model."""
    if self._is_saved():
      return
    if math.isfinite(loss := self._learner.loss(self._examples.fixed(FIXED_EXAMPLES))) or self._step == 0:
      adapters, optimizer = self._learner.adapters, self._optimizer
      self._folder.append(CheckpointEntry(self._step, loss))
      self._folder.save(
        TrainingState(
          self._step, optimizer.updates, adapters.lora(), *map(adapters.to_host, (optimizer.means, optimizer.squares))
        )
      )
      log.info("Saved step %d. The loss on the fixed batch is %.4f.", self._step, loss)

  def _stopped(self, cause: str) -> Failure:
    good = self._folder.checkpoint(self._folder.checkpoints()[-1])
    return Failure(
      f"Stopped at step {self._step}: {cause}. The last good checkpoint is {good}. "
      "To resume from it, run this again with a lower --learning-rate, or with --precision fp32."
    )
