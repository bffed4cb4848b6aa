"""Threads that share the jobs of a kernel. They spend their time in C, without the GIL, and sleep when there is no work.

The C files, with their sizes filled in.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from importlib import resources

from ace_tiny.kernels import internals


@functools.cache
def _text(file: str) -> str:
  return (resources.files(__package__) / "source" / file).read_text(encoding="utf-8")


def source(*files: str, **defines: object) -> str:
  return "".join(f"#define {name} {value}\n" for name, value in defines.items()) + "".join(map(_text, files))


def scoped(file: str, **defines: object) -> str:
  """With its sizes forgotten afterwards, so that it can follow itself."""
  return source(file, **defines) + "".join(f"#undef {name}\n" for name in defines)


STACK_BYTES = 16 << 20  # The kernels stage their rows on the stack.


class _State(ctypes.Structure):
  _fields_ = (
    *((name, ctypes.c_long) for name in ("next", "done", "end", "first", "job_slot")),
    ("arguments", ctypes.c_long * internals.MAX_ARGUMENTS),
    ("kernel", ctypes.c_void_p),
    ("yield_", ctypes.c_void_p),
  )


class Pool:
  def __init__(self, threads: int):
    self._program = internals.load_c(source("pool.c", NAME="work"))
    self._work = ctypes.CFUNCTYPE(None, ctypes.POINTER(_State), ctypes.c_long)(self._program.addr)
    self._state = _State(yield_=ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p))
    self._alarm = threading.Condition()
    usual = threading.stack_size(STACK_BYTES)
    for _ in range(threads - 1):
      threading.Thread(target=self._help, name="kernels", daemon=True).start()
    threading.stack_size(usual)

  def _help(self) -> None:
    while True:
      with self._alarm:
        self._alarm.wait()
      self._work(self._state, 0)

  def launch(self, kernel: int, arguments: Sequence[int], job_slot: int, jobs: int) -> None:
    self._state.kernel, self._state.job_slot = kernel, job_slot
    self._state.arguments[: len(arguments)] = arguments
    with self._alarm:
      self._alarm.notify(jobs - 1)
    self._work(self._state, jobs)
