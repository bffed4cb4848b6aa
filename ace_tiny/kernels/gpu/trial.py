"""Times the matmul's variants on this card, on an MLP of the DiT's sizes, and chooses one for each size of result."""

import copy
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tinygrad import Device, Tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.gpu.tensor_cores import tensor_core
from ace_tiny.kernels.gpu.tiling import VARIANTS, MatmulShape, default_tiling, variant_tiling
from ace_tiny.kernels.plain import Kernels, Matrix
from ace_tiny.kernels.precision import PRECISIONS
from ace_tiny.kernels.quantization import ceil_div
from ace_tiny.system.usb_cards import DeviceLost

log = logging.getLogger(__name__)

TIMING_S = 3.0  # for all the variants together, without compiling them
MARGIN = 0.02  # the share of the MLP's time that a variant must save to replace the default
SPLIT_MARGIN = 0.05  # and that a split must save over all the others, since it changes the last bits of the results

# Only so much is uploaded, and then repeated on the device, because a card may be behind a slow link.
UPLOADED_OUTPUTS, UPLOADED_ROWS = 128, 61

Choice = tuple[str, str]  # a size of result, and the name of a variant
DEFAULT: Choice = ("", "")


class Mlp(NamedTuple):
  """The sizes of what is timed. The layers share their weights, which are too large for a card's cache."""

  rows: int
  width: int
  hidden: int
  layers: int


DIT_MLP = Mlp(rows=640, width=2048, hidden=6144, layers=8)  # The rows are those of the composer's usual window.


def fastest_variants(ops: Kernels, sizes: Mlp = DIT_MLP) -> dict[str, str]:
  """The name of the best variant for each size of result. A size that is left out keeps the default tiling."""
  run = _mlp(ops, sizes)
  graphs = {DEFAULT: _captured(ops, run, {})}
  want = graphs[DEFAULT]()
  for size, name in candidates(ops, sizes):
    graph = _captured(ops, run, {size: name})
    try:
      error = float(((graph() - want).square().sum() / want.square().sum()).sqrt().item())
    except DeviceLost:  # Nothing more can run.
      raise
    except Exception as fault:  # Whatever a compiler or driver raises, the default tiling still works.
      log.warning("The matmul's %s variant is not used, because it failed to run (%.200r).", name, fault)
      continue
    if error <= PRECISIONS[ops.precision].max_error:
      graphs[size, name] = graph
    else:
      log.warning("The matmul's %s variant is not used, because it differs from the default by %.1e.", name, error)
  return chosen(_best_times(graphs))


def candidates(ops: Kernels, sizes: Mlp) -> list[Choice]:
  """The variants that this card can run and that differ from the default. A split is of use only to a small result."""
  core, shared_bytes = tensor_core(ops.operand), internals.shared_memory_bytes()
  found = []
  for shape in MatmulShape(sizes.rows, 2 * sizes.hidden, 1, sizes.width), MatmulShape(sizes.rows, sizes.width, 1, sizes.hidden):
    for name, variant in VARIANTS.items():
      if (variant.asynchronous and not internals.has_async_copies()) or (variant.splits > 1 and shape.result_size == "large"):
        continue
      if variant_tiling(core, shape, shared_bytes, variant) not in (None, default_tiling(core, shape, shared_bytes)):
        found.append((shape.result_size, name))
  return list(dict.fromkeys(found))


def chosen(times_s: Mapping[Choice, float]) -> dict[str, str]:
  """The winners, from the time of the default and of each choice."""
  winners = {}
  for size in dict.fromkeys(size for size, _ in times_s if size):
    best = DEFAULT
    for splits, margin in (1, MARGIN), (2, SPLIT_MARGIN):
      rivals = [choice for choice in times_s if choice[0] == size and VARIANTS[choice[1]].splits == splits]
      fastest = min(rivals, key=times_s.__getitem__, default=best)
      best = fastest if times_s[fastest] <= (1 - margin) * times_s[best] else best
    if best != DEFAULT:
      winners[size] = best[1]
  return winners


def _best_times(graphs: Mapping[Choice, Callable[[], Tensor]]) -> dict[Choice, float]:
  """They take turns, so that a card that warms up or is shared slows them all alike."""
  best_s = dict.fromkeys(graphs, float("inf"))
  end_s = time.perf_counter() + TIMING_S
  while True:
    for choice, graph in graphs.items():
      start_s = time.perf_counter()
      graph()
      Device.default.synchronize()
      best_s[choice] = min(best_s[choice], time.perf_counter() - start_s)
    if time.perf_counter() >= end_s:
      return best_s


def _captured(ops: Kernels, run: Callable[[Kernels], Tensor], variants: Mapping[str, str]) -> Callable[[], Tensor]:
  other = copy.copy(ops)
  other.use_variants(variants)
  return other.capture(lambda: run(other))


def _mlp(ops: Kernels, sizes: Mlp) -> Callable[[Kernels], Tensor]:
  """Each layer waits for the one before, as in the model, or a graph would run them side by side."""
  rng = np.random.default_rng(0)

  def matrix(outputs: int, inputs: int, swiglu: bool) -> Matrix:
    part = ops.matrix(rng.standard_normal((UPLOADED_OUTPUTS, inputs), np.float32) * np.float32(inputs**-0.5), swiglu=swiglu)
    count = outputs // UPLOADED_OUTPUTS
    scales = None if part.scales is None else part.scales.repeat(count).contiguous().realize()
    return replace(part, data=part.data.repeat(count).contiguous().realize(), scales=scales, outputs=outputs)

  gate_up, down = matrix(2 * sizes.hidden, sizes.width, True), matrix(sizes.width, sizes.hidden, False)
  some_rows = ops.floats(rng.standard_normal((UPLOADED_ROWS, sizes.width), np.float32))
  x = some_rows.repeat(ceil_div(sizes.rows, UPLOADED_ROWS), 1)[: sizes.rows].clone().realize()
  gain = ops.floats(np.ones(sizes.width))

  def run(ops: Kernels) -> Tensor:
    h = x
    for _ in range(sizes.layers):
      hidden = ops.swiglu(ops.narrow_rms_norm(h, gain, 1e-6, gain), gate_up)
      h = ops.linear(hidden, down, gate=gain, residual=h).realize()
    return h

  return run
