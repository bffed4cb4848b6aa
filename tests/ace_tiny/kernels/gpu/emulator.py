"""tinygrad's Python emulator, watched for what it would forgive. It runs a block's threads in lockstep on zeroed memory, so a
missing barrier or a read of unwritten shared memory would give the right numbers there, and wrong ones on a GPU.

It knows nothing of NVIDIA's asynchronous copies. Here one lands at once, which is the earliest it may, and counts as written
only when it is awaited, which is the latest.
"""

import contextlib
import itertools
import math
import re
from collections import defaultdict, deque
from unittest import mock

import numpy as np
from ml_dtypes import bfloat16
from tinygrad import Context, UOp, dtypes
from tinygrad.dtype import AddrSpace, truncate
from tinygrad.runtime import ops_python
from tinygrad.uop.ops import Ops, python_alu

from ace_tiny.kernels import internals

SHARED_BYTES = {"sm": 48 << 10, "gf": 64 << 10, "ME": 32 << 10}  # what the real renderers allow a block


class RaceDetector(list):
  """Stands in for a kernel's list of UOps, to see which one is running."""

  def __init__(self, uops, threads, faults, ignored_barrier, extra_pending):
    super().__init__(step for u in uops for step in self.emulated(u))
    self.count, self.faults, self.extra_pending = threads, faults, extra_pending
    self.barriers = [u for u in uops if u.op is Ops.BARRIER]
    if self.barriers and ignored_barrier is not None:
      del self.barriers[ignored_barrier]

  @staticmethod
  def emulated(u):
    if u.op is not Ops.CUSTOM:
      return [u]
    if not u.src:
      return [UOp(Ops.NOOP, tag=u.arg)]
    loaded = u.src[1].load()
    return [loaded, u.src[0].store(loaded).rtag("async")]

  def __getitem__(self, place):
    u = super().__getitem__(place)
    if place == 0:
      self.written, self.batches, self.in_flight = set(), deque([[]]), set()
    if place == 0 or u in self.barriers:
      self.readers, self.writers = defaultdict(set), defaultdict(set)
    if u.op is Ops.NOOP and "commit_group" in str(u.tag):
      self.batches.append([])
    if u.op is Ops.NOOP and (wait := re.search(r"wait_group (\d)", str(u.tag))):
      while len(self.batches) - 1 > int(wait[1]) + self.extra_pending:
        for word, thread in self.batches.popleft():
          self.in_flight.discard(word)
          self.writers[word].add(thread)
    self.shared = u.op in (Ops.LOAD, Ops.STORE) and u.src[0].addrspace is AddrSpace.LOCAL
    self.is_async = u.tag == "async"
    self.threads = itertools.cycle(range(self.count))  # Every thread takes part in every access to shared memory, in turn.
    return u

  def access(self, memory, index, writing):
    if not self.shared:
      return
    place, thread = (id(memory), index), next(self.threads)
    if (self.writers[place] | self.readers[place] if writing else self.writers[place]) - {thread}:
      self.faults.add("race")
    if place in self.in_flight:
      self.faults.add("not awaited")
    if writing:
      self.written.add(place)
    elif place not in self.written:
      self.faults.add("unwritten")
    if self.is_async:
      self.in_flight.add(place)
      self.batches[-1].append((place, thread))
    (self.writers if writing else self.readers)[place].add(thread)


def warp_matmul(operands, threads, lanes, depth, *layout):
  """tinygrad's model of a tensor core, by its own layout functions, but reading each factor once where it reads it 16 times."""
  (a, b, sums), (*_, a_at, b_at, place_of) = operands, layout
  places = np.array([[place_of(lane, element) for lane in range(lanes)] for element in range(len(sums))])
  columns, rows = places.max((0, 1)) + 1
  products = []
  for warp in range(0, threads, lanes):
    left = np.array([[a_at(a, k, row, warp) for k in range(depth)] for row in range(rows)])
    right = np.array([[b_at(b, column, k, warp) for column in range(columns)] for k in range(depth)])
    products.append((left @ right)[places[..., 1], places[..., 0]])
  return (np.hstack(products) + sums).astype(np.float32).tolist()


@contextlib.contextmanager
def emulating(architecture, ignored_barrier=None, extra_pending=0):
  """Yields the set of faults seen. The other arguments spoil a kernel: they skip a barrier, or wait for too few copies."""
  faults, call, load, store = set(), ops_python.PythonProgram.__call__, ops_python._load, ops_python._store

  def watched_call(program, *args, **kwargs):
    detector = RaceDetector(program.uops, math.prod(kwargs["local_size"] or ()), faults, ignored_barrier, extra_pending)
    uops = detector.copy()
    places = {u: i for i, u in enumerate(uops)}
    ends = {u.src[1]: i for i, u in enumerate(uops) if u.op is Ops.END}
    with (
      mock.patch.multiple(program, uops=detector, uop_to_index=places, loop_ends=ends),
      mock.patch.object(ops_python, "_load", lambda *a: detector.access(*a[:2], writing=False) or load(*a)),
      mock.patch.object(ops_python, "_store", lambda *a: detector.access(*a[:2], writing=True) or store(*a)),
    ):
      return call(program, *args, **kwargs)

  with (
    Context(DEV=f"PYTHON::{architecture}", PARALLEL=0),
    mock.patch.object(ops_python.PythonProgram, "__call__", watched_call),
    mock.patch.object(ops_python, "generic_wmma_helper", warp_matmul),
    mock.patch.object(ops_python, "exec_alu", lambda op, dtype, operands: truncate[dtype](python_alu[op](*operands))),
    # Before Python 3.12 the emulator disowns FP16, for want of such a memoryview. The kernels hold it in 32-bit words.
    mock.patch.object(internals, "supports", lambda dtype: True),
    mock.patch.object(internals.devices, "supports", lambda dtype: True),
    mock.patch.object(internals, "shared_memory_bytes", lambda: SHARED_BYTES[architecture[:2]]),
    mock.patch.object(internals, "has_async_copies", lambda: architecture.startswith("sm_")),
  ):
    yield faults


def to_host(tensor):
  """A result of any floating type as FP64. The emulator cannot convert the 16-bit ones."""
  kind = {dtypes.float: np.float32, dtypes.half: np.float16, dtypes.bfloat16: bfloat16}[tensor.dtype]
  return np.frombuffer(tensor.realize().uop.buffer.as_memoryview(), kind).reshape(tensor.shape).astype(np.float64)


def rounded(values, precision):
  """To the nearest operand of that precision, as FP64."""
  narrow = values.astype(bfloat16) if precision == "bf16" else np.clip(values, -65504, 65504).astype(np.float16)
  return narrow.astype(np.float64)
