"""Opens the best device that works, and chooses the kernels for it.

One process owns a GPU at a time. Two would share its memory and its time, and both would miss their deadlines.
"""

import functools
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock
from tinygrad import Device, Tensor, dtypes

from ace_tiny.errors import BadInput, Failure, Setting, hint
from ace_tiny.kernels import autotune, device_trial, internals
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.runtime import ThreadPool, clang
from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.plain import Kernels
from ace_tiny.kernels.precision import KernelChoice, Precision
from ace_tiny.system import machine, usb_cards
from ace_tiny.system.files import cache_folder

log = logging.getLogger(__name__)

# CUDA comes before NV, which lacks Hopper. OpenCL and WebGPU are often a slow CPU in disguise, so they must win a trial.
# PTX needs only the driver, where NVRTC may lack its headers or be too new for it. AMD and NV name the kernel's driver, or else
# tinygrad would go on to take the card from that driver, and the display with it. A card on USB was plugged in to be used, so it
# comes before an AMD GPU that may be the processor's own.
PREFERRED = ("METAL", "CUDA", "CUDA:PTX", usb_cards.TARGET, "KFD+AMD", "NVK+NV")
# Where one of these exists there is a card, even if its back end does not open.
GPU_FILES = {
  "METAL": ("/System/Library/Frameworks/Metal.framework",),
  "CUDA": ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so", os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll")),
  "AMD": ("/dev/kfd",),
}
# These cannot open without their driver's file, and to import them only to find that takes half a second.
DRIVER_FILES = {"KFD+AMD": "/dev/kfd", "NVK+NV": "/dev/nvidiactl"}
SIMULATED = ("NULL", "PYTHON")  # Autotuning there would prove nothing about speed.
SHAREABLE = ("CPU", *SIMULATED)

_locks: list[object] = []
_unusable_gpus: dict[str, str] = {}  # The GPUs that are here and were passed over, each with its fault and its cure.


@functools.cache
def open_device() -> str:
  """Make the device that DEV names, or else the first that works, tinygrad's default."""
  # tinygrad's cache keys say only "native", so each processor gets a cache of its own.
  internals.configure(clang(), cache_folder(f"kernels/{machine.processor_key()}"))
  requested = internals.requested_device()
  fault = ""
  explained = False  # whether the fault is a message of ours, with its cure
  failed_gpus = dict[str, str]()
  for target in [requested] if requested else _targets():
    on_usb = target == usb_cards.TARGET
    if on_usb and not usb_cards.find_cards():
      continue
    if not requested:
      internals.make_default(target)
    name = Device.DEFAULT
    is_present = on_usb or any(Path(path).exists() for path in GPU_FILES.get(name, ()))
    try:
      if sys.platform != "win32" and name == "AMD" and (on_usb or requested):
        from ace_tiny.kernels.internals import usb

        usb.configure(named=bool(requested))
      _open(name)
      is_present = True
      _smoke_test(name)
    except Exception as error:  # Each back end fails in its own way.
      causes = error.exceptions if isinstance(error, ExceptionGroup) else [error]
      if isinstance(causes[-1], usb_cards.DeviceLost):  # It was there a moment ago, so a new process may have it again.
        raise causes[-1] from None
      explained = isinstance(causes[-1], Failure)
      fault = str(causes[-1]) if explained else " ".join(f"{name}: {'; '.join(map(str, causes))}".split())
      if is_present:
        warning = fault if explained else f"The GPU does not work ({fault:.200}). Check its driver, or set DEV=CPU."
        failed_gpus.setdefault(target if on_usb else name, warning)
      continue

    if name not in SHAREABLE:
      _locks.append(lock_device(name))
    _unusable_gpus.update({gpu: why for gpu, why in failed_gpus.items() if name == "CPU" or gpu == usb_cards.TARGET})
    if passed_over := gpu_fallback_warning():
      log.warning(passed_over)
    if name == "CPU":
      internals.launch_cpu_kernels_with(ThreadPool(internals.cpu_threads()).launch)
    return name

  if explained:
    raise Failure(fault)
  cure = "Unset DEV to use the best device that works." if requested else "Name a working clang in ACE_TINY_CC."
  raise Failure(f"Cannot open the device {fault:.300}. {cure}")


def _targets() -> Iterator[str]:
  """From the best. The trial runs only if nothing before it works, and only where a card can have no back end of its own."""
  yield from (target for target in PREFERRED if target not in DRIVER_FILES or Path(DRIVER_FILES[target]).exists())
  if (drivers := machine.windows_graphics_drivers()) and (portable := device_trial.faster_than_cpu(drivers)):
    yield portable
  yield "CPU"


def gpu_fallback_warning() -> str | None:
  """Why a GPU that is here is not in use, with the cure, or None."""
  return " ".join([f"Using the {Device.DEFAULT} device.", *_unusable_gpus.values()]) if _unusable_gpus else None


def _open(name: str) -> None:
  _ = Device[name]


def _smoke_test(name: str) -> None:
  """A GPU opens long before it is known that its compiler and its driver go together."""
  _ = Device[name].renderer
  if name not in SHAREABLE:
    (Tensor([1], dtype=dtypes.half if internals.supports(dtypes.half) else dtypes.float) + 1).numpy()


def open_kernels(precision: Precision = "auto", choice: KernelChoice = "auto", graphs: bool = True) -> Kernels:
  """Open the device, and return its tuned kernels where they exist and pass autotuning, or else the plain ones."""
  device = open_device()
  if precision == "fp16" and not internals.supports(dtypes.half):
    raise BadInput(f"The {device} device has no FP16. Use ", Setting("precision", "bf16"), " or fp32.")

  plain = Kernels(precision, graphs)
  if choice == "plain":
    return plain
  if not (internals.renders_c() or plain.operand != dtypes.float):
    if choice == "tuned":
      raise BadInput(
        f"There are no tuned kernels for {internals.target()} in {plain.precision}.",
        hint(" Use ", Setting("kernels", "auto"), "."),
      )
    return plain
  if choice == "auto" and device in SIMULATED:
    return plain

  tuned: Kernels | None = (CpuKernels if internals.renders_c() else GpuKernels)(precision, graphs)
  while tuned:
    verdict = autotune.PASSED if choice == "tuned" else autotune.verdict(tuned)
    if verdict == autotune.PASSED:
      return tuned
    tuned = tuned.fallback()
  override = hint(" `", Setting("kernels", "tuned"), "` overrides this.")
  log.warning("Using the plain kernels, because of the tuned ones: %s.%s", verdict, override)
  return plain


def lock_device(device: str) -> filelock.BaseFileLock:
  """Take the device for this process. The lock lasts while the result is kept, or until the process dies."""
  folder = cache_folder("owners")
  lock = filelock.FileLock(folder / f"{device}.lock")
  owner = folder / f"{device}.txt"
  try:
    lock.acquire(timeout=1)  # A worker that was just killed may take a moment to go.
  except filelock.Timeout as error:
    name = owner.read_text(encoding="utf-8", errors="replace") if owner.exists() else "another process"
    raise Failure(f"The {device} device is owned by {name}. Stop it first, or choose another device with DEV.") from error
  owner.write_text(f"process {os.getpid()} ({shlex.join(sys.orig_argv)[:200]})", encoding="utf-8", errors="replace")
  return lock
