"""Attention through the KV cache, against its definition."""

import numpy as np
import pytest

from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.plain import NO_SPAN
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.reference import normal
from tests.material import rel_rmse

FIRST_CELLS, LENGTHS, ROWS = (128, 0), (90, 21), 40


@pytest.mark.parametrize(
  ("kernels", "precision", "limit"), [("tuned", "fp32", 3e-6), ("tuned", "bf16", 2e-3), ("plain", "fp32", 3e-6)]
)
def test_interleaved_sequences_equal_causal_attention_on_each(kernels, precision, limit):
  ops = open_kernels(precision, kernels)
  q, (k, v) = normal(2, 6, 90, 22, scale=3), normal(2, 2, 2, 90, 22)
  order = sorted(((s, t) for s, length in enumerate(LENGTHS) for t in range(length)), key=lambda at: at[1] / LENGTHS[at[0]])
  cache, step, got = ops.kv_cache(2, 256, 22), ops.capture(ops.cached_attention), np.zeros((2, 90, 6 * 22))
  for start in range(0, len(order), ROWS - 3):
    rows = order[start : start + ROWS - 3]
    s, t = np.transpose(rows + [(0, 0)] * (ROWS - len(rows)))
    spans = [(FIRST_CELLS[s], FIRST_CELLS[s] + t) for s, t in rows] + [NO_SPAN] * (ROWS - len(rows))
    mixed = step(*(ops.floats(x[s, :, t].swapaxes(0, 1)) for x in (q, k, v)), cache, ops.tensor(np.int32(spans))).numpy()
    assert np.isfinite(mixed).all()
    got[s[: len(rows)], t[: len(rows)]] = mixed[: len(rows)]
  for s, length in enumerate(LENGTHS):
    assert rel_rmse(got[s, :length], reference.attention(q[s, :, :length], k[s], v[s], length, ahead=0)) < limit
