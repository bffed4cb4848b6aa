"""The link to a USB card, against a bridge that keeps a log of what it is sent."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ace_tiny.errors import Failure
from ace_tiny.kernels.internals import usb_link
from ace_tiny.kernels.internals.usb_link import Bridge, Traffic
from ace_tiny.system.usb_cards import DeviceLost
from tests.ace_tiny.kernels.internals.usb_rig import Handle

MEMORY = range(0x1000, 0x1020)
DOORBELL = MEMORY.stop  # next to the memory, so that a write to it could be joined by mistake


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
  monkeypatch.setattr(usb_link, "time", type("Clock", (), {"sleep": staticmethod(lambda seconds: None)}))


@pytest.mark.parametrize(
  ("handle", "switched"),
  [(Handle(), []), (Handle(on=False, training_polls=20), [1]), (Handle(stuck=True), [1, 0, 1])],
  ids=["up", "slow to train", "down since a hang"],
)
def test_the_link_comes_up_and_power_is_cut_only_if_it_must_be(handle, switched):
  Bridge(handle)
  assert handle.switched == switched


def test_a_card_with_no_power_is_named_after_one_cycle():
  handle = Handle(on=False, training_polls=10**9)
  with pytest.raises(Failure, match=r"card behind it does not.*12 V"):
    Bridge(handle)
  assert handle.switched == [1, 0, 1]


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from([*MEMORY[::4], DOORBELL]), st.integers(1, 4), st.booleans()), max_size=12))
def test_joined_writes_reach_the_card_in_order_and_before_any_read_or_doorbell(runs):
  logs = []
  for joinable in (range(0), MEMORY):
    bridge = Bridge(handle := Handle())
    with bridge.joining_writes(joinable):
      for number, (start, words, then_reads) in enumerate(runs):
        for address in range(start, min(start + 4 * words, DOORBELL + 4), 4):
          bridge.pcie_mem_write(address, struct.pack("<I", number))
          assert address != DOORBELL or handle.words[-1] == (DOORBELL, number)
        if then_reads:
          bridge.pcie_mem_read(start, 4)
    logs.append(handle.words)
  assert logs[0] == logs[1]


def test_a_run_of_words_is_two_transfers_and_they_are_counted():
  bridge = Bridge(Handle())
  with bridge.joining_writes(MEMORY):
    for address in MEMORY[::4]:
      bridge.pcie_mem_write(address, bytes(4))
  assert bridge.transport.traffic == Traffic(transfers=1 + 2, sent_bytes=12 + 32, received_bytes=1)  # with the link's state


@pytest.mark.parametrize(
  ("error", "cause"),
  [(RuntimeError("bulk IN 0x81 failed: No such device"), "No such device"), (AssertionError(), "cut short"), (None, "4 of 8")],
)
def test_a_failed_transfer_is_one_line_and_nothing_more_is_sent(error, cause):
  bridge = Bridge(handle := Handle())
  handle.error, handle.short_reads = error, True
  with pytest.raises(DeviceLost, match=f"dropped .*{cause}.* cable"):
    bridge.pcie_mem_read(0, 8)
  handle.error, handle.words = None, []
  bridge.switch_off()
  with pytest.raises(DeviceLost):
    bridge.pcie_mem_write(0, bytes(4))
  assert handle.words == handle.switched == []
