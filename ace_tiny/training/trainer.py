"""Runs `train`: fits the crop and the batch to the free memory, starts or resumes a run, takes its steps, and saves them."""

import functools
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tinygrad import dtypes

from ace_tiny.audio.files import AudioWriter
from ace_tiny.audio.levels import limited
from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS, LYRIC_TOKENS
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput, Failure
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.devices import open_device
from ace_tiny.kernels.gradients.backward import backward_of
from ace_tiny.kernels.plain import Kernels
from ace_tiny.progress import Cancelled, Progress
from ace_tiny.prompt import Prompt
from ace_tiny.system.machine import peak_host_bytes
from ace_tiny.training.dataset import Dataset
from ace_tiny.training.lora import Lora, factor_shapes
from ace_tiny.training.loss import LossFunction
from ace_tiny.training.objective import SHORT_SHARE, ExampleSampler
from ace_tiny.training.optimizer import AdamW, learning_rate
from ace_tiny.training.preprocessing import CachedTensor, PreprocessedClip, Preprocessor, digest
from ace_tiny.training.run_folder import (
  RESUME_ADVICE,
  CheckpointEntry,
  Hyperparameters,
  Paused,
  RunFolder,
  RunRecord,
  StepEntry,
  TrainingOptions,
  TrainingState,
)
from ace_tiny.units import frames_in

CROPS_S = (40.0, 30.0, 20.0, 10.0)  # The first is the window in which `play` composes.
STEP_EXAMPLES = 4  # as in the official trainer
# The most there can be, since sizes are chosen before anything is preprocessed.
CONDITION_ROWS = LYRIC_TOKENS + 1 + CAPTION_TOKENS
USABLE_SHARE = 0.9
ASSUMED_FREE_BYTES = 8 * 10**9  # where the driver does not say

MAX_SKIPS = 20  # in a row
FIXED_EXAMPLES = 4
LOG_EVERY_S = 30

log = logging.getLogger(__name__)


def frames_of_crop(checkpoint: Checkpoint, crop_s: float) -> int:
  return min(frames_in(crop_s), len(checkpoint.silence))


def needed_bytes(checkpoint: Checkpoint, ops: Kernels, rank: int, crop_s: float, batch: int, mlp: bool = False) -> int:
  """An upper estimate. The weights' share has room for the decoder, and for the scratch memory of a preview."""
  config, shapes = checkpoint.dit.config, checkpoint.dit.shapes
  width, heads = config.hidden_size, config.num_attention_heads
  tokens = math.ceil(frames_in(crop_s) / config.patch_size)
  factors = sum(map(math.prod, factor_shapes(shapes, rank, mlp).values()))
  layer = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("decoder.layers.0."))

  projected = (heads + 2 * config.num_key_value_heads) * config.head_dim
  inner = (7 if mlp else 5) * config.intermediate_size  # An adapter's sum is a second copy of the gates and the values.
  scratch = 4 * (tokens * (10 * width + 4 * projected + inner) + CONDITION_ROWS * 2 * projected)
  scratch += backward_of(ops).attention_bytes(heads, tokens, max(tokens, CONDITION_ROWS), config.head_dim)
  graphs = 2 * (1 + SHORT_SHARE)  # sliding and full attention, each for long and for short clips
  activations = 4 * width * ((config.num_hidden_layers + 1) * tokens + CONDITION_ROWS)

  # Each factor has a gradient and two moments, and a checkpoint copies three of the four.
  fixed = resident_bytes(checkpoint, ops) + 7 * 4 * factors + (4 if ops.precision == "fp32" else 2) * layer
  return int(fixed + graphs * scratch + batch * activations)


