"""The operations that a model is made of, in plain tinygrad.

This path runs on any back end, and is what a tuned subclass is checked against. Activations are FP32 rows, channels last.
On tensor cores only the operands of a matmul are narrow: sums, norms, softmax and the residual stream stay in FP32.
Tuned kernels may hand on such an operand already narrow: the result of `narrow_rms_norm`, `swiglu`, `heads` or `attention`.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from types import MappingProxyType
from typing import Self, TypeVar

import numpy as np
from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.llm.gguf import ggml_data_to_tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.graphs import Arguments, CapturedFunction, Result
from ace_tiny.kernels.precision import INT8_PRECISIONS, Precision
from ace_tiny.kernels.quantization import FORMATS, Array, Blocks, Storage, ceil_div, round_weights

Real = TypeVar("Real", Tensor, UOp)  # whole tensors, or single values inside a GPU kernel

HALF_MAX = 65504.0
UNLIMITED = 1 << 24  # a reach longer than any sequence
MAX_SCORES = 1 << 27  # Attention goes in blocks of queries past this, or a 600 s song would hold 3.6 GB of scores at once.
MASKED = -1e30  # Finite, since a row of minus infinities turns softmax into NaN.
CACHE_ALIGNMENT = 64  # A sequence starts at a multiple of this in a KV cache, and its sums then do not depend on where.
SYNC_UPLOAD_BYTES = 1 << 20  # CUDA keeps a pinned copy of each upload until the next wait, which would add up to the whole model.
NO_SPAN = (0, -1)  # of a row that is padding, which neither writes to the cache nor reads it


@dataclass(frozen=True)
class Matrix:
  """A weight matrix on the device. The layout of `data` belongs to the kernels that made it."""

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
  """The Snake activation: x + amplitude * sin(frequency * x)^2, channel by channel."""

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
  narrow_result: bool = False  # Only a matmul at this precision reads the result, so it may be in the operand type.


@dataclass(frozen=True)
class Heads:
  """Neighbouring heads of a row that are treated alike, such as its queries."""

  heads: int
  gain: Tensor | None = None  # of their RMS norm, if they have one
  rotated: bool = False


# T rows, S keys, K inputs, N outputs, H heads, G key heads, D head size
class Kernels:
  """The operations on one device at one precision. Models call only these, and tuned subclasses override them."""

  name = "plain"
  variants: Mapping[str, str] = MappingProxyType({})

  def __init__(self, precision: Precision = "auto", graphs: bool = True):
    self.device = Device.DEFAULT
    self.graphs = graphs
    self.precision = self._resolve(precision)

  def _resolve(self, precision: Precision) -> Precision:
    if precision in ("auto", "int16"):  # INT16 arithmetic exists only in the CPU's tuned kernels.
      return "fp16" if internals.has_tensor_cores(dtypes.half) else "fp32"
    return "int8-storage" if precision == "int8" else precision

  def at(self, precision: Precision) -> Self:
    """The same kernels, for a part of the model that needs another precision."""
    other = copy.copy(self)
    other.precision = self._resolve(precision)
    return other

  def at_16_bits(self) -> Self:
    """The 16-bit precision that is fastest here."""
    return self.at("fp16" if self._resolve("auto") != "bf16" and internals.supports(dtypes.half) else "bf16")

  @property
  def operand(self) -> DType:
    """The type in which the factors of a matmul are multiplied."""
    narrow = dtypes.bfloat16 if self.precision == "bf16" else dtypes.half
    return narrow if self.precision != "fp32" and internals.has_tensor_cores(narrow) else dtypes.float

  def capture(self, function: Callable[Arguments, Result]) -> CapturedFunction[Arguments, Result]:
    """Compile `function` once for each set of shapes, and replay it afterwards."""
    return CapturedFunction(function, batched=self.graphs)

  def warmup(self) -> AbstractContextManager[object]:
    """Work inside it is done only to compile and capture it, and its results may mean nothing.

    A GPU runs it all the same, so that a hang comes now and not in the middle of the music. A CPU would take minutes.
    """
    return internals.watch_launches(execute=False) if self.device == "CPU" else nullcontext()

  def bucket(self, rows: int, step: int) -> int:
    """The length to pad `rows` to, so that few shapes are compiled."""
    return ceil_div(rows, step) * step

  def fallback(self) -> Self | None:
    """Other tuned kernels, to try if these fail their first-use trial."""
    return None

  def time_variants(self) -> dict[str, str]:
    """Where a kernel has several forms, time them on this device, and name the fastest for each kind of work."""
    return {}

  def use_variants(self, variants: Mapping[str, str]) -> None:
    """Use what `time_variants` chose, now or in an earlier run."""
    self.variants = variants

  # Loading

  def tensor(self, array: Array) -> Tensor:
    """Upload an array to the device."""
    tensor = Tensor(np.require(array, requirements=["C", "W"])).realize()  # Some drivers copy only from writable memory.
    if array.nbytes >= SYNC_UPLOAD_BYTES:
      Device[self.device].synchronize()
    return tensor

  def floats(self, array: Array) -> Tensor:
    """Upload an array as FP32."""
    return self.tensor(array.astype(np.float32, copy=False))

  def matrix(self, weight: Array, bias: Array | None = None, *, swiglu: bool = False, input_rms: Array | None = None) -> Matrix:
    """Quantize and upload weights of [outputs, inputs] or [outputs, taps, inputs].

    For `swiglu` they are the gate's rows and then the others.
    `input_rms` is the usual size of each input. Only INT8 arithmetic, which rounds the inputs too, has a use for it.
    """
    weight = weight.reshape(len(weight), -1, weight.shape[-1])
    data, storage, scales = round_weights(weight, self.precision)
    return Matrix(self.tensor(data), storage, *weight.shape, bias=self._optional(bias), scales=self._optional(scales))

  @property
  def reads_blocks(self) -> bool:
    """Whether `block_matrix` may be called. The INT8 precisions round all weights in their own way."""
    return self.precision not in INT8_PRECISIONS

  def block_matrix(self, parts: Sequence[Blocks], bias: Array | None = None, *, swiglu: bool = False) -> Matrix:
    """The rows of all the parts, kept in their own bytes. Parts of several formats go only into a bare `linear`."""
    matrix = None
    for kind, same in groupby(reversed(parts), lambda part: part.kind):
      blocks = Blocks(kind, np.concatenate([part.data for part in reversed(list(same))]))
      matrix = replace(self._block_matrix(blocks, bias, swiglu), beside=matrix)
    assert matrix and not (matrix.beside and (swiglu or bias is not None))
    return matrix

  def _block_matrix(self, blocks: Blocks, bias: Array | None, swiglu: bool) -> Matrix:
    outputs, inputs = blocks.shape
    return Matrix(self.tensor(blocks.data.ravel()), "f32", outputs, 1, inputs, self._optional(bias), blocks=blocks.kind)

  def _optional(self, array: Array | None) -> Tensor | None:
    return None if array is None else self.floats(array)

  # Matmuls

  def linear(self, x_TK: Tensor, matrix: Matrix, *, gate: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """residual + gate * (x W' + b)"""
    y_TN = self.matmul(x_TK, matrix, Fusion(gate=gate, residual=residual))
    return y_TN.cat(self.linear(x_TK, matrix.beside), dim=1).contiguous() if matrix.beside else y_TN

  def swiglu(self, x_TK: Tensor, matrix: Matrix) -> Tensor:
    """silu(x G') * (x U'), for a matrix that was loaded with `swiglu`."""
    return self.matmul(x_TK, matrix, Fusion(swiglu=True, narrow_result=True))

  def matmul(self, x_TK: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    """x W' with all that `fusion` asks for. Every linear layer and convolution comes down to this."""
    if fusion.snake:
      x_TK = apply_snake(x_TK, fusion.snake.frequency, fusion.snake.amplitude)

    # Each matmul is fenced by contiguous(), or tinygrad fuses it with a neighbour and it misses the tensor cores.
    x_TK = self.narrowed(x_TK.pad((0, 0, fusion.padding, fusion.padding))).contiguous()
    weight = self._weight(matrix)
    if matrix.taps == 1:
      y_TN = x_TK.matmul(weight[:, 0].T, dtype=dtypes.float)
    else:
      y_TN = x_TK.T[None].conv2d(weight.transpose(1, 2), dilation=fusion.dilation, dtype=dtypes.float)[0].T
    y_TN = y_TN.contiguous()

    if matrix.scales is not None:
      y_TN = y_TN * matrix.scales
    if matrix.bias is not None:
      y_TN = y_TN + matrix.bias
    if fusion.swiglu:
      gate_TN, up_TN = y_TN.chunk(2, dim=1)
      y_TN = gate_TN.silu() * up_TN
    if fusion.gate is not None:
      y_TN = y_TN * fusion.gate
    if fusion.residual is not None:
      y_TN = (y_TN + fusion.residual).contiguous()
    return y_TN.flatten()[fusion.crop : -fusion.crop].reshape(-1, matrix.outputs) if fusion.crop else y_TN

  def two_matmuls(self, x_TK: Tensor, first: tuple[Matrix, Fusion], second: tuple[Matrix, Fusion]) -> Tensor:
    """One after the other. The second is pointwise, and neither is cropped or gated by SwiGLU."""
    return self.matmul(self.matmul(x_TK, *first), *second)

  def _weight(self, matrix: Matrix) -> Tensor:
    """Widened as it is read, so memory holds only the stored form."""
    if matrix.blocks:
      widened = ggml_data_to_tensor(matrix.data, matrix.outputs * matrix.inputs, FORMATS[matrix.blocks].ggml_type)
      return self.narrowed(widened.reshape(matrix.outputs, 1, matrix.inputs)).contiguous()
    if matrix.storage != "bf16":
      return matrix.data.cast(self.operand)
    if self.operand == dtypes.bfloat16:
      return matrix.data.bitcast(dtypes.bfloat16)
    return (matrix.data.cast(dtypes.uint32) << 16).bitcast(dtypes.float).cast(self.operand)

  def narrowed(self, x: Tensor) -> Tensor:
    """Cast to the operand type. Without tensor cores it is still rounded to FP16, so any CPU can gate a GPU's arithmetic."""
    if x.dtype == self.operand != dtypes.float:
      return x
    if self.operand == dtypes.float and self.precision in ("fp16", "int8-storage") and internals.supports(dtypes.half):
      return saturating_cast(x, dtypes.half).contiguous().float()  # Within one kernel the two casts would cancel.
    return saturating_cast(x, self.operand)

  # Norms and attention

  def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    """x / rms(x) * gain + shift, over the last axis."""
    y = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain
    return y if shift is None else y + shift

  def narrow_rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, shift: Tensor | None = None) -> Tensor:
    """`rms_norm`, where only matmuls at this precision read the result, so that it may be in the operand type."""
    return self.rms_norm(x, gain, epsilon, shift)

  def tanh_norm(self, x_TW: Tensor, terms_3W: Tensor) -> Tensor:
    """tanh(x * slope) * gain + shift, where those three are the terms. It stands where a norm would, and needs no sum."""
    slope_W, gain_W, shift_W = unstack(terms_3W)
    return (x_TW * slope_W).tanh() * gain_W + shift_W

  def split_heads(self, x: Tensor, parts: Sequence[Heads], size: int, epsilon: float, rope: Tensor | None = None) -> list[Tensor]:
    """`heads` of each of the parts, which lie side by side in the rows of x. Without `rope` none is rotated."""
    edges = pairwise(accumulate((part.heads for part in parts), initial=0))
    return [
      self.heads(x, range(*edge), size, part.gain, 0 if part.gain is None else epsilon, rope if part.rotated else None)
      for part, edge in zip(parts, edges, strict=True)
    ]

  def heads(
    self, x: Tensor, which: range, size: int, gain: Tensor | None = None, epsilon: float = 0, rope: Tensor | None = None
  ) -> Tensor:
    """Some of the heads in each row, as [H, T, D] for `attention`: RMS-normed by `gain`, then rotated by `rope`.

    `rope` is [T, D], the cosines and then the sines. Value i of a head pairs with value i + D/2.
    """
    x_HTD = x[:, which.start * size : which.stop * size].reshape(-1, len(which), size).transpose(0, 1)
    if gain is not None:
      x_HTD = Kernels.rms_norm(self, x_HTD, gain, epsilon)
    if rope is not None:
      (a, b), (cos, sin) = x_HTD.chunk(2, dim=-1), rope.chunk(2, dim=-1)
      x_HTD = (a * cos - b * sin).cat(b * cos + a * sin, dim=-1)
    return self.narrowed(x_HTD).contiguous()

  def attention(
    self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, behind: int = UNLIMITED, ahead: int = UNLIMITED
  ) -> Tensor:
    """Windowed grouped-query attention, as [T, H * D].

    Query t sees keys t - behind to t + ahead, out of the first `length` (one int32, at least 1).
    Consecutive query heads share a key head. A query that sees no key is padding: its row is finite, and means nothing.
    With several lengths, the queries and the keys are that many sequences, one after another, each padded to the same size.
    """
    if (count := len(length)) > 1:
      each = zip(*(x.chunk(count, dim=1) for x in (q_HTD, k_GSD, v_GSD)), length.chunk(count), strict=True)
      mixed = [Kernels.attention(self, q.contiguous(), k.contiguous(), v.contiguous(), n, behind, ahead) for q, k, v, n in each]
      return Tensor.cat(*(part.contiguous().realize() for part in mixed)).contiguous()

    heads, queries, _ = sizes(q_HTD)
    keys = sizes(k_GSD)[1]
    rows = max(64, MAX_SCORES // (heads * keys) // 64 * 64)
    parts = []
    for first in range(0, queries, rows):
      seen = attention_mask(range(first, min(first + rows, queries)), keys, length, behind, ahead)
      if rows >= queries:
        return self._masked_attention(q_HTD, k_GSD, v_GSD, seen)
      parts.append(self._masked_attention(q_HTD[:, first : first + rows].contiguous(), k_GSD, v_GSD, seen).contiguous().realize())
    return Tensor.cat(*parts).contiguous()

  def capped_attention(self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, length: Tensor, cap: float) -> Tensor:
    """Attention to the first `length` keys, with each score s bent to cap * tanh(s / cap). It is not tuned: texts are short."""
    return self._masked_attention(q_HTD, k_GSD, v_GSD, Tensor.arange(sizes(k_GSD)[1]) < length, cap)

  # Decoding

  @property
  def cached_bytes(self) -> int:
    """The size of one number in a KV cache."""
    return self.operand.itemsize

  def kv_cache(self, groups: int, cells: int, size: int) -> tuple[Tensor, ...]:
    """Room for one layer's keys and values. All sequences share its cells, and each has a run of them."""
    return tuple(Tensor.zeros(groups, cells, size, dtype=self.operand).contiguous().realize() for _ in "kv")

  def cached_attention(self, q_HTD: Tensor, k_GTD: Tensor, v_GTD: Tensor, cache: tuple[Tensor, ...], spans_T2: Tensor) -> Tensor:
    """Causal attention through a KV cache, as [T, H * D].

    A row's span is its sequence's first cell and its own. Its key and value go there, and it sees the span.
    So one call may hold a token of each of several sequences, many tokens of one, or any mixture.
    """
    k_GSD, v_GSD = cache
    cell = Tensor.arange(sizes(k_GSD)[1])
    first_T1, own_T1 = spans_T2.chunk(2, dim=1)
    written_ST1 = (cell == own_T1).T[..., None]
    for kept_GSD, new_GTD in (k_GSD, k_GTD), (v_GSD, v_GTD):
      placed_GSD = written_ST1.where(new_GTD[:, None], 0).sum(2).cast(kept_GSD.dtype)
      kept_GSD.assign(written_ST1.any(1).where(placed_GSD, kept_GSD)).realize()
    return self._masked_attention(q_HTD, k_GSD, v_GSD, (cell >= first_T1) & (cell <= own_T1))

  def _masked_attention(self, q_HTD: Tensor, k_GSD: Tensor, v_GSD: Tensor, seen_TS: Tensor, cap: float = 0) -> Tensor:
    (heads, queries, size), (groups, keys, _) = map(sizes, (q_HTD, k_GSD))
    scores = q_HTD.reshape(groups, -1, size).matmul(k_GSD.transpose(1, 2), dtype=dtypes.float).contiguous()
    scores = scores.reshape(heads, queries, keys) * size**-0.5
    weights = seen_TS.where((scores / cap).tanh() * cap if cap else scores, MASKED).softmax(-1)
    mixed = self.narrowed(weights).reshape(groups, -1, keys).contiguous().matmul(v_GSD, dtype=dtypes.float).contiguous()
    return mixed.reshape(heads, queries, size).transpose(0, 1).reshape(queries, -1)


def attention_mask(queries: range, keys: int, length: Tensor, behind: int, ahead: int) -> Tensor:
  """Which keys each query sees. It broadcasts to [T, S]."""
  key = Tensor.arange(keys)
  if min(behind, ahead) >= UNLIMITED:
    return key < length
  gap = key - Tensor.arange(queries.start, queries.stop)[:, None]
  return (key < length) & (gap >= -behind) & (gap <= ahead)


def apply_snake(x: Real, frequency: Real, amplitude: Real) -> Real:
  return x + amplitude * sin_squared(frequency * x)


def saturating_cast(x: Real, dtype: DType) -> Real:
  """Cast to `dtype`. FP16 saturates, since one infinity would turn a whole section into NaN."""
  if dtype == dtypes.half:
    x = (x > HALF_MAX).where(HALF_MAX, (x < -HALF_MAX).where(-HALF_MAX, x))
  return x.cast(dtype)


def sin_squared(x: Real) -> Real:
  """To 1e-7, by a series on the nearest half turn. Tensor.sin is many times slower, both to compile and to run."""
  turns = (x * (1 / math.pi)).abs()
  r = turns - (turns + 0.5).cast(dtypes.int32).float()
  z = r * r
  return (
    r * (3.14159265 + z * (-5.16771276 + z * (2.55016332 + z * (-0.59925219 + z * (0.08205038 - z * 0.00702836)))))
  ).square()


def unstack(x: Tensor) -> list[Tensor]:
  """Split along the first axis."""
  return [x[i] for i in range(len(x))]


def sizes(x: Tensor) -> tuple[int, ...]:
  """The shape, which here is never symbolic."""
  return tuple(int(size) for size in x.shape)


def present(buffers: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
  """Those of a kernel's optional buffers that are given."""
  return {name: tensor for name, tensor in buffers.items() if tensor is not None}
