"""Without a GPU: the kernels compile at the model's real sizes, and a sampler step made of them is one graph."""

import ctypes.util
import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from tests.material import ROOT

PTX = "MOCK+NULL:PTX:sm_89"


def lowered(target, what, precision, **environment):
  command = [sys.executable, "-m", "tests.ace_tiny.kernels.gpu.lowering", target, what, precision]
  return json.loads(subprocess.check_output(command, env=os.environ | environment, cwd=ROOT))


def sources_hold(kernels, *texts):
  return len(kernels) == 3 and all(text in kernel["source"] for kernel in kernels for text in texts)


def test_ptx():
  assert sources_hold(lowered(PTX, "full_size", "fp16"), "mma.sync.aligned.m16n8k16", "ld.global.v4", "ld.shared.v4", "bar.sync")


@pytest.mark.parametrize(("architecture", "precision"), [("sm_89", "int8-storage"), ("sm_90", "bf16")])
def test_cuda(architecture, precision):
  try:
    folder = str(importlib.metadata.distribution("nvidia-cuda-nvrtc").locate_file("nvidia/cu13"))
  except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs NVIDIA's compiler, which the test extra installs on Linux")
  kernels = lowered(f"NULL:CUDA:{architecture}", "full_size", precision, CUDA_PATH=folder, LD_LIBRARY_PATH=f"{folder}/lib")
  assert sources_hold(kernels, "mma.sync.aligned.m16n8k16")
  assert all(kernel["binary"].startswith("\x7fELF") for kernel in kernels)


@pytest.mark.parametrize(("architecture", "precision"), [("gfx1100", "fp16"), ("gfx1200", "bf16")])
def test_amd_without_spills(architecture, precision):
  if not any(ctypes.util.find_library(f"LLVM-{version}") for version in (19, 20, 21)):
    pytest.skip("needs libLLVM 19 or later")
  kernels = lowered(f"NULL:AMDLLVM:{architecture}", "full_size", precision)
  assert sources_hold(kernels, "llvm.amdgcn.wmma.f32.16x16x16")
  assert all(".vgpr_spill_count\0" in kernel["binary"] for kernel in kernels)  # a MessagePack key and its value


def test_metal_source():
  assert sources_hold(lowered("NULL:METAL:Apple9", "full_size", "fp16"), "simdgroup_multiply_accumulate", "threadgroup_barrier")


def test_a_step_is_one_graph_of_our_kernels():
  step = lowered(PTX, "miniature_step", "fp16", NULL_ALLOW_COPYOUT="1")
  [names] = step["submissions"]
  kinds = [name.split("_")[0] for name in names]
  assert (kinds.count("matmul"), kinds.count("attention")) == (6 * step["layers"], 2 * step["layers"])
