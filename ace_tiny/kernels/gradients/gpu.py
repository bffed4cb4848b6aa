"""The backward pass for matrices that are packed for tensor cores. Its heavy matmuls run on the tuned forward kernel."""

from tinygrad import Tensor, dtypes

from ace_tiny.kernels.gpu.packing import PANEL, _order, padded_outputs
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, Core, tensor_core
from ace_tiny.kernels.gradients.plain import Backward
from ace_tiny.kernels.matrix import Matrix

BITS = (PANEL * CHUNK).bit_length() - 1  # of a place in a square


class GpuBackward(Backward):
  def transposed(self, matrix: Matrix, swiglu: bool) -> Tensor:
    return transposed(tensor_core(self.ops.operand), matrix)

  def _gate_and_up(self, factors: Tensor) -> list[Tensor]:
    return [factors.reshape(len(factors), -1, 2)[..., i] for i in range(2)]


def transposed(core: Core, matrix: Matrix) -> Tensor:
  """Packing only shuffles the bits of a value's place in its square, and so does transposing it. One permutation does both."""
  meanings = [int(_order(core, 2)[1 << bit]).bit_length() - 1 for bit in reversed(range(BITS))]
  axes = [meanings.index((meaning + BITS // 2) % BITS) for meaning in meanings]
  chunks = -(-matrix.inputs // CHUNK)
  squares = matrix.data.bitcast(dtypes.uint16).reshape(-1, chunks, *[2] * BITS)[: -(-matrix.outputs // PANEL)]
  turned = squares.permute(1, 0, *(2 + axis for axis in axes)).reshape(chunks, -1)
  panels = padded_outputs(core, matrix.inputs) // PANEL
  return turned.pad((0, 0, 0, panels - chunks)).flatten().bitcast(dtypes.uint32).contiguous()
