"""Latents to audio codes and back, on any length, in chunks of one shape.

Each network is loaded for the call alone. It runs in FP32, because rounding would change codes.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.engine.padding import padded
from ace_tiny.errors import Failure
from ace_tiny.kernels import memory
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.ace.audio_tokenizer import AudioDetokenizer, AudioTokenizer, dequantized, quantized
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

CHUNK_CODES = 64

OnChunk = Callable[[int, int], None]  # the chunks that are done, and how many there are


def projected(checkpoint: Checkpoint, ops: Kernels, latents: Floats, on_chunk: OnChunk | None = None) -> Floats:
  ops, config = ops.at("fp32"), checkpoint.dit.config
  whole = np.concatenate([latents, checkpoint.silence[: -len(latents) % config.pool_window_size]])
  tokenizer = AudioTokenizer(Weights(checkpoint.dit, ops) / "tokenizer", config, CHUNK_CODES)
  return _in_chunks(ops, tokenizer, whole, config.pool_window_size, on_chunk)[: len(whole) // config.pool_window_size]


def codes(checkpoint: Checkpoint, ops: Kernels, latents: Floats, on_chunk: OnChunk | None = None) -> list[int]:
  z = projected(checkpoint, ops, latents, on_chunk)
  memory.release_spare()
  if not np.isfinite(z).all():
    raise Failure("The audio tokenizer gave values that are not finite. Check the source, and the model with `ace-tiny gate`.")
  return [int(code) for code in quantized(z, checkpoint.dit.config.fsq_input_levels)]


def hints(checkpoint: Checkpoint, ops: Kernels, codes: Sequence[int], on_chunk: OnChunk | None = None) -> Floats:
  ops, config = ops.at("fp32"), checkpoint.dit.config
  values = dequantized(codes, config.fsq_input_levels)
  latents = _in_chunks(ops, AudioDetokenizer(Weights(checkpoint.dit, ops), config, CHUNK_CODES), values, 1, on_chunk)
  memory.release_spare()
  return latents[: len(codes) * config.pool_window_size]


def _in_chunks(ops: Kernels, network: Callable[[Tensor], Tensor], x: Floats, code_rows: int, on_chunk: OnChunk | None) -> Floats:
  run, rows, results = ops.capture(network), CHUNK_CODES * code_rows, []
  for start in (starts := range(0, len(x), rows)):
    results.append(run(padded(ops, x[start : start + rows], rows)).numpy())
    if on_chunk:
      on_chunk(len(results), len(starts))
  return np.concatenate(results)
