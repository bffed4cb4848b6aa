"""The work that is timed: the usual section of `play`, from a prefix of latents and an encoded caption to 44.1 kHz sound."""

import numpy as np

from ace_tiny.checkpoint.sa3.config import ModelConfig
from ace_tiny.sampling.sa3 import WideNoise
from composer.backends.sa3 import ENDLESS_DURATION_S, geometry_of

DURATION_S = ENDLESS_DURATION_S


class SectionInputs:
  """The inputs that both implementations make from the same seeds. Frames are the model's own."""

  def __init__(self, config: ModelConfig):
    geometry = geometry_of(config)
    self.frames, kept = 2 * geometry.window_frames[-1], 2 * geometry.prefix_frames
    self.heard_frames = self.frames - 2 * geometry.guard_frames
    self.decoded = range(kept - 2 * geometry.lag_frames, self.heard_frames - 2 * geometry.lag_frames)
    self.new_s = len(self.decoded) / config.frame_rate

    self.noise = WideNoise(42, channels=config.dit.io_channels)
    self.prefix = WideNoise(1, channels=config.dit.io_channels).draw(kept)
    self.condition = WideNoise(2, channels=config.dit.cond_token_dim).draw(config.prompt_tokens + 1)
    self.context = np.pad(np.hstack([np.ones((kept, 1), np.float32), self.prefix]), ((0, self.frames - kept), (0, 0)))
