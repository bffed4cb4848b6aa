"""Crossfades, gains and a low-pass filter that change without a click. A change takes effect within the next block."""

from dataclasses import dataclass

import numpy as np

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.protocol.renderer import OPEN_HZ

COMMAND_SAMPLES = 384  # 8 ms: too long to click, and it leaves most of a command's 50 ms for its way here.
FILTER_TAPS = 1024  # The response at the lowest cutoff has died away by then.
FFT_SAMPLES = 2048  # room for those and one block


def silence(samples: int) -> Floats:
  return np.zeros((samples, CHANNELS), np.float32)


def amplitude(level_db: float) -> float:
  return float(10 ** (level_db / 20))


def crossfade(leaving: Floats, coming: Floats, start: float = 0.0, stop: float = 1.0) -> Floats:
  """Fade from one sound to another at equal power. `start` and `stop` say which part of a longer fade this is."""
  angle = np.linspace(start, stop, len(leaving), endpoint=False, dtype=np.float32)[:, None].clip(0, 1) * np.float32(np.pi / 2)
  return np.asarray(leaving * np.cos(angle) + coming * np.sin(angle))


def matched_crossfade(leaving: Floats, coming: Floats) -> Floats:
  """A crossfade that keeps the level however alike the two are. At equal power, two takes of one note would swell by 3 dB."""
  alike = max(0.0, float(np.vdot(leaving, coming) / (np.linalg.norm(leaving) * np.linalg.norm(coming) + 1e-12)))
  angle = np.linspace(0, np.pi, len(leaving), endpoint=False, dtype=np.float32)[:, None]
  return np.asarray(crossfade(leaving, coming) / np.sqrt(1 + alike * np.sin(angle)))


@dataclass
class Fader:
  """A gain that ramps to each new level."""

  level: float
  ramp_samples: int | None = None  # or else the whole block

  def __call__(self, pcm: Floats, level: float) -> Floats:
    if level == self.level == 1:
      return pcm
    gain = np.float32(level) if level == self.level else _ramp(self.level, level, len(pcm), self.ramp_samples)
    self.level = level
    return pcm * gain


class LowPass:
  """Two poles, critically damped, 6 dB down at the cutoff. Applied as its impulse response, since NumPy has no recursion."""

  def __init__(self) -> None:
    self._history = silence(FILTER_TAPS)
    self._cutoff_hz = OPEN_HZ

  def __call__(self, pcm: Floats, cutoff_hz: float) -> Floats:
    stream = np.concatenate([self._history, pcm])
    self._history = stream[len(pcm) :]
    out = _filtered(stream, cutoff_hz)
    if cutoff_hz != self._cutoff_hz:
      out = out + (_filtered(stream, self._cutoff_hz) - out) * _ramp(1, 0, len(pcm), COMMAND_SAMPLES)
      self._cutoff_hz = cutoff_hz
    return out


def _ramp(start: float, stop: float, samples: int, ramp_samples: int | None) -> Floats:
  moving = min(samples, ramp_samples or samples)
  return np.pad(np.linspace(start, stop, moving, dtype=np.float32), (0, samples - moving), "edge")[:, None]


def _filtered(stream: Floats, cutoff_hz: float) -> Floats:
  if cutoff_hz >= OPEN_HZ:
    return stream[FILTER_TAPS:]
  ages = np.arange(FILTER_TAPS)
  response = (ages + 1) * np.exp(-2 * np.pi * cutoff_hz / SAMPLE_RATE * ages)
  spectrum = np.fft.rfft(stream, FFT_SAMPLES, axis=0) * np.fft.rfft(response / response.sum(), FFT_SAMPLES)[:, None]
  return np.fft.irfft(spectrum, axis=0)[FILTER_TAPS : len(stream)].astype(np.float32)
