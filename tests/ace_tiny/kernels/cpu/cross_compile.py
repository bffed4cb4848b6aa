"""The C kernels on processors other than this one: compiled for any, and run for ARM under qemu-user."""

import math
import subprocess
import sys

import numpy as np

from ace_tiny.kernels.cpu.runtime import WINDOWS_FLAGS, clang, probe_isa

TARGETS = {
  "haswell": ["--target=x86_64-none-unknown-elf", "-march=haswell"],
  "alderlake": ["--target=x86_64-none-unknown-elf", "-march=alderlake"],
  "znver5": ["--target=x86_64-none-unknown-elf", "-march=znver5"],
  "sapphirerapids": ["--target=x86_64-none-unknown-elf", "-march=sapphirerapids"],
  "neoverse-n1": ["--target=aarch64-none-unknown-elf", "-mcpu=neoverse-n1"],
  "cortex-a53": ["--target=aarch64-none-unknown-elf", "-mcpu=cortex-a53"],
  "neoverse-v2": ["--target=aarch64-none-unknown-elf", "-mcpu=neoverse-v2"],
  # As tinygrad compiles on those systems: to ELF, which it loads itself.
  "macos-m1": ["--target=arm64-none-unknown-elf", "-ffixed-x18", "-mcpu=apple-m1"],
  "macos-m4": ["--target=arm64-none-unknown-elf", "-ffixed-x18", "-mcpu=apple-m4"],
  "windows": ["--target=x86_64-none-unknown-elf", "-march=haswell", *WINDOWS_FLAGS],
}

# Reads the inputs from stdin, runs every job, and writes the output to stdout.
MAIN = """
static char memory[BYTES] __attribute__((aligned(64)));
static void transfer(long call, long file, char *at, long bytes) {
  while (bytes > 0) {
    register long x8 __asm__("x8") = call, x0 __asm__("x0") = file, x1 __asm__("x1") = (long)at, x2 __asm__("x2") = bytes;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    if (x0 <= 0) __builtin_trap();
    at += x0, bytes -= x0;
  }
}
void _start(void) {
  transfer(63, 0, memory + OUT_BYTES, BYTES - OUT_BYTES);
  for (long job = 0; job < JOBS; job++) NAME(POINTERS, job, SIZES);
  transfer(64, 1, memory, OUT_BYTES);
  __asm__ volatile("mov x8, 93; mov x0, 0; svc 0");
}
"""


def compile_for(target, source, *flags):
  command = [*clang(), "-x", "c", "-O2", "-ffreestanding", "-fno-math-errno", *TARGETS[target], *flags, "-", "-o", "-"]
  return subprocess.check_output(command, input=source.encode())


def isa_of(target):
  return probe_isa(lambda source: compile_for(target, source, "-c"))


def under_qemu(target, folder, ops):
  """A stand-in for `internals.call_c`."""

  def call_c(name, source, shape, inputs, sizes, flop):
    blobs = [x.numpy().tobytes() for x in inputs]
    offsets = np.cumsum([0, 4 * math.prod(shape), *map(len, blobs)])
    pointers = ", ".join(f"(void *)(memory + {offset})" for offset in offsets[:-1])
    defines = dict(BYTES=offsets[-1], OUT_BYTES=offsets[1], POINTERS=pointers, JOBS=sizes[0], SIZES=", ".join(map(str, sizes)))
    text = source + "".join(f"#define {key} {value}\n" for key, value in defines.items()) + MAIN
    (folder / "kernel.o").write_bytes(compile_for(target, text, "-c"))
    subprocess.check_call([sys.executable, "-m", "ziglang", "ld.lld", folder / "kernel.o", "-o", folder / "kernel"])
    out = subprocess.check_output(["qemu-aarch64", "-cpu", "max", folder / "kernel"], input=b"".join(blobs))
    return ops.floats(np.frombuffer(out, np.float32).reshape(shape))

  return call_c
