"""The schedule, the repaint's blend and the wavelet correction."""

import numpy as np
import pytest

from ace_tiny.sampling.repaint import Repaint
from ace_tiny.sampling.sampler import Dcw, schedule


def test_turbo_schedule():
  assert schedule(8, 3.0) == pytest.approx([1, 21 / 22, 9 / 10, 5 / 6, 3 / 4, 9 / 14, 1 / 2, 3 / 10, 0])


def test_the_blend_shrinks_to_the_frames_there_are():
  weights = Repaint(np.zeros((20, 1), np.float32), 3, 6).blend(np.ones((20, 1), np.float32))
  assert weights.ravel().tolist() == pytest.approx([1 / 4, 2 / 4, 3 / 4, 1, 1, 1, *(n / 13 for n in range(12, 0, -1)), 0, 0])


@pytest.mark.parametrize(
  ("mode", "low", "high"), [("low", 0.07, 0), ("high", 0, 0.03), ("double", 0.07, 0.06), ("pix", 0.1, 0.1)]
)
def test_dcw_scales_the_haar_bands(mode, low, high):
  x, clean = np.random.default_rng(0).normal(size=(2, 7, 3)).astype(np.float32)
  haar = np.kron(np.eye(4), np.array([[1, 1], [1, -1]]) / np.sqrt(2))[:, :7]  # The eighth frame is zero.
  want = x + haar.T @ np.diag([low, high] * 4) @ haar @ (x - clean)
  np.testing.assert_allclose(Dcw(mode, 0.1, 0.2)(x, clean, 0.7), want, atol=1e-6)
