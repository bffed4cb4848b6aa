"""Runs the planner's Qwen3 on a device, and extends several sequences at once through a KV cache."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.checkpoint import NetworkWeights, device_bytes
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.errors import Setting
from ace_tiny.kernels import memory
from ace_tiny.kernels.plain import CACHE_ALIGNMENT, NO_SPAN, Kernels, Matrix
from ace_tiny.models.layers import Layer, Positions, RmsNorm, rope_table
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

EMBEDDINGS = "embed_tokens.weight"
PREFILL_ROWS = 64  # Prompts are read this many tokens at a time, so their length compiles nothing.
CELLS_STEP = 1024

# T rows, W model width, V rows of the head


@dataclass(frozen=True)
class CachedPositions(Positions):
  """Rows that continue sequences. Here `length` is [T, 2]: the first cell of each row's sequence, and its own."""

  cache: tuple[Tensor, ...]

  def attend(self, ops: Kernels, q_HTD: Tensor, k_GTD: Tensor, v_GTD: Tensor, behind: int, ahead: int) -> Tensor:
    return ops.cached_attention(q_HTD, k_GTD, v_GTD, self.cache, self.length)


class PlannerNetwork:
  """The Qwen3 decoder with its KV cache. Call `start` with the sizes of the sequences, and then `extend` them."""

  def __init__(self, stored: NetworkWeights[TextConfig], ops: Kernels, on_layer: Callable[[int, int], None]):
    """`on_layer` is told how many of the layers are loaded. It may raise, to cancel."""
    # Decoding waits for memory, not for arithmetic, so rounding the activations to 8 bits would gain nothing.
    self._ops = ops = ops.at("int8-storage") if ops.precision == "int8" else ops
    self._stored = stored
    self._weights = Weights(stored, ops)
    memory.require(device_bytes(stored, stored.shapes, ops), "The planner at ", Setting("precision", ops.precision))

    self.layers = []
    for i in range(stored.config.num_hidden_layers):
      on_layer(i, stored.config.num_hidden_layers)
      self.layers.append(Layer(self._weights / "layers" / i, stored.config, window=None, causal=True))
    self.norm = RmsNorm(self._weights / "norm", stored.config)
    self._heads: dict[range, Matrix] = {}
    self._hidden_graph = ops.capture(self._hidden)
    self._logits_graph = ops.capture(self._logits)

    self._caches: list[tuple[Tensor, ...]] = []
    self._cells = 0
    self._sequence_cells: list[range] = []
    self._lengths: list[int] = []

  def _hidden(self, x_TW: Tensor, rope_TD: Tensor, spans_T2: Tensor, caches: list[tuple[Tensor, ...]]) -> Tensor:
    for layer, cache in zip(self.layers, caches, strict=True):
      x_TW = layer(x_TW, CachedPositions(rope_TD, spans_T2, cache)).realize()
    return x_TW

  def _logits(self, x_TW: Tensor, head: Matrix) -> Tensor:
    return self._ops.linear(self.norm(x_TW), head).realize()

  def close(self) -> None:
    """Frees the memory. The graphs refer back to this object, so dropping it frees nothing until Python looks for cycles."""
    vars(self).clear()
    memory.collect_garbage()

  def start(self, max_tokens: Sequence[int]) -> None:
    """Forgets all sequences, and makes room for new ones of these sizes."""
    sizes = [math.ceil(count / CACHE_ALIGNMENT) * CACHE_ALIGNMENT for count in max_tokens]
    self._sequence_cells = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    self._lengths = [0] * len(sizes)
    cells = math.ceil(sum(sizes) / CELLS_STEP) * CELLS_STEP
    if not cells <= self._cells <= 4 * cells:  # Each size is another graph, so one that fits is kept.
      config = self._stored.config
      self._caches, self._cells = [], 0
      memory.release_spare()
      values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * cells
      memory.require(values * self._ops.cached_bytes, f"The planner's cache of {cells:,} tokens")
      self._caches = [self._ops.kv_cache(config.num_key_value_heads, cells, config.head_dim) for _ in self.layers]
      self._cells = cells

  def extend(self, appended: Mapping[int, Sequence[int]], head: range, on_pass: Callable[[], None]) -> dict[int, Floats]:
    """Appends tokens to some of the sequences. Returns, for each of those, the next token's logits among `head`."""
    width = 1 << (len(self._sequence_cells) - 1).bit_length()
    prefill = [(sequence, token) for sequence, tokens in appended.items() for token in tokens[:-1]]
    while prefill:
      rows = PREFILL_ROWS if len(prefill) > 2 * width else width
      self._step(prefill[:rows], rows)
      del prefill[:rows]
      on_pass()

    if head not in self._heads:
      self._heads[head] = self._weights.table(EMBEDDINGS, slice(head.start, head.stop))
    hidden_TW = self._step([(sequence, tokens[-1]) for sequence, tokens in appended.items()], width)
    return dict(zip(appended, self._logits_graph(hidden_TW, self._heads[head]).numpy(), strict=False))

  def _step(self, tokens: Sequence[tuple[int, int]], rows: int) -> Tensor:
    """Runs one pass over (sequence, token) pairs, padded to `rows`."""
    x = np.zeros((rows, self._stored.config.hidden_size), np.float32)
    x[: len(tokens)] = self._stored.rows(EMBEDDINGS, [token for _, token in tokens])
    positions = np.zeros(rows, np.int32)
    spans = np.array([NO_SPAN] * rows, np.int32)
    for row, (sequence, _) in enumerate(tokens):
      positions[row] = position = self._lengths[sequence]
      spans[row] = self._sequence_cells[sequence][0], self._sequence_cells[sequence][position]
      self._lengths[sequence] += 1
    rope_TD = self._ops.floats(rope_table(self._stored.config, positions))
    return self._hidden_graph(self._ops.floats(x), rope_TD, self._ops.tensor(spans), self._caches)
