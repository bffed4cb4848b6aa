"""What this computer is, for reports and for caches that must not travel to another one."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

NOTABLE = ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "avx_vnni", "amx_tile", "asimd", "asimddp", "bf16")


@functools.cache
def _processor() -> tuple[str, str]:
  """Its name, and all its feature flags."""
  if sys.platform == "darwin":
    return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip(), ""
  lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
  fields = {name.strip(): value.strip() for name, _, value in lines}
  return fields.get("model name", platform.machine()), fields.get("flags") or fields.get("Features", "")


def describe() -> dict[str, Any]:
  name, flags = _processor()
  return {
    "processor": name,
    "instructions": [flag for flag in NOTABLE if flag in flags.split()],
    "cores": os.cpu_count(),
    "memory_bytes": psutil.virtual_memory().total,
    "system": f"{platform.system()} {platform.machine()}",
  }


def processor_key() -> str:
  return hashlib.sha256(repr(_processor()).encode()).hexdigest()[:12]
