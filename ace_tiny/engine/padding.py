"""Zero rows, to bring an array to the length of a compiled shape."""

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels.plain import Kernels
from ace_tiny.units import Floats


def padded(ops: Kernels, array: Floats, rows: int) -> Tensor:
  return ops.floats(np.pad(array, ((0, rows - len(array)), (0, 0))))
