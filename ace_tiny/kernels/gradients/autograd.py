"""Kernels that honour adapters, and can record what a model does with them, so that the model's own code can be trained.

Tuned kernels are opaque to tinygrad's autograd. A model has only five operations, so each is given its rule here. Nothing is
computed until it is realized: a recorded result that no gradient depends on, such as a layer's last matmul, costs nothing.

A frozen matrix with a low-rank adapter beside it: x W' + scale * (x A') B'.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

from tinygrad import Tensor, dtypes

from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.gradients.cpu import CpuBackward
from ace_tiny.kernels.gradients.gpu import GpuBackward
from ace_tiny.kernels.gradients.plain import Backward
from ace_tiny.kernels.matrix import Fusion, Matrix
from ace_tiny.kernels.plain import UNLIMITED, Kernels, sizes
from ace_tiny.kernels.precision import Precision
from ace_tiny.kernels.rounding import Array

# K inputs, N outputs, R rank, P the rank times the number of layers that are joined in the matrix


@dataclass(frozen=True)
class LoraFactors:
  """Layers that are joined in one matrix each have their own factors. Their A lie one above the other, their B' side by side."""

  down_PK: Tensor
  up_RN: Tensor
  widths: tuple[int, ...]  # each layer's outputs
  scale: float

  def spans(self) -> list[tuple[slice, slice]]:
    """Each layer's rows of `down_PK`, and its columns of `up_RN`."""
    rank, edges = sizes(self.up_RN)[0], pairwise(accumulate(self.widths, initial=0))
    return [(slice(i * rank, (i + 1) * rank), slice(*edge)) for i, edge in enumerate(edges)]

  def diagonal_PN(self) -> Tensor:
    """The scaled B' of all the layers as one matrix, in which each meets only its own A."""
    blocks = [self.up_RN[:, columns].pad((columns.start, sum(self.widths) - columns.stop)) for _, columns in self.spans()]
    return Tensor.cat(*blocks) * self.scale

  def up_gradient(self, diagonal_gradient_PN: Tensor) -> Tensor:
    return Tensor.cat(*(diagonal_gradient_PN[span] for span in self.spans()), dim=1) * self.scale


@dataclass(frozen=True, kw_only=True)
class AdaptedMatrix(Matrix):
  adapter: LoraFactors


Rule = Callable[[Tensor], Iterator[tuple[Tensor, Tensor]]]  # from a result's gradient, each input with its own


def backward_of(ops: Kernels) -> Backward:
  if isinstance(ops, CpuKernels):
    return CpuBackward(ops)
  return GpuBackward(ops) if isinstance(ops, GpuKernels) and ops.operand != dtypes.float else Backward(ops)


class GradientTape:
  __slots__ = ("moving", "steps", "transposed")  # With no __dict__, a captured function does not look inside.

  def __init__(self) -> None:
    self.steps: list[tuple[Tensor, Rule]] = []
    self.moving: set[int] = set()  # the ids of the tensors that depend on a target
    self.transposed: Mapping[int, Tensor] = {}

  def record(self, result: Tensor, inputs: Sequence[Tensor | None], rule: Rule) -> Tensor:
    if any(id(x) in self.moving for x in inputs):
      self.moving.add(id(result))
      self.steps.append((result, rule))
    return result

  def gradients(
    self, run: Callable[[], Tensor], targets: Sequence[Tensor], seed: Callable[[Tensor], Tensor], transposed: Mapping[int, Tensor]
  ) -> list[Tensor]:
    """Those of `targets`. `seed` gives the gradient of what `run` returns, which is its last operation's result or a reshape.

    `transposed` has matrices that are transposed already, by their id. The others are transposed on the way.
    """
    self.moving, self.transposed = set(map(id, targets)), transposed
    try:
      gradient, last = seed(run()), self.steps[-1][0]
      found = {id(last): gradient.reshape(last.shape)}
      for result, rule in reversed(self.steps):
        for x, dx in rule(found.pop(id(result))):
          found[id(x)] = found[id(x)] + dx if id(x) in found else dx
      return [found[id(target)] for target in targets]
    finally:
      self.steps, self.moving, self.transposed = [], set(), {}


