"""The backward pass of each operation, in plain tinygrad. Each takes the gradient of the result, and gives that of the inputs."""

from tinygrad import Tensor, dtypes

from ace_tiny.kernels.matrix import Matrix
from ace_tiny.kernels.plain import MASKED, UNLIMITED, Kernels, sizes


# T rows, S keys, K inputs, N outputs, H heads, G key heads, D head size
class Backward:
  def __init__(self, ops: Kernels):
    self.ops = ops

  def matmul(self, a: Tensor, b: Tensor, *, turn_a: bool = False, turn_b: bool = False, onto: Tensor | None = None) -> Tensor:
    """onto + a b, for factors that change. Either may be transposed first."""
    y = self._dot(a.T if turn_a else a, b.T if turn_b else b)
    return y if onto is None else y + onto

  def _dot(self, a: Tensor, b: Tensor) -> Tensor:
    a, b = (self.ops.narrowed(x).contiguous() for x in (a, b))
    return a.matmul(b, dtype=dtypes.float).contiguous()

  # Frozen matrices, in floating point and of one tap

  def transposed(self, matrix: Matrix, swiglu: bool) -> Tensor:
    """The weights as `linear` and `swiglu` read them. It is as large as the matrix, so keep it only while it is used."""
    return matrix.data.permute(2, 1, 0).contiguous()

  def linear(self, dy_TN: Tensor, matrix: Matrix, transposed: Tensor) -> Tensor:
    return self.ops.linear(dy_TN, Matrix(transposed, matrix.storage, matrix.inputs, 1, sizes(dy_TN)[1]))

  def swiglu(self, dy_TN: Tensor, x_TK: Tensor, matrix: Matrix, transposed: Tensor) -> Tensor:
    """The forward pass keeps neither factor of its result, so they are computed again, in the order of the stored matrix."""
    factors = self.ops.linear(x_TK, matrix)
    gate_TN, up_TN = self._gate_and_up(factors)
    return self.linear((gate_TN.silu() * up_TN).gradient(factors, gradient=dy_TN)[0], matrix, transposed)

  def _gate_and_up(self, factors: Tensor) -> list[Tensor]:
    return factors.chunk(2, dim=1)

  # Norms and attention

  def rms_norm(self, dy: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return Kernels.rms_norm(self.ops, x, gain, epsilon).gradient(x, gradient=dy)[0]

  def heads(
    self, dy_HTD: Tensor, x: Tensor, which: range, size: int, gain: Tensor | None, epsilon: float, rope: Tensor | None
  ) -> Tensor:
    """Zero in the columns of the other heads."""
    return Kernels.heads(self.ops.at("fp32"), x, which, size, gain, epsilon, rope).gradient(x, gradient=dy_HTD)[0]

  def attention(
    self, dy: Tensor, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int, ahead: int
  ) -> tuple[Tensor, Tensor, Tensor]:
    """Written out, because the matmuls of tinygrad's own gradient would miss the tensor cores."""
    (heads, queries, size), (groups, keys, _) = sizes(q_HTD), sizes(k_GSD)
    key = Tensor.arange(keys)
    seen = key < length
    if min(behind, ahead) < UNLIMITED:
      gap = key - Tensor.arange(queries)[:, None]
      seen = seen & (gap >= -behind) & (gap <= ahead)
    q, dy = q_HTD.reshape(groups, -1, size), dy.reshape(queries, heads, size).transpose(0, 1).reshape(groups, -1, size)
    scores = self._dot(q, k_GSD.transpose(1, 2)).reshape(heads, queries, keys) * size**-0.5
    weights = seen.where(scores, MASKED).softmax(-1).reshape(groups, -1, keys).contiguous()
    d_weights = self._dot(dy, v_GSD.transpose(1, 2))
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * size**-0.5
    dq_HTD = self._dot(d_scores, k_GSD).reshape(heads, queries, size)
    return dq_HTD, self._dot(d_scores.transpose(1, 2), q), self._dot(weights.transpose(1, 2), dy)

  def attention_bytes(self, heads: int, queries: int, keys: int, size: int) -> int:
    """The scratch memory of `attention`."""
    return 5 * 4 * heads * queries * keys
