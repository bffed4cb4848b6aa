"""A gain and a filter that change without a click. Each takes effect within the block that follows."""

import numpy as np

from ace_tiny.units import SAMPLE_RATE, Floats
from composer.protocol.renderer import OPEN_HZ
from composer.renderer.playback_buffer import silence

COMMAND_SAMPLES = 384  # 8 ms: too long to click, and it leaves most of a command's 50 ms for its way here.
FILTER_TAPS = 1024  # The response at the lowest cutoff has died away by then.
FFT_SAMPLES = 2048  # room for those and one block


def glide(start: float, stop: float, samples: int, within: int | None = None) -> Floats:
  moving = min(samples, within or samples)
  return np.pad(np.linspace(start, stop, moving, dtype=np.float32), (0, samples - moving), "edge")[:, None]


class Fader:
  def __init__(self, level: float, within: int | None = None):
    self.level, self._within = level, within

  def __call__(self, pcm: Floats, level: float) -> Floats:
    before, self.level = self.level, level
    return pcm * (np.float32(level) if before == level else glide(before, level, len(pcm), self._within))


class LowPass:
  """Two poles, critically damped, 6 dB down at the cutoff. Applied as its impulse response, since NumPy has no recursion."""

  def __init__(self) -> None:
    self._past, self._cutoff_hz = silence(FILTER_TAPS), OPEN_HZ

  def __call__(self, pcm: Floats, cutoff_hz: float) -> Floats:
    stream = np.concatenate([self._past, pcm])
    before_hz, self._cutoff_hz, self._past = self._cutoff_hz, cutoff_hz, stream[len(pcm) :]
    out = _filtered(stream, cutoff_hz)
    if before_hz != cutoff_hz:
      out = out + (_filtered(stream, before_hz) - out) * glide(1, 0, len(pcm), COMMAND_SAMPLES)
    return out


def _filtered(stream: Floats, cutoff_hz: float) -> Floats:
  if cutoff_hz >= OPEN_HZ:
    return stream[FILTER_TAPS:]
  ages = np.arange(FILTER_TAPS)
  response = (ages + 1) * np.exp(-2 * np.pi * cutoff_hz / SAMPLE_RATE * ages)
  spectrum = np.fft.rfft(stream, FFT_SAMPLES, axis=0) * np.fft.rfft(response / response.sum(), FFT_SAMPLES)[:, None]
  return np.fft.irfft(spectrum, axis=0)[FILTER_TAPS : len(stream)].astype(np.float32)
