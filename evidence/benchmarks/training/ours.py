"""Our side of the race: the trainer's step, and the preparation that its cache saves."""

import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ace_tiny.audio.files import AudioWriter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals, memory
from ace_tiny.training.dataset import Clip, Dataset
from ace_tiny.training.lora import Lora
from ace_tiny.training.loss import LossFunction
from ace_tiny.training.objective import Example
from ace_tiny.training.optimizer import AdamW
from ace_tiny.training.preprocessing import PreprocessedClip, Preprocessor
from ace_tiny.training.run import at_16_bits
from ace_tiny.units import CHANNELS, FRAME_RATE, SAMPLE_RATE


class Stepper:
  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice, lora: Lora):
    engine = Engine(checkpoint, at_16_bits(choice))
    self._provenance, self._learner = engine.provenance(), LossFunction(checkpoint, engine.ops, lora)
    adapters = self._learner.adapters
    self._optimizer = AdamW(engine.ops, adapters.tensors, adapters.zeros(), adapters.zeros())

  def step(self, examples: Sequence[Example], rate: float) -> tuple[float, float, float]:
    """Its seconds, its loss and the norm of its gradients."""
    start, loss = time.perf_counter(), self._learner.differentiate([examples])
    norm = self._optimizer.step(self._learner.gradients, rate)
    self._optimizer.squares[-1][-1].numpy()  # On a GPU this waits for the update.
    return time.perf_counter() - start, loss, norm

  def describe(self) -> dict[str, Any]:
    sizes = {"peak_host_bytes": memory.peak_host_bytes(), "device_bytes": memory.resident_bytes()}
    return self._provenance | {"threads": internals.cpu_threads()} | sizes


class Preparer:
  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self._preparation = Preprocessor(Engine(checkpoint, at_16_bits(choice)), lambda stage, done, total: None)

  def seconds(self, frames: int) -> dict[str, float]:
    """For a clip that the cache has never held: its caption, then its audio, then both again. The cache is left as it was."""
    with tempfile.TemporaryDirectory() as folder:
      clip = Clip(Path(folder, "clip.flac"), "clip", {"caption": f"warm synthwave, take {uuid.uuid4().hex[:8]}"})
      with AudioWriter(clip.path) as writer:
        writer.write(np.random.default_rng().normal(0, 0.1, (frames * SAMPLE_RATE // FRAME_RATE, CHANNELS)).astype(np.float32))
      times = [time.perf_counter()]
      self._preparation.condition(clip.prompt({}, None), frames)
      times.append(time.perf_counter())
      for _ in range(2):
        prepared = self._read(clip, frames)
        times.append(time.perf_counter())
    for cached in (prepared.latents, prepared.condition):
      cached.path.unlink()
    return dict(zip(("condition_s", "encode_s", "cached_s"), np.diff(times).tolist(), strict=True))

  def _read(self, clip: Clip, frames: int) -> PreprocessedClip:
    [prepared] = self._preparation.clips(Dataset([clip]), frames, None)
    prepared.latents.read()
    prepared.condition.read()
    return prepared
