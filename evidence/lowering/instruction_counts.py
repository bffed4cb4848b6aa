"""Counts the registers and instructions of the GPU kernels at the model's sizes, in the code that a GPU's compiler makes of them.

It needs no card: AMD's code is compiled by LLVM, and NVIDIA's by NVRTC and read back by nvdisasm.
"""

import importlib.metadata
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tinygrad import Tensor, dtypes

from ace_tiny.kernels import internals
from ace_tiny.kernels.gpu import trial
from ace_tiny.kernels.internals import Instruction
from ace_tiny.kernels.plain import UNLIMITED, Fusion, Heads, Kernels, Matrix, Snake
from ace_tiny.kernels.precision import Precision

ROWS, WIDTH, HIDDEN, _ = trial.DIT_MLP
HEADS, GROUPS, HEAD_SIZE, WINDOW = 16, 8, 128, 128
UNIT_ROWS = {128: 88_320, 256: 11_040}  # of a VAE window, by its channels

# The first pattern that matches the start of an instruction's name gives its kind. The others are scalar, or wait or branch.
AMD_KINDS = {
  "tensor_core": "v_wmma",
  "global_loads": "global_load",
  "shared_loads": "ds_load",
  "spills": "scratch_",
  "other_vector": "v_",
}
NVIDIA_KINDS = {
  "tensor_core": "hmma",
  "global_loads": "ldg(?!dep)",
  "shared_loads": "lds",
  "spills": "ldl|stl",
  "other_vector": "(?!u|st|bra|bar|nop|ldc|ldgdep|depbar|warpsync|exit)",
}


@dataclass(frozen=True)
class Counts:
  """What a kernel takes. The last four are of one turn of its main loop, or of all of a kernel that has none."""

  registers: int
  spills: int  # instructions that move registers to or from memory
  shared_bytes: int
  tensor_core: int
  global_loads: int
  shared_loads: int
  other_vector: int


def workloads(ops: Kernels) -> dict[str, Callable[[], Tensor]]:
  """By name, operations that each end in one kernel of ours."""
  found: dict[str, Callable[[], Tensor]] = {
    "swiglu": partial(_mlp_matmul, ops, ops.precision, "large"),
    "swiglu int8": partial(_mlp_matmul, ops, "int8-storage", "large"),
    "down": partial(_mlp_matmul, ops, ops.precision, "small"),
    "attention": partial(_attention, ops, UNLIMITED),
    "attention windowed": partial(_attention, ops, WINDOW),
    "norm": lambda: ops.narrow_rms_norm(Tensor.empty(ROWS, WIDTH), Tensor.empty(WIDTH), 1e-6, Tensor.empty(WIDTH)),
    "heads": partial(_heads, ops),
  }
  found |= {f"unit {channels}": partial(_residual_unit, ops, channels) for channels in UNIT_ROWS}
  for size, variant in trial.candidates(ops, trial.DIT_MLP):
    found[f"{'swiglu' if size == 'large' else 'down'} {variant}"] = partial(_mlp_matmul, ops, ops.precision, size, variant)
  return found


def can_count() -> bool:
  """Whether the default device is a target whose machine code is read here."""
  return bool(re.fullmatch(r"NULL:(AMDLLVM:gfx1[12]\d+|CUDA:sm_\d+)", internals.target()))


def counts_of(source: str) -> Counts:
  """Compile a kernel for the default device, which is AMD's RDNA or NVIDIA's."""
  binary = internals.compile_gpu(source)
  if ":gfx" in internals.target():
    metadata, instructions, kinds = internals.amd_metadata(binary), list(internals.amd_instructions(binary)), AMD_KINDS
    registers, shared_bytes = metadata[".vgpr_count"], metadata[".group_segment_fixed_size"]
  else:
    (registers, instructions), kinds = _nvidia_code(binary), NVIDIA_KINDS
    shared_bytes = sum(4 * int(size) for size in re.findall(r"__shared__ .*\[(\d+)\];", source))

  def tally(part: list[Instruction]) -> Counter[str]:
    return Counter(next((kind for kind, start in kinds.items() if re.match(start, each.name)), "") for each in part)

  loops = [
    tally([each for each in instructions if end.target <= each.address <= end.address])
    for end in instructions
    if end.target is not None and end.target < end.address
  ]
  whole = tally(instructions)
  turn = max((loop for loop in loops if loop["tensor_core"]), key=lambda loop: loop["tensor_core"], default=whole)
  return Counts(registers, whole["spills"], shared_bytes, **{kind: turn[kind] for kind in kinds if kind != "spills"})