# T rows, K inputs, N outputs, P the ranks of an adapter
class RecordingKernels(Kernels):
  """Gains, shifts and gates are constants to it."""

  reads_blocks = False  # Quantised matrices are widened at load, since their blocks cannot be transposed.

  def __init__(self, inner: Kernels, tape: GradientTape):
    self.inner, self.backward, self.tape = inner, backward_of(inner), tape
    self.name, self.device, self.graphs, self.precision = inner.name, inner.device, inner.graphs, inner.precision

  def at(self, precision: Precision) -> Self:
    return type(self)(self.inner.at(precision), self.tape)

  def rehearsal(self) -> AbstractContextManager[object]:
    return self.inner.rehearsal()

  def bucket(self, rows: int, step: int) -> int:
    return self.inner.bucket(rows, step)

  def tensor(self, array: Array) -> Tensor:
    return self.inner.tensor(array)

  def matrix(self, weight: Array, bias: Array | None = None, *, swiglu: bool = False, input_rms: Array | None = None) -> Matrix:
    return self.inner.matrix(weight, bias, swiglu=swiglu)

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    back, tape, y_TN = self.backward, self.tape, self.inner.matmul(x_TK, matrix, fusion)
    adapter = matrix.adapter if isinstance(matrix, AdaptedMatrix) else None
    if adapter:
      low_TP, up_PN = back.matmul(x_TK, adapter.down_PK, turn_b=True), adapter.diagonal_PN().contiguous()
      y_TN = back.matmul(low_TP, up_PN if fusion.gate is None else up_PN * fusion.gate, onto=y_TN)

    def rule(dy_TN: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
      if fusion.residual is not None:
        yield fusion.residual, dy_TN
      dy_TN = dy_TN if fusion.gate is None else dy_TN * fusion.gate
      if adapter:
        d_low_TP = back.matmul(dy_TN, up_PN, turn_b=True)
        yield adapter.down_PK, back.matmul(d_low_TP, x_TK, turn_a=True)
        yield adapter.up_RN, adapter.up_gradient(back.matmul(low_TP, dy_TN, turn_a=True))
      if id(x_TK) in tape.moving:
        turned = tape.transposed[id(matrix)] if id(matrix) in tape.transposed else back.transposed(matrix, fusion.swiglu)
        dx_TK = back.swiglu(dy_TN, x_TK, matrix, turned) if fusion.swiglu else back.linear(dy_TN, matrix, turned)
        yield x_TK, back.matmul(d_low_TP, adapter.down_PK, onto=dx_TK) if adapter else dx_TK

    return tape.record(y_TN, (x_TK, fusion.residual, adapter.down_PK if adapter else None), rule)

  def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    def rule(dy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
      yield x, self.backward.rms_norm(dy, x, gain, epsilon)

    return self.tape.record(self.inner.rms_norm(x, gain, epsilon, shift), (x,), rule)

  def heads(
    self, x: Tensor, which: range, size: int, gain: Tensor | None = None, epsilon: float = 0, rope: Tensor | None = None
  ) -> Tensor:
    def rule(dy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
      yield x, self.backward.heads(dy, x, which, size, gain, epsilon, rope)

    return self.tape.record(self.inner.heads(x, which, size, gain, epsilon, rope), (x,), rule)

  def attention(
    self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int = UNLIMITED, ahead: int = UNLIMITED
  ) -> Tensor:
    inputs = q_HTD, k_GSD, v_GSD

    def rule(dy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
      return zip(inputs, self.backward.attention(dy, *inputs, length, behind, ahead), strict=True)

    return self.tape.record(self.inner.attention(*inputs, length, behind, ahead), inputs, rule)
