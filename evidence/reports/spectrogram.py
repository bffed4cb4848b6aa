"""Makes a report's spectrogram and MP3 excerpts. Blocks of audio go by once, so hours of it need little memory."""

import io
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from ace_tiny.analysis.spectra import magnitudes, mono
from ace_tiny.audio.files import audio_bytes
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.units import SAMPLE_RATE, Floats
from evidence.reports.page import Lane, data_url

MAX_EXCERPTS = 150  # of one run, or about 15 MB of joins
EXCERPT_KBPS = 96
FFT_SIZE, HOP = 4096, 2000  # samples
ROWS, LOWEST_HZ, HIGHEST_HZ = 128, 40, 20_000
FLOOR_DB, CEILING_DB = -85, -15  # of full scale, so that two pages can be compared

T = TypeVar("T")


def choose_excerpts(items: Sequence[T]) -> list[T]:
  """All of them if a page has room, and otherwise evenly from the first to the last."""
  return [items[i] for i in np.linspace(0, len(items) - 1, min(len(items), MAX_EXCERPTS)).round().astype(int)]


def mp3(blocks: Iterable[Floats]) -> bytes:
  return audio_bytes(blocks, AudioFormat("mp3", EXCERPT_KBPS))


class Spectrogram:
  """Accumulates the mean power of each column and row, and draws it as a lane."""

  def __init__(self, samples: int, max_columns: int):
    self._samples = samples
    columns = max(1, min(max_columns, samples // HOP))
    self._edges = (np.geomspace(LOWEST_HZ, HIGHEST_HZ, ROWS + 1) * FFT_SIZE / SAMPLE_RATE).round().astype(int)
    self._power, self._frames = np.zeros((columns, ROWS)), np.zeros(columns)

  def add(self, at_sample: int, pcm: Floats) -> None:
    bins = np.square(np.concatenate(list(magnitudes(mono(pcm, 1), FFT_SIZE, HOP))))
    power = np.add.reduceat(bins, self._edges, axis=1)[:, :ROWS]  # A row that is narrower than a bin gets that bin.
    columns = (at_sample + HOP * np.arange(len(power))) * len(self._frames) / self._samples
    # The frames at a block's ends show its cut as a click, so their neighbours stand in.
    inner = np.arange(len(power)).clip(min(2, len(power) // 2), max(len(power) - 3, len(power) // 2))
    at = np.minimum(columns.astype(int), len(self._frames) - 1)
    np.add.at(self._power, at, power[inner])
    np.add.at(self._frames, at, 1)

  def lane(self) -> Lane:
    level_db = 10 * np.log10(self._power.T[::-1] / np.maximum(self._frames, 1) + 1e-20)
    grey = Image.fromarray(np.interp(level_db, (FLOOR_DB, CEILING_DB), (0, 255)).astype(np.uint8))
    picture = io.BytesIO()
    ImageOps.colorize(grey, "#07060f", "#ffe9a8", "#a3307e").save(picture, "JPEG", quality=85)
    heights = {hz: np.log(HIGHEST_HZ / hz) / np.log(HIGHEST_HZ / LOWEST_HZ) for hz in (10_000, 1000, 100)}
    ticks = [(round(100 * float(height), 1), f"{hz / 1000:g}") for hz, height in heights.items()]
    return Lane("Spectrogram", "kHz", ticks, image=data_url(picture.getvalue(), "image/jpeg"))


class ExcerptCutter:
  """Cuts spans of samples out of the audio as it goes by, and encodes each as MP3."""

  def __init__(self, spans: Sequence[tuple[int, int]]):
    self._spans, self._blocks = spans, [list[Floats]() for _ in spans]
    self.mp3s = [b""] * len(spans)

  def add(self, at_sample: int, pcm: Floats) -> None:
    for i, (start, stop) in enumerate(self._spans):
      if start < at_sample + len(pcm) and at_sample < stop:
        self._blocks[i].append(pcm[max(0, start - at_sample) : stop - at_sample])
        if stop <= at_sample + len(pcm):
          self.mp3s[i], self._blocks[i] = mp3(self._blocks[i]), []
