"""Describes this computer's processor and memory, for reports and for caches that must not travel to another one."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

if sys.platform == "win32":
  from ace_tiny.system import windows
else:
  import resource

REPORTED_FLAGS = ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "avx_vnni", "amx_tile", "asimd", "asimddp", "bf16", "i8mm")
BUSY_PERCENT = 30  # of all cores
MAC_USABLE_SHARE = 2 / 3  # about what Metal recommends as its working set on a small Mac


@functools.cache
def _processor() -> tuple[str, str]:
  """The processor's name, and all its feature flags."""
  if sys.platform == "win32":
    return windows.processor()
  if sys.platform == "darwin":
    return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip(), ""
  lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
  fields = {name.strip(): value.strip() for name, _, value in lines}
  return fields.get("model name", platform.machine()), fields.get("flags") or fields.get("Features", "")


def describe() -> dict[str, Any]:
  """The machine, as reports record it."""
  name, flags = _processor()
  return {
    "processor": name,
    "instructions": [flag for flag in REPORTED_FLAGS if flag in flags.split()],
    "cores": os.cpu_count(),
    "memory_bytes": psutil.virtual_memory().total,
    "system": f"{wine_version() or platform.system()} {platform.machine()}",
  }


def windows_graphics_drivers() -> list[str]:
  """The name and the driver's version of each graphics card. There are none on another system."""
  if sys.platform == "win32":
    return windows.graphics_drivers()
  return []


def wine_version() -> str | None:
  """Such as "Wine 8.0", if this is Wine and not a real Windows, so that a report can say so."""
  if sys.platform == "win32":
    return windows.wine_version()
  return None


def usable_memory_bytes() -> int:
  """The most memory that a model could have, with other programs closed."""
  return int(psutil.virtual_memory().total * (MAC_USABLE_SHARE if sys.platform == "darwin" else 1))


def free_memory_bytes() -> int:
  """What this process could still take. macOS keeps memory full, and compresses what is idle once more is asked for."""
  available_bytes = psutil.virtual_memory().available
  if sys.platform == "darwin":
    return max(available_bytes, usable_memory_bytes() - psutil.Process().memory_info().rss)
  return available_bytes


def is_busy() -> bool:
  """Whether so much else is running that a timing would be too slow. It watches for a tenth of a second."""
  return psutil.cpu_percent(0.1) > BUSY_PERCENT


def peak_host_bytes() -> int:
  """The most memory that this process has had resident."""
  if sys.platform == "win32":
    peak_bytes = psutil.Process().memory_info().peak_wset
  else:
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
  return peak_bytes


def open_handles(process: psutil.Process) -> int:
  """How many files and sockets a process has open. On Windows that includes its events and threads."""
  if sys.platform == "win32":
    return process.num_handles()
  return process.num_fds()


def processor_key() -> str:
  """A short hash of the processor's name and features, for cache keys."""
  return hashlib.sha256(repr(_processor()).encode()).hexdigest()[:12]
