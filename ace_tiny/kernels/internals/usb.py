"""Patches tinygrad's AMD runtime for a card on USB: who may open it, how fast work is queued, and what a hang becomes.

Importing this imports that runtime, which is slow, so do it only to open an AMD card.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tinygrad import Device, helpers
from tinygrad.runtime import ops_amd
from tinygrad.runtime.graph.hcq import HCQGraph
from tinygrad.runtime.support import memory, system
from tinygrad.runtime.support.am import amdev

from ace_tiny.errors import Failure, Setting, hint
from ace_tiny.kernels.internals.firmware import read_firmware
from ace_tiny.kernels.internals.usb_link import Bridge, Traffic
from ace_tiny.system.usb_cards import DeviceHung, find_cards

assert sys.platform != "win32"  # as that runtime does, and so that mypy skips the rest there

MAX_POLL_PAUSE_S = 0.004
POLL_PAUSE_SHARE = 1 / 16  # of the time waited so far, which bounds what pausing adds to a wait


def traffic() -> Traffic | None:
  """What has crossed the default device's link so far, if that is USB."""
  bridge = _bridge_of(Device.default)
  return Traffic(**vars(bridge.transport.traffic)) if bridge else None


@functools.cache
def configure(*, named: bool) -> None:
  """Apply the patches, before an AMD device is opened. `named` is whether DEV asked for it."""
  vars(system)["CustomASM24Controller"] = Bridge
  vars(amdev)["fetch_fw"] = lambda folder, name, sha256: read_firmware(name)
  _wrap(system.System, "flock_acquire", _keep_umask)
  _wrap(system.USBPCIDevice, "__init__", functools.partial(_open_bridge, named=named))
  _wrap(ops_amd.USBIface, "__init__", _boot_card)

  _wrap(ops_amd.AMDSignal, "wait", _wait)
  _wrap(ops_amd.AMDProgram, "__call__", _launch_with_room)
  _wrap(ops_amd.AMDAllocator, "_copyin", _upload_when_idle)
  _wrap(ops_amd.AMDDevice, "finalize", _unless_lost(lambda device: device))
  _wrap(ops_amd.AMDAllocator, "_free", _unless_lost(lambda allocator: allocator.dev))
  _wrap(HCQGraph, "__del__", _unless_lost(lambda graph: graph.devices[0]))
  save_transfers()


def save_transfers() -> None:
  """The patches that only make the link carry less."""
  _wrap(ops_amd.USBIface, "__init__", _map_memory_once)
  _wrap(ops_amd.AMDSignal, "_sleep", _pause_between_polls)
  _wrap(ops_amd.AMDProgram, "__call__", _joining_writes(lambda program, *_: program.dev))
  _wrap(HCQGraph, "__init__", _joining_writes(lambda *_: Device.default))
  _wrap(HCQGraph, "__call__", _joining_writes(lambda graph, *_: graph.devices[0]))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
  """Replace a method with `wrapper`, whose first argument is the method that it replaces."""
  original = getattr(owner, name)
  setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _bridge_of(device: Any) -> Bridge | None:
  bridge = getattr(getattr(getattr(device, "iface", None), "pci_dev", None), "usb", None)
  return bridge if isinstance(bridge, Bridge) else None


# Opening.


def _keep_umask(acquire: Callable[[str], int], name: str) -> int:
  """tinygrad clears the umask for its lock file and leaves it so. Anyone could then write to the kernel cache."""
  umask = os.umask(0o077)
  try:
    return acquire(name)
  finally:
    os.umask(umask)


def _open_bridge(open_: Callable[..., None], pci: Any, prefix: str, handle: Any, name: str, *, named: bool) -> None:
  """tinygrad's own lock is a file in TMPDIR, which a service does not share, and it detaches any driver that it finds."""
  for card in find_cards():
    if card.name == name and (obstacle := card.obstacle(named=named)):
      raise Failure(obstacle)
  try:
    open_(pci, prefix, handle, name)
  except Exception:
    if hasattr(pci, "usb"):
      pci.usb.switch_off()
    raise


def _boot_card(boot: Callable[..., None], interface: Any, device: Any, index: int) -> None:
  try:
    boot(interface, device, index)
  except Exception as error:
    if hasattr(interface, "pci_dev"):
      interface.pci_dev.usb.switch_off()
      if not isinstance(error, Failure):
        raise Failure(f"The USB card did not start ({error}). It has been switched off, so try again.") from error
    elif "does not exist" in str(error):
      raise Failure("No USB card is connected. Check its cable and its power supply.") from error
    raise


