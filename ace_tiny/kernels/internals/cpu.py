"""tinygrad's CPU device: fills its buffers, compiles C kernels, and launches them on every core."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.device import Buffer, TinyELF
from tinygrad.dtype import AddrSpace, _from_np_dtype
from tinygrad.engine.jit import GraphRunner
from tinygrad.renderer import Estimates
from tinygrad.runtime.ops_cpu import CPUProgram
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo

from ace_tiny.kernels.internals.cpu_memory import HUGE_PAGE_BYTES
from ace_tiny.kernels.internals.devices import cpu_threads
from ace_tiny.kernels.internals.graphs import in_a_buffer

MAX_ARGUMENTS = 20

# Runs a C function once for each job: (its address, its arguments, the place of the job number among them, jobs).
Launcher = Callable[[int, Sequence[int], int, int], None]

_serial_call = CPUProgram.__call__


def cpu_tensor(array: NDArray[Any]) -> Tensor:
  """Straight from an array of any strides into a buffer of the CPU device, in one pass."""
  tensor = Tensor.empty(*array.shape, dtype=_from_np_dtype(array.dtype), device="CPU")
  memory = cast(Buffer, tensor.uop.buffer).ensure_allocated().as_memoryview(force_zero_copy=True)
  target = np.frombuffer(memory, array.dtype).reshape(array.shape)
  if array.nbytes < HUGE_PAGE_BYTES:
    np.copyto(target, array)
    return tensor
  axis = next(axis for axis, size in enumerate(array.shape) if size > 1)
  with ThreadPoolExecutor(cpu_threads()) as threads:
    list(threads.map(np.copyto, *(np.array_split(whole, cpu_threads(), axis) for whole in (target, array))))
  return tensor


def compile_c(source: str) -> bytes:
  return Device["CPU"].compiler.compile_cached(source)


def load_c(source: str) -> Any:
  """The one function in `source`. It is at `.addr` for as long as the result is kept."""
  device = Device["CPU"]
  return device.runtime(TinyELF(compile_c(source), "function", device.renderer.target, ()))


def call_c(
  name: str, source: str, shape: tuple[int, ...], inputs: Sequence[Tensor], sizes: tuple[int, int, int], flop: int
) -> Tensor:
  """Schedule `name(out, *inputs, job, *sizes)` for each job below sizes[0].

  The sizes travel as the launch dimensions, not in the source, so a new length compiles nothing.
  """
  assert 2 + len(inputs) + len(sizes) <= MAX_ARGUMENTS, f"{name} would run on one core"

  def program(*placeholders: UOp) -> UOp:
    slots = tuple(range(len(placeholders)))
    job = UOp.param(len(slots), dtypes.int, (), vmin_vmax=(0, sizes[0]), name="core_id", addrspace=AddrSpace.ALU)
    sink = UOp.sink(*(u.base for u in placeholders), job, arg=KernelInfo(name, estimates=Estimates(ops=flop)))
    info = ProgramInfo(name, sizes, (1, 1, 1), (job,), slots, slots[:1], slots[1:], Device["CPU"].renderer.target)
    return UOp(Ops.PROGRAM, src=(sink, UOp(Ops.LINEAR, src=(*sink.src, sink)), UOp(Ops.SOURCE, arg=source)), arg=info)

  return Tensor.invalids(*shape, dtype=dtypes.float).custom_kernel(*map(in_a_buffer, inputs), fxn=program)[0]


def launch_cpu_kernels_with(launch: Launcher) -> None:
  """tinygrad 0.14.0 splits a CPU kernel into parts by `core_id`, and then runs them one after another."""

  def call(self: CPUProgram, *bufs: Any, global_size: Any = (1, 1, 1), vals: Any = (), wait: bool = False, **rest: Any) -> Any:
    arguments = [*(buf.va_addr for buf in bufs), *(value or 0 for value in vals), *global_size]
    if "core_id" not in self.runtimevars or len(arguments) > MAX_ARGUMENTS:
      return _serial_call(self, *bufs, global_size=global_size, vals=vals, wait=wait, **rest)
    start = time.perf_counter()
    launch(self.addr, arguments, len(bufs) + vals.index(None), global_size[0])
    return time.perf_counter() - start if wait else None

  class CpuGraph(GraphRunner):
    """Finds each kernel's buffers once. tinygrad has no graph for the CPU, and spends 0.2 ms on them at each launch."""

    def __init__(self, linear: UOp, input_uops: tuple[UOp, ...]):
      super().__init__(linear, input_uops)
      self._launches = []  # Each with its own buffers, and the numbers of the inputs, which are not kept alive.
      for (_, program, buffers, _), runtime, inputs in zip(self.calls, self.runtimes, self.uop_replace, strict=True):
        self._launches.append((runtime, program.arg, [dict(inputs).get(i, buffers[i]) for i in program.arg.globals]))
      self.calls.clear()

    def __call__(self, input_uops: tuple[UOp, ...], var_vals: dict[str, int], wait: bool = False) -> float | None:
      start = time.perf_counter()
      given = [cast(Buffer, u.buffer).ensure_allocated() for u in input_uops]
      for runtime, info, buffers in self._launches:
        memory = ((given[buffer] if isinstance(buffer, int) else buffer)._buf for buffer in buffers)
        call(cast(CPUProgram, runtime), *memory, global_size=info.global_size, vals=info.vals(var_vals))
      return time.perf_counter() - start if wait else None

  CPUProgram.__call__ = call  # type: ignore[method-assign]
  Device["CPU"].graph = CpuGraph
