"""The units of audio and latents. A sample is 48 kHz audio, a frame is a 25 Hz latent, and a token is a patch of two frames."""

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 48_000
CHANNELS = 2
FRAME_SAMPLES = 1920
FRAME_RATE = SAMPLE_RATE // FRAME_SAMPLES
LATENT_CHANNELS = 64

Floats = NDArray[np.float32]  # PCM is [samples, 2], latents are [frames, 64], a condition is [rows, width]


def frames_in(duration_s: float) -> int:
  """The official rule: round to a tenth of a second, then keep the whole frames."""
  return int(round(duration_s, 1) * SAMPLE_RATE) // FRAME_SAMPLES
