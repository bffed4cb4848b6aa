"""Patches tinygrad before any device opens: its compiler, kernel cache, shapes, CPU allocator, PTX, graphs and memory planner."""

import hashlib
import inspect
import pickle
import subprocess
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from tinygrad import UOp, codegen, device, helpers
from tinygrad.device import Buffer
from tinygrad.engine import jit, realize
from tinygrad.engine.jit import graph_class
from tinygrad.renderer import Renderer
from tinygrad.runtime.ops_cpu import CPUAllocator
from tinygrad.runtime.support import compiler_cpu
from tinygrad.runtime.support.compiler_cuda import PTXCompiler
from tinygrad.runtime.support.memory import TLSFAllocator
from tinygrad.schedule import memory as planner
from tinygrad.schedule.memory import memory_plan_rewrite
from tinygrad.uop.ops import Ops

from ace_tiny.kernels.internals.cpu_memory import allocate_on_cpu, share_scratch
from ace_tiny.system.cache import read_entry, write_entry

Value = TypeVar("Value")

_stamped_ptx = PTXCompiler.compile
_simplify: Callable[[UOp, bool], UOp] = UOp.simplify
_contiguous_view = UOp.contiguous_view


def configure(compiler: Sequence[str], kernel_cache: Path) -> None:
  """Apply the patches. Call it before any device is opened."""
  _compile_c_with(compiler)
  helpers.getenv.cache_clear()  # type: ignore[attr-defined]
  _cache_kernels_in(kernel_cache)
  helpers.PARALLEL.value = 0  # Compile workers would outlive a killed worker, and each holds 90 MB.
  helpers.TC_OPT.value = helpers.getenv("TC_OPT", 2)  # Pad ragged matmuls, or they miss the tensor cores.
  realize.to_program = _cached_program
  UOp.simplify = _simplify_unless_constant  # type: ignore[method-assign]
  UOp.contiguous_view = _planned_view_or_other  # type: ignore[method-assign]
  CPUAllocator._alloc = allocate_on_cpu  # type: ignore[method-assign]
  PTXCompiler.compile = _portable_ptx  # type: ignore[method-assign]
  jit.graph_class = _Batching
  jit.memory_plan_rewrite = _plan_memory  # type: ignore[assignment]
  planner.TLSFAllocator = _ExactFitAllocator  # type: ignore[misc]
  for name in ("lv1", "lv2"):  # Their caches would keep the memory planner of every captured graph for ever.
    setattr(TLSFAllocator, name, inspect.unwrap(getattr(TLSFAllocator, name)))


def _compile_c_with(compiler: Sequence[str]) -> None:
  """tinygrad takes only the path of a program, and ours is a command. It takes the program's place, before tinygrad's flags."""

  def run(command: Sequence[str], **options: Any) -> Any:
    return subprocess.check_output([*compiler, *command[1:]], **options)

  vars(compiler_cpu).update(subprocess=SimpleNamespace(check_output=run))


def _cache_kernels_in(folder: Path) -> None:
  """Keep lowered and compiled kernels on disk, in a checksummed file each.

  tinygrad's own cache is one SQLite file. A cut in it stops every kernel, and garbled machine code in it would be run.
  """
  release = version("tinygrad")

  def path(table: str, key: object) -> Path:
    return folder / hashlib.sha256(repr((release, table, key)).encode()).hexdigest()[:32]

  def get(table: str, key: object) -> Any:
    return (entry := read_entry(path(table, key))) and pickle.loads(entry)

  def put(table: str, key: object, value: Value) -> Value:
    write_entry(path(table, key), pickle.dumps(value))
    return value

  for module in (helpers, device):
    vars(module).update(diskcache_get=get, diskcache_put=put)


def _cached_program(ast: UOp, renderer: Renderer) -> UOp:
  """tinygrad's cache on disk skips only the compiler. Lowering a kernel in Python takes far longer, so keep that too."""
  if ast.op is Ops.PROGRAM or not helpers.CCACHE:
    return codegen.to_program(ast, renderer)
  key = repr(codegen.to_program_key(ast, renderer))
  if (program := helpers.diskcache_get("lowered", key)) is None:
    program = helpers.diskcache_put("lowered", key, codegen.to_program(ast, renderer))
  return cast(UOp, program)


def _simplify_unless_constant(self: UOp, tracked: bool = False) -> UOp:
  """Each reshape and slice has tinygrad rewrite its sizes. Plain numbers stay as they are, for a tenth of the time to capture."""
  sizes = (size for shape in self.src for size in (shape.src if shape.op is Ops.STACK else (shape,)))
  return self if self.op is Ops.SINK and all(size.op is Ops.CONST for size in sizes) else _simplify(self, tracked)


def _planned_view_or_other(self: UOp) -> tuple[UOp, int] | None:
  """The buffer behind a view, and the offset. tinygrad derives them by algebra, twice for each slice that its planner has cut."""
  if self.op is Ops.BITCAST and (cut := self.src[0]).op is Ops.SHRINK and self.device == "CPU":
    arena, start, _ = cut.src
    if arena.op is Ops.BUFFER and start.op is Ops.CONST:
      return arena, start.val
  return _contiguous_view(self)


def _portable_ptx(self: PTXCompiler, src: str) -> bytes:
  """For most cards after Hopper, tinygrad names a version of PTX that does not know them. They all run Hopper's."""
  return _stamped_ptx(PTXCompiler("sm_90") if int(self.arch[3:]) > 90 else self, src)


class _Batching:
  """Which kernels may join a device's graph. Every graph swaps only whole inputs, and would go on reading a view of the first."""

  def __init__(self, device: Any):
    self._graph = graph_class(device)

  def supports_uop(self, devices: list[Any], call: UOp) -> bool:
    views = (u for u in realize.get_call_arg_uops(call) if u.op is Ops.SHRINK and u.src[0].op is Ops.PARAM)
    return self._graph.supports_uop(devices, call) and next(views, None) is None


class _ExactFitAllocator(TLSFAllocator):
  """tinygrad's looks only for holes of the next size class, so a buffer never fits the hole that one of its own size has left."""

  def alloc(self, req_size: int, align: int = 1) -> int:
    return super().alloc(helpers.round_up(req_size, 1 << max(0, req_size.bit_length() - self.l2_cnt)), align)


def _plan_memory(linear: UOp, held: set[UOp]) -> UOp:
  """tinygrad's planner overlooks a kernel that reads a view, and would give the buffer behind it to another kernel too early."""
  views = (u for call in linear.src for u in call.src[1:] if u.op in (Ops.SHRINK, Ops.BITCAST))
  planned = memory_plan_rewrite(linear, held | {u for view in views for u in view.toposort() if u.op is Ops.BUFFER})
  share_scratch(*(cast(Buffer, arena.buffer) for arena in _buffers(planned) - _buffers(linear)))
  return planned


def _buffers(linear: UOp) -> set[UOp]:
  return {u for u in UOp.sink(*(u for call in linear.src for u in call.src[1:])).toposort() if u.op is Ops.BUFFER}
