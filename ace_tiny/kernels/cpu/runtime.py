"""Builds and runs the C kernels: the compiler, the instruction set it targets, the source text, and the thread pool."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Literal

import ziglang

from ace_tiny.kernels import internals

if sys.platform == "win32":
  from ace_tiny.system import windows

STACK_BYTES = 16 << 20  # The kernels stage their rows on the stack.
# Windows grows a stack one guard page at a time, so a large frame must touch each page. It also has no red zone.
WINDOWS_FLAGS = ("-DWINDOWS_ABI", "-mno-red-zone", "-Xclang", "-fstack-clash-protection")
MACROS = (
  *("__AVX512BW__", "__AVX512BF16__", "__AVX512VNNI__", "__AMX_BF16__", "__AMX_INT8__", "__AVX2__", "__AVXVNNI__"),
  *("__aarch64__", "__ARM_FEATURE_BF16", "__ARM_FEATURE_DOTPROD", "__ARM_FEATURE_MATMUL_INT8"),
)
SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18  # Linux on x86-64
C_TYPES = {"w": "void", "cache": "void", "length": "int", "spans": "int", "shape": "int"}  # Other buffers hold floats.


def clang() -> list[str]:
  """The command of the C compiler: the clang inside the ziglang wheel, so that `pip install` is enough.

  The user's CC is not used: it is often gcc, or a clang too old for these kernels.
  """
  chosen = os.environ.get("ACE_TINY_CC")
  command = [chosen] if chosen else [str(Path(ziglang.__file__).with_name("zig")), "clang"]
  return [*command, *(WINDOWS_FLAGS if sys.platform == "win32" else ())]


@dataclass(frozen=True)
class Isa:
  """An instruction set: its vector width, register tiles and dot-product instructions."""

  name: str
  lanes: int  # floats in a vector
  matmul_tile: tuple[int, int]  # rows by vectors of sums, which fill three quarters of the registers
  attention_tile: tuple[int, int]
  bf16_dot: bool
  int8_dot: bool
  int8_offset: int  # x86 multiplies unsigned bytes by signed ones, so there 128 is added to the weights
  int16_dot: bool = False
  matrix_unit: Literal["AMX", "i8mm"] | None = None  # instructions that multiply whole tiles


def probe_isa(compile_c: Callable[[str], bytes]) -> Isa:
  """Ask the compiler, not the processor, so that a target named in DEV is honoured."""
  symbols = compile_c("".join(f"#ifdef {macro}\nchar has{macro}_;\n#endif\n" for macro in MACROS))
  has = {macro for macro in MACROS if f"has{macro}_".encode() in symbols}
  if "__AVX512BW__" in has:
    isa = Isa("AVX-512", 16, (6, 4), (8, 3), "__AVX512BF16__" in has, "__AVX512VNNI__" in has, 128, int16_dot=True)
    return replace(isa, matrix_unit="AMX") if {"__AMX_BF16__", "__AMX_INT8__"} <= has else isa
  if "__AVX2__" in has:
    return Isa("AVX2", 8, (6, 2), (4, 3), False, "__AVXVNNI__" in has, 128, int16_dot=True)
  if "__aarch64__" in has:
    isa = Isa("NEON", 4, (6, 4), (8, 3), "__ARM_FEATURE_BF16" in has, "__ARM_FEATURE_DOTPROD" in has, 0)
    return replace(isa, matrix_unit="i8mm") if "__ARM_FEATURE_MATMUL_INT8" in has else isa
  return Isa("128-bit", 4, (6, 2), (4, 2), False, False, 0)


@functools.cache
def native_isa() -> Isa:
  """The instruction set that the CPU device compiles for."""
  isa = probe_isa(internals.compile_c)
  return replace(isa, matrix_unit=None) if isa.matrix_unit == "AMX" and not _request_amx() else isa


def _request_amx() -> bool:
  """Linux kills a process that uses AMX's registers without asking. An old kernel or a sandbox may refuse."""
  if sys.platform == "linux":
    return not ctypes.CDLL(None).syscall(SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
  return False


@functools.cache
def _read_source(file: str) -> str:
  return (resources.files(__package__) / "source" / file).read_text(encoding="utf-8")


def source(*files: str, **defines: object) -> str:
  """The files of source/, after a #define for each keyword."""
  return "".join(f"#define {name} {value}\n" for name, value in defines.items()) + "".join(map(_read_source, files))


def scoped(*files: str, **defines: object) -> str:
  """As `source`, and then #undef, so that one kernel can include the files twice."""
  return source(*files, **defines) + "".join(f"#undef {name.partition('(')[0]}\n" for name in defines)


def buffer_flags(names: Iterable[str]) -> dict[str, int]:
  """A HAS_ macro for each buffer that a kernel is given."""
  return {f"HAS_{name.upper()}": 1 for name in names if name != "x"}


def buffer_parameters(names: Iterable[str]) -> str:
  """The C parameters for the output and these buffers."""
  return ", ".join(["float *restrict out", *(f"const {C_TYPES.get(name, 'float')} *{name}" for name in names)])


class _PoolState(ctypes.Structure):
  """The structure that pool.c declares."""

  _fields_ = (
    *((name, ctypes.c_int64) for name in ("next", "done", "end", "first", "job_slot")),
    ("arguments", ctypes.c_int64 * internals.MAX_ARGUMENTS),
    ("kernel", ctypes.c_void_p),
    ("yield_", ctypes.c_void_p),
  )


class _FiberState(ctypes.Structure):
  """The structure that fiber.c declares."""

  _fields_ = (*((name, ctypes.c_void_p) for name in ("work", "pool", "switch_to", "caller")), ("jobs", ctypes.c_int64))


if sys.platform == "win32":

  class _OnLargeStack:
    """Runs the calling thread's share of the jobs on a fiber. A thread's own stack is 2 MB on Windows, and kernels need more."""

    def __init__(self, work: int, pool: _PoolState):
      self._program = internals.load_c(source("fiber.c", NAME="fiber"))
      self._state = _FiberState(work, ctypes.addressof(pool), ctypes.cast(windows.kernel32.SwitchToFiber, ctypes.c_void_p))
      caller = ctypes.c_void_p.from_buffer(self._state, _FiberState.caller.offset)
      self._fiber = windows.Fiber(self._program.addr, ctypes.addressof(self._state), caller, STACK_BYTES)

    def __call__(self, jobs: int) -> None:
      self._state.jobs = jobs
      self._fiber.run()


class ThreadPool:
  """Threads that share a kernel's jobs. They spend their time in C, without the GIL, and sleep when there is no work."""

  def __init__(self, threads: int):
    self._program = internals.load_c(source("pool.c", NAME="work"))
    self._work = ctypes.CFUNCTYPE(None, ctypes.POINTER(_PoolState), ctypes.c_int64)(self._program.addr)
    self._state = _PoolState()
    if sys.platform == "win32":
      self._state.yield_ = ctypes.cast(windows.kernel32.SwitchToThread, ctypes.c_void_p)
      self._take_part = _OnLargeStack(self._program.addr, self._state)
    else:
      self._state.yield_ = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p)
      self._take_part = functools.partial(self._work, self._state)
    self._wakeup = threading.Condition()
    default_stack_bytes = threading.stack_size(STACK_BYTES)
    for _ in range(threads - 1):
      threading.Thread(target=self._run_worker, name="kernels", daemon=True).start()
    threading.stack_size(default_stack_bytes)

  def _run_worker(self) -> None:
    while True:
      with self._wakeup:
        self._wakeup.wait()
      self._work(self._state, 0)

  def launch(self, kernel: int, arguments: Sequence[int], job_slot: int, jobs: int) -> None:
    """Call the function at address `kernel` once for each job, and return when all are done."""
    self._state.kernel, self._state.job_slot = kernel, job_slot
    self._state.arguments[: len(arguments)] = arguments
    with self._wakeup:
      self._wakeup.notify(jobs - 1)
    self._take_part(jobs)
