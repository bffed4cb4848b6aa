"""Weights as a matmul reads them, and what may be fused around it."""

from dataclasses import dataclass

from tinygrad import Tensor

from ace_tiny.kernels.rounding import Storage

HALF_MAX = 65504.0


@dataclass(frozen=True)
class Matrix:
  """The layout of `data` belongs to the kernels that made it."""

  data: Tensor
  storage: Storage
  outputs: int
  taps: int
  inputs: int
  bias: Tensor | None = None
  scales: Tensor | None = None  # what one INT8 level is worth
  smoothing: Tensor | None = None  # multiplies the inputs; the weights were divided by it
  blocks: str | None = None  # the ggml format that `data` is in; `storage` is then what it is widened to
  beside: "Matrix | None" = None  # further outputs, in another format


@dataclass(frozen=True)
class Snake:
  """x + amplitude * sin(frequency * x)^2, channel by channel."""

  frequency: Tensor
  amplitude: Tensor


@dataclass(frozen=True)
class Fusion:
  """What surrounds a matmul, in the order it happens. A tuned kernel does it all in one pass."""

  snake: Snake | None = None
  padding: int = 0  # zero rows at each end
  dilation: int = 1
  swiglu: bool = False  # silu(first half of the outputs) * second half
  gate: Tensor | None = None
  residual: Tensor | None = None
  crop: int = 0  # values cut from each end of the flattened result, which loses one row in all
