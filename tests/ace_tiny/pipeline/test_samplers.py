import numpy as np
import pytest

from ace_tiny.sampling.guidance import Dcw
from ace_tiny.sampling.sampler import sample, schedule
from ace_tiny.sampling.solvers import solver

# What acestep.cpp's own solvers (fa33775, seed 7) make of the flow below, at channels 0, 21 and 63. Its STORK gives the same to
# 1e-5 with 2, 10 and 50 substeps.
SOLVED = {
  ("euler", 3): (-0.856756, -0.146977, 1.386315),
  ("sde", 3): (-0.182647, 0.156973, -0.110430),
  ("dpm3m", 3): (-0.972336, -0.316771, 1.073373),
  ("dpm3m", 40): (-1.420415, -0.909120, -0.015816),
  ("stork4", 3): (-0.909559, -0.221348, 1.224594),
  ("stork4", 40): (-1.488725, -0.989579, -0.140911),  # so rough that derivatives are dropped
}


@pytest.mark.parametrize(("name", "frequency"), SOLVED)
def test_a_solver_agrees_with_acestep_cpp(name, frequency):
  start = np.arange(64, dtype=np.float32)[None] / 32 - 1
  *_, end = sample(
    lambda x, t: (np.sin(x) + 2) * np.float32(np.cos(frequency * t)), start, schedule(8, 3), solver(name, 7), None, None
  )
  assert end.dtype == np.float32 and end[0, [0, 21, 63]] == pytest.approx(SOLVED[name, frequency], abs=2e-5)


@pytest.mark.parametrize(
  ("mode", "low", "high"), [("low", 0.07, 0), ("high", 0, 0.03), ("double", 0.07, 0.06), ("pix", 0.1, 0.1)]
)
def test_dcw_scales_the_haar_bands(mode, low, high):
  x, clean = np.random.default_rng(0).normal(size=(2, 7, 3)).astype(np.float32)
  haar = np.kron(np.eye(4), np.array([[1, 1], [1, -1]]) / np.sqrt(2))[:, :7]  # The eighth frame is zero.
  want = x + haar.T @ np.diag([low, high] * 4) @ haar @ (x - clean)
  np.testing.assert_allclose(Dcw(mode, 0.1, 0.2)(x, clean, 0.7), want, atol=1e-6)
