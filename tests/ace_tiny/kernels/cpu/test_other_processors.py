"""One source serves AVX-512, AVX2 and NEON."""

import dataclasses
import platform
import re
import shutil

import pytest
from tinygrad import Tensor
from tinygrad.runtime.support.elf import jit_loader

from ace_tiny.kernels import autotune, internals
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.runtime import native_isa, source
from ace_tiny.kernels.devices import open_device
from tests.ace_tiny.kernels import test_kernels as checks
from tests.ace_tiny.kernels.cpu import amx_model, cross_compile


@pytest.fixture(autouse=True)
def device():
  open_device()


@pytest.mark.parametrize(
  ("target", "precision", "instruction"),
  [
    ("haswell", "fp16", r"vfmadd\w+\s+%ymm"),
    ("haswell", "int16", r"vpmaddwd\s+%ymm"),
    ("haswell", "int8", r"vpmaddubsw\s+%ymm"),
    ("sapphirerapids", "bf16", r"tdpbf16ps\s+%tmm"),
    ("sapphirerapids", "int8", r"tdpbsud\s+%tmm"),
    ("alderlake", "int8", r"vpdpbusd\s+%ymm"),
    ("znver5", "bf16", r"vdpbf16ps\s+%zmm"),
    ("znver5", "int8", r"vpdpbusd\s+%zmm"),
    ("cortex-a53", "fp32", r"fmla\s+v"),
    ("neoverse-v2", "bf16", r"bfdot\s+v"),
    ("neoverse-n1", "int8", r"sdot\s+v"),
    ("neoverse-v2", "int8", r"smmla\s+v"),
  ],
)
def test_every_kernel_compiles_to_one_function_with_the_right_instruction(monkeypatch, target, precision, instruction):
  sources = {}

  def collect(name, text, shape, *_):
    sources[name.partition("_")[0]] = text
    return Tensor.empty(*shape)

  monkeypatch.setattr(internals, "call_c", collect)
  autotune._workload(CpuKernels(precision, isa=cross_compile.isa_of(target)))()
  assert set(sources) - {"fft"} == {"matmul", "attention", "norm", "heads"}
  if precision not in ("fp16", "fp32") and target != "znver5":  # The other kernels are then those of another row.
    sources = {kernel: text for kernel, text in sources.items() if kernel in ("matmul", "fft")}
  for kernel, text in (sources | {"pool": source("pool.c", NAME="work")}).items():
    assembly = cross_compile.compile_for(target, text, "-S").decode()
    # The loader enters at the first byte, and links nothing.
    assert assembly.count("@function") == 1
    assert not re.search(r"^\t(callq?|bl)\t\w", assembly, re.MULTILINE)
    assert kernel != "matmul" or re.search(instruction, assembly)


@pytest.mark.parametrize(("target", "precision"), [("macos-m1", "fp32"), ("macos-m4", "int8"), ("windows", "fp32")])
def test_every_kernel_loads_on_macos_and_windows(monkeypatch, target, precision):
  sources = {"pool": source("pool.c", NAME="work")}

  def collect(name, text, shape, *_):
    sources[name.partition("_")[0]] = text
    return Tensor.empty(*shape)

  monkeypatch.setattr(internals, "call_c", collect)
  autotune._workload(CpuKernels(precision, isa=cross_compile.isa_of(target)))()
  for kernel in ["matmul"] if precision == "int8" else sources:
    if target != "windows":  # tinygrad's loader refuses a symbol from outside, and a relocation that it does not know.
      assert jit_loader(cross_compile.compile_for(target, sources[kernel], "-c", "-fPIC"))
      continue
    assembly = cross_compile.compile_for(target, sources[kernel], "-S").decode()
    assert not re.search(r"^\tcallq\t\w", assembly, re.MULTILINE)
    # Wine would forgive a stack that grows by more than a page at a time, and Windows would not.
    steps = [int(size) for size in re.findall(r"subq\t\$(\d+), %rsp", assembly)]
    assert max(steps, default=0) <= 4096 and (kernel != "matmul" or 4096 in steps)
    assert "pushq\t%rsi" in assembly  # which only Windows' convention has a function save


def check_all(ops):
  checks.check_linear(ops, 5, 2500, 70)
  checks.test_swiglu(ops, "fp32")
  checks.test_dilated_convolution(ops)
  checks.test_transposed_convolution(ops, 6)
  checks.test_norm_of_values_past_fp16(ops)
  checks.test_heads_are_normed_and_rotated(ops)
  checks.test_attention_ignores_padding(ops, {"behind": 20, "ahead": 20})
  checks.test_attention_in_bf16(ops, {})
  checks.test_residual_unit_over_several_blocks(ops, "fp32", checks.ROUNDING, 64)
  for narrow in checks.NARROW:
    checks.test_narrow_weights(ops, *narrow)
  for width in (1, 2, 8, 16):
    checks.test_integer_sums_never_overflow(ops, "int8", width)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_the_tiles_of_avx2():
  check_all(CpuKernels("fp32", isa=cross_compile.isa_of("haswell")))


def test_avx512_without_vnni():
  if native_isa().name != "AVX-512":
    pytest.skip("needs AVX-512")
  ops = CpuKernels("fp32", isa=dataclasses.replace(native_isa(), int8_dot=False, matrix_unit=None))
  checks.test_narrow_weights(ops, *checks.NARROW[-1])
  for width in (1, 2, 8, 16):
    checks.test_integer_sums_never_overflow(ops, "int8", width)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
@pytest.mark.parametrize(("precision", "limit"), [("bf16", 4e-3), ("int8", 1.5e-2)])
def test_amx_on_a_model_of_its_instructions(monkeypatch, precision, limit):
  ops, used = CpuKernels(precision, isa=cross_compile.isa_of("sapphirerapids")), []
  monkeypatch.setattr(internals, "call_c", amx_model.on_one_thread(ops, used))
  checks.check_linear(ops, 37, 2500, 70, limit=limit)
  if precision == "bf16":
    checks.test_residual_unit_over_several_blocks(ops, precision, 2e-2, 64)
  assert used and all(used)
  checks.check_linear(ops, 3, 301, 70, limit=limit)  # Few rows go through the vector instructions, on the same panels.
  assert not used[-1]


def test_bf16_pairs_with_or_without_the_instruction():
  checks.check_linear(CpuKernels("bf16", isa=dataclasses.replace(native_isa(), bf16_dot=True)), 19, 2500, 45, limit=3e-3)


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
@pytest.mark.parametrize("target", ["cortex-a53", "neoverse-n1", "neoverse-v2"])
def test_neon_under_qemu(monkeypatch, tmp_path, target):
  ops = CpuKernels("fp32", isa=cross_compile.isa_of(target))
  monkeypatch.setattr(internals, "call_c", cross_compile.under_qemu(target, tmp_path, ops))
  if ops.isa.bf16_dot:
    check_all(ops)
    checks.check_linear(ops.at("int8"), 1, 301, 45, limit=1.5e-2)  # i8mm takes rows in pairs.
  else:
    checks.test_narrow_weights(ops, *checks.NARROW[-1])
