"""Matmuls straight from ggml's blocks, against the gguf package's dequantisation."""

import dataclasses

import numpy as np
import pytest

from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.runtime import native_isa
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.quantization import FORMATS
from tests.ace_tiny.kernels.reference import normal, random_blocks
from tests.material import rel_rmse


@pytest.fixture
def tuned():
  return open_kernels("fp32", "tuned")


def check_linear(ops, kind, rows, inputs, limit=3e-6):
  (blocks, weight), x, bias = random_blocks(kind, 45, inputs), normal(rows, inputs), normal(45)
  got = ops.linear(ops.floats(x), ops.block_matrix([blocks], bias)).numpy()
  assert rel_rmse(got, x @ weight.T + bias) < limit


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_over_uneven_chunks(tuned, kind):
  check_linear(tuned, kind, 2, 1280)


def test_widened_to_bf16_pairs(tuned):
  check_linear(CpuKernels("bf16", isa=dataclasses.replace(native_isa(), bf16_dot=True)), "Q5_K", 19, 512, limit=4e-3)


def test_swiglu(tuned):
  (gate, gate_weight), (up, up_weight), x = random_blocks("Q8_0", 21, 96), random_blocks("Q8_0", 22, 96), normal(2, 96)
  got, g = tuned.swiglu(tuned.floats(x), tuned.block_matrix([gate, up[:21]], swiglu=True)).numpy(), x @ gate_weight.T
  assert rel_rmse(got, g / (1 + np.exp(-g)) * (x @ up_weight[:21].T)) < 3e-6


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
def test_joined_formats_keep_their_order_and_their_size(kernels):
  ops, x = open_kernels("fp32", kernels), normal(2, 256)
  parts, weights = zip(*(random_blocks(*part, 256) for part in [("Q4_K", 48), ("Q4_K", 16), ("Q6_K", 32)]), strict=True)
  matrix = ops.block_matrix(parts)
  assert matrix.data.nbytes() + matrix.beside.data.nbytes() == sum(part.data.nbytes for part in parts)
  assert rel_rmse(ops.linear(ops.floats(x), matrix).numpy(), x @ np.concatenate(weights).T) < 3e-6
