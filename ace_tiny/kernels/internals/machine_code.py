"""Compiles a kernel for the default GPU target, and reads AMD's machine code with tinygrad's decoder."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from tinygrad import Device
from tinygrad.runtime.support.elf import elf_loader

NOTE_HEADER_BYTES = 20  # three words, and the owner's name "AMDGPU"


class Instruction(NamedTuple):
  """One machine instruction, with its name in lower case."""

  address: int
  name: str
  target: int | None  # of a branch


def compile_gpu(source: str) -> bytes:
  return bytes(Device.default.renderer.compiler.compile_cached(source))


def amd_metadata(binary: bytes) -> dict[str, Any]:
  """What the compiler notes of the one kernel in a code object, such as ".vgpr_count"."""
  note = _section(binary, ".note")
  size = int.from_bytes(note[4:8], "little")
  [kernel] = msgspec.msgpack.decode(note[NOTE_HEADER_BYTES : NOTE_HEADER_BYTES + size])["amdhsa.kernels"]
  return dict(kernel)


def amd_instructions(binary: bytes) -> Iterator[Instruction]:
  """Of RDNA 3 or 4. A dual instruction is one."""
  from tinygrad.renderer.amd import decode_inst  # Late, since its tables take a fifth of a second.

  text, address = _section(binary, ".text"), 0
  family = "rdna4" if Device.default.renderer.target.arch.startswith("gfx12") else "rdna3"
  while address < len(text):
    decoded: Any = decode_inst(text[address : address + 16], family)
    name = (decoded.opx if hasattr(decoded, "opx") else decoded.op).name.lower()
    if name == "s_code_end":
      return
    following = address + decoded.size()
    is_branch = name.startswith(("s_branch", "s_cbranch"))
    yield Instruction(address, name, following + 4 * ((decoded.simm16 + 0x8000) % 0x10000 - 0x8000) if is_branch else None)
    address = following


def _section(binary: bytes, name: str) -> bytes:
  return next(bytes(section.content) for section in elf_loader(binary)[1] if section.name == name)
