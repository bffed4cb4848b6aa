"""Each operation against its definition, at sizes that fill no vector, tile or panel."""

import ml_dtypes
import numpy as np
import pytest

from ace_tiny.errors import BadInput
from ace_tiny.kernels.convolution import Conv1d, Downsample, Upsample
from ace_tiny.kernels.cpu.matmul import FftMatrix
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.plain import Snake
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.reference import normal
from tests.material import rel_rmse

ROUNDING = 3e-6


@pytest.fixture(params=["tuned", "plain"])
def ops(request):
  return open_kernels("fp32", request.param)


@pytest.fixture
def tuned():
  return open_kernels("fp32", "tuned")


def make_snake(ops, channels):
  frequency, amplitude = normal(channels, seed=1, scale=3), normal(channels, seed=2)
  return Snake(ops.floats(frequency), ops.floats(amplitude)), lambda x: reference.snake(x, frequency, amplitude)


def check_linear(ops, rows, inputs, outputs, rounded=lambda w: w, limit=ROUNDING, operand=np.float32):
  x, w, bias, gate, residual = normal(rows, inputs), normal(outputs, inputs, seed=1), *normal(2, outputs), normal(rows, outputs)
  got = ops.linear(ops.floats(x), ops.matrix(w, bias), gate=ops.floats(gate), residual=ops.floats(residual)).numpy()
  assert rel_rmse(got, residual + gate * (x.astype(operand).astype(np.float64) @ rounded(w).T + bias)) < limit


def test_linear(ops):
  check_linear(ops, 19, 37, 45)


@pytest.mark.parametrize(
  ("rows", "inputs", "outputs"), [(1, 3, 2), (700, 64, 33), (5, 2500, 70)], ids=["tiny", "tall", "chunked"]
)
def test_tuned_linear_takes_any_size(tuned, rows, inputs, outputs):
  check_linear(tuned, rows, inputs, outputs)


def per_row_int8(w):
  scale = np.abs(w).max(1, keepdims=True) / 127
  return np.rint(w / scale) * scale


NARROW = [
  ("fp16", lambda w: w.astype(np.float16), ROUNDING),
  ("bf16", lambda w: w.astype(ml_dtypes.bfloat16).astype(np.float32), 3e-3),  # A BF16 dot rounds the inputs too.
  ("int8-storage", per_row_int8, ROUNDING),
  ("int16", lambda w: w, 2e-4),  # Two roundings to at least 1,800 levels a deviation: 1.6e-4 at most.
  ("int8", lambda w: w, 1.5e-2),  # Two roundings to 127 levels of about 2.7 deviations: 0.6% each.
]


@pytest.mark.parametrize(("precision", "rounded", "limit"), NARROW)
def test_narrow_weights(ops, precision, rounded, limit):
  as_tensor_cores = ops.name == "plain" and precision not in ("bf16", "int16")  # FP16 factors, whose products and sums are FP32
  check_linear(ops.at(precision), 19, 301, 45, rounded, limit, np.float16 if as_tensor_cores else np.float32)


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float16])
def test_fp32_keeps_16_bit_weights_small_and_exact(tuned, stored):
  x, w = normal(7, 64), normal(64, 64).astype(stored)
  matrix = tuned.matrix(w)
  assert matrix.data.nbytes() == w.nbytes
  assert rel_rmse(tuned.linear(tuned.floats(x), matrix).numpy(), x @ w.astype(np.float64).T) < ROUNDING


def test_weights_past_fp16_are_refused(tuned):
  with pytest.raises(BadInput, match="too large for FP16"):
    tuned.at("fp16").matrix(np.full((2, 2), 1e5, np.float32))


