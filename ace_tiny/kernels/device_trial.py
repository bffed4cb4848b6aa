"""Decides whether OpenCL or WebGPU beats the CPU, for a card that has no back end of its own: AMD's and Intel's on Windows.

Each device is timed in a process of its own, since such a driver may crash or hang, and one that loses should hold no memory.
"""

import hashlib
import logging
import subprocess
from collections.abc import Sequence

import filelock
import msgspec

from ace_tiny.kernels import autotune
from ace_tiny.system import machine
from ace_tiny.system.cache import cached
from ace_tiny.system.child_process import ProcessGroup
from ace_tiny.system.files import cache_folder

log = logging.getLogger(__name__)

PORTABLE = ("CL", "WEBGPU")
MIN_FREE_BYTES = 4 * 10**9  # for the usual model at 16 bits
LIMIT_S = 240.0  # for each device. Three stay within a worker's time to load.
TIMING_MODULE = "ace_tiny.kernels.device_timing"


class Timing(msgspec.Struct, frozen=True):
  """What a device that computed the right result reports."""

  name: str
  seconds: float
  free_bytes: int | None


def faster_than_cpu(drivers: Sequence[str]) -> str | None:
  """The fastest of PORTABLE, if it beats the CPU. The answer is cached until the drivers, the processor or the kernels change."""
  key = repr((drivers, machine.processor_key(), autotune.source_digest()))
  path = cache_folder("verdicts") / f"device-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
  with filelock.FileLock(path.with_suffix(".lock")):
    winner = cached(path, lambda: _fastest().encode()).decode()
  return winner if winner in PORTABLE else None


def _fastest() -> str:
  log.info("Trying the graphics card against the CPU, once.")
  cards = {device: timing for device in PORTABLE if (timing := _time(device)) and _has_room(timing)}
  if not cards:
    return "CPU"
  timings = {"CPU": cpu, **cards} if (cpu := _time("CPU")) else cards
  winner = min(timings, key=lambda device: timings[device].seconds)
  times = ", ".join(f"{timing.name} {1000 * timing.seconds:.0f} ms" for timing in timings.values())
  log.info("Using the %s device, which was the fastest: %s. DEV chooses another.", winner, times)
  return winner


def _has_room(timing: Timing) -> bool:
  if timing.free_bytes is None or timing.free_bytes >= MIN_FREE_BYTES:
    return True
  log.info("%s has only %.1f GB, which is too little for the model.", timing.name, timing.free_bytes / 1e9)
  return False


def _time(device: str) -> Timing | None:
  """None if the device is absent, wrong, crashes or hangs."""
  outputs = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
  with ProcessGroup(["-m", TIMING_MODULE], env={"DEV": device}, outlives_parent=False, **outputs) as child:
    try:
      printed = child.communicate(timeout=LIMIT_S)[0].splitlines()
    except subprocess.TimeoutExpired:
      return None
    finally:
      child.kill()
  reports = [line for line in printed if line.startswith(b'{"name"')]  # A driver may print too.
  return msgspec.json.decode(reports[-1], type=Timing) if reports else None
