"""One source serves AVX-512, AVX2 and NEON."""

import dataclasses
import re
import shutil

import pytest
from tinygrad import Tensor

from ace_tiny.kernels import autotune, internals
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.runtime import native_isa, source
from ace_tiny.kernels.devices import open_device
from tests.ace_tiny.kernels import test_kernels as checks
from tests.ace_tiny.kernels.cpu import cross_compile


@pytest.fixture(autouse=True)
def device():
  open_device()


@pytest.mark.parametrize(
  ("target", "precision", "instruction"),
  [
    ("haswell", "fp16", r"vfmadd\w+\s+%ymm"),
    ("alderlake", "int8", r"vpdpbusd\s+%ymm"),
    ("znver5", "bf16", r"vdpbf16ps\s+%zmm"),
    ("znver5", "int8", r"vpdpbusd\s+%zmm"),
    ("cortex-a53", "fp32", r"fmla\s+v"),
    ("neoverse-v2", "bf16", r"bfdot\s+v"),
    ("neoverse-v2", "int8", r"sdot\s+v"),
  ],
)
def test_every_kernel_compiles_to_one_function_with_the_right_instruction(monkeypatch, target, precision, instruction):
  sources = {}

  def collect(name, text, shape, *_):
    sources[name.partition("_")[0]] = text
    return Tensor.empty(*shape)

  monkeypatch.setattr(internals, "call_c", collect)
  autotune._workload(CpuKernels(precision, isa=cross_compile.isa_of(target)))()
  assert set(sources) == {"matmul", "attention", "norm", "heads"}
  for kernel, text in (sources | {"pool": source("pool.c", NAME="work")}).items():
    assembly = cross_compile.compile_for(target, text, "-S").decode()
    # The loader enters at the first byte, and links nothing.
    assert assembly.count("@function") == 1
    assert not re.search(r"^\t(callq?|bl)\t\w", assembly, re.MULTILINE)
    assert kernel != "matmul" or re.search(instruction, assembly)


def check_all(ops):
  checks.check_linear(ops, 5, 2500, 70)
  checks.test_swiglu(ops, "fp32")
  checks.test_dilated_convolution(ops)
  checks.test_transposed_convolution(ops, 6)
  checks.test_norm_of_values_past_fp16(ops)
  checks.test_heads_are_normed_and_rotated(ops)
  checks.test_attention_ignores_padding(ops, {"behind": 20, "ahead": 20})
  checks.test_attention_in_bf16(ops, {})
  checks.test_residual_unit_over_several_blocks(ops, "fp32", checks.ROUNDING)
  for narrow in checks.NARROW:
    checks.test_narrow_weights(ops, *narrow)


def test_the_tiles_of_avx2():
  check_all(CpuKernels("fp32", isa=dataclasses.replace(cross_compile.isa_of("haswell"), int8_offset=native_isa().int8_offset)))


def test_bf16_pairs_with_or_without_the_instruction():
  checks.check_linear(CpuKernels("bf16", isa=dataclasses.replace(native_isa(), bf16_dot=True)), 19, 2500, 45, limit=3e-3)


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
@pytest.mark.parametrize("target", ["cortex-a53", "neoverse-v2"])
def test_neon_under_qemu(monkeypatch, tmp_path, target):
  ops = CpuKernels("fp32", isa=cross_compile.isa_of(target))
  monkeypatch.setattr(internals, "call_c", cross_compile.under_qemu(target, tmp_path, ops))
  if ops.isa.bf16_dot:
    check_all(ops)
  else:
    checks.test_narrow_weights(ops, *checks.NARROW[-1])
