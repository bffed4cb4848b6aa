"""The flow-matching objective, and the examples that each step draws for it.

With clean latents x0 and noise e, the DiT sees x_t = t e + (1 - t) x0 at r = t. The loss is the mean of (DiT - (e - x0))^2.
An example depends only on the seed and on its number, so a run that resumes needs no generator's state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.training.preprocessing import PreprocessedClip

TIME_MEAN = -0.4  # of the logit of t
CONDITION_DROPOUT = 0.15
SHORT_SHARE = 1 / 3  # of the longest clip, up to which clips get a smaller padded shape
ORDER, TRAINING, FIXED = range(3)  # streams of random numbers


@dataclass(frozen=True)
class Example:
  """One crop of latents, with its noise, its time and its condition."""

  clean: Floats
  noise: Floats
  t: float
  condition: Floats
  name: str = ""

  def noisy(self) -> Floats:
    return np.float32(self.t) * self.noise + (1 - np.float32(self.t)) * self.clean

  def velocity(self) -> Floats:
    return self.noise - self.clean


@dataclass(frozen=True)
class ExampleSampler:
  """Draws training examples from the preprocessed clips."""

  clips: Sequence["PreprocessedClip"]
  crop_frames: int
  null_condition: Floats  # one row
  seed: int

  def draw(self, number: int) -> Example:
    """The run's example of this number. Each epoch takes every clip once, in a new order."""
    epoch, place = divmod(number, len(self.clips))
    order = np.random.default_rng([self.seed, ORDER, epoch]).permutation(len(self.clips))
    rng = np.random.default_rng([self.seed, TRAINING, number])
    t = 1 / (1 + np.exp(-rng.normal(TIME_MEAN, 1, 2).max()))
    return self._example(self.clips[order[place]], rng, float(t), dropped=rng.random() < CONDITION_DROPOUT)

  def fixed(self, count: int) -> list[Example]:
    """One batch by which to compare checkpoints, spread evenly over the clips and over t."""
    rng = np.random.default_rng([self.seed, FIXED])
    return [self._example(self.clips[i * len(self.clips) // count], rng, (i + 0.5) / count, dropped=False) for i in range(count)]

  def _example(self, clip: "PreprocessedClip", rng: np.random.Generator, t: float, dropped: bool) -> Example:
    """Lyrics have no timing, so a song is cropped from its start, where they begin too."""
    frames = min(clip.latents.rows, self.crop_frames)
    start = 0 if clip.sung else int(rng.integers(clip.latents.rows - frames, endpoint=True))
    clean = clip.latents.read(start, start + frames)
    condition = clip.condition.read()
    condition = np.broadcast_to(self.null_condition, condition.shape) if dropped else condition
    return Example(clean, rng.standard_normal(clean.shape, np.float32), t, condition, clip.name)

  def shapes(self) -> list[tuple[int, int]]:
    """The frames and rows of condition to pad to: one shape for clips far shorter than the longest, and one for all."""
    sizes = [(min(clip.latents.rows, self.crop_frames), clip.condition.rows) for clip in self.clips]
    longest = max(frames for frames, _ in sizes)
    groups = [size for size in sizes if size[0] <= SHORT_SHARE * longest], sizes
    return [(max(frames for frames, _ in group), max(rows for _, rows in group)) for group in groups if group]