@pytest.mark.parametrize("precision", ["fp32", "int8-storage"])
def test_swiglu(ops, precision):
  ops, x, w = ops.at(precision), normal(13, 50, scale=5), per_row_int8(normal(2 * 21, 50))
  x = x.astype(np.float16).astype(np.float32)  # Rounding the operands then changes nothing.
  bias = normal(2 * 21)
  gate, up = np.split(x.astype(np.float64) @ w.T + bias, 2, axis=1)
  assert np.abs(gate).max() > 90  # where exp(-gate) overflows FP32
  assert rel_rmse(ops.swiglu(ops.floats(x), ops.matrix(w, bias, swiglu=True)).numpy(), gate / (1 + np.exp(-gate)) * up) < ROUNDING


def test_tanh_norm(ops):
  x, terms = normal(13, 50) * np.float32(10) ** np.arange(-2, 3).repeat(10).astype(np.float32), normal(3, 50)
  want = np.tanh(x.astype(np.float64) * terms[0]) * terms[1] + terms[2]
  assert rel_rmse(ops.tanh_norm(ops.floats(x), ops.floats(terms)).numpy(), want) < ROUNDING


def test_dilated_convolution(ops):
  x, w, bias, (snake, activate) = normal(41, 5), normal(5, 5, 7), normal(5), make_snake(ops, 5)
  got = Conv1d(ops, w, bias, dilation=9)(ops.floats(x), snake, residual=ops.floats(x)).numpy()
  assert rel_rmse(got, x + reference.conv1d(activate(x), w, bias, dilation=9, padding=27)) < ROUNDING


@pytest.mark.parametrize(("precision", "limit"), [("fp32", ROUNDING), ("bf16", 2e-2), ("int16", 1e-3)])
@pytest.mark.parametrize("width", [21, 64], ids=["direct", "fft"])
def test_residual_unit_over_several_blocks(tuned, precision, limit, width):
  ops, x, (snake, activate) = tuned.at(precision), normal(1201, width), make_snake(tuned, width)
  wide, pointwise, (bias1, bias2) = normal(width, width, 7, scale=0.6 / width), normal(width, width, 1), normal(2, width)
  got = Conv1d(ops, wide, bias1, dilation=9).then(Conv1d(ops, pointwise, bias2), ops.floats(x), (snake, snake)).numpy()
  between = reference.conv1d(activate(x), wide, bias1, dilation=9, padding=27)
  assert rel_rmse(got, x + reference.conv1d(activate(between), pointwise, bias2)) < limit


@pytest.mark.parametrize(
  ("inputs", "outputs", "dilation", "rows"), [(64, 2, 1, 5), (80, 80, 9, 401), (272, 45, 3, 61)], ids=["short", "fused", "wide"]
)
def test_convolution_by_fft(tuned, inputs, outputs, dilation, rows, limit=ROUNDING):
  x, w, bias, (snake, activate) = normal(rows, inputs), normal(outputs, inputs, 7), normal(outputs), make_snake(tuned, inputs)
  conv, residual = Conv1d(tuned, w, bias, dilation), normal(rows, outputs)
  assert isinstance(conv.matrix, FftMatrix)
  got = conv(tuned.floats(x), snake, residual=tuned.floats(residual)).numpy()
  assert rel_rmse(got, residual + reference.conv1d(activate(x), w, bias, dilation=dilation, padding=3 * dilation)) < limit


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("width", [1, 2, 8, 16, 512])
def test_integer_sums_never_overflow(tuned, precision, width):
  """The largest sums come where the inputs equal the weights, or their negatives, and lie in a few equal values or in all."""
  ops, x = tuned.at(precision), np.float32([[1], [-1]]) * (np.arange(1024) % 512 < width)
  assert rel_rmse(ops.linear(ops.floats(x), ops.matrix(x)).numpy(), x @ x.T) < (1e-3 if precision == "int16" else 2e-2)


def test_strided_convolution(ops):
  x, w, bias, (snake, activate) = normal(42, 5), normal(9, 5, 12), normal(9), make_snake(ops, 5)
  got = Downsample(ops, w, bias)(ops.floats(x), snake).numpy()
  assert rel_rmse(got, reference.conv1d(activate(x), w, bias, stride=6, padding=3)) < ROUNDING


