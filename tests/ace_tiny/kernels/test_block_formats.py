"""Quantizing to ggml's blocks, and matmuls straight from them, against the gguf package's dequantisation."""

import dataclasses

import numpy as np
import pytest

from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.runtime import native_isa
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.quantization import FORMATS, Blocks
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


# What ggml 0.21.0's own quantizer leaves in the three matrices below.
GGML_ERRORS = {"Q4_K": [0.07139, 0.09325, 0.007732], "Q5_K": [0.03641, 0.04717, 0.00406], "Q6_K": [0.0178, 0.02526, 0.009129]}


@pytest.mark.parametrize("kind", GGML_ERRORS)
def test_a_k_quant_has_less_error_than_ggml_leaves(kind):
  rng, shape = np.random.default_rng(0), (64, 512)
  matrices = 0.02 * rng.standard_normal(shape), 0.02 * rng.standard_t(3, shape), rng.normal(-1, 0.1, shape)
  for weight, limit in zip(map(np.float32, matrices), GGML_ERRORS[kind], strict=True):
    assert rel_rmse(Blocks.of(weight, kind).widened(), weight) < limit
  with np.errstate(invalid="raise", divide="raise"):
    assert not Blocks.of(np.zeros(shape, np.float32), kind).widened().any()
