"""When the GPU kernels are used, and what they leave to the plain ones."""

from types import SimpleNamespace

import numpy as np
import pytest
from tinygrad import Tensor

from ace_tiny.errors import BadInput
from ace_tiny.kernels import devices, internals
from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.weights import Weights
from tests.ace_tiny.kernels import reference
from tests.ace_tiny.kernels.gpu.emulator import emulating
from tests.material import rel_rmse


@pytest.fixture(autouse=True)
def ampere():
  with emulating("sm_80"):
    yield


@pytest.mark.parametrize(
  ("device", "choice", "verdict", "kind", "checks"),
  [
    ("PYTHON", "auto", "passed", Kernels, 0),
    ("NULL", "auto", "passed", Kernels, 0),
    ("CUDA", "auto", "passed", GpuKernels, 1),
    ("CUDA", "auto", "they differ", Kernels, 1),
    ("CUDA", "tuned", "they differ", GpuKernels, 0),
  ],
)
def test_auto_needs_autotuning_on_a_real_device(monkeypatch, device, choice, verdict, kind, checks):
  tried = []
  monkeypatch.setattr(devices, "open_device", lambda: device)
  monkeypatch.setattr(devices.autotune, "verdict", lambda ops: tried.append(ops) or verdict)
  assert (type(devices.open_kernels("bf16", choice)), len(tried)) == (kind, checks)


def test_fp32_cannot_be_forced(monkeypatch):
  monkeypatch.setattr(devices, "open_device", lambda: "CUDA")
  with pytest.raises(BadInput, match=r"no tuned kernels .* in fp32"):
    devices.open_kernels("fp32", "tuned")


def test_the_parts_of_a_model_that_need_fp32_get_it():
  ops, x, weight = GpuKernels("bf16").at("fp32"), reference.normal(3, 5), reference.normal(4, 5)
  assert rel_rmse(ops.linear(ops.floats(x), ops.matrix(weight)).numpy(), x.astype(np.float64) @ weight.T) < 1e-6


def test_a_gguf_matrix_is_not_rounded_to_int8_at_fp16():
  blocks, widened = reference.random_blocks("Q8_0", 32, 64)
  files = SimpleNamespace(shapes={}, is_blocks=lambda name: True, blocks=lambda name: blocks, read=lambda name: blocks.widened())
  ops, x = GpuKernels("fp16"), reference.normal(2, 64)
  assert rel_rmse(ops.linear(ops.floats(x), Weights(files, ops).linear("any")).numpy(), x @ widened.T) < 1e-3


def test_an_odd_head_size_stays_plain():
  ops, x = GpuKernels("bf16"), Tensor.empty(1, 2, 6, dtype="bfloat16")
  launches = internals.launches_of(ops.attention(x, x, x, Tensor.empty(1, dtype="int32")))
  assert launches and not any(launch.name.startswith("attention") for launch in launches)
