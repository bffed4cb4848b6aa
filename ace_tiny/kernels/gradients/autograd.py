"""Reverse-mode autodiff through `Kernels`, so that the model's own code can train LoRA adapters.

Tuned kernels are opaque to tinygrad's autograd. A model has only five operations, so each is given its rule here. Nothing is
computed until it is realized: a recorded result that no gradient depends on, such as a layer's last matmul, costs nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Self

from tinygrad import Tensor

from ace_tiny.kernels.gradients.backward import backward_of
from ace_tiny.kernels.plain import UNLIMITED, Fusion, Kernels, Matrix, sizes
from ace_tiny.kernels.precision import Precision
from ace_tiny.kernels.quantization import Array

Rule = Callable[[Tensor], Iterable[tuple[Tensor, Tensor]]]  # from a result's gradient, each input with its own

# K inputs, N outputs, R rank, P the rank times the number of layers that are joined in the matrix


@dataclass(frozen=True)
class LoraFactors:
  """The trainable factors of a LoRA on one matrix.

  Layers that are joined in the matrix each have their own. Their A lie one above the other, their B' side by side.
  """

  down_PK: Tensor
  up_RN: Tensor
  widths: tuple[int, ...]  # each layer's outputs
  scale: float

  def spans(self) -> list[tuple[slice, slice]]:
    """Each layer's rows of `down_PK`, and its columns of `up_RN`."""
    rank = sizes(self.up_RN)[0]
    edges = pairwise(accumulate(self.widths, initial=0))
    return [(slice(i * rank, (i + 1) * rank), slice(*edge)) for i, edge in enumerate(edges)]

  def diagonal_PN(self) -> Tensor:
    """The scaled B' of all the layers as one matrix, in which each meets only its own A."""
    blocks = [self.up_RN[:, columns].pad((columns.start, sum(self.widths) - columns.stop)) for _, columns in self.spans()]
    return Tensor.cat(*blocks) * self.scale

  def up_gradient(self, diagonal_gradient_PN: Tensor) -> Tensor:
    """The gradient of `up_RN`, from that of `diagonal_PN`."""
    return Tensor.cat(*(diagonal_gradient_PN[span] for span in self.spans()), dim=1) * self.scale


@dataclass(frozen=True, kw_only=True)
class AdaptedMatrix(Matrix):
  """A frozen matrix with a low-rank adapter beside it: x W' + scale * (x A') B'."""

  adapter: LoraFactors


@dataclass(slots=True, eq=False)  # With no __dict__, a captured function does not look inside.
class GradientTape:
  """Records the operations that depend on a target, and then runs their rules in reverse."""

  steps: list[tuple[Tensor, Rule]] = field(default_factory=list)
  tracked: set[int] = field(default_factory=set)  # the ids of the tensors that depend on a target
  transposed: Mapping[int, Tensor] = field(default_factory=dict)

  def record(self, result: Tensor, inputs: Sequence[Tensor | None], rule: Rule) -> Tensor:
    if any(id(x) in self.tracked for x in inputs):
      self.tracked.add(id(result))
      self.steps.append((result, rule))
    return result

  def gradients(
    self, run: Callable[[], Tensor], targets: Sequence[Tensor], seed: Callable[[Tensor], Tensor], transposed: Mapping[int, Tensor]
  ) -> list[Tensor]:
    """The gradients of `targets`.

    `seed` gives the gradient of what `run` returns, which is its last operation's result or a reshape.
    `transposed` has matrices that are transposed already, by their id. The others are transposed on the way.
    """
    self.tracked, self.transposed = set(map(id, targets)), transposed
    try:
      gradient = seed(run())
      last = self.steps[-1][0]
      gradients = {id(last): gradient.reshape(last.shape)}
      for result, rule in reversed(self.steps):
        for x, dx in rule(gradients.pop(id(result))):
          gradients[id(x)] = gradients[id(x)] + dx if id(x) in gradients else dx
      return [gradients[id(target)] for target in targets]
    finally:
      self.steps, self.tracked, self.transposed = [], set(), {}


