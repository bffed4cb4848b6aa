"""Turns latents into audio codes and back, on any length, in chunks of one shape.

Each network is loaded for the call alone. It runs in FP32, because rounding would change codes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.errors import Failure
from ace_tiny.kernels import memory
from ace_tiny.models.ace.audio_tokenizer import AudioDetokenizer, AudioTokenizer, dequantized, quantized
from ace_tiny.models.layers import padded
from ace_tiny.models.weights import Weights
from ace_tiny.progress import Progress, no_progress
from ace_tiny.units import Floats

CHUNK_CODES = 64


@dataclass(frozen=True)
class AudioCodes:
  """The audio tokenizer and detokenizer of a checkpoint. A code stands for five frames."""

  checkpoint: Checkpoint
  w: Weights  # of the DiT's file, in FP32

  def tokenize(self, latents: Floats, progress: Progress = no_progress) -> list[int]:
    """The codes of these latents, the last filled up with silence."""
    projected = self.project(latents, progress)
    memory.release_spare()
    if not np.isfinite(projected).all():
      raise Failure("The audio tokenizer gave values that are not finite. Check the source, and the model with `ace-tiny gate`.")
    return [int(code) for code in quantized(projected, self.checkpoint.dit.config.fsq_input_levels)]

  def project(self, latents: Floats, progress: Progress = no_progress) -> Floats:
    """A row for each code, before it is quantised."""
    config = self.checkpoint.dit.config
    whole = np.concatenate([latents, self.checkpoint.silence[: -len(latents) % config.pool_window_size]])
    progress("tokenizing", 0, 0)
    tokenizer = AudioTokenizer(self.w / "tokenizer", config, CHUNK_CODES)
    projected = self._in_chunks(tokenizer, whole, CHUNK_CODES * config.pool_window_size, "tokenizing", progress)
    return projected[: len(whole) // config.pool_window_size]

  def detokenize(self, codes: Sequence[int], progress: Progress = no_progress) -> Floats:
    """What is left of the latents in their codes. The official model calls these the LM hints."""
    config = self.checkpoint.dit.config
    values = dequantized(codes, config.fsq_input_levels)
    progress("detokenizing", 0, 0)
    latents = self._in_chunks(AudioDetokenizer(self.w, config, CHUNK_CODES), values, CHUNK_CODES, "detokenizing", progress)
    memory.release_spare()
    return latents[: len(codes) * config.pool_window_size]

  def _in_chunks(self, network: Callable[[Tensor], Tensor], x: Floats, rows: int, stage: str, progress: Progress) -> Floats:
    run = self.w.ops.capture(network)
    results = []
    for start in range(0, len(x), rows):
      results.append(run(padded(self.w.ops, x[start : start + rows], rows)).numpy())
      progress(stage, len(results), -(-len(x) // rows))
    return np.concatenate(results)
