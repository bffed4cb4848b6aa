"""A stand-in for libusb's handle on the bridge, which answers the vendor requests that tinygrad's driver makes."""

import struct
from dataclasses import dataclass, field

POWER, PCIE = 0xF3, 0xF0


@dataclass
class Handle:
  on: bool = True
  training_polls: int = 0  # before the link is up, once the card is on
  stuck: bool = False  # The link stays down until the power is cut.
  error: Exception | None = None
  short_reads: bool = False
  switched: list = field(default_factory=list)
  words: list = field(default_factory=list)  # each address that was written, with its value, or read, with None
  address: int = 0

  def control_write(self, request, value, index, data, timeout):
    if self.error:
      raise self.error
    if request == POWER:
      self.switched.append(value)
      self.on, self.stuck = bool(value), self.stuck and bool(value)
    elif request == PCIE:
      (self.address,) = struct.unpack_from("<Q", data)

  def control_read(self, request, length, value, index, timeout):
    self.training_polls -= self.on
    return b"\x78" if self.on and self.training_polls < 0 and not self.stuck else b"\x00"

  def bulk_write(self, payload):
    self.words += [(self.address + 4 * index, word) for index, (word,) in enumerate(struct.iter_unpack("<I", payload))]

  def bulk_read(self, length, timeout):
    self.words.append((self.address, None))
    return memoryview(bytes(length // 2 if self.short_reads else length))