@pytest.mark.parametrize("inputs", [6, 1100])
def test_transposed_convolution(ops, inputs):
  x, w, bias, (snake, activate) = normal(11, inputs), normal(inputs, 7, 20), normal(7), make_snake(ops, inputs)
  got = Upsample(ops, w, bias)(ops.floats(x), snake).numpy()
  assert rel_rmse(got, reference.conv_transpose1d(activate(x), w, bias, 10)) < ROUNDING


def test_norm_of_values_past_fp16(ops):
  x, (gain, shift) = normal(33, 50, scale=1e6), normal(2, 50)
  got = ops.at("fp16").rms_norm(ops.floats(x), ops.floats(gain), 1e-6, ops.floats(shift)).numpy()
  assert rel_rmse(got, reference.rms_norm(x, gain) + shift) < ROUNDING


def test_heads_are_normed_and_rotated(ops):
  x, gain, angles = normal(9, 5 * 22), normal(22), normal(9, 11)
  rope = ops.floats(np.hstack([np.cos(angles), np.sin(angles)]))
  normed = reference.rms_norm(x.reshape(9, 5, 22)[:, 1:4].transpose(1, 0, 2), gain)
  rotated = (normed[..., :11] + 1j * normed[..., 11:]) * np.exp(1j * angles)
  got = ops.heads(ops.floats(x), range(1, 4), 22, ops.floats(gain), 1e-6, rope).numpy()
  assert rel_rmse(got, np.concatenate([rotated.real, rotated.imag], -1)) < ROUNDING


@pytest.mark.parametrize("reach", [{}, {"behind": 20, "ahead": 20}, {"ahead": 0}], ids=["full", "window", "causal"])
def test_attention_ignores_padding(ops, reach, limit=ROUNDING):
  q, (k, v), length = normal(6, 150, 10, scale=4), normal(2, 2, 150, 10), 101
  k[:, length:] = v[:, length:] = 1e4
  got = ops.attention(*map(ops.floats, (q, k, v)), ops.tensor(np.array([length], np.int32)), **reach).numpy()
  assert rel_rmse(got[:length], reference.attention(q[:, :length], k, v, length, **reach)) < limit
  assert np.isfinite(got).all()  # The last queries' windows hold only padding.


def test_attention_keeps_the_sequences_of_a_batch_apart(ops):
  q, (k, v), lengths = normal(6, 3, 50, 10, scale=4), normal(2, 2, 3, 70, 10), [70, 9, 41]
  got = ops.attention(*(ops.floats(x.reshape(len(x), -1, 10)) for x in (q, k, v)), ops.tensor(np.int32(lengths))).numpy()
  want = [reference.attention(q[:, i], k[:, i], v[:, i], length) for i, length in enumerate(lengths)]
  assert rel_rmse(got, np.concatenate(want)) < ROUNDING


@pytest.mark.parametrize("reach", [{}, {"behind": 20, "ahead": 20}], ids=["full", "window"])
def test_attention_in_bf16(tuned, reach):
  test_attention_ignores_padding(tuned.at("bf16"), reach, limit=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16", "int8"])
def test_a_nan_is_not_hidden(tuned, precision):
  ops, x = tuned.at(precision), normal(19, 301)
  x[3, 7] = np.nan
  got = ops.linear(ops.floats(x), ops.matrix(normal(45, 301))).numpy()
  assert np.isnan(got).all(1).tolist() == [row == 3 for row in range(19)]


def test_result_does_not_depend_on_the_split_between_threads(tuned):
  x, matrix = tuned.floats(normal(700, 64)), tuned.matrix(normal(330, 64))
  wide, conv = tuned.floats(normal(700, 272)), Conv1d(tuned, normal(45, 272, 7), None, dilation=3)
  results = []
  for tuned.threads in (1, 7, 64):
    results.append(np.hstack([tuned.linear(x, matrix).numpy(), conv(wide).numpy()]))
  assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])
