"""Attention in the emulator, against numpy in FP64 on the same rounded operands."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.plain import UNLIMITED
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.gpu.emulator import emulating, to_host
from tests.material import rel_rmse

LIMITS = {"fp16": 2**-11, "bf16": 2**-8}  # The softmax weights and the result are rounded to the operands' type.


def attend(architecture, precision, heads, queries, keys, length, size=32, behind=UNLIMITED, ahead=UNLIMITED, **emulation):
  """The error of the queries that see a key, and the emulator's faults. `heads` counts the queries' and the keys'."""
  rng, narrow = np.random.default_rng(queries), bfloat16 if precision == "bf16" else np.float16
  shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, size)
  q, k, v = ((2 * rng.standard_normal(shape)).astype(narrow) for shape in shapes)
  k[:, length:] = v[:, length:] = np.nan

  with emulating(architecture, **emulation) as faults:
    ops = GpuKernels(precision)
    operands = (ops.tensor(x.view(np.uint16)).bitcast(ops.operand) for x in (q, k, v))
    got = to_host(ops.attention(*operands, ops.tensor(np.array([length], np.int32)), behind, ahead))

  want = reference.attention(*(x.astype(np.float64) for x in (q[:, : length + behind], k, v)), length, behind, ahead)
  assert np.isfinite(got).all()
  return rel_rmse(got[: len(want)], want), faults


@pytest.mark.parametrize(
  ("architecture", "precision", "case"),
  [
    ("sm_89", "fp16", {"heads": (4, 2), "queries": 3, "keys": 9, "length": 7}),
    (
      "sm_89",
      "bf16",
      {"heads": (1, 1), "queries": 70, "keys": 70, "length": 50, "behind": 5, "ahead": 3},
    ),
    ("gfx1100", "fp16", {"heads": (1, 1), "queries": 45, "keys": 45, "length": 45, "ahead": 0}),
    ("gfx1200", "bf16", {"heads": (1, 1), "queries": 67, "keys": 67, "length": 66, "behind": 9, "ahead": 9}),
    ("gfx1200", "fp16", {"heads": (1, 1), "queries": 5, "keys": 20, "length": 19, "size": 128}),
    ("METAL", "fp16", {"heads": (1, 1), "queries": 19, "keys": 45, "length": 41}),
  ],
)
def test_matches_numpy(architecture, precision, case):
  error, faults = attend(architecture, precision, **case)
  assert not faults
  assert error < LIMITS[precision]


def test_each_sequence_of_a_batch_sees_only_its_own_keys():
  rng, lengths = np.random.default_rng(0), [7, 3]
  q, k, v = (rng.standard_normal((heads, 2, rows, 32)).astype(np.float16) for heads, rows in ((4, 3), (2, 9), (2, 9)))
  with emulating("sm_89") as faults:
    ops = GpuKernels("fp16")
    got = to_host(ops.attention(*(ops.tensor(x.reshape(len(x), -1, 32)) for x in (q, k, v)), ops.tensor(np.int32(lengths))))
  want = [reference.attention(*(np.float64(x[:, i]) for x in (q, k, v)), n, UNLIMITED, UNLIMITED) for i, n in enumerate(lengths)]
  assert not faults and rel_rmse(got, np.concatenate(want)) < LIMITS["fp16"]


def test_the_race_detector_sees_a_missing_barrier():
  assert attend("METAL", "fp16", heads=(1, 1), queries=19, keys=45, length=9, ignored_barrier=1)[1] == {"race"}
