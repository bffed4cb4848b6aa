"""The arithmetic that all cores can do when nothing waits for memory: the ceiling against which a kernel is judged."""

import time

import numpy as np

from ace_tiny.kernels import internals
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.runtime import source

ROUNDS = 1_000_000
REPEATS = 10


def peak_flops(ops: CpuKernels) -> float:
  """Per second, in the widest instruction that this processor has for the precision of `ops`."""
  isa, jobs = ops.isa, 4 * ops.threads
  packed = 4 if ops.precision == "int8" and isa.int8_dot else 2 if ops.precision == "bf16" and isa.bf16_dot else 1
  sums = isa.matmul_tile[0] * isa.matmul_tile[1]
  text = source(
    *("vectors.h", "dots.h", "peak.c"),
    **dict(NAME="peak", BUFFERS="float *out, const float *x", LANES=isa.lanes, OFFSET=isa.int8_offset),
    **dict(PACKED=packed, SUMS=sums, ROUNDS=ROUNDS),
  )
  x = ops.floats(np.ones(isa.lanes))
  run = ops.capture(lambda: internals.call_c("peak", text, (jobs, isa.lanes), [x], (jobs, 1, 1), 0).realize())
  times = []
  for _ in range(REPEATS):
    start = time.perf_counter()
    run()
    times.append(time.perf_counter() - start)
  return 2 * jobs * ROUNDS * sums * isa.lanes * packed / min(times)
