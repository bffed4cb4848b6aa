"""Without a GPU: the kernels compile at the model's real sizes within their counts of registers and instructions, and a
sampler step made of them is one graph."""

import ctypes.util
import importlib.metadata
import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from evidence.lowering import MAX_ATTENTION_REGISTERS, MAX_STEP_KERNELS
from tests.material import ROOT

PTX = "MOCK+NULL:PTX:sm_89"
OUTSIDE_THE_LAYERS = 10  # the patches and their two FP32 matmuls, the modulation, the last norm and the Euler step


def lowered(target, what, precision, *names, **environment):
  command = [sys.executable, "-m", "tests.ace_tiny.kernels.gpu.lowering", target, what, precision, *names]
  return json.loads(subprocess.check_output(command, env=os.environ | environment, cwd=ROOT))


def counted(target, precision, *names):
  """Each workload must be one kernel, which spills nothing."""
  environment = {}
  if "CUDA" in target:
    try:
      importlib.metadata.distribution("nvidia-cuda-nvdisasm")
      folder = str(importlib.metadata.distribution("nvidia-cuda-nvrtc").locate_file("nvidia/cu13"))
    except importlib.metadata.PackageNotFoundError:
      pytest.skip("needs NVIDIA's compiler and disassembler, which the test extra installs on Linux")
    environment = {"CUDA_PATH": folder, "LD_LIBRARY_PATH": f"{folder}/lib"}
  elif not any(ctypes.util.find_library(f"LLVM-{version}") for version in (19, 20, 21)):
    pytest.skip("needs libLLVM 19 or later")
  kernels = lowered(target, "counted", precision, *names, **environment)
  assert {name: (kernel["launches"], kernel["spills"]) for name, kernel in kernels.items()} == dict.fromkeys(names, (1, 0))
  return kernels


def assert_within(kernels, limits):
  """`limits` are the global loads, shared loads and other vector instructions for each tensor-core instruction."""
  for name, most in limits.items():
    kernel = kernels[name]
    for kind, limit in zip(("global_loads", "shared_loads", "other_vector"), most, strict=True):
      assert 0 < kernel[kind] <= limit * kernel["tensor_core"], (name, kind, kernel[kind], kernel["tensor_core"])


def test_the_counts_on_rdna_4():
  # A warp's tile of 64 by 32 takes, for each chunk, 16 instructions, 8 vectors of rows from shared memory, and 4 of weights and
  # 2 of rows from device memory.
  limits = {"down": (6 / 16, 8 / 16, 0.5), "swiglu int8": (4 / 16, 8 / 16, 200 / 64), "attention": (0.25, 1.2, 12)}
  limits["unit 256"] = (0.35, 0.5, 4)
  kernels = counted("NULL:AMDLLVM:gfx1200", "fp16", *limits, "norm", "heads")
  assert_within(kernels, limits)
  assert kernels["attention"]["registers"] <= MAX_ATTENTION_REGISTERS


def test_the_counts_on_hopper():
  # Its instruction is half the size of AMD's, and SwiGLU's tile twice as tall.
  limits = {"swiglu int8": (6 / 64, 16 / 64, 100 / 64), "down split-async": (6 / 32, 0.32, 0.75), "attention": (0.125, 0.6, 6)}
  kernels = counted("NULL:CUDA:sm_90", "fp16", *limits, "heads")
  assert_within(kernels, limits)
  assert kernels["attention"]["registers"] <= MAX_ATTENTION_REGISTERS
  assert "cp.async.cg.shared.global" in kernels["down split-async"]["source"]


@pytest.mark.parametrize("target", ["NULL:AMDLLVM:gfx1100", "NULL:CUDA:sm_89"])
def test_the_generation_before_in_bf16(target):
  kernels = counted(target, "bf16", "down", "attention windowed", "norm")
  assert [kernel["tensor_core"] > 0 for kernel in kernels.values()] == [True, True, False]


@pytest.mark.parametrize(
  ("target", "everywhere", "in_products"),
  [
    (PTX, ["ld.global.v4", "ld.shared.v4", "bar.sync"], "mma.sync.aligned.m16n8k16"),
    ("NULL:METAL:Apple9", ["threadgroup_barrier"], "simdgroup_multiply_accumulate"),
  ],
)
def test_sources_that_cannot_be_compiled_here(target, everywhere, in_products):
  sources = [kernel["source"] for kernel in lowered(target, "full_size", "fp16", "down split", "attention", "heads").values()]
  assert all(text in source for source in sources for text in everywhere)
  assert [in_products in source for source in sources] == [True, True, False]


def test_a_step_is_one_graph_of_our_kernels():
  step = lowered(PTX, "miniature_step", "fp16", NULL_ALLOW_COPYOUT="1")
  [names] = step["submissions"]
  kinds = Counter(name.split("_")[0] for name in names)
  layers, in_a_layer = step["layers"], {"matmul": 6, "attention": 2, "norm": 3, "heads": 2}
  assert {kind: kinds[kind] // layers for kind in in_a_layer} == in_a_layer
  # Were any of the others a layer's, the real model would have 24 of it.
  others = len(names) - layers * sum(in_a_layer.values())
  assert others <= OUTSIDE_THE_LAYERS
  assert 24 * sum(in_a_layer.values()) + others <= MAX_STEP_KERNELS
