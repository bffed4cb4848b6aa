"""A run from start to end: sizes, preparation, the place to resume from, training, and its summary."""

import functools
import gc
import logging
import math
import statistics
from typing import Any

import msgspec
import numpy as np
from tinygrad import dtypes

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.devices import open_device
from ace_tiny.progress import Progress
from ace_tiny.prompt import Prompt
from ace_tiny.training import batch_sizing
from ace_tiny.training import trainer as previews
from ace_tiny.training.dataset import Dataset
from ace_tiny.training.lora import Lora, factor_shapes
from ace_tiny.training.objective import Examples
from ace_tiny.training.options import CURE, TrainingOptions
from ace_tiny.training.preprocessing import CachedTensor, PreprocessedClip, Preprocessor, digest
from ace_tiny.training.run_folder import CheckpointEntry, Hyperparameters, RunFolder, RunRecord, StepEntry, TrainingState
from ace_tiny.training.tagging import Tagger
from ace_tiny.training.trainer import Trainer
from ace_tiny.units import frames_in

log = logging.getLogger(__name__)


def at_16_bits(choice: ModelChoice) -> ModelChoice:
  """`auto` is BF16, which any device can store and widen, unless the device has tensor cores for FP16 alone."""
  if choice.precision != "auto":
    return choice
  open_device()
  only_fp16 = internals.has_tensor_cores(dtypes.half) and not internals.has_tensor_cores(dtypes.bfloat16)
  return msgspec.structs.replace(choice, precision="fp16" if only_fp16 else "bf16")


class TrainingRun:
  """The folder must be claimed."""

  def __init__(
    self, checkpoint: Checkpoint, choice: ModelChoice, folder: RunFolder, options: TrainingOptions, progress: Progress
  ):
    self._checkpoint, self._choice, self._folder = checkpoint, at_16_bits(choice), folder
    self._options, self._progress = options, progress
    self._earlier, self._step = folder.record() if folder.is_run() else None, max(folder.checkpoints(), default=None)
    if self._earlier and self._earlier.weights != checkpoint.fingerprint:
      raise BadInput(f"The run in {folder.path} began on another model. {CURE}")
    if (self._step or 0) > options.steps:
      raise BadInput(
        f"The run in {folder.path} is at step {self._step} already. Ask for more --steps, or give --out another folder."
      )
    engine = Engine(checkpoint, self._choice)
    self._ops, self._provenance = engine.ops, engine.provenance()
    self._settings = self._sized()

  def _sized(self) -> Hyperparameters:
    options, free = self._options, memory.free_bytes() or batch_sizing.ASSUMED_FREE_BYTES
    examples = self._earlier.settings.examples if self._earlier else batch_sizing.STEP_EXAMPLES
    sizes = batch_sizing.choose(
      self._checkpoint, self._ops, options.rank, free, options.crop_s, options.batch, options.accumulation, examples
    )
    if self._earlier and sizes.batch * sizes.accumulation != examples:
      raise BadInput(f"The run in {self._folder.path} has --batch times --accumulation at {examples}. {CURE}")
    log.info(
      f"Batch {sizes.batch}, accumulation {sizes.accumulation}, crop {sizes.crop_s:g} s, in {self._ops.precision}: "
      f"at most {math.ceil(sizes.needed_bytes / 1e8) / 10} GB of the {free / 1e9:.1f} GB free on {self._ops.device}."
    )
    alpha = options.alpha or 2 * options.rank
    return Hyperparameters(
      options.rank, alpha, options.steps, options.learning_rate, options.seed, sizes.crop_s, sizes.batch, sizes.accumulation
    )

  def train(self, dataset: Dataset) -> dict[str, Any]:
    settings, options = self._settings, self._options
    crop_frames = min(frames_in(settings.crop_s), len(self._checkpoint.silence))
    clips, prompt, condition, computed = self._prepare(dataset, crop_frames)
    gc.collect()  # The encoders go now, before the DiT is loaded.
    memory.release_spare()
    log.info("Clips ready: %d. Results that the cache lacked: %d.", len(clips), computed)

    record = RunRecord(
      settings=settings,
      weights=self._checkpoint.fingerprint,
      dataset=digest(*((clip.audio, clip.prompt) for clip in clips)),
      clips=[clip.name for clip in clips],
      preview_caption=prompt.caption,
      provenance=self._provenance,
    )
    if self._earlier and self._step is not None and self._earlier.dataset != record.dataset:
      raise BadInput(f"The run in {self._folder.path} began on other clips or captions. {CURE}")
    null_condition = self._checkpoint.dit.read("null_condition_emb")[0].astype(np.float32)
    examples = Examples(clips, crop_frames, null_condition, settings.seed)
    trainer = Trainer(self._checkpoint, self._ops, self._folder, settings, examples, self._begin(record))
    frames, render = frames_in(options.preview_s), None
    if condition:
      render = functools.partial(previews.render, self._checkpoint, self._choice, condition, frames, settings.seed)
    trainer.run(options.checkpoint_every, render, self._progress)
    return self._summary() | {"clips": len(clips), "skipped_clips": dataset.skipped, "prepared": computed}

  def _prepare(self, dataset: Dataset, crop_frames: int) -> tuple[list[PreprocessedClip], Prompt, CachedTensor | None, int]:
    """The clips, the previews' prompt and condition, and how many results were not in the cache."""
    options, engine = self._options, Engine(self._checkpoint, self._choice)
    tagger = Tagger(engine, options.planner) if options.auto_tag else None
    preparation = Preprocessor(engine, self._progress, tagger)
    clips = preparation.clips(dataset, crop_frames, options.caption)
    prompt = (
      clips[0].prompt if options.preview_caption in (None, clips[0].prompt.caption) else Prompt(options.preview_caption or "")
    )
    condition = preparation.condition(prompt, frames) if (frames := frames_in(options.preview_s)) else None
    return clips, prompt, condition, preparation.computed + (tagger.computed if tagger else 0)

  def _begin(self, record: RunRecord) -> TrainingState:
    settings, shapes = record.settings, self._checkpoint.dit.shapes
    if self._step is None:
      lora = Lora.fresh(shapes, settings.rank, settings.alpha, settings.seed)
      zeros = {key: np.zeros_like(factor) for key, factor in lora.factors.items()}
      self._folder.begin(record, [])
      return TrainingState(0, 0, lora, zeros, zeros)
    log.info("Resuming from step %d.", self._step)
    state = self._folder.load(self._step, settings, factor_shapes(shapes, settings.rank))
    self._folder.begin(record, [entry for entry in self._folder.entries() if entry.step <= self._step])
    return state

  def _summary(self) -> dict[str, Any]:
    entries = self._folder.entries()
    losses = {entry.step: entry.fixed_loss for entry in entries if isinstance(entry, CheckpointEntry)}
    steps = [entry for entry in entries if isinstance(entry, StepEntry)]
    return {
      "passed": True,
      "out": str(self._folder.path),
      "loss_before": losses.get(0),
      "loss_after": losses.get(self._settings.steps),
      **msgspec.structs.asdict(self._settings),
      "resumed_from": self._step,
      "skipped_steps": sum(entry.skipped for entry in steps),
      "step_s": statistics.median(entry.seconds for entry in steps) if steps else None,
      "peak_host_bytes": memory.peak_host_bytes(),
      **self._provenance,
    }
