"""Smoothing outlier channels for INT8 arithmetic."""

import numpy as np

from ace_tiny.kernels.cpu.packing import smoothing_factors


def test_only_outliers_are_rebalanced():
  """A channel that was silent in calibration may be loud for the next caption."""
  weight, input_rms = np.ones((4, 1, 64), np.float32), np.ones(64, np.float32)
  input_rms[:3] = 0, 2, 100
  weight[..., 2] /= 100
  factors = smoothing_factors(weight, input_rms)
  assert factors[0] == factors[1] == factors[3]
  assert 0.5 < (input_rms * factors)[2] / factors[3] < 2
