"""The matmul in the emulator, against numpy in FP64 on the same rounded operands."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ace_tiny.kernels.gpu import kernels, tiling
from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.plain import Fusion, Snake
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.gpu.emulator import emulating, rounded, to_host
from tests.material import rel_rmse

# A value within FP32 rounding of a tie may round the other way in 16 bits. Without Snake or a narrow result only the sums differ.
LIMIT, SNAKE_LIMIT = 1e-6, 2e-4

CASES = {
  "conv": {"rows": 21, "outputs": 36, "taps": 3, "inputs": 64, "padding": 4, "dilation": 4, "snake": True, "residual": True},
  "swiglu": {"rows": 9, "outputs": 76, "inputs": 96, "swiglu": True, "gate": True, "residual": True, "narrow": True},
  "upsample": {"rows": 7, "outputs": 12, "taps": 2, "inputs": 10, "padding": 1, "crop": 6, "snake": True},
  "odd": {"rows": 5, "outputs": 3, "inputs": 32, "gate": True, "residual": True},
}
PRECISIONS = ("fp16", "bf16", "int8-storage")
ARCHITECTURES = ("sm_89", "gfx1100", "gfx1200", "METAL")


def stored(weight, precision):
  level = np.abs(weight).max((1, 2), keepdims=True) / 127
  return np.rint(weight / level) * level if precision == "int8-storage" else rounded(weight, precision)


def check(architecture, precision, rows, outputs, inputs, taps=1, padding=0, dilation=1, crop=0, loudness=1, **fused):
  rng = np.random.default_rng(rows)
  out_rows, columns = rows + 2 * padding - (taps - 1) * dilation, outputs // 2 if fused.get("swiglu") else outputs
  shapes = (rows, inputs), (outputs, taps, inputs), outputs, inputs, inputs, columns, (out_rows, columns)
  x, weight, bias, frequency, amplitude, gate, residual = (rng.standard_normal(shape, np.float32) for shape in shapes)
  x, weight = x * np.float32(loudness), weight / np.float32(inputs**0.5)
  narrow = fused.get("narrow", False)

  with emulating(architecture, **fused.get("spoiled", {})) as faults:
    ops = GpuKernels(precision)
    ops.use_variants({"small": fused["variant"]} if "variant" in fused else {})
    snake = Snake(ops.floats(frequency), ops.floats(amplitude)) if fused.get("snake") else None
    around = {name: ops.floats(array) for name, array in {"gate": gate, "residual": residual}.items() if fused.get(name)}
    fusion = Fusion(snake, padding, dilation, fused.get("swiglu", False), crop=crop, narrow_result=narrow, **around)
    matrix = ops.matrix(weight, bias, swiglu=fusion.swiglu)
    operand = rounded(x, precision).astype(bfloat16 if precision == "bf16" else np.float16).view(np.uint16)
    x_TK = ops.tensor(operand).bitcast(ops.operand) if "variant" in fused else ops.floats(x)
    got = to_host(ops.matmul(x_TK, matrix, fusion))

  x = reference.snake(x, frequency, amplitude) if snake else x
  weight = stored(weight, precision)
  want = reference.conv1d(rounded(x, precision), weight.transpose(0, 2, 1), bias, dilation=dilation, padding=padding)
  if fusion.swiglu:
    want = want[:, :columns] / (1 + np.exp(-want[:, :columns])) * want[:, columns:]
  want = want * (gate if "gate" in around else 1) + (residual if "residual" in around else 0)
  want = want.ravel()[crop : want.size - crop].reshape(-1, columns)

  assert faults == fused.get("faults", set())
  assert rel_rmse(got, rounded(want, precision) if narrow else want) < (SNAKE_LIMIT if snake or narrow else LIMIT)
  return matrix


# Each architecture meets every fusion and every precision, and each fusion meets every precision.
@pytest.mark.parametrize(("place", "architecture"), list(enumerate(ARCHITECTURES)))
@pytest.mark.parametrize(("case_number", "case"), list(enumerate(["conv", "swiglu", "upsample"])))
def test_fusions(place, architecture, case_number, case):
  check(architecture, PRECISIONS[(place + case_number) % 3], **CASES[case])


@pytest.mark.parametrize("architecture", ["sm_75", "gfx942"])
def test_other_layouts_follow_from_their_descriptions(architecture):
  check(architecture, "fp16", **CASES["odd"])


def test_a_narrow_result_of_odd_width():
  check("gfx1200", "fp16", **CASES["odd"], narrow=True)


@pytest.fixture
def built(monkeypatch):
  """The tilings of the kernels that run. Variants apply to any number of rows."""
  tilings, build = [], kernels.cached_program
  monkeypatch.setattr(tiling, "MIN_VARIANT_ROWS", 1)
  monkeypatch.setattr(kernels, "cached_program", lambda *arguments: tilings.append(arguments[1:]) or build(*arguments))
  return tilings


# An odd number of chunks in a split makes each iteration one chunk, which keeps the emulation short. Three of them go once
# round the stages. 67 rows are in both halves of the tallest tile, and 35 in both halves of a split.
@pytest.mark.parametrize(
  ("variant", "architecture", "precision", "rows", "inputs"),
  [
    ("tall", "gfx1200", "fp16", 67, 64),
    ("light", "gfx1100", "int8-storage", 20, 64),
    ("split", "gfx1200", "bf16", 35, 64),
    ("async", "sm_89", "int8-storage", 9, 160),
    ("tall-async", "sm_89", "bf16", 67, 64),
    ("split-async", "sm_89", "fp16", 35, 64),
  ],
)
def test_variants(built, variant, architecture, precision, rows, inputs):
  check(architecture, precision, rows, 68, inputs, variant=variant, gate=True, residual=True)
  [(used, _)] = built
  warp_rows, _, splits, asynchronous = tiling.VARIANTS[variant]
  assert (used.warp_rows, used.splits, used.staging == "async") == (warp_rows, splits, asynchronous)


def test_every_variant_is_tested():
  assert {case[0] for case in test_variants.pytestmark[0].args[1]} == set(tiling.VARIANTS)


def test_the_race_detector_sees_a_copy_that_is_not_awaited(built):
  check("sm_89", "fp16", 9, 68, 32, variant="async", spoiled={"extra_pending": 1}, faults={"not awaited"})


def check_unit(architecture, precision, rows, channels, taps=3, dilation=2):
  rng = np.random.default_rng(channels)
  shapes = (rows, channels), (channels, taps, channels), (channels, 1, channels), (2, channels), (2, 2, channels)
  x, first, second, biases, snakes = (rng.standard_normal(shape, np.float32) for shape in shapes)
  weights = [weight / np.float32(weight[0].size ** 0.5) for weight in (first, second)]
  padding = taps // 2 * dilation

  with emulating(architecture) as faults:
    ops = GpuKernels(precision)
    x_TK, matrices = ops.floats(x), list(map(ops.matrix, weights, biases))
    before, between = (Snake(*map(ops.floats, snake)) for snake in snakes)
    fusions = Fusion(before, padding, dilation), Fusion(between, residual=x_TK)
    got = to_host(ops.two_matmuls(x_TK, *zip(matrices, fusions, strict=True)))

  want = x
  for weight, bias, snake, pad in zip(weights, biases, snakes, (padding, 0), strict=True):
    operand = rounded(reference.snake(want, *snake), precision)
    want = reference.conv1d(operand, stored(weight, precision).transpose(0, 2, 1), bias, dilation=dilation, padding=pad)
  assert not faults
  assert rel_rmse(got, x + want) < SNAKE_LIMIT


@pytest.mark.parametrize(
  ("architecture", "precision", "rows", "channels", "taps"),
  [
    ("sm_89", "fp16", 35, 64, 3),
    ("gfx1100", "int8-storage", 5, 96, 1),
    ("gfx1200", "fp16", 5, 160, 1),
    ("METAL", "bf16", 5, 32, 3),
  ],
)
def test_a_residual_unit_is_one_kernel(built, architecture, precision, rows, channels, taps):
  check_unit(architecture, precision, rows, channels, taps)
  assert len(built) == 1


def test_a_wide_residual_unit_applies_its_second_snake_in_the_first_kernel(built, monkeypatch):
  monkeypatch.setattr(kernels, "fused_tilings", lambda *_: None)
  check_unit("gfx1200", "fp16", 5, 32)
  assert ["next_frequency" in extras for _, extras in built] == [True, False]


def test_several_blocks_each_way():
  check("gfx1200", "bf16", rows=35, outputs=132, inputs=32)


def test_fp16_saturates():
  check("sm_89", "fp16", **CASES["odd"], loudness=1e5)


def test_int8_takes_one_byte_a_weight():
  assert check("sm_89", "int8-storage", rows=1, outputs=32, inputs=64).data.nbytes() == 32 * 64
