"""Converts between 44.1 kHz PCM and Stable Audio 3's latents, in windows of a fixed size that each begin on a pair of frames."""

import functools
from collections.abc import Iterator

import numpy as np

from ace_tiny.checkpoint.sa3.config import AutoencoderConfig, ResamplerConfig
from ace_tiny.engine.codec import windows
from ace_tiny.kernels import memory
from ace_tiny.models.sa3.autoencoder import SameDecoder, SameEncoder
from ace_tiny.models.weights import Weights
from ace_tiny.progress import Progress, no_progress
from ace_tiny.units import CHANNELS, Floats

KEPT_PAIRS = 27  # of each window. Six of these cover a continuation.


def window_frames(config: ResamplerConfig) -> int:
  return 2 * (KEPT_PAIRS + 2 * config.reach_pairs)


def _windows(config: ResamplerConfig, frames: int, start: int, stop: int) -> Iterator[tuple[slice, slice]]:
  """Each window's frames, and which of its own it keeps, to cover [start, stop) of an even number of frames."""
  size = min(window_frames(config), frames)
  for begin, first, end in windows(frames // 2, start // 2, -(-stop // 2), size // 2, config.reach_pairs):
    yield slice(2 * begin, 2 * begin + size), slice(max(start, 2 * first) - 2 * begin, min(stop, 2 * end) - 2 * begin)


class StableAudioCodec:
  """Decodes latents to PCM and encodes PCM to latents. The decoder stays loaded; the encoder is loaded for each call."""

  def __init__(self, w: Weights, config: AutoencoderConfig):
    self._w = w
    self._config = config
    self._decode = w.ops.capture(lambda latents, positions: self.decoder(latents, positions))
    self._positions = functools.lru_cache(2)(lambda frames: self.decoder.resampler.positions(frames))

  @functools.cached_property
  def decoder(self) -> SameDecoder:
    return SameDecoder(self._w, self._config.decoder.config)

  def decode(self, latents: Floats, start: int = 0, stop: int | None = None) -> Iterator[Floats]:
    """PCM for frames [start, stop) of an even number, block by block. It equals the same part of one decode of all `latents`."""
    config = self._config
    for window, kept in _windows(config.decoder.config, len(latents), start, len(latents) if stop is None else stop):
      patches = self._decode(self._w.ops.floats(latents[window]), self._positions(window.stop - window.start)).numpy()
      pcm = patches.reshape(-1, CHANNELS, config.patch_samples).transpose(0, 2, 1).reshape(-1, CHANNELS)
      yield pcm[kept.start * config.frame_samples : kept.stop * config.frame_samples]

  def encode(self, pcm: Floats, progress: Progress = no_progress) -> Floats:
    """The latents of `pcm`, which silence fills up to a whole pair of frames."""
    config = self._config
    progress("encoding", 0, 0)
    pcm = np.pad(pcm, ((0, -len(pcm) % (2 * config.frame_samples)), (0, 0)))
    frames = pcm.reshape(-1, config.encoder.config.stride, config.patch_samples, CHANNELS).transpose(0, 1, 3, 2)
    encoder = SameEncoder(self._w, config.encoder.config)
    encode = self._w.ops.capture(encoder)
    positions = encoder.resampler.positions(min(window_frames(config.encoder.config), len(frames)))

    parts = list(_windows(config.encoder.config, len(frames), 0, len(frames)))
    latents = []
    for window, kept in parts:
      latents.append(encode(self._w.ops.floats(frames[window].reshape(-1, config.patch_width)), positions).numpy()[kept])
      progress("encoding", len(latents), len(parts))
    del encode, encoder
    memory.collect_garbage()
    return np.concatenate(latents)
