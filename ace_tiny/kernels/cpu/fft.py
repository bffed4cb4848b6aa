"""Transforms the weights of a 7-tap convolution for source/fft.h, which computes it by real FFTs of 16 rows.

Frequencies 0 and 8 are real, and take one product each. The other seven are complex, and take three real products in place of
four: with x_k and w_k the projections of x and w on three lines 60 degrees apart, x w = 4/3 sum x_k w_k exp(-2i angle_k).
That adds 15% to the rounding error, where Gauss's better known form adds 41%.
"""

import numpy as np

from ace_tiny.kernels.quantization import Array

TAPS = 7
SIZE = 16
HOP = SIZE - TAPS + 1  # rows that one segment gives
PRODUCTS = 23
CENTER = 4  # The inverse gives rows -4 to 5, since mirrored rows share their sums.

MIN_INPUTS = 64  # Under this the transforms cost as much as they save.


def is_faster_by_fft(outputs: int, taps: int, inputs: int, lanes: int = 16) -> bool:
  """The FFT reads whole vectors, and writes each product where an input was."""
  return taps == TAPS and inputs >= MIN_INPUTS and inputs % lanes == 0 and outputs <= inputs


def transformed(weight: Array) -> Array:
  """[outputs, TAPS, inputs] as [outputs, PRODUCTS, inputs], with every constant factor of both transforms folded in."""
  rows = []
  for k in range(SIZE // 2 + 1):
    response = np.exp(2j * np.pi * k * (np.arange(TAPS) + CENTER) / SIZE) / SIZE
    if k % (SIZE // 2):
      rows += [2 * factor * (response * np.exp(1j * np.pi * i / 3)).real for i, factor in enumerate((4 / 3, 1 / 3, 1 / 3))]
    else:
      rows.append(response.real)
  return np.asarray(np.array(rows, np.float32) @ weight.astype(np.float32, copy=False))
