"""Classifier-free guidance of the velocity (APG), and a wavelet correction of the latents (DCW)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ace_tiny.units import Floats

DcwMode = Literal["low", "high", "double", "pix"]

APG_MOMENTUM = -0.75
APG_NORM_LIMIT = 2.5
TINY = 1e-12

# F frames, C latent channels


class Apg:
  """Adaptive projected guidance, for one run. Norms and the projection go along time, for each channel."""

  def __init__(self, scale: float):
    self._scale = scale
    self._momentum_FC: Floats | float = 0.0

  def __call__(self, conditioned_FC: Floats, null_FC: Floats) -> Floats:
    self._momentum_FC = push_FC = conditioned_FC - null_FC + APG_MOMENTUM * self._momentum_FC
    push, along = push_FC.astype(np.float64), conditioned_FC.astype(np.float64)
    push *= APG_NORM_LIMIT / np.maximum(np.linalg.norm(push, axis=0), APG_NORM_LIMIT)
    along /= np.maximum(np.linalg.norm(along, axis=0), TINY)
    across_FC: Floats = (push - (push * along).sum(axis=0) * along).astype(np.float32)
    return conditioned_FC + (self._scale - 1) * across_FC


@dataclass(frozen=True)
class Dcw:
  """Differential correction in the wavelet domain: push x away from the clean estimate, in two Haar bands along time."""

  mode: DcwMode
  scaler: float
  high_scaler: float

  def __call__(self, x_FC: Floats, clean_FC: Floats, t: float) -> Floats:
    s = self.scaler
    gains = {"low": (t * s, 0), "high": (0, (1 - t) * s), "double": (t * s, (1 - t) * self.high_scaler), "pix": (s, s)}
    low_gain, high_gain = gains[self.mode]
    gap_FC = np.pad(x_FC - clean_FC, ((0, len(x_FC) % 2), (0, 0)))
    low, high = low_gain * (gap_FC[::2] + gap_FC[1::2]) / 2, high_gain * (gap_FC[::2] - gap_FC[1::2]) / 2
    push_FC: Floats = np.stack([low + high, low - high], axis=1).reshape(gap_FC.shape)
    return x_FC + push_FC[: len(x_FC)]
