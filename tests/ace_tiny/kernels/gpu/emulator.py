"""tinygrad's Python emulator, watched for what it would forgive. It runs a block's threads in lockstep on zeroed memory, so a
missing barrier or a read of unwritten shared memory would give the right numbers there, and wrong ones on a GPU."""

import contextlib
import itertools
from collections import defaultdict
from unittest import mock

from tinygrad import Context
from tinygrad.dtype import AddrSpace
from tinygrad.runtime import ops_python
from tinygrad.uop.ops import Ops

from ace_tiny.kernels import internals
from ace_tiny.kernels.gpu.program import THREADS


class RaceDetector(list):
  """Stands in for a kernel's list of UOps, to see which one is running."""

  def __init__(self, uops, faults, ignored_barrier):
    super().__init__(uops)
    self.faults, self.barriers = faults, [u for u in uops if u.op is Ops.BARRIER]
    if self.barriers and ignored_barrier is not None:
      del self.barriers[ignored_barrier]

  def __getitem__(self, place):
    u = super().__getitem__(place)
    if place == 0:
      self.written = set()
    if place == 0 or u in self.barriers:
      self.readers, self.writers = defaultdict(set), defaultdict(set)
    self.shared = u.op in (Ops.LOAD, Ops.STORE) and u.src[0].addrspace is AddrSpace.LOCAL
    self.threads = itertools.cycle(range(THREADS))  # Every thread takes part in every access to shared memory, in turn.
    return u

  def access(self, memory, index, writing):
    if not self.shared:
      return
    place, thread = (id(memory), index), next(self.threads)
    if (self.writers[place] | self.readers[place] if writing else self.writers[place]) - {thread}:
      self.faults.add("race")
    if writing:
      self.written.add(place)
    elif place not in self.written:
      self.faults.add("unwritten")
    (self.writers if writing else self.readers)[place].add(thread)


@contextlib.contextmanager
def emulating(architecture, ignored_barrier=None):
  """Yields the set of faults seen."""
  faults, call, load, store = set(), ops_python.PythonProgram.__call__, ops_python._load, ops_python._store

  def watched_call(program, *args, **kwargs):
    detector = RaceDetector(program.uops, faults, ignored_barrier)
    with (
      mock.patch.object(program, "uops", detector),
      mock.patch.object(ops_python, "_load", lambda *a: detector.access(*a[:2], writing=False) or load(*a)),
      mock.patch.object(ops_python, "_store", lambda *a: detector.access(*a[:2], writing=True) or store(*a)),
    ):
      return call(program, *args, **kwargs)

  with (
    Context(DEV=f"PYTHON::{architecture}", PARALLEL=0),
    mock.patch.object(ops_python.PythonProgram, "__call__", watched_call),
    # Before Python 3.12 the emulator disowns FP16, for want of such a memoryview. The kernels hold it in 32-bit words.
    mock.patch.object(internals, "supports", lambda dtype: True),
    mock.patch.object(internals.devices, "supports", lambda dtype: True),
  ):
    yield faults