def choose_settings(
  checkpoint: Checkpoint, ops: Kernels, options: TrainingOptions, free_bytes: int, examples: int = STEP_EXAMPLES
) -> Hyperparameters:
  """Fills in what the options leave open: the longest crop, then the largest batch. A step has `examples`, if they allow."""
  rank, alpha = options.rank, options.alpha or 2 * options.rank
  if options.batch:
    batches = [(options.batch, options.accumulation or math.ceil(examples / options.batch))]
  else:
    largest = math.ceil(examples / (options.accumulation or 1))
    batches = [(size, options.accumulation or examples // size) for size in range(largest, 0, -1) if largest % size == 0]

  for crop, (size, accumulation) in itertools.product([options.crop_s] if options.crop_s else CROPS_S, batches):
    needed = needed_bytes(checkpoint, ops, rank, crop, size, options.mlp)
    if needed <= USABLE_SHARE * free_bytes:
      return Hyperparameters(
        rank, alpha, options.steps, options.learning_rate, options.seed, crop, size, accumulation, options.mlp
      )
  raise Failure(
    f"Training with a crop of {crop:g} s and a batch of {size} needs {needed / USABLE_SHARE / 1e9:.1f} GB, and {ops.device} has "
    f"{free_bytes / 1e9:.1f} GB free. Close other programs, or lower --crop, --batch or --rank."
  )


class Trainer:
  """Trains from a given state, and logs and saves into the run's folder."""

  def __init__(
    self,
    checkpoint: Checkpoint,
    ops: Kernels,
    folder: RunFolder,
    settings: Hyperparameters,
    examples: ExampleSampler,
    state: TrainingState,
  ):
    self._folder = folder
    self._settings = settings
    self._examples = examples
    self._step = state.step
    self._loss_function = LossFunction(checkpoint, ops, state.lora, examples.shapes())
    adapters = self._loss_function.adapters
    self._optimizer = AdamW(
      ops, adapters.tensors, adapters.to_device(state.means), adapters.to_device(state.squares), state.updates
    )

    self._skips = len(list(takewhile(lambda entry: entry.skipped, reversed(folder.steps())))) % MAX_SKIPS
    self._logged_s = -math.inf

  def run(self, checkpoint_every: int, write_preview: Callable[[Denoiser, Path], None] | None, progress: Progress) -> None:
    """Trains up to the last step, after which the folder holds the result."""
    steps = self._settings.steps
    while True:
      if self._step % checkpoint_every == 0 or self._step == steps:
        self._save()
      if self._step == steps and self._is_saved():  # before its preview, which may be stopped
        self._loss_function.adapters.lora().write(self._folder.path)
      preview = self._folder.preview(self._step)
      if write_preview and self._is_saved() and not (preview.exists() or self._folder.is_temporary(self._step)):
        write_preview(self._loss_function.denoiser, preview)
      if self._step == steps:
        break
      self._take_step(functools.partial(progress, "training", self._step, steps))
      if self._skips == MAX_SKIPS:
        self._save()
        raise self._stopped(f"{MAX_SKIPS} steps in a row had gradients that were not finite")
    if not self._is_saved():
      raise self._stopped("the loss is no longer finite")

  def _take_step(self, report: Callable[[], None]) -> None:
    settings = self._settings
    started = time.monotonic()
    examples = [self._examples.draw(self._step * settings.examples + i) for i in range(settings.examples)]
    batches = [examples[i : i + settings.batch] for i in range(0, len(examples), settings.batch)]
    try:
      report()
      loss = self._loss_function.differentiate(batches, report)
    except Cancelled as cause:
      self._save(temporary=isinstance(cause, Paused))
      raise
    except KeyboardInterrupt:  # Nothing has changed since the last step, so that can still be saved.
      log.info("Saving step %d, from which the same command resumes. Interrupt again to lose it.", self._step)
      self._save()
      raise
    rate = learning_rate(self._step + 1, settings.steps, settings.learning_rate)
    norm = self._optimizer.step(self._loss_function.gradients, rate)
    self._step += 1

    now = time.monotonic()
    names = [example.name for example in examples]
    skipped = not math.isfinite(norm)
    self._skips = self._skips + 1 if skipped else 0
    self._folder.append(StepEntry(self._step, loss, norm, rate, skipped, round(now - started, 3), names))
    if skipped:
      log.warning("Skipping step %d, whose gradients are not finite. Its clips: %s.", self._step, ", ".join(names))
    elif now - self._logged_s > LOG_EVERY_S:
      log.info("Step %d of %d: loss %.4f, gradient norm %.3g, %.1f s.", self._step, settings.steps, loss, norm, now - started)
      self._logged_s = now

  def _is_saved(self) -> bool:
    return self._folder.checkpoint(self._step).exists()

  def _save(self, temporary: bool = False) -> None:
    """Writes a checkpoint, unless the loss is not finite: each one is good. That of step 0 changes nothing in the model."""
    if self._is_saved():
      return
    loss = self._loss_function.loss(self._examples.fixed(FIXED_EXAMPLES))
    if math.isfinite(loss) or self._step == 0:
      adapters = self._loss_function.adapters
      self._folder.append(CheckpointEntry(self._step, loss))
      means, squares = map(adapters.to_host, (self._optimizer.means, self._optimizer.squares))
      self._folder.save(TrainingState(self._step, self._optimizer.updates, adapters.lora(), means, squares), temporary)
      log.info("Saved step %d. The loss on the fixed batch is %.4f.", self._step, loss)

  def _stopped(self, cause: str) -> Failure:
    good = self._folder.checkpoint(self._folder.checkpoints()[-1])
    return Failure(
      f"Stopped at step {self._step}: {cause}. The last good checkpoint is {good}. "
      "To resume from it, run this again with a lower --learning-rate, or with --precision fp32."
    )


def with_training_precision(choice: ModelChoice) -> ModelChoice:
  """Resolves `auto` to BF16, which any device can store and widen, unless the device has tensor cores for FP16 alone."""
  if choice.precision != "auto":
    return choice
  open_device()
  only_fp16 = internals.has_tensor_cores(dtypes.half) and not internals.has_tensor_cores(dtypes.bfloat16)
  return msgspec.structs.replace(choice, precision="fp16" if only_fp16 else "bf16")


@dataclass
class TrainingRun:
  """A new or resumed run in a folder that the caller has claimed. Building it refuses what cannot continue the folder's run."""

  checkpoint: Checkpoint
  choice: ModelChoice
  folder: RunFolder
  options: TrainingOptions
  progress: Progress

  def __post_init__(self) -> None:
    self.choice = with_training_precision(self.choice)
    self._earlier = self.folder.record() if self.folder.is_run() else None
    self._resumed_step = max(self.folder.checkpoints(), default=None)
    if self._earlier and self._earlier.weights != self.checkpoint.fingerprint:
      raise self._cannot_resume("began on another model")
    if (self._resumed_step or 0) > self.options.steps:
      raise self._cannot_resume(f"is at step {self._resumed_step} already", "Ask for more --steps, or give --out another folder.")

    engine = Engine(self.checkpoint, self.choice)
    self._ops = engine.ops
    self._provenance = engine.provenance()
    self._settings = self._choose_settings()

  def _cannot_resume(self, reason: str, advice: str = RESUME_ADVICE) -> BadInput:
    return BadInput(f"The run in {self.folder.path} {reason}. {advice}")

  def _choose_settings(self) -> Hyperparameters:
    free = memory.free_bytes() or ASSUMED_FREE_BYTES
    examples = self._earlier.settings.examples if self._earlier else STEP_EXAMPLES
    settings = choose_settings(self.checkpoint, self._ops, self.options, free, examples)
    if self._earlier and settings.examples != examples:
      raise self._cannot_resume(f"has --batch times --accumulation at {examples}")
    needed = needed_bytes(self.checkpoint, self._ops, settings.rank, settings.crop_s, settings.batch, settings.mlp)
    log.info(
      f"Batch {settings.batch}, accumulation {settings.accumulation}, crop {settings.crop_s:g} s, in {self._ops.precision}: "
      f"at most {math.ceil(needed / 1e8) / 10} GB of the {free / 1e9:.1f} GB free on {self._ops.device}."
    )
    return settings

  def train(self, dataset: Dataset) -> dict[str, Any]:
    """Trains to the last step, and returns the report."""
    crop_frames = frames_of_crop(self.checkpoint, self._settings.crop_s)
    clips, prompt, condition, computed = self._preprocess(dataset, crop_frames)
    memory.collect_garbage()  # The encoders go now, before the DiT is loaded.
    log.info("Clips ready: %d. Results that the cache lacked: %d.", len(clips), computed)

    record = RunRecord(
      settings=self._settings,
      weights=self.checkpoint.fingerprint,
      dataset=digest(*((clip.audio, clip.prompt) for clip in clips)),
      clips=[clip.name for clip in clips],
      preview_caption=prompt.caption,
      provenance=self._provenance,
    )
    if self._earlier and self._resumed_step is not None and self._earlier.dataset != record.dataset:
      raise self._cannot_resume("began on other clips or captions")

    self.progress("loading", 0, 0)
    null_condition = self.checkpoint.dit.read("null_condition_emb")[0].astype(np.float32)
    examples = ExampleSampler(clips, crop_frames, null_condition, self._settings.seed)
    trainer = Trainer(self.checkpoint, self._ops, self.folder, self._settings, examples, self._begin(record))
    write_preview = functools.partial(self._write_preview, condition) if condition else None
    trainer.run(self.options.checkpoint_every, write_preview, self.progress)
    return self._summary() | {"clips": len(clips), "skipped_clips": dataset.skipped, "prepared": computed}

  def _preprocess(self, dataset: Dataset, crop_frames: int) -> tuple[list[PreprocessedClip], Prompt, CachedTensor | None, int]:
    """Returns the clips, the previews' prompt and condition, and how many results were not in the cache."""
    options = self.options
    preprocessor = Preprocessor(Engine(self.checkpoint, self.choice), self.progress, options.planner)
    clips = preprocessor.clips(dataset, crop_frames, options.caption, options.auto_tag)

    prompt = clips[0].prompt
    if options.preview_caption is not None and options.preview_caption != prompt.caption:
      prompt = Prompt(options.preview_caption)
    condition = preprocessor.condition(prompt, frames_in(options.preview_s)) if frames_in(options.preview_s) else None
    return clips, prompt, condition, preprocessor.computed

  def _write_preview(self, condition: CachedTensor, denoiser: Denoiser, path: Path) -> None:
    """Generates music with the DiT that is in training, and its current adapters. The decoder is loaded for this call alone."""
    engine = Engine(self.checkpoint, self.choice)
    engine.denoiser = denoiser

    def report(*_: object) -> None:
      self.progress("previewing", 0, 0)

    report()
    latents = engine.compose(condition.read(), frames_in(self.options.preview_s), self.options.seed, on_step=report)
    blocks = list(engine.decode(latents))
    del engine
    memory.collect_garbage()

    if not all(np.isfinite(block).all() for block in blocks):
      log.warning("There is no preview %s, because its audio is not finite.", path)
      return
    with AudioWriter(path) as writer:
      for block in limited(blocks):
        writer.write(block)

  def _begin(self, record: RunRecord) -> TrainingState:
    """Writes the record, and returns a fresh state or that of the last checkpoint."""
    settings, shapes = record.settings, self.checkpoint.dit.shapes
    if self._resumed_step is None:
      lora = Lora.fresh(shapes, settings.rank, settings.alpha, settings.seed, settings.mlp)
      zeros = {key: np.zeros_like(factor) for key, factor in lora.factors.items()}
      self.folder.begin(record, [])
      return TrainingState(0, 0, lora, zeros, zeros)
    log.info("Resuming from step %d.", self._resumed_step)
    state = self.folder.load(self._resumed_step, settings, factor_shapes(shapes, settings.rank, settings.mlp))
    self.folder.begin(record, [entry for entry in self.folder.entries() if entry.step <= self._resumed_step])
    return state

  def _summary(self) -> dict[str, Any]:
    steps, losses = self.folder.steps(), self.folder.fixed_losses()
    return {
      "passed": True,
      "out": str(self.folder.path),
      "loss_before": losses.get(0),
      "loss_after": losses.get(self._settings.steps),
      **msgspec.structs.asdict(self._settings),
      "resumed_from": self._resumed_step,
      "skipped_steps": sum(entry.skipped for entry in steps),
      "step_s": statistics.median(entry.seconds for entry in steps) if steps else None,
      "peak_host_bytes": peak_host_bytes(),
      **self._provenance,
    }