# T rows, K inputs, N outputs, P the ranks of an adapter
class RecordingKernels(Kernels):
  """Wraps other kernels to apply adapters and record each operation on a tape. Gains, shifts and gates are constants."""

  reads_blocks = False  # Quantised matrices are widened at load, since their blocks cannot be transposed.

  def __init__(self, inner: Kernels, tape: GradientTape):
    self.inner = inner
    self.backward = backward_of(inner)
    self.tape = tape
    self.name, self.device, self.graphs, self.precision = inner.name, inner.device, inner.graphs, inner.precision

  def at(self, precision: Precision) -> Self:
    return type(self)(self.inner.at(precision), self.tape)

  def bucket(self, rows: int, step: int) -> int:
    return self.inner.bucket(rows, step)

  def tensor(self, array: Array) -> Tensor:
    return self.inner.tensor(array)

  def matrix(self, weight: Array, bias: Array | None = None, *, swiglu: bool = False, input_rms: Array | None = None) -> Matrix:
    return self.inner.matrix(weight, bias, swiglu=swiglu)

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    backward, tape = self.backward, self.tape
    adapter = matrix.adapter if isinstance(matrix, AdaptedMatrix) else None
    order = backward.swiglu_order(matrix) if fusion.swiglu else None
    if adapter:
      low_TP = backward.matmul(x_TK, adapter.down_PK, transpose_b=True)
      up_PN = (order.stored(adapter.diagonal_PN()) if order else adapter.diagonal_PN()).contiguous()

    if adapter and order:  # The adapter acts before the activation, so that cannot be fused.
      unfused_TN = backward.matmul(low_TP, up_PN, onto=backward.unfused(x_TK, matrix))
      y_TN = order.activated(unfused_TN).contiguous()
    else:
      y_TN = self.inner.matmul(x_TK, matrix, fusion)
      if adapter:
        y_TN = backward.matmul(low_TP, up_PN if fusion.gate is None else up_PN * fusion.gate, onto=y_TN)

    def rule(dy_TN: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
      if fusion.residual is not None:
        yield fusion.residual, dy_TN
      dy_TN = dy_TN if fusion.gate is None else dy_TN * fusion.gate
      if order:
        dy_TN = backward.swiglu(dy_TN, unfused_TN if adapter else backward.unfused(x_TK, matrix), order)
      if adapter:
        d_low_TP = backward.matmul(dy_TN, up_PN, transpose_b=True)
        d_up_PN = backward.matmul(low_TP, dy_TN, transpose_a=True)
        yield adapter.down_PK, backward.matmul(d_low_TP, x_TK, transpose_a=True)
        yield adapter.up_RN, adapter.up_gradient(order.plain(d_up_PN) if order else d_up_PN)
      if id(x_TK) in tape.tracked:
        w_KN = tape.transposed[id(matrix)] if id(matrix) in tape.transposed else backward.transposed(matrix, fusion.swiglu)
        dx_TK = backward.linear(dy_TN, matrix, w_KN)
        yield x_TK, backward.matmul(d_low_TP, adapter.down_PK, onto=dx_TK) if adapter else dx_TK

    return tape.record(y_TN, (x_TK, fusion.residual, adapter.down_PK if adapter else None), rule)

  def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    y = self.inner.rms_norm(x, gain, epsilon, shift)
    return self.tape.record(y, (x,), lambda dy: [(x, self.backward.rms_norm(dy, x, gain, epsilon))])

  def heads(
    self, x: Tensor, which: range, size: int, gain: Tensor | None = None, epsilon: float = 0, rope: Tensor | None = None
  ) -> Tensor:
    y = self.inner.heads(x, which, size, gain, epsilon, rope)
    return self.tape.record(y, (x,), lambda dy: [(x, self.backward.heads(dy, x, which, size, gain, epsilon, rope))])

  def attention(
    self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int = UNLIMITED, ahead: int = UNLIMITED
  ) -> Tensor:
    inputs = q_HTD, k_GSD, v_GSD

    def rule(dy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
      return zip(inputs, self.backward.attention(dy, *inputs, length, behind, ahead), strict=True)

    return self.tape.record(self.inner.attention(*inputs, length, behind, ahead), inputs, rule)
