"""Opening the best device, and choosing the kernels for it."""

import functools
import logging
from pathlib import Path

from tinygrad import Device, Tensor, dtypes

from device import internals, lock, machine, trial
from device.compiler import clang
from device.cpu.kernels import CpuKernels
from device.cpu.pool import Pool
from device.errors import BadInput, Failure
from device.gpu.kernels import GpuKernels
from device.kernels import Kernels
from device.precision import KernelChoice, Precision
from device.storage import cache_folder

log = logging.getLogger(__name__)

# CUDA comes before NV, which lacks Hopper. OpenCL and WebGPU run only when DEV names them: they are often a slow CPU in disguise.
# PTX needs only the driver, where NVRTC may lack its headers or be too new for it. AMD and NV name the kernel's driver, or else
# tinygrad would go on to take the card from that driver, and the display with it.
PREFERRED = ("METAL", "CUDA", "CUDA:PTX", "KFD+AMD", "NVK+NV", "CPU")
# Where one of these exists there is a card, even if its back end does not open.
CARD_FILES = {
  "METAL": ("/System/Library/Frameworks/Metal.framework",),
  "CUDA": ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so"),
  "AMD": ("/dev/kfd",),
}
SIMULATED = ("NULL", "PYTHON")  # A trial there would prove nothing about speed.
SHAREABLE = ("CPU", *SIMULATED)

_claims: list[object] = []
_idle_cards: dict[str, str] = {}  # The GPUs that are here and were passed over for the CPU, each with its fault.


@functools.cache
def open_device() -> str:
  """Make the device that DEV names, or else the first that works, tinygrad's default."""
  # tinygrad's cache keys say only "native", so each processor gets a cache of its own.
  internals.configure(clang(), cache_folder(f"kernels/{machine.processor_key()}"))
  requested, fault, failed_cards = internals.requested_device(), "", dict[str, str]()
  for target in [requested] if requested else PREFERRED:
    if not requested:
      internals.make_default(target)
    name = Device.DEFAULT
    is_here = any(Path(path).exists() for path in CARD_FILES.get(name, ()))
    try:
      _open(name)
      is_here = True
      _prove(name)
    except Exception as error:  # Each back end fails in its own way.
      causes = error.exceptions if isinstance(error, ExceptionGroup) else [error]
      fault = " ".join(f"{name}: {'; '.join(map(str, causes))}".split())
      if is_here:
        failed_cards.setdefault(name, f"{fault:.200}")
      continue
    if name not in SHAREABLE:
      _claims.append(lock.claim(name))
    if name == "CPU":
      _idle_cards.update(failed_cards)
      if warning := idle_cards_warning():
        log.warning(warning)
      internals.launch_cpu_kernels_with(Pool(internals.cpu_threads()).launch)
    return name
  cure = "Unset DEV to use the best device that works." if requested else "Name a working clang in ACE_TINY_CC."
  raise Failure(f"Cannot open the device {fault:.300}. {cure}")


def idle_cards_warning() -> str | None:
  faults = "; ".join(_idle_cards.values())
  return f"Using the CPU, because the GPU does not work ({faults}). Check its driver, or set DEV=CPU." if faults else None


def _open(name: str) -> None:
  _ = Device[name]


def _prove(name: str) -> None:
  """A GPU opens long before it is known that its compiler and its driver go together."""
  _ = Device[name].renderer
  if name not in SHAREABLE:
    (Tensor([1], dtype=dtypes.half if internals.supports(dtypes.half) else dtypes.float) + 1).numpy()


def open_kernels(precision: Precision = "auto", choice: KernelChoice = "auto", graphs: bool = True) -> Kernels:
  device = open_device()
  if precision == "fp16" and not internals.supports(dtypes.half):
    raise BadInput(f"The {device} device has no FP16. Use --precision bf16 or fp32.")
  plain = Kernels(precision, graphs)
  if choice == "plain":
    return plain
  if not (internals.renders_c() or plain.operand != dtypes.float):
    if choice == "tuned":
      raise BadInput(f"There are no tuned kernels for {internals.target()} in {plain.precision}. Use --kernels auto.")
    return plain
  if choice == "auto" and device in SIMULATED:
    return plain
  tuned = (CpuKernels if internals.renders_c() else GpuKernels)(precision, graphs)
  if choice == "tuned" or (verdict := trial.verdict(tuned)) == trial.PASSED:
    return tuned
  log.warning("Using the plain kernels, because of the tuned ones: %s. `--kernels tuned` overrides this.", verdict)
  return plain