# Queueing. tinygrad gives this card 8 KB each for commands and for kernel arguments, and never checks that they have room.


def _launch_with_room(launch: Callable[..., Any], program: Any, *args: Any, **kwargs: Any) -> Any:
  """A host that ran some 25 launches ahead would overwrite commands that the card has yet to read."""
  device = program.dev
  if _bridge_of(device):
    queue = device.compute_queue
    idle_at, argument_bytes = getattr(device, "queued_since_idle", (0, 0))
    argument_bytes += program.kernargs_alloc_size
    if queue.put_value - idle_at > len(queue.ring) // 2 or argument_bytes > device.kernargs_buf.size // 2:
      device.synchronize()
      idle_at, argument_bytes = queue.put_value, program.kernargs_alloc_size
    device.queued_since_idle = idle_at, argument_bytes
  return launch(program, *args, **kwargs)


def _upload_when_idle(upload: Callable[..., None], allocator: Any, buffer: Any, data: memoryview) -> None:
  """An upload waits behind the queued kernels, and tinygrad takes 10 s of that for a hang even if they are making progress."""
  device = allocator.dev
  if not (bridge := _bridge_of(device)):
    upload(allocator, buffer, data)
    return
  if device.timeline_value != getattr(device, "uploaded_at", None):
    device.synchronize()
  with _hang_if_failed(bridge):
    upload(allocator, buffer, data)
  device.uploaded_at = device.timeline_value


# Saving transfers.


def _map_memory_once(boot: Callable[..., None], interface: Any, device: Any, index: int) -> None:
  """With GMMU=0, as in openpilot, all the card's memory is mapped at once. Otherwise each page of each buffer costs transfers."""
  boot(interface, device, index)
  vars(memory)["getenv"] = lambda key, default: helpers.getenv(key, 0 if key == "GMMU" else default)

  def allocate(valloc: Callable[..., Any], size: int, *, uncached: bool, contiguous: bool, zero: bool) -> Any:
    mapping = valloc(size, uncached=uncached, contiguous=contiguous, zero=zero)
    if contiguous or zero:  # GMMU=0 skips this, and a queue would start from the last process's write pointer.
      for start, length in mapping.paddrs:
        interface.dev_impl.vram[start : start + length] = bytes(length)
    return mapping

  _wrap(interface.dev_impl.mm, "valloc", allocate)


def _joining_writes(device_of: Callable[..., Any]) -> Callable[..., Any]:
  def wrapper(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (bridge := _bridge_of(device := device_of(*args))):
      return method(*args, **kwargs)
    start, size = device.iface.pci_dev.bar_info(device.iface.vram_bar)
    with bridge.joining_writes(range(start, start + size)):
      return method(*args, **kwargs)

  return wrapper


def _pause_between_polls(sleep: Callable[..., None], signal: Any, waited_ms: int) -> None:
  """Each poll is four transfers, and tinygrad would spend a whole core on them for as long as the card works."""
  if _bridge_of(signal.owner):
    time.sleep(min(MAX_POLL_PAUSE_S, POLL_PAUSE_SHARE * waited_ms / 1000))
  sleep(signal, waited_ms)


# Failing.


def _wait(wait: Callable[..., None], signal: Any, *args: Any, **kwargs: Any) -> None:
  bridge = _bridge_of(signal.owner)
  with _hang_if_failed(bridge) if bridge else contextlib.nullcontext():
    wait(signal, *args, **kwargs)


@contextlib.contextmanager
def _hang_if_failed(bridge: Bridge) -> Iterator[None]:
  """tinygrad would reset the queue and go on without the work that was in it."""
  try:
    yield
  except RuntimeError as error:
    bridge.switch_off()
    advice = hint(" If it does so again, try ", Setting("no_graphs"), ".")
    bridge.transport.lost = DeviceHung(f"The USB card hung, and has been switched off: {error}.", advice)
    raise bridge.transport.lost from error


def _unless_lost(device_of: Callable[[Any], Any]) -> Callable[..., None]:
  """Cleaning up after a lost card would only print a traceback for each of its buffers."""

  def wrapper(clean_up: Callable[..., None], owner: Any, *args: Any) -> None:
    bridge = _bridge_of(device_of(owner))
    if not (bridge and bridge.transport.lost):
      clean_up(owner, *args)

  return wrapper
