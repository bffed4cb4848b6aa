"""Which device is the default, what it can do, and how much memory it has."""

import ctypes
from typing import Any

from tinygrad import Device, helpers
from tinygrad.device import LRUAllocator
from tinygrad.dtype import DType


def requested_device() -> str:
  """What DEV names, or nothing."""
  return str(helpers.DEV.device)


def make_default(name: str) -> None:
  helpers.DEV.value = name


def cpu_threads() -> int:
  return int(helpers.NUM_CPU_THREADS.value)


def target() -> str:
  """Device, renderer and architecture, as DEV spells them. OpenCL's architecture is a list of extensions, so it gets a name."""
  device: Any = Device.default
  return f"CL:{device.device_name.split('(')[0].strip()}" if Device.DEFAULT == "CL" else repr(device.renderer.target)


def renders_c() -> bool:
  return Device.DEFAULT == "CPU" and type(Device.default.renderer).__name__ == "ClangRenderer"


def supports(dtype: DType) -> bool:
  return dtype in Device.default.renderer.supported_dtypes()


def has_tensor_cores(dtype: DType) -> bool:
  return supports(dtype) and any(core.dtype_in == dtype for core in Device.default.renderer.tensor_cores)


def shared_memory_bytes() -> int:
  return int(Device.default.renderer.shared_max)


def free_device_bytes() -> int | None:
  """For a GPU, where its driver tells."""
  device: Any = Device.default
  if Device.DEFAULT == "CUDA":
    from tinygrad.runtime.autogen import cuda

    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cuCtxSetCurrent(device.context)
    return free.value if cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0 else None
  if Device.DEFAULT == "METAL":  # Memory is shared with the host, and past this much of it Metal slows down.
    return max(0, int(device.sysdevice.recommendedMaxWorkingSetSize()) - allocated_bytes())
  if Device.DEFAULT == "CL":
    from tinygrad.runtime.autogen import opencl

    whole = ctypes.c_uint64()
    failed = opencl.clGetDeviceInfo(device.cl_dev, opencl.CL_DEVICE_GLOBAL_MEM_SIZE, 8, ctypes.byref(whole), None)
    return None if failed else whole.value - allocated_bytes()
  size = getattr(getattr(getattr(device, "iface", None), "dev_impl", None), "vram_size", None)
  return None if size is None else int(size) - allocated_bytes()


def allocated_bytes() -> int:
  return int(helpers.GlobalCounters.mem_used_per_device[Device.DEFAULT])


def release_spare_buffers() -> None:
  """tinygrad keeps every freed buffer for a later one of the same size. After loading there are many that never recur."""
  if isinstance(allocator := Device.default.allocator, LRUAllocator):
    Device.default.synchronize()
    allocator.free_cache()
