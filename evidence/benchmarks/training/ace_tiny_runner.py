"""Runs the training benchmark in ace-tiny: the trainer's step, and the preprocessing that its cache saves."""

import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ace_tiny.audio.files import AudioWriter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals, memory
from ace_tiny.system.machine import peak_host_bytes
from ace_tiny.training.dataset import Clip, Dataset
from ace_tiny.training.lora import Lora
from ace_tiny.training.loss import LossFunction
from ace_tiny.training.objective import Example
from ace_tiny.training.optimizer import AdamW
from ace_tiny.training.preprocessing import PreprocessedClip, Preprocessor
from ace_tiny.training.trainer import with_training_precision
from ace_tiny.units import CHANNELS, FRAME_SAMPLES
from evidence.benchmarks.harness import TimedRun, timed


class StepRunner:
  """Takes training steps with the trainer's loss function and optimizer."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice, lora: Lora):
    engine = Engine(checkpoint, with_training_precision(choice))
    self._provenance = engine.provenance()
    self._loss_function = LossFunction(checkpoint, engine.ops, lora)
    adapters = self._loss_function.adapters
    self._optimizer = AdamW(engine.ops, adapters.tensors, adapters.zeros(), adapters.zeros())

  def step(self, examples: Sequence[Example], rate: float) -> TimedRun:
    """Times the forward pass, the backward pass and the update."""

    def step() -> dict[str, float]:
      loss = self._loss_function.differentiate([examples])
      norm = self._optimizer.step(self._loss_function.gradients, rate)
      self._optimizer.squares[-1][-1].numpy()  # On a GPU this waits for the update.
      return {"loss": loss, "grad_norm": norm}

    return timed(step)

  def describe(self) -> dict[str, Any]:
    return self._provenance | {
      "threads": internals.cpu_threads(),
      "peak_host_bytes": peak_host_bytes(),
      "device_bytes": memory.resident_bytes(),
    }


class PreprocessingRunner:
  """Preprocesses clips of noise that the cache has never held."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self._preprocessor = Preprocessor(Engine(checkpoint, with_training_precision(choice)), lambda stage, done, total: None)

  def run(self, frames: int) -> dict[str, float]:
    """Times a new clip's caption, then its audio, then both from the cache. The cache is left as it was."""
    with tempfile.TemporaryDirectory() as folder:
      clip = Clip(Path(folder, "clip.flac"), "clip", {"caption": f"warm synthwave, take {uuid.uuid4().hex[:8]}"})
      with AudioWriter(clip.path) as writer:
        writer.write(np.random.default_rng().normal(0, 0.1, (frames * FRAME_SAMPLES, CHANNELS)).astype(np.float32))
      runs = {
        "condition_s": timed(lambda: self._preprocessor.condition(clip.prompt({}, None), frames)),
        "encode_s": timed(lambda: self._read(clip, frames)),
        "cached_s": timed(lambda: self._read(clip, frames)),
      }
    preprocessed = runs["cached_s"].output
    preprocessed.latents.path.unlink()
    preprocessed.condition.path.unlink()
    return {name: run.seconds for name, run in runs.items()}

  def _read(self, clip: Clip, frames: int) -> PreprocessedClip:
    [preprocessed] = self._preprocessor.clips(Dataset([clip]), frames, None)
    preprocessed.latents.read()
    preprocessed.condition.read()
    return preprocessed
