"""Finds graphics cards on USB and says who holds them, from Linux's sysfs and procfs alone. Nothing here opens a device."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from ace_tiny.errors import Failure

TARGET = "USB+AMD"  # as DEV spells it
BRIDGE_IDS = (("add1", "0001"), ("3801", "0001"))  # an ASM2464 bridge from USB to PCIe, with the firmware that tinygrad drives
DEVICES = Path("/sys/bus/usb/devices")
NODES = Path("/dev/bus/usb")
PROCESS_DRIVER = "usbfs"  # the driver that sysfs shows for an interface that a process has claimed
MIN_SPEED_MBPS = 5000
# A comma device, or openpilot's message queues. Its driving model opens the card only at ignition, so a free card may be its own.
OPENPILOT_FILES = ("/AGNOS", "/dev/shm/msgq_deviceState", "/dev/shm/deviceState")


class DeviceLost(Failure):
  """The device failed in the middle of work, and this process cannot use it again. A new process may."""


class DeviceHung(DeviceLost):
  """The device is still connected, and has stopped finishing its work."""


@dataclass(frozen=True)
class UsbCard:
  """A bridge on the bus."""

  bus: int
  address: int
  speed_mbps: float
  driver: str | None  # what holds its first interface

  @property
  def name(self) -> str:
    """As tinygrad names it."""
    return f"usb:{self.bus}-{self.address}"

  @property
  def node(self) -> Path:
    return NODES / f"{self.bus:03}" / f"{self.address:03}"

  def obstacle(self, *, named: bool) -> str | None:
    """Why it must not be opened, with the cure. A card that DEV has `named` is refused only if it cannot be had."""
    if self.driver == PROCESS_DRIVER:
      return f"Another process, such as openpilot's modeld, is using the USB card. `sudo fuser -v {self.node}` names it."
    if not os.access(self.node, os.R_OK | os.W_OK):
      return f"This user may not open the USB card. Install device/70-ace-tiny.rules, or run `sudo chown $USER {self.node}`."
    if named:
      return None
    if self.driver:
      return f"The kernel's {self.driver} driver holds the USB card. To take it from that driver, run `export DEV={TARGET}`."
    if any(map(os.path.exists, OPENPILOT_FILES)):
      return f"The USB card is left to openpilot, which may drive with it. If it does not, run `export DEV={TARGET}`."
    if self.speed_mbps < MIN_SPEED_MBPS:
      return f"The USB card's link runs at only {self.speed_mbps:g} Mbit/s. Use a USB 3 port and cable."
    return None


def find_cards() -> list[UsbCard]:
  cards = []
  for folder in sorted(DEVICES.glob("*")):
    with contextlib.suppress(OSError, ValueError):  # An interface has no such files, and a device may be unplugged meanwhile.
      if (_read(folder, "idVendor"), _read(folder, "idProduct")) in BRIDGE_IDS:
        driver = next((link.readlink().name for link in folder.glob("*:*.0/driver")), None)
        cards.append(UsbCard(int(_read(folder, "busnum")), int(_read(folder, "devnum")), float(_read(folder, "speed")), driver))
  return cards


def has_card_open(pid: int) -> bool:
  """Whether a worker has a card open. It opens nothing else on USB."""
  with contextlib.suppress(OSError):  # It may close a file, or end, meanwhile.
    return any(link.readlink().is_relative_to(NODES) for link in Path(f"/proc/{pid}/fd").iterdir())
  return False


def is_usb(target: str) -> bool:
  """Whether a target, as DEV spells it, names a card on USB."""
  interface, plus, _ = target.partition("+")
  return bool(plus) and interface.partition(":")[0].upper().endswith("USB")


def _read(folder: Path, attribute: str) -> str:
  return (folder / attribute).read_text().strip()