def _nvidia_code(binary: bytes) -> tuple[int, list[Instruction]]:
  """The registers of a thread, and the instructions."""
  nvdisasm = importlib.metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
  with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
    file.write(binary)
    file.flush()
    text = subprocess.check_output([str(nvdisasm), file.name], text=True)
  labels = {label: int(address, 16) for label, address in re.findall(r"(\.L_x_\d+):(?=[^*]*/\*(\w+)\*/)", text)}
  lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", text)
  instructions = [
    Instruction(int(address, 16), name.lower(), labels[rest.split("(")[1].split(")")[0]] if name == "BRA" else None)
    for address, name, rest in lines
  ]
  [registers] = re.findall(r"EIATTR_REGCOUNT.*?index@.*?\.word\s+(0x\w+)", text, re.DOTALL)
  return int(registers, 16), instructions


def _matrix(ops: Kernels, outputs: int, taps: int, inputs: int, bias: bool = False) -> Matrix:
  int8 = ops.precision == "int8-storage"
  data = Tensor.empty(outputs * taps * inputs // (4 if int8 else 2), dtype=dtypes.uint32)
  scales = Tensor.empty(outputs) if int8 else None
  return Matrix(data, "int8" if int8 else "f16", outputs, taps, inputs, Tensor.empty(outputs) if bias else None, scales)


def _mlp_matmul(ops: Kernels, precision: Precision, size: str, variant: str | None = None) -> Tensor:
  ops = ops.at(precision)
  ops.use_variants({size: variant} if variant else {})
  if size == "large":
    return ops.swiglu(Tensor.empty(ROWS, WIDTH, dtype=ops.operand), _matrix(ops, 2 * HIDDEN, 1, WIDTH))
  x, matrix = Tensor.empty(ROWS, HIDDEN, dtype=ops.operand), _matrix(ops, WIDTH, 1, HIDDEN)
  return ops.linear(x, matrix, gate=Tensor.empty(WIDTH), residual=Tensor.empty(ROWS, WIDTH))


def _attention(ops: Kernels, reach: int) -> Tensor:
  q, k, v = (Tensor.empty(heads, ROWS, HEAD_SIZE, dtype=ops.operand) for heads in (HEADS, GROUPS, GROUPS))
  return ops.attention(q, k, v, Tensor.empty(1, dtype=dtypes.int32), reach, reach)


def _heads(ops: Kernels) -> Tensor:
  parts = [Heads(HEADS, Tensor.empty(HEAD_SIZE), True), Heads(GROUPS, Tensor.empty(HEAD_SIZE), True), Heads(GROUPS)]
  x = Tensor.empty(ROWS, (HEADS + 2 * GROUPS) * HEAD_SIZE)
  return ops.split_heads(x, parts, HEAD_SIZE, 1e-6, Tensor.empty(ROWS, HEAD_SIZE))[0]


def _residual_unit(ops: Kernels, channels: int) -> Tensor:
  """That of the widest dilation."""
  x = Tensor.empty(UNIT_ROWS[channels], channels)
  first, second = (Snake(Tensor.empty(channels), Tensor.empty(channels)) for _ in range(2))
  dilated, pointwise = (_matrix(ops, channels, taps, channels, bias=True) for taps in (7, 1))
  return ops.two_matmuls(x, (dilated, Fusion(first, 27, 9)), (pointwise, Fusion(second, residual=x)))
