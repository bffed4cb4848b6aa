import numpy as np
import pytest

from ace_tiny.sampling.noise import Noise
from ace_tiny.sampling.sampler import HostStep, on_host, sample, schedule, steps_between
from ace_tiny.sampling.solvers import SOLVERS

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
  advance = on_host(lambda x, t: (np.sin(x) + 2) * np.float32(np.cos(frequency * t)), [HostStep(SOLVERS[name](Noise(7)), start)])
  [end] = sample(advance, start[None], steps_between(schedule(8, 3)))
  assert end.dtype == np.float32 and end[0, [0, 21, 63]] == pytest.approx(SOLVED[name, frequency], abs=2e-5)
