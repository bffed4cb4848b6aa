"""What the model takes from a prompt, and the condition row in which the text encoder hands that to the DiT.

The text encoder learns to write this row and the DiT learns to read it, so each is trained without the other.
"""

from typing import NamedTuple

import numpy as np

from ace_tiny.units import Floats
from pocket.harmony import KEYS
from pocket.styles import ROLES, STYLES

WIDTH = 192
BPM_RANGE = (60, 150)
LONGEST_ENDING_S = 60  # A longer piece is given no ending.
POSITION_UNIT_S = 16


class Controls(NamedTuple):
  style: str
  role: str
  key: str | None
  bpm: int | None
  drums: bool
  duration_s: int

  def row(self) -> Floats:
    choices = [self.style == name for name in STYLES] + [self.role == name for name in ROLES] + [self.key == k for k in KEYS]
    ends = self.duration_s <= LONGEST_ENDING_S
    duration = [ends, ends * (self.duration_s / POSITION_UNIT_S - 2)]
    values = np.concatenate([[1], choices, [not self.drums], duration, _tempo_features(self.bpm)])
    return 2 * np.pad(values, (0, WIDTH - len(values))).astype(np.float32)


def playable_bpm(bpm: int) -> int:
  """A tempo out of range is played at its half or its double."""
  return round(bpm / 2) if bpm > BPM_RANGE[1] else 2 * bpm if bpm < BPM_RANGE[0] else bpm


def _tempo_features(bpm: int | None) -> Floats:
  """Smooth in the tempo, at several scales, so that what is learned at one tempo serves those near it."""
  place = ((bpm or 0) - BPM_RANGE[0]) / (BPM_RANGE[1] - BPM_RANGE[0])
  orders = np.arange(1, 9)
  angles, weights = 0.8 * np.pi * orders * place, orders**-0.5
  features = np.concatenate([[1, 4 * place - 2], weights * np.cos(angles), weights * np.sin(angles)])
  return np.asarray(features * (bpm is not None))
