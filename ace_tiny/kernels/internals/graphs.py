"""tinygrad's JIT and executor: captures and replays graphs, and records which kernels are launched."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from tinygrad import Context, Tensor, TinyJit, UOp, helpers
from tinygrad.codegen.opt import OptOps
from tinygrad.device import Buffer
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops


def may_capture() -> bool:
  """False inside another capture, which takes the kernels itself, and with JIT=0."""
  return bool(helpers.JIT) and not realize.capturing


class RecordedGraph:
  """The kernels that `run` launches, to be launched again on other inputs of the same shapes.

  TinyJit would run once more before capturing, which costs a CPU many seconds, and checks each input at each call.
  """

  def __init__(self, run: Callable[[], Any], inputs: list[Tensor], variables: list[UOp], batched: bool):
    recorder = TinyJit(lambda *_: run())
    recorder.cnt = 1
    with Context(JIT=helpers.JIT.value if batched else 2, JIT_BATCH_SIZE=0):
      self.first_result = recorder(inputs, *variables)
    assert recorder.captured is not None
    self._captured = recorder.captured

  def __call__(self, inputs: list[Tensor], variables: list[UOp]) -> Any:
    return self._captured([x.uop.base for x in inputs], {v.expr: value for v, value in map(UOp.unbind, variables)})


def owns_buffer(x: Tensor) -> bool:
  """True of a realized tensor that is no slice or other view."""
  return bool(x.uop.has_buffer_identity())


def in_a_buffer(x: Tensor) -> Tensor:
  """contiguous() would copy the result of another custom kernel, though that is a whole buffer already."""
  return x if x.uop.has_buffer_identity(after_ok=True) else x.contiguous()


@dataclass(frozen=True)
class KernelLaunch:
  """One compiled kernel, as it is launched."""

  name: str
  flop: int
  tensor_cores: bool
  source: str
  buffer_bytes: int  # of all its arguments: its traffic, if it reads or writes each of them once


def launches_of(*outputs: Tensor) -> list[KernelLaunch]:
  """Compile what computes `outputs`, and run nothing."""
  calls = realize.compile_linear(outputs[0].schedule_linear(*outputs[1:])).src
  return [_describe(call) for call in calls if call.src[0].op is Ops.PROGRAM]


def _describe(call: UOp) -> KernelLaunch:
  program = call.src[0]
  wmma = any(option.op is OptOps.TC for option in program.src[0].arg.applied_opts)
  buffer_bytes = sum(u.max_numel() * u.dtype.itemsize for u in realize.get_call_arg_uops(call))
  return KernelLaunch(program.arg.function_name, int(realize.estimate_uop(call).ops), wmma, program.src[2].arg, buffer_bytes)


@contextlib.contextmanager
def watch_launches(execute: bool = True) -> Iterator[list[list[KernelLaunch]]]:
  """Collect each submission to the device, as the kernels in it: a graph is one submission of many."""
  submissions: list[list[KernelLaunch]] = []
  executor = realize.pm_exec

  class RecordingExecutor:
    """Stands in for tinygrad's executor, and notes each call."""

    def rewrite(self, call: UOp, context: realize.ExecContext) -> Any:
      body = call.src[0]
      calls = body.src[0].src if body.op is Ops.CUSTOM_FUNCTION and body.arg == "graph" else (call,)
      if kernels := [_describe(c) for c in calls if c.src[0].op is Ops.PROGRAM]:
        submissions.append(kernels)
      if execute or not kernels:
        return executor.rewrite(call, context)
      if body.op is not Ops.PROGRAM:
        realize.get_graph_runtime(body, context.input_uops)
      for argument in realize.resolve_params(call, context.input_uops):
        cast(Buffer, argument.buffer).ensure_allocated()
      return []

  realize.pm_exec = RecordingExecutor()  # type: ignore[assignment]
  try:
    yield submissions
  finally:
    realize.pm_exec = executor
