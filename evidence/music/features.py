"""What the musical checks need of the sound. Blocks go by once, and an hour of them leaves about 20 MB."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ace_tiny.analysis.onsets import TICK_RATE, onsets
from ace_tiny.analysis.pitches import CHROMA_RATE, chroma
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.listening.measure import HOP_SAMPLES, Doubles, Measure

HOP_RATE = SAMPLE_RATE // HOP_SAMPLES
CHUNK_S, MARGIN_S = 20, 2  # Each chunk is analysed with some of its neighbours, so that its cuts are not heard.
PEAK_BLOCK_SAMPLES, FINGERPRINT_SAMPLES = 2400, 256
SILENCE = 1e-4


@dataclass(frozen=True)
class Features:
  bands: Doubles  # [hops, octaves] of K-weighted power
  onsets: Floats  # [ticks, registers]
  chroma: Floats  # [rows, 12]
  peaks: list[tuple[int, int]]  # The sample of each local peak, and how far back the same waveform last came, or 0.

  @property
  def seconds(self) -> float:
    return len(self.bands) / HOP_RATE


class FeatureExtractor:
  def __init__(self) -> None:
    self._blocks: list[Floats] = [np.zeros((MARGIN_S * SAMPLE_RATE, CHANNELS), np.float32)]
    self._chunks: list[tuple[Doubles, Floats, Floats]] = []
    self._peaks: list[tuple[int, int]] = []
    self._last_seen: dict[bytes, int] = {}
    self._tuning_cents: float | None = None

  def add(self, pcm: Floats) -> None:
    self._blocks.append(np.nan_to_num(pcm, posinf=0, neginf=0))
    while sum(map(len, self._blocks)) >= (wanted := (CHUNK_S + 2 * MARGIN_S) * SAMPLE_RATE):
      held = np.concatenate(self._blocks)
      self._analyse(held[:wanted], CHUNK_S)
      self._blocks = [held[CHUNK_S * SAMPLE_RATE :]]

  def finish(self) -> Features:
    """Of the whole seconds that were added."""
    held = np.concatenate(self._blocks)
    self._analyse(np.pad(held, ((0, MARGIN_S * SAMPLE_RATE), (0, 0))), len(held) // SAMPLE_RATE - MARGIN_S)
    bands, rises, pitches = map(np.concatenate, zip(*self._chunks, strict=True))
    return Features(bands, rises, pitches, self._peaks)

  def _analyse(self, pcm: Floats, seconds: int) -> None:
    def inside(rate: int) -> slice:
      return slice(MARGIN_S * rate, (MARGIN_S + seconds) * rate)

    self._find_peaks(pcm[:, 0], inside(SAMPLE_RATE))
    pitches = chroma(pcm)
    # Music that is tuned between two semitones must be rounded the same way in every chunk.
    self._tuning_cents = pitches.tuning_cents if self._tuning_cents is None else self._tuning_cents
    classes = np.roll(pitches.whole, round((pitches.tuning_cents - self._tuning_cents) / 100), axis=1)
    self._chunks.append((Measure.of(pcm).bands[inside(HOP_RATE)], onsets(pcm)[inside(TICK_RATE)], classes[inside(CHROMA_RATE)]))

  def _find_peaks(self, sound: Floats, inside: slice) -> None:
    """Peaks fall on the same samples of a copy wherever it starts, and the signs of its bends survive any gain."""
    blocks = np.abs(sound[: len(sound) // PEAK_BLOCK_SAMPLES * PEAK_BLOCK_SAMPLES]).reshape(-1, PEAK_BLOCK_SAMPLES)
    heights = blocks.max(axis=1)
    highest = (heights == sliding_window_view(np.pad(heights, 2), 5).max(axis=1)) & (heights > SILENCE)
    for at in (np.flatnonzero(highest) * PEAK_BLOCK_SAMPLES + blocks[highest].argmax(axis=1)).tolist():
      if inside.start <= at < inside.stop:
        sample = len(self._chunks) * CHUNK_S * SAMPLE_RATE + at - inside.start
        fingerprint = np.packbits(np.diff(sound[at : at + FINGERPRINT_SAMPLES], 2) > 0).tobytes()
        self._peaks.append((sample, sample - self._last_seen.get(fingerprint, sample)))
        self._last_seen[fingerprint] = sample
