"""The part of a recording from which the timbre is taken."""

import math

import numpy as np

from ace_tiny.units import SAMPLE_RATE, Floats

PART_S = 10


def timbre_excerpt(sound: Floats, rate: int = SAMPLE_RATE) -> Floats:
  """30 s: the middle 10 s of each third of the clip, which is repeated if it is short. An excerpt is its own excerpt."""
  part = PART_S * rate
  thirds = np.array_split(np.tile(sound, (math.ceil(3 * part / len(sound)), 1)), 3)
  return np.concatenate([third[(len(third) - part) // 2 :][:part] for third in thirds])
