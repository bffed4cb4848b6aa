"""Each backward operation against the slope of its textbook definition, at sizes that fill no vector, tile or panel."""

import ml_dtypes
import numpy as np
import pytest
from tinygrad import Context, Tensor, dtypes

from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.gpu import packing
from ace_tiny.kernels.gpu.tensor_cores import tensor_core
from ace_tiny.kernels.gradients.backward import backward_of, transpose_packed
from ace_tiny.kernels.plain import UNLIMITED, Matrix
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.reference import normal
from tests.material import rel_rmse


@pytest.fixture(params=["tuned", "plain"])
def backward(request):
  return backward_of(open_kernels("fp32", request.param))


def assert_gradient(function, x, dy, got):
  """Central differences in FP64 along a few directions. An error of 1e-4 of the gradient, spread in any way, shows in them."""
  for seed in range(4):
    direction = 1e-5 * normal(*x.shape, seed=100 + seed).astype(np.float64)
    slope = np.sum(dy * (function(x + direction) - function(x - direction))) / 2
    assert abs(np.sum(got * direction) - slope) < 1e-5 * 2e-5 * np.linalg.norm(got)


@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 5, 2), (101, 401, 531)])
def test_tuned_matmul(rows, depth, columns, transpose_a, transpose_b):
  backward = backward_of(open_kernels("fp32", "tuned"))
  a, b, onto = normal(rows, depth), normal(depth, columns), normal(rows, columns)
  tensors = (backward.ops.floats(x) for x in (a.T if transpose_a else a, b.T if transpose_b else b))
  got = backward.matmul(*tensors, transpose_a=transpose_a, transpose_b=transpose_b, onto=backward.ops.floats(onto)).numpy()
  assert rel_rmse(got, onto + a.astype(np.float64) @ b) < 3e-6


@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(45, 37), (2101, 1100)], ids=["small", "chunked"])
def test_tuned_transpose_is_the_packing_of_the_transpose(stored, outputs, inputs):
  backward, w = backward_of(open_kernels("fp32", "tuned")), normal(outputs, inputs).astype(stored)
  assert backward.transposed(backward.ops.matrix(w), False).numpy().tobytes() == backward.ops.matrix(w.T).data.numpy().tobytes()


@pytest.mark.parametrize("architecture", ["sm_89", "gfx1100", "gfx1200", "METAL"])
def test_gpu_transpose_is_the_packing_of_the_transpose(architecture):
  open_kernels("fp32", "plain")
  with Context(DEV=f"PYTHON::{architecture}"):
    core = tensor_core(dtypes.half)
  w = np.arange(76 * 70, dtype=np.uint16).reshape(76, 1, 70)
  got = transpose_packed(core, Matrix(Tensor(packing.pack(core, w, False)), "f16", *w.shape))
  assert np.array_equal(got.numpy(), packing.pack(core, w.T, False))


def test_swiglu(backward):
  x, w, dy = normal(7, 37), normal(2 * 45, 37, scale=0.2), normal(7, 45)

  def swiglu(x):
    gate, up = np.hsplit(x @ w.T, 2)
    return gate / (1 + np.exp(-gate)) * up

  matrix = backward.ops.matrix(w, swiglu=True)
  order, unfused = backward.swiglu_order(matrix), backward.unfused(backward.ops.floats(x), matrix)
  assert rel_rmse(order.activated(unfused).numpy(), swiglu(x)) < 1e-6 > rel_rmse(order.plain(unfused).numpy(), x @ w.T)
  assert np.array_equal(order.stored(order.plain(unfused)).numpy(), unfused.numpy())
  d_unfused = backward.swiglu(backward.ops.floats(dy), unfused, order)
  assert_gradient(swiglu, x, dy, backward.linear(d_unfused, matrix, backward.transposed(matrix, True)).numpy())


def test_rms_norm(backward):
  x, gain, dy = normal(19, 37), normal(37), normal(19, 37, seed=1)
  got = backward.rms_norm(*map(backward.ops.floats, (dy, x, gain)), 1e-6).numpy()
  assert_gradient(lambda x: reference.rms_norm(x, gain), x, dy, got)


def test_heads(backward):
  x, gain, angles, dy = normal(19, 4 * 18), normal(18), normal(19, 9), normal(2, 19, 18)

  def heads(x):
    normed = reference.rms_norm(x.reshape(19, 4, 18).transpose(1, 0, 2)[1:3], gain)
    rotated = (normed[..., :9] + 1j * normed[..., 9:]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], axis=-1)

  floats, rope = backward.ops.floats, np.hstack([np.cos(angles), np.sin(angles)])
  assert_gradient(heads, x, dy, backward.heads(floats(dy), floats(x), range(1, 3), 18, floats(gain), 1e-6, floats(rope)).numpy())


@pytest.mark.parametrize(("keys", "length", "reach"), [(75, 41, 6), (23, 17, UNLIMITED)], ids=["sliding", "cross"])
def test_attention(backward, keys, length, reach):
  """With a window, the queries past `length` are padding, and some of them see no key at all."""
  real = length if reach < UNLIMITED else 75
  inputs, dy = [normal(4, 75, 18), normal(2, keys, 18), normal(2, keys, 18, seed=1)], normal(75, 4 * 18)
  dy[real:] = 0
  got = backward.attention(
    *map(backward.ops.floats, (dy, *inputs)), backward.ops.tensor(np.array([length], np.int32)), reach, reach
  )
  Tensor.realize(*got)
  for i in range(3):

    def attention(x, i=i):
      q, k, v = (*inputs[:i], x, *inputs[i + 1 :])
      return reference.attention(q[:, :real], k, v, length, reach, reach)

    assert_gradient(attention, inputs[i], dy[:real], got[i].numpy())
