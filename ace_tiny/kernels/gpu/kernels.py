"""The matmuls and the attention of `Kernels`, on tensor cores. FP32 and the light operations stay plain."""

from tinygrad import Tensor, dtypes

from ace_tiny.kernels import internals
from ace_tiny.kernels.gpu.attention import HEAD_SIZES, AttentionShape, attention
from ace_tiny.kernels.gpu.matmul import MatmulShape, choose_tiling, matmul
from ace_tiny.kernels.gpu.packing import by_output, pack
from ace_tiny.kernels.gpu.program import cached_program
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, tensor_core
from ace_tiny.kernels.plain import UNLIMITED, Fusion, Kernels, Matrix, apply_snake, present, sizes
from ace_tiny.kernels.quantization import Array, round_weights


class GpuKernels(Kernels):
  """The tuned operations for a GPU with tensor cores."""

  name = "tuned"

  def matrix(self, weight: Array, bias: Array | None = None, *, swiglu: bool = False, input_rms: Array | None = None) -> Matrix:
    if self.operand == dtypes.float:
      return super().matrix(weight, bias, swiglu=swiglu)
    core = tensor_core(self.operand)
    weight = weight.reshape(len(weight), -1, weight.shape[-1])
    data, storage, scales = round_weights(weight, self.precision)
    bias_N, scales_N = (None if values is None else self.floats(by_output(core, values, swiglu)) for values in (bias, scales))
    return Matrix(self.tensor(pack(core, data, swiglu)), storage, *weight.shape, bias=bias_N, scales=scales_N)

  @property
  def reads_blocks(self) -> bool:
    """The tuned matmul cannot, so it is given them widened to 16 bits."""
    return self.operand == dtypes.float and super().reads_blocks

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    if self.operand == dtypes.float:
      return super().matmul(x_TK, matrix, fusion)
    shape = MatmulShape(
      rows=sizes(x_TK)[0],
      outputs=matrix.outputs,
      taps=matrix.taps,
      inputs=matrix.inputs,
      padding=fusion.padding,
      dilation=fusion.dilation,
      crop=fusion.crop,
      int8=matrix.storage == "int8",
      swiglu=fusion.swiglu,
    )
    extras = {"scales": matrix.scales, "bias": matrix.bias, "gate": fusion.gate, "residual": fusion.residual}
    if not shape.narrows:
      x_TK = apply_snake(x_TK, fusion.snake.frequency, fusion.snake.amplitude) if fusion.snake else x_TK
      x_TK = self.narrowed(x_TK.pad((0, -matrix.inputs % CHUNK)))
    elif fusion.snake:
      extras |= {"frequency": fusion.snake.frequency, "amplitude": fusion.snake.amplitude}

    given = present(extras)
    program = cached_program(
      matmul, choose_tiling(tensor_core(self.operand), shape, internals.shared_memory_bytes()), tuple(given)
    )
    rows, columns = shape.result
    return internals.call_gpu(program, (rows - bool(fusion.crop), columns), [x_TK, matrix.data, *given.values()])

  def attention(
    self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int = UNLIMITED, ahead: int = UNLIMITED
  ) -> Tensor:
    (heads, queries, size), (groups, keys, _) = sizes(q_HTD), sizes(k_GSD)
    if self.operand == dtypes.float or size not in HEAD_SIZES:
      return super().attention(q_HTD, k_GSD, v_GSD, length, behind, ahead)
    program = cached_program(
      attention, tensor_core(self.operand), AttentionShape(heads, groups, queries, keys, size, behind, ahead)
    )
    return internals.call_gpu(program, (queries, heads * size), [*(x.cast(self.operand) for x in (q_HTD, k_GSD, v_GSD)), length])
