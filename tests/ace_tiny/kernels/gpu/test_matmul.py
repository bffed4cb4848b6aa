"""The matmul in the emulator, against numpy in FP64 on the same rounded operands."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ace_tiny.kernels.gpu import matmul
from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.plain import Fusion, Snake
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.gpu.emulator import emulating
from tests.material import rel_rmse

# A value that Snake leaves within FP32 rounding of a tie may round the other way in 16 bits. Without Snake only the sums differ.
LIMIT, SNAKE_LIMIT = 1e-6, 2e-4

CASES = {
  "conv": {"rows": 21, "outputs": 36, "taps": 3, "inputs": 64, "padding": 4, "dilation": 4, "snake": True, "residual": True},
  "swiglu": {"rows": 9, "outputs": 76, "inputs": 96, "swiglu": True, "gate": True, "residual": True},
  "upsample": {"rows": 7, "outputs": 12, "taps": 2, "inputs": 10, "padding": 1, "crop": 6, "snake": True},
  "odd": {"rows": 5, "outputs": 3, "inputs": 32, "gate": True, "residual": True},
}
PRECISIONS = ("fp16", "bf16", "int8-storage")
ARCHITECTURES = ("sm_89", "gfx1100", "gfx1200", "METAL")


def rounded(values, precision):
  narrow = values.astype(bfloat16) if precision == "bf16" else np.clip(values, -65504, 65504).astype(np.float16)
  return narrow.astype(np.float64)


def check(architecture, precision, rows, outputs, inputs, taps=1, padding=0, dilation=1, crop=0, loudness=1, **fused):
  rng = np.random.default_rng(rows)
  out_rows, columns = rows + 2 * padding - (taps - 1) * dilation, outputs // 2 if fused.get("swiglu") else outputs
  shapes = (rows, inputs), (outputs, taps, inputs), outputs, inputs, inputs, columns, (out_rows, columns)
  x, weight, bias, frequency, amplitude, gate, residual = (rng.standard_normal(shape, np.float32) for shape in shapes)
  x, weight = x * np.float32(loudness), weight / np.float32(inputs**0.5)

  with emulating(architecture) as faults:
    ops = GpuKernels(precision)
    snake = Snake(ops.floats(frequency), ops.floats(amplitude)) if fused.get("snake") else None
    around = {name: ops.floats(array) for name, array in {"gate": gate, "residual": residual}.items() if fused.get(name)}
    fusion = Fusion(snake, padding, dilation, fused.get("swiglu", False), crop=crop, **around)
    matrix = ops.matrix(weight, bias, swiglu=fusion.swiglu)
    got = ops.matmul(ops.floats(x), matrix, fusion).numpy()

  x = reference.snake(x, frequency, amplitude) if snake else x
  level = np.abs(weight).max((1, 2), keepdims=True) / 127
  weight = np.rint(weight / level) * level if precision == "int8-storage" else rounded(weight, precision)
  want = reference.conv1d(rounded(x, precision), weight.transpose(0, 2, 1), bias, dilation=dilation, padding=padding)
  if fusion.swiglu:
    want = want[:, :columns] / (1 + np.exp(-want[:, :columns])) * want[:, columns:]
  want = want * (gate if "gate" in around else 1) + (residual if "residual" in around else 0)
  want = want.ravel()[crop : want.size - crop].reshape(-1, columns)

  assert not faults
  assert rel_rmse(got, want) < (SNAKE_LIMIT if snake else LIMIT)
  return matrix


# Each architecture meets every fusion and every precision, and each fusion meets every precision.
@pytest.mark.parametrize(("place", "architecture"), list(enumerate(ARCHITECTURES)))
@pytest.mark.parametrize(("case_number", "case"), list(enumerate(["conv", "swiglu", "upsample"])))
def test_fusions(place, architecture, case_number, case):
  check(architecture, PRECISIONS[(place + case_number) % 3], **CASES[case])


@pytest.mark.parametrize("architecture", ["sm_75", "gfx942"])
def test_other_layouts_follow_from_their_descriptions(architecture):
  check(architecture, "fp16", **CASES["odd"])


def test_the_tallest_tile_over_several_blocks_and_iterations(monkeypatch):
  monkeypatch.setattr(matmul, "ENOUGH_BLOCKS", 1)
  monkeypatch.setattr(matmul, "FUSED_OUTPUTS", 0)
  check("sm_89", "bf16", rows=66, outputs=68, inputs=128)


def test_several_blocks_each_way():
  check("gfx1200", "bf16", rows=35, outputs=132, inputs=32)


def test_fp16_saturates():
  check("sm_89", "fp16", **CASES["odd"], loudness=1e5)


def test_int8_takes_one_byte_a_weight():
  assert check("sm_89", "int8-storage", rows=1, outputs=32, inputs=64).data.nbytes() == 32 * 64
