"""Converts between PCM and latents with the VAE, and between latents and audio codes with the audio tokenizer.

Both run on any length in windows of a fixed size: memory is flat, and nothing is compiled after the first window.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor, UOp, Variable

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import VaeConfig
from ace_tiny.errors import Failure
from ace_tiny.kernels import memory
from ace_tiny.kernels.plain import Kernels
from ace_tiny.kernels.precision import INT8_PRECISIONS
from ace_tiny.models.ace.audio_tokenizer import AudioDetokenizer, AudioTokenizer, dequantized, quantized
from ace_tiny.models.ace.vae import VaeDecoder, VaeEncoder
from ace_tiny.models.layers import padded
from ace_tiny.models.weights import Weights
from ace_tiny.progress import Progress, no_progress
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, LATENT_CHANNELS, Floats

DECODE_FRAMES = 194  # Less 9 of context a side, four of these cover a continuation's 700 frames.
FINE_FRAMES = 46  # Less 1 a side, four of these cover what one of those keeps.
ENCODE_FRAMES = 128

CHUNK_CODES = 64


def windows(length: int, start: int, stop: int, size: int, context: int) -> Iterator[tuple[int, int, int]]:
  """Cover [start, stop) of [0, length) with windows of `size`, as (where the window begins, first kept, end of kept).

  Kept frames have `context` frames on each side, or a true end. At an end the window slides inward rather than being padded,
  because zero latents are not the convolutions' own zeros.
  """
  if size < length and size <= 2 * context:
    raise ValueError(f"A window of {size} frames leaves nothing between {context} frames of context on each side.")
  while start < stop:
    begin = max(0, min(start - context, length - size))
    end = min(stop, length if begin + size >= length else begin + size - context)
    yield begin, start, end
    start = end


def vae_kernels(ops: Kernels) -> Kernels:
  """The VAE is a twentieth of the weights and the part most hurt by rounding, so INT8 leaves it at 16 bits."""
  return ops.at_16_bits() if ops.precision in INT8_PRECISIONS else ops


class Codec:
  """Decodes latents to PCM and encodes PCM to latents. The decoder stays loaded; the encoder is loaded for each call."""

  def __init__(self, w: Weights, config: VaeConfig):
    self._w = w
    self._config = config
    self._coarse = w.ops.capture(lambda latents: self.decoder.coarse(latents))
    self._fine = w.ops.capture(self._fine_window)

  @functools.cached_property
  def decoder(self) -> VaeDecoder:
    return VaeDecoder(self._w / "decoder", self._config)

  def decode(self, latents: Floats, start: int = 0, stop: int | None = None, window: int = DECODE_FRAMES) -> Iterator[Floats]:
    """PCM for frames [start, stop), block by block. It equals the same part of one decode of all `latents`."""
    stop = len(latents) if stop is None else stop
    window = min(window, len(latents))
    fine_window = min(FINE_FRAMES, window)
    rate, fine_reach = self.decoder.coarse_rate, self.decoder.fine_reach_frames
    first_row = Variable("first_row", 0, window * rate)

    for begin, first, end in windows(len(latents), start, stop, window, self.decoder.coarse_reach_frames + fine_reach):
      coarse = self._coarse(self._w.ops.floats(latents[begin : begin + window]))
      for fine_begin, fine_first, fine_end in windows(window, first - begin, end - begin, fine_window, fine_reach):
        pcm = self._fine(coarse, first_row.bind(fine_begin * rate), fine_window * rate).numpy()
        yield pcm[(fine_first - fine_begin) * FRAME_SAMPLES : (fine_end - fine_begin) * FRAME_SAMPLES]

  def encode(self, pcm: Floats, progress: Progress = no_progress) -> Floats:
    """The latents of the whole frames in `pcm`: the posterior's mean, where the official model draws an unseeded sample."""
    means = [np.empty((0, LATENT_CHANNELS), np.float32)]
    progress("encoding", 0, 0)
    for done, moments in enumerate(self.stream_moments([pcm], len(pcm) // FRAME_SAMPLES), 1):
      means.append(moments[:, :LATENT_CHANNELS])
      progress("encoding", done, 0)
    memory.release_spare()
    return np.concatenate(means)

  def stream_moments(self, blocks: Iterable[Floats], frames: int) -> Iterator[Floats]:
    """Means and scales of the first `frames` of a stream of PCM, of which only a window is held."""
    encoder = VaeEncoder(self._w / "encoder", self._config)
    encode = self._w.ops.capture(encoder)
    size = min(ENCODE_FRAMES, frames) * FRAME_SAMPLES
    blocks = iter(blocks)

    held, held_from = np.empty((0, CHANNELS), np.float32), 0
    for begin, first, end in windows(frames, 0, frames, ENCODE_FRAMES, encoder.reach_frames):
      held, held_from = held[(begin - held_from) * FRAME_SAMPLES :], begin
      while len(held) < size:
        held = np.concatenate([held, next(blocks)]) if len(held) else next(blocks)
      yield encode(self._w.ops.floats(held[:size])).numpy()[first - begin : end - begin]

  def _fine_window(self, coarse: Tensor, first_row: UOp, rows: int) -> Tensor:
    return self.decoder.fine(coarse[first_row : first_row + rows].contiguous())


@dataclass(frozen=True)
class AudioCodes:
  """The audio tokenizer and detokenizer of a checkpoint. A code stands for five frames.

  Each network is loaded for the call alone. It runs in FP32, because rounding would change codes.
  """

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
