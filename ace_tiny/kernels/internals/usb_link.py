"""The link to a card on USB: brings it up, counts its transfers, joins small writes, and words its failures.

A write to the card is two USB transfers whatever its size, and tinygrad writes commands and kernel arguments a word at a time.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tinygrad.runtime.support.usb import CustomASM24Controller

from ace_tiny.errors import Failure
from ace_tiny.system.usb_cards import DeviceLost

LINK_STATE, LINK_UP = 0xB450, 0x78  # the bridge's register for the PCIe link's training, and its value once that is done
TRAINING_S = 3.0
POWER_OFF_S = 1.5
SETTLE_S = 0.5  # A card whose link has just come up may not answer yet.
POLL_S = 0.05
MAX_JOINED_BYTES = 64 << 10  # tinygrad gives any one write a second.


@dataclass
class Traffic:
  """What has crossed the link."""

  transfers: int = 0
  sent_bytes: int = 0
  received_bytes: int = 0


class Transport:
  """Wraps tinygrad's libusb handle. The first error is final, since a transfer that failed half way leaves the bridge astray."""

  def __init__(self, handle: Any, before_transfer: Callable[[], None]):
    self.traffic = Traffic()
    self.lost: DeviceLost | None = None
    self._handle = handle
    self._before_transfer = before_transfer

  def control_write(self, request: int, value: int = 0, index: int = 0, data: bytes = b"", timeout: int = 1000) -> Any:
    return self._transfer(self._handle.control_write, request, value, index, data, timeout, sent=len(data))

  def control_write_async(self, request: int, value: int, index: int) -> Any:
    return self._transfer(self._handle.control_write_async, request, value, index)

  def control_read(self, request: int, length: int, value: int = 0, timeout: int = 1000) -> Any:
    return self._transfer(self._handle.control_read, request, length, value, 0, timeout, received=length)

  def control_read_async(self, request: int, length: int, value: int) -> Any:
    return self._transfer(self._handle.control_read_async, request, length, value, received=length)

  def bulk_write(self, payload: bytes) -> Any:
    return self._transfer(self._handle.bulk_write, payload, sent=len(payload))

  def bulk_write_async(self, payload: memoryview) -> Any:
    return self._transfer(self._handle.bulk_write_async, payload, sent=len(payload))

  def bulk_read(self, length: int, timeout: int) -> Any:
    return self._transfer(self._read_whole, length, timeout, received=length)

  def bulk_wait(self, tag: int | None) -> None:
    self._call(self._handle.bulk_wait, tag)

  def _read_whole(self, length: int, timeout: int) -> Any:
    if len(data := self._handle.bulk_read(length, timeout)) != length:  # tinygrad would take the part for the whole.
      raise RuntimeError(f"{len(data)} of {length} bytes came")
    return data

  def _transfer(self, call: Callable[..., Any], *arguments: object, sent: int = 0, received: int = 0) -> Any:
    self._before_transfer()
    result = self._call(call, *arguments)
    self.traffic.transfers += 1
    self.traffic.sent_bytes += sent
    self.traffic.received_bytes += received
    return result

  def _call(self, call: Callable[..., Any], *arguments: object) -> Any:
    if self.lost:
      raise self.lost
    try:
      return call(*arguments)
    except (RuntimeError, AssertionError) as error:  # tinygrad asserts that a transfer was whole.
      cause = str(error) or "a transfer was cut short"
      self.lost = DeviceLost(f"The link to the USB card dropped ({cause}). Check its cable and its power supply.")
      raise self.lost from error


class Bridge(CustomASM24Controller):
  """tinygrad's driver of the bridge, which here waits for the PCIe link and can join writes to the card's memory."""

  def __init__(self, handle: Any):
    self.transport = Transport(handle, self._flush)
    self.usb: Any = self.transport
    self._joinable = range(0)
    self._held = bytearray()
    self._held_address = 0
    self._bring_link_up()

  def switch_off(self) -> None:
    """Cut the card's power if the bridge still answers, so that whoever opens it next starts it from cold."""
    with contextlib.suppress(DeviceLost):
      self.set_pcie_power(False)

  @contextlib.contextmanager
  def joining_writes(self, memory: range) -> Iterator[None]:
    """Send consecutive writes to these addresses as one. Any other transfer sends them first, so the order never changes."""
    outer, self._joinable = self._joinable, memory
    try:
      yield
    finally:
      self._joinable = outer
      self._flush()

  def pcie_mem_write(self, address: int, data: bytes) -> None:
    if address not in self._joinable:
      super().pcie_mem_write(address, data)
      return
    if address != self._held_address + len(self._held) or len(self._held) + len(data) > MAX_JOINED_BYTES:
      self._flush()
      self._held_address = address
    self._held += data

  def _flush(self) -> None:
    if self._held:
      address, held = self._held_address, bytes(self._held)
      self._held_address += len(held)  # A destructor may flush between any two lines of `pcie_mem_write`.
      self._held.clear()
      super().pcie_mem_write(address, held)

  def _bring_link_up(self) -> None:
    """The bridge starts with the card off. After a hang the link can stay down until the card's power has been cut."""
    if self._link_state() == LINK_UP or self._switch_on():
      return
    self.set_pcie_power(False)
    time.sleep(POWER_OFF_S)
    if not self._switch_on():
      raise Failure(
        f"The USB bridge answers, but the card behind it does not (PCIe link state {self._link_state():#04x}). "
        "Check that the card is seated and has its 12 V."
      )

  def _switch_on(self) -> bool:
    self.set_pcie_power(True)
    for _ in range(round(TRAINING_S / POLL_S)):
      if self._link_state() == LINK_UP:
        time.sleep(SETTLE_S)
        return True
      time.sleep(POLL_S)
    return False

  def _link_state(self) -> int:
    return self.read(LINK_STATE, 1)[0]
