"""The norms of rows and of heads in the emulator, against numpy in FP64."""

import numpy as np
import pytest

from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.plain import Heads
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.gpu.emulator import emulating, rounded, to_host
from tests.ace_tiny.kernels.reference import normal
from tests.material import rel_rmse

LIMIT, TIE_LIMIT = 1e-6, 1e-4  # A value within FP32 rounding of a tie may round the other way in 16 bits.


@pytest.mark.parametrize(
  ("architecture", "precision", "rows", "width"),
  [("sm_89", "fp16", 3, 512), ("gfx1100", "bf16", 17, 96), ("gfx1200", "fp16", 2, 20), ("METAL", "fp16", 5, 64)],
)
def test_rows(architecture, precision, rows, width):
  x, gain, shift = normal(rows, width, scale=1e4), normal(width), normal(width, seed=1)
  gain[0] = 1e9  # FP16 saturates.
  with emulating(architecture) as faults:
    ops = GpuKernels(precision)
    narrow = to_host(ops.narrow_rms_norm(ops.floats(x), ops.floats(gain), 1e-6, ops.floats(shift)))
    exact = to_host(ops.rms_norm(ops.floats(x), ops.floats(gain), 1e-6))
  want = reference.rms_norm(x, gain)
  assert not faults
  for columns in slice(0, 1), slice(1, None):
    assert rel_rmse(exact[:, columns], want[:, columns]) < LIMIT
    assert rel_rmse(narrow[:, columns], rounded(want + shift, precision)[:, columns]) < TIE_LIMIT


@pytest.mark.parametrize(
  ("architecture", "precision", "counts", "size", "has_rope"),
  [
    ("sm_89", "fp16", (4, 2, 2), 128, True),
    ("gfx1100", "fp16", (3, 1, 1), 32, True),
    ("gfx1200", "bf16", (2, 2, 2), 96, True),
    ("METAL", "fp16", (1, 1, 1), 8, False),
  ],
)
def test_heads(architecture, precision, counts, size, has_rope):
  rows = 5
  x, gains, rope = normal(rows, sum(counts) * size), normal(2, size), normal(rows, size, seed=1)
  with emulating(architecture) as faults:
    ops = GpuKernels(precision)
    parts = [*(Heads(n, ops.floats(gain), rotated=True) for n, gain in zip(counts, gains, strict=False)), Heads(counts[2])]
    got = list(map(to_host, ops.split_heads(ops.floats(x), parts, size, 1e-6, ops.floats(rope) if has_rope else None)))

  *want, values = np.split(x.reshape(rows, -1, size).transpose(1, 0, 2), np.cumsum(counts[:2]))
  want = list(map(reference.rms_norm, want, gains))
  if has_rope:  # Value i and value i + size / 2 are one complex number.
    turned = [
      np.dot(np.stack(np.split(h, 2, -1), -1), [1, 1j]) * (rope[:, : size // 2] + 1j * rope[:, size // 2 :]) for h in want
    ]
    want = [np.concatenate([z.real, z.imag], -1) for z in turned]
  assert not faults
  for part, expected in zip(got, [*want, values], strict=True):
    assert rel_rmse(part, rounded(expected, precision)) < TIE_LIMIT


def test_a_width_that_is_not_whole_vectors_stays_plain():
  x, gain = normal(2, 6), normal(6)
  with emulating("sm_89"):
    ops = GpuKernels("fp16")
    got = to_host(ops.narrow_rms_norm(ops.floats(x), ops.floats(gain), 1e-6))
  assert rel_rmse(got, reference.rms_norm(x, gain)) < LIMIT
