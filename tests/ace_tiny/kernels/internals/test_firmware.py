"""The card's firmware is fetched once, and its absence offline is explained."""

import hashlib
import urllib.error

import pytest
from tinygrad import helpers
from tinygrad.runtime.autogen.am import fw

from ace_tiny.errors import Failure
from ace_tiny.kernels.internals import firmware

# What tinygrad's AMFirmware loads for an RX 9060, whose blocks are GC 12.0.0, SDMA 7.0.0 and MP 14.0.2.
RX_9060 = ["psp_14_0_2_sos.bin", "smu_14_0_2.bin", "sdma_7_0_0.bin"]
RX_9060 += [f"gc_12_0_0_{part}.bin" for part in ("pfp", "me", "mec", "imu", "rlc")]


def offline(folder, name, sha256):
  raise urllib.error.URLError(OSError(-3, "Temporary failure in name resolution"))


@pytest.fixture(autouse=True)
def each_file_holds_its_name(monkeypatch, tmp_path):
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  monkeypatch.setattr(firmware, "SYSTEM_FOLDER", tmp_path)
  monkeypatch.setattr(fw, "hashes", {name: hashlib.sha256(name.encode()).hexdigest() for name in fw.hashes})
  monkeypatch.setattr(helpers, "fetch_fw", offline)


def test_firmware_that_was_fetched_ahead_serves_offline_unless_it_is_damaged(monkeypatch):
  with monkeypatch.context() as online:
    online.setattr(helpers, "fetch_fw", lambda folder, name, sha256: name.encode())
    folder = firmware.fetch_firmware()
  assert [firmware.read_firmware(name).decode() for name in RX_9060] == RX_9060

  (folder / RX_9060[0]).write_bytes(b"cut")
  with pytest.raises(Failure, match=r"firmware psp_14_0_2_sos.bin is not on this machine.*doctor --fetch-firmware") as failure:
    firmware.read_firmware(RX_9060[0])
  assert "urlopen" not in str(failure.value)


def test_the_systems_copy_serves_only_if_it_is_the_same_file(tmp_path):
  (tmp_path / RX_9060[0]).write_text(RX_9060[0])
  (tmp_path / RX_9060[1]).write_text("another release")
  assert firmware.read_firmware(RX_9060[0]) == RX_9060[0].encode()
  with pytest.raises(Failure):
    firmware.read_firmware(RX_9060[1])
