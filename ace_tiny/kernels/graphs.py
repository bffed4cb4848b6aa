"""Captures a function of tensors as a graph of kernel launches, once for each set of shapes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar, cast

from tinygrad import Tensor, UOp

from ace_tiny.kernels import internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_GRAPHS = 8  # Each keeps its scratch memory, so the least recently used is dropped.


class CapturedFunction(Generic[Arguments, Result]):
  """Replays a function's kernels without running its Python again.

  Tensors reachable from the arguments, a layer's weights included, may change between calls. Those that the function
  closes over may not. Numbers and other plain values select a graph, so they cannot be frozen by mistake.

  Each call overwrites the result of the last one with the same shapes: read it, or pass it on, before calling again.
  """

  def __init__(self, function: Callable[Arguments, Result], batched: bool):
    self._function = function
    self._batched = batched
    self._graphs: OrderedDict[Hashable, internals.RecordedGraph] = OrderedDict()

  def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    if not internals.may_capture():
      return self._function(*args, **kwargs)
    inputs: list[Tensor] = []
    variables: list[UOp] = []
    key = _signature((args, kwargs), inputs, variables)
    if key in self._graphs:
      self._graphs.move_to_end(key)
      return cast(Result, self._graphs[key](inputs, variables))

    if len(self._graphs) == MAX_GRAPHS:
      self._graphs.popitem(last=False)
      internals.release_spare_buffers()
    graph = self._graphs[key] = internals.RecordedGraph(lambda: self._function(*args, **kwargs), inputs, variables, self._batched)
    return cast(Result, graph.first_result)


def _signature(value: object, inputs: list[Tensor], variables: list[UOp]) -> Hashable:
  """What a graph depends on. What it does not depend on is appended to the two lists."""
  if isinstance(value, Tensor):
    if not internals.owns_buffer(value):
      raise TypeError("A captured function takes whole, realized tensors. Slice inside it, or clone and realize first.")
    inputs.append(value)
    return value.shape, value.dtype
  if isinstance(value, UOp):
    variables.append(value)
    return value.unbind()[0]
  if isinstance(value, list | tuple):
    return tuple(_signature(item, inputs, variables) for item in value)
  if isinstance(value, dict):
    return _signature(list(value.items()), inputs, variables)
  if hasattr(value, "__dict__"):
    return cast(Hashable, type(value)), _signature(vars(value), inputs, variables)
  return value
