"""The traps of TinyJit that `CapturedFunction` closes."""

import gc
from dataclasses import dataclass

import numpy as np
import pytest
from tinygrad import Tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.devices import open_kernels


@dataclass
class Holder:
  nested: dict[str, list[Tensor]]


@pytest.fixture
def ops():
  return open_kernels("fp32", "tuned")


def test_nested_tensors_and_numbers_are_not_frozen(ops):
  scaled = ops.capture(lambda holder, factor: holder.nested["x"][0] * factor)
  for value, factor in [(1, 2.0), (3, 2.0), (5, 2.0), (5, 4.0), (7, 2.0)]:
    assert scaled(Holder({"x": [ops.floats(np.array([value]))]}), factor).tolist() == [value * factor]


def test_graphs_share_their_scratch_and_keep_their_results(ops):
  def through_scratch(x, added):
    return (x + added).contiguous().reshape(4, -1).max(1).contiguous() * 2

  captured, x = ops.capture(through_scratch), ops.floats(np.ones(1 << 20))
  results = [captured(x, 1.0)]
  held_bytes = internals.allocated_bytes()
  results += [captured(x, 2.0), captured(x, 3.0)]
  assert [result.tolist()[0] for result in results] == [4, 6, 8]
  assert internals.allocated_bytes() - held_bytes < x.nbytes() / 10


def test_a_result_that_is_read_through_views_keeps_its_memory(ops):
  def run(x, rows):
    doubled = (2 * rows).realize()
    for i in range(3):
      x = ((x + doubled[i].contiguous()).contiguous() * 3).realize()
    return x

  x, rows, captured = np.ones(4), np.arange(12).reshape(3, 4), ops.capture(run)
  for shift in range(2):
    got = captured(ops.floats(x), ops.floats(rows + shift)).numpy()
    assert np.array_equal(got, 27 * x + np.array([54, 18, 6]) @ (rows + shift))


def test_a_dropped_graph_leaves_no_memory_planner(ops):
  def planners():
    gc.collect()
    return sum(type(each).__name__ == "TLSFAllocator" for each in gc.get_objects())

  before, twice = planners(), ops.capture(lambda x: (x + 1).contiguous().flip(0) + 1)
  assert [twice(ops.floats(np.zeros(2))).tolist() for _ in range(3)] == [[2, 2]] * 3
  del twice
  assert planners() <= before


def test_a_result_can_be_fed_back(ops):
  reverse_and_add = ops.capture(lambda x: x.flip(0) + 1)
  x = ops.floats(np.arange(64))
  for _ in range(4):
    x = reverse_and_add(x)
  assert x.tolist() == list(range(4, 68))


def test_a_slice_is_refused(ops):
  with pytest.raises(TypeError, match="whole, realized"):
    ops.capture(lambda x: x + 1)(ops.floats(np.arange(4))[1:3])


def test_a_warmup_leaves_a_graph_that_works(ops):
  calls = []
  double = ops.capture(lambda x: calls.append(1) or x * 2)
  with ops.warmup():
    double(ops.floats(np.array([1, 2])))
  with internals.watch_launches() as submissions:
    assert double(ops.floats(np.array([3, 4]))).tolist() == [6, 8]
  assert len(calls) == len(submissions) == 1


def test_what_a_graph_copies_lies_apart_from_what_it_computes(ops):
  def run(x):
    doubled, copied = (x * 2).contiguous(), Tensor([10.0, 20, 30, 40])
    return ((doubled + copied).contiguous() + doubled + copied).realize()

  captured = ops.capture(run)
  assert [captured(ops.floats(np.ones(4))).tolist() for _ in range(2)] == [[24, 44, 64, 84]] * 2
