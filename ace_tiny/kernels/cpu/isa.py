"""The vector instructions that the compiler targets, and the register tiles that suit them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ace_tiny.kernels import internals

MACROS = (
  *("__AVX512F__", "__AVX512BF16__", "__AVX512VNNI__", "__AVX2__", "__AVXVNNI__"),
  *("__aarch64__", "__ARM_FEATURE_BF16", "__ARM_FEATURE_DOTPROD"),
)


@dataclass(frozen=True)
class Isa:
  name: str
  lanes: int  # floats in a vector
  matmul_tile: tuple[int, int]  # rows by vectors of sums, which fill three quarters of the registers
  attention_tile: tuple[int, int]
  bf16_dot: bool
  int8_dot: bool
  int8_offset: int  # x86 multiplies unsigned bytes by signed ones, so there 128 is added to the weights


def probe(compile_c: Callable[[str], bytes]) -> Isa:
  """Ask the compiler, not the processor, so that a target named in DEV is honoured."""
  symbols = compile_c("".join(f"#ifdef {macro}\nchar has{macro}_;\n#endif\n" for macro in MACROS))
  has = {macro for macro in MACROS if f"has{macro}_".encode() in symbols}
  if "__AVX512F__" in has:
    return Isa("AVX-512", 16, (6, 4), (8, 3), "__AVX512BF16__" in has, "__AVX512VNNI__" in has, 128)
  if "__AVX2__" in has:
    return Isa("AVX2", 8, (6, 2), (4, 3), False, "__AVXVNNI__" in has, 128)
  if "__aarch64__" in has:
    return Isa("NEON", 4, (6, 4), (8, 3), "__ARM_FEATURE_BF16" in has, "__ARM_FEATURE_DOTPROD" in has, 0)
  return Isa("128-bit", 4, (6, 2), (4, 2), False, False, 0)


@functools.cache
def native() -> Isa:
  return probe(internals.compile_c)
