"""The planner's Qwen3 on a device, extending several sequences at once through a KV cache."""

import gc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.checkpoint import NetworkWeights, device_bytes
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.kernels import memory
from ace_tiny.kernels.matrix import Matrix
from ace_tiny.kernels.plain import CACHE_ALIGNMENT, NO_SPAN, Kernels
from ace_tiny.models.layers import Layer, Positions, RmsNorm, rope_table
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

TABLE = "embed_tokens.weight"
BULK_ROWS = 64  # Prompts are read this many tokens at a time, so their length compiles nothing.
CELLS_STEP = 1024

# T rows, W model width, V rows of the head


@dataclass(frozen=True)
class Cached(Positions):
  """Rows that continue sequences. Here `length` is [T, 2]: the first cell of each row's sequence, and its own."""

  cache: tuple[Tensor, ...]

  def attend(self, ops: Kernels, q_HTD: Tensor, k_GTD: Tensor, v_GTD: Tensor, behind: int, ahead: int) -> Tensor:
    return ops.cached_attention(q_HTD, k_GTD, v_GTD, self.cache, self.length)


class PlannerNetwork:
  def __init__(self, part: NetworkWeights[TextConfig], ops: Kernels, check_in: Callable[[int, int], None]):
    """`check_in` is told how many of the layers are loaded. It may raise, to cancel."""
    # Decoding waits for memory, not for arithmetic, so rounding the activations to 8 bits would gain nothing.
    ops = ops.at("int8-storage") if ops.precision == "int8" else ops
    self._part, self._ops, self._w, c = part, ops, Weights(part, ops), part.config
    memory.require(device_bytes(part, part.shapes, ops), f"The planner at --precision {ops.precision}")
    self.layers = []
    for i in range(c.num_hidden_layers):
      check_in(i, c.num_hidden_layers)
      self.layers.append(Layer(self._w / "layers" / i, c, window=None, causal=True))
    self.norm = RmsNorm(self._w / "norm", c)
    self._heads: dict[range, Matrix] = {}
    self._run, self._project = ops.capture(self._hidden), ops.capture(self._logits)
    self._caches: list[tuple[Tensor, ...]] = []
    self._cells = 0
    self._runs: list[range] = []  # each sequence's cells
    self._lengths: list[int] = []

  def _hidden(self, x_TW: Tensor, rope_TD: Tensor, spans_T2: Tensor, caches: list[tuple[Tensor, ...]]) -> Tensor:
    for layer, cache in zip(self.layers, caches, strict=True):
      x_TW = layer(x_TW, Cached(rope_TD, spans_T2, cache)).realize()
    return x_TW

  def _logits(self, x_TW: Tensor, head: Matrix) -> Tensor:
    return self._ops.linear(self.norm(x_TW), head).realize()

  def close(self) -> None:
    """The graphs refer back to this object, so dropping it would free nothing until Python next looks for cycles."""
    vars(self).clear()
    gc.collect()
    memory.release_spare()

  def start(self, most_tokens: Sequence[int]) -> None:
    """Forget all sequences, and make room for these."""
    sizes = [math.ceil(count / CACHE_ALIGNMENT) * CACHE_ALIGNMENT for count in most_tokens]
    self._runs = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    self._lengths = [0] * len(sizes)
    cells = math.ceil(sum(sizes) / CELLS_STEP) * CELLS_STEP
    if not cells <= self._cells <= 4 * cells:  # Each size is another graph, so one that fits is kept.
      c, ops = self._part.config, self._ops
      self._caches, self._cells = [], 0
      memory.release_spare()
      values = 2 * c.num_hidden_layers * c.num_key_value_heads * c.head_dim * cells
      memory.require(values * ops.cached_bytes, f"The planner's cache of {cells:,} tokens")
      self._caches, self._cells = [ops.kv_cache(c.num_key_value_heads, cells, c.head_dim) for _ in self.layers], cells

  def extend(self, appended: Mapping[int, Sequence[int]], head: range, check_in: Callable[[], None]) -> dict[int, Floats]:
    """Append tokens to some of the sequences. For each of those, the logits of the next token being one of `head`."""
    width = 1 << (len(self._runs) - 1).bit_length()
    early = [(sequence, token) for sequence, tokens in appended.items() for token in tokens[:-1]]
    while early:
      rows = BULK_ROWS if len(early) > 2 * width else width
      self._step(early[:rows], rows)
      del early[:rows]
      check_in()
    if head not in self._heads:
      self._heads[head] = self._w.table(TABLE, slice(head.start, head.stop))
    hidden_TW = self._step([(sequence, tokens[-1]) for sequence, tokens in appended.items()], width)
    return dict(zip(appended, self._project(hidden_TW, self._heads[head]).numpy(), strict=False))

  def _step(self, tokens: Sequence[tuple[int, int]], rows: int) -> Tensor:
    x, positions = np.zeros((rows, self._part.config.hidden_size), np.float32), np.zeros(rows, np.int32)
    x[: len(tokens)] = self._part.rows(TABLE, [token for _, token in tokens])
    spans = np.array([NO_SPAN] * rows, np.int32)
    for row, (sequence, _) in enumerate(tokens):
      positions[row] = position = self._lengths[sequence]
      spans[row] = self._runs[sequence][0], self._runs[sequence][position]
      self._lengths[sequence] += 1
    rope_TD = self._ops.floats(rope_table(self._part.config, positions))
    return self._run(self._ops.floats(x), rope_TD, self._ops.tensor(spans), self._caches)
