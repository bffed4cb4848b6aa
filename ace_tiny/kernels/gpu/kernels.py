"""The operations of `Kernels`, as calls of the GPU kernels. FP32 work stays plain."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

from ace_tiny.kernels import internals
from ace_tiny.kernels.gpu import norms, trial
from ace_tiny.kernels.gpu.attention import HEAD_SIZES, AttentionShape, attention
from ace_tiny.kernels.gpu.matmul import matmul, two_matmuls
from ace_tiny.kernels.gpu.packing import by_output, pack
from ace_tiny.kernels.gpu.program import cached_program
from ace_tiny.kernels.gpu.tensor_cores import CHUNK, tensor_core
from ace_tiny.kernels.gpu.tiling import VARIANTS, MatmulShape, default_tiling, fused_tilings, should_narrow, variant_tiling
from ace_tiny.kernels.plain import UNLIMITED, Fusion, Heads, Kernels, Matrix, Snake, apply_snake, present, sizes
from ace_tiny.kernels.quantization import Array, round_weights


class GpuKernels(Kernels):
  """The tuned operations for a GPU with tensor cores."""

  name = "tuned"

  def time_variants(self) -> dict[str, str]:
    return trial.fastest_variants(self)

  def use_variants(self, variants: Mapping[str, str]) -> None:
    """A split rounds its sums in another order, so it shows in the name, which every report and cache key holds."""
    super().use_variants(variants)
    self.name = "tuned-split" if any(VARIANTS[name].splits > 1 for name in variants.values()) else "tuned"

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

  # Matmuls

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    if self.operand == dtypes.float:
      return super().matmul(x_TK, matrix, fusion)
    return self._matmul(x_TK, matrix, fusion)

  def two_matmuls(self, x_TK: Tensor, first: tuple[Matrix, Fusion], second: tuple[Matrix, Fusion]) -> Tensor:
    """The first applies the second's Snake and rounds its result. If its rows are short they never leave the block."""
    if self.operand == dtypes.float or second[0].inputs % CHUNK:
      return super().two_matmuls(x_TK, first, second)
    snake = second[1].snake
    first, second = (first[0], replace(first[1], narrow_result=True)), (second[0], replace(second[1], snake=None))
    shape = _matmul_shape(sizes(x_TK)[0], x_TK.dtype, *first)
    last = _matmul_shape(shape.result[0], self.operand, *second)
    tilings = fused_tilings(tensor_core(self.operand), shape, last, internals.shared_memory_bytes())
    if tilings is None:
      return self._matmul(self._matmul(x_TK, *first, snake), *second)

    before, after = _extras(*first, snake), _extras(*second)
    program = cached_program(two_matmuls, (tilings[0], tuple(before)), (tilings[1], tuple(after)))
    inputs = [x_TK, first[0].data, *before.values(), second[0].data, *after.values()]
    return internals.call_gpu(program, [self._result(last)], inputs)[0]

  def _matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion, next_snake: Snake | None = None) -> Tensor:
    shape = _matmul_shape(sizes(x_TK)[0], x_TK.dtype, matrix, fusion)
    if not shape.narrows:
      if snake := fusion.snake:
        x_TK, fusion = apply_snake(x_TK.float(), snake.frequency, snake.amplitude), replace(fusion, snake=None)
      x_TK = self.narrowed(x_TK.pad((0, -matrix.inputs % CHUNK)))

    core, shared_bytes = tensor_core(self.operand), internals.shared_memory_bytes()
    variant = self.variants.get(shape.result_size)
    tiling = variant_tiling(core, shape, shared_bytes, VARIANTS[variant]) if variant else None
    extras = _extras(matrix, fusion, next_snake)
    program = cached_program(matmul, tiling or default_tiling(core, shape, shared_bytes), tuple(extras))
    return internals.call_gpu(program, [self._result(shape)], [x_TK, matrix.data, *extras.values()])[0]

  def _result(self, shape: MatmulShape) -> tuple[tuple[int, ...], DType]:
    rows, columns = shape.result
    return (rows - bool(shape.crop), columns), self.operand if shape.narrow_result else dtypes.float

  # Norms and attention

  def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    return self._rms_norm(x, gain, epsilon, shift, dtypes.float)

  def narrow_rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    return self._rms_norm(x, gain, epsilon, shift, self.operand)

  def _rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None, dtype: DType) -> Tensor:
    *rows, width = sizes(x)
    shape = norms.NormShape(math.prod(rows), width, epsilon, shift is not None, dtype)
    if self.operand == dtypes.float or not shape.is_supported:
      return super().rms_norm(x.float(), gain, epsilon, shift)
    inputs = [tensor.float() for tensor in (x, gain, shift) if tensor is not None]
    return internals.call_gpu(cached_program(norms.rms_norm, shape), [(sizes(x), dtype)], inputs)[0]

  def split_heads(self, x: Tensor, parts: Sequence[Heads], size: int, epsilon: float, rope: Tensor | None = None) -> list[Tensor]:
    rows, width = sizes(x)
    kinds = tuple(norms.HeadsPart(part.heads, part.gain is not None, part.rotated and rope is not None) for part in parts)
    shape = norms.HeadsShape(rows, size, kinds, epsilon, self.operand)
    if self.operand == dtypes.float or not shape.is_supported or shape.heads * size != width:
      return super().split_heads(x.float(), parts, size, epsilon, rope)
    inputs = [x, *(part.gain for part in parts), rope if any(kind.rotated for kind in kinds) else None]
    results = [((part.heads, rows, size), self.operand) for part in parts]
    program = cached_program(norms.split_heads, shape)
    return internals.call_gpu(program, results, [tensor.float() for tensor in inputs if tensor is not None])

  def attention(
    self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int = UNLIMITED, ahead: int = UNLIMITED
  ) -> Tensor:
    (heads, rows, size), (groups, key_rows, _), sequences = sizes(q_HTD), sizes(k_GSD), len(length)
    if self.operand == dtypes.float or size not in HEAD_SIZES:
      return super().attention(q_HTD, k_GSD, v_GSD, length, behind, ahead)
    shape = AttentionShape(heads, groups, rows // sequences, key_rows // sequences, size, behind, ahead, sequences)
    program = cached_program(attention, tensor_core(self.operand), shape)
    inputs = [*(x.cast(self.operand) for x in (q_HTD, k_GSD, v_GSD)), length]
    return internals.call_gpu(program, [((rows, heads * size), self.operand)], inputs)[0]


def _matmul_shape(rows: int, dtype: DType, matrix: Matrix, fusion: Fusion) -> MatmulShape:
  """`rows` and `dtype` are those of x."""
  return MatmulShape(
    rows=rows,
    outputs=matrix.outputs,
    taps=matrix.taps,
    inputs=matrix.inputs,
    padding=fusion.padding,
    dilation=fusion.dilation,
    crop=fusion.crop,
    int8=matrix.storage == "int8",
    swiglu=fusion.swiglu,
    narrows=dtype == dtypes.float and should_narrow(matrix.outputs, matrix.inputs),
    narrow_result=fusion.narrow_result,
  )


def _extras(matrix: Matrix, fusion: Fusion, next_snake: Snake | None = None) -> dict[str, Tensor]:
  extras = {"scales": matrix.scales, "bias": matrix.bias, "gate": fusion.gate, "residual": fusion.residual}
  for prefix, snake in ("", fusion.snake), ("next_", next_snake):
    if snake:
      extras |= {f"{prefix}frequency": snake.frequency, f"{prefix}amplitude": snake.amplitude}
  return {name: tensor.float() for name, tensor in present(extras).items()}
