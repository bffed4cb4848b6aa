"""The firmware that tinygrad loads into an AMD card which it drives itself. It is kept in the cache, beside the weights."""

import contextlib
import hashlib
import http.client
import re
from pathlib import Path

from tinygrad import helpers
from tinygrad.runtime.autogen.am import fw

from ace_tiny.errors import Failure
from ace_tiny.system.files import replacing, weights_folder

SYSTEM_FOLDER = Path("/lib/firmware/amdgpu")
# The blocks of the Radeon RX 7000 and RX 9000 cards. tinygrad also knows those of integrated and data-centre GPUs.
RADEON = re.compile(
  r"(gc_(11_0_[023]|12_0_[01])_[a-z]+|sdma_(6_0_[023]|7_0_[01])|(psp|smu)_(13_0_(0|7|10)|14_0_[23])(_sos)?)\.bin"
)


def read_firmware(name: str) -> bytes:
  """One file, which is downloaded unless this machine has it with the checksum that tinygrad expects."""
  sha256, kept = fw.hashes[name], weights_folder("firmware") / name
  if content := _intact(kept, sha256):
    return content
  try:
    content = _intact(SYSTEM_FOLDER / name, sha256) or helpers.fetch_fw("amdgpu", name, sha256)
  except (OSError, RuntimeError, http.client.HTTPException) as error:
    cause = getattr(error, "reason", error)
    raise Failure(
      f"The card's firmware {name} is not on this machine, and could not be downloaded ({cause}). "
      f"Run `ace-tiny doctor --fetch-firmware` once while online, or run it elsewhere and copy its folder to {kept.parent}."
    ) from error
  with contextlib.suppress(OSError), replacing(kept) as scratch:  # A cache that is read-only must not stop the card.
    scratch.write_bytes(content)
  return content


def fetch_firmware() -> Path:
  """Keep the firmware of every Radeon card that works on USB, and return its folder. It needs no card."""
  folder = weights_folder("firmware")
  for name in filter(RADEON.fullmatch, fw.hashes):
    read_firmware(name)
    if not _intact(folder / name, fw.hashes[name]):
      raise Failure(f"Cannot write the firmware to {folder}. Make room, or set ACE_TINY_CACHE to a writable folder.")
  return folder


def _intact(path: Path, sha256: str) -> bytes | None:
  try:
    content = path.read_bytes()
  except OSError:
    return None
  return content if hashlib.sha256(content).hexdigest() == sha256 else None
