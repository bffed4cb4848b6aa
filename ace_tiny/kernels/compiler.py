"""The C compiler behind the CPU device: the clang inside the ziglang wheel, so that `pip install` is enough."""

import hashlib
import os
import shlex
from pathlib import Path

import ziglang

from ace_tiny.system.files import cache_folder, replacing


def clang() -> str:
  """One path, as tinygrad wants it. The user's CC is not used: it is often gcc, or a clang too old for these kernels."""
  if chosen := os.environ.get("ACE_TINY_CC"):
    return chosen
  script = f'#!/bin/sh\nexec {shlex.quote(str(Path(ziglang.__file__).with_name("zig")))} clang "$@"\n'
  path = cache_folder("compiler") / f"clang-{hashlib.sha256(os.fsencode(script)).hexdigest()[:12]}"
  if not (os.access(path, os.X_OK) and path.read_bytes() == os.fsencode(script)):
    with replacing(path) as scratch:
      scratch.write_bytes(os.fsencode(script))
      scratch.chmod(0o755)
  return str(path)
