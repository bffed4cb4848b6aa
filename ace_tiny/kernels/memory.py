"""Measures device and host memory, and refuses work that would not fit."""

import gc

import psutil
from tinygrad import Device

from ace_tiny.errors import Failure, Part, Setting
from ace_tiny.kernels import internals
from ace_tiny.system import machine

SHARING_HOST_MEMORY = ("CPU", "QCOM")


def resident_bytes() -> int:
  """Weights and scratch on the device."""
  return internals.allocated_bytes()


def host_bytes() -> int:
  return psutil.Process().memory_info().rss


def release_spare() -> None:
  """Give back the buffers of work that is over."""
  internals.release_spare_buffers()


def collect_garbage() -> None:
  """As `release_spare`, after also freeing what only reference cycles hold, such as a model that was dropped."""
  gc.collect()
  release_spare()


def free_bytes() -> int | None:
  """What the device could still hold, or None where its driver does not say."""
  return machine.free_memory_bytes() if Device.DEFAULT in SHARING_HOST_MEMORY else internals.free_device_bytes()


def require(needed_bytes: int, *what: Part) -> None:
  """Fail with a message about `what` unless the device has `needed_bytes` free."""
  if (free := free_bytes()) is not None and needed_bytes > free:
    raise Failure(
      *what,
      f" needs {needed_bytes / 1e9:.1f} GB, and {Device.DEFAULT} has {free / 1e9:.1f} GB free. Close other programs, or use ",
      Setting("precision", "int8-storage"),
      ", which needs the least.",
    )
