import itertools

import numpy as np
import pytest

from ace_tiny.prompt import Prompt
from composer.backends.ace import GEOMETRY
from composer.sections import sections
from device.errors import Failure

FRAME = GEOMETRY.frame_samples


class Counting:
  """Its state counts frames, and its sound is a tone at that place in time. Each window falls silent where `ends` says."""

  geometry = GEOMETRY

  def __init__(self, ends):
    self.ends, self.seeds = iter(ends), []

  def compose(self, request, progress):
    self.seeds.append(request.seed)
    first, (start, stop) = 0 if request.prefix is None else int(request.prefix[0, 0]), request.span(GEOMETRY)
    pcm = tone(first + start, first + stop)
    pcm[max(0, next(self.ends) - start) * FRAME :] = 0
    return np.arange(first + start, first + request.window_frames, dtype=np.float32)[:, None].repeat(64, 1), pcm


def tone(start, stop):
  return (0.2 * np.sin(np.arange(start * FRAME, stop * FRAME) / 17.3)).astype(np.float32)[:, None].repeat(2, 1)


def test_silence_is_cut_off_or_tried_again_and_no_sample_is_lost():
  backend = Counting([200, 0, 600, 1000])
  pcm = np.concatenate(list(sections(backend, [Prompt("x")] * 3, 4)))
  assert backend.seeds == [4, 5, 6, 7] and len(pcm) > 1200 * FRAME
  assert np.array_equal(pcm, tone(0, len(pcm) // FRAME))


def test_a_model_that_stays_silent_is_a_failure():
  with pytest.raises(Failure, match="silent"):
    next(sections(Counting(itertools.repeat(0)), [Prompt("x")], 0))
