"""Runs the VAE on any length, in windows of a fixed size: memory is flat, and nothing is compiled after the first window."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
from tinygrad import Tensor, UOp, Variable

from ace_tiny.checkpoint.config import VaeConfig
from ace_tiny.kernels import memory
from ace_tiny.models.ace.vae import VaeDecoder, VaeEncoder
from ace_tiny.models.weights import Weights
from ace_tiny.progress import Progress, no_progress
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, LATENT_CHANNELS, Floats

DECODE_FRAMES = 194  # Less 9 of context a side, four of these cover a continuation's 700 frames.
FINE_FRAMES = 46  # Less 1 a side, four of these cover what one of those keeps.
ENCODE_FRAMES = 128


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
