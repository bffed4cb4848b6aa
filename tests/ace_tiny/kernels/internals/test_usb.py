"""The patches for a USB card, on tinygrad's own classes where these run without one."""

import os
from types import SimpleNamespace

import pytest
from tinygrad import Context
from tinygrad.runtime import ops_amd
from tinygrad.runtime.graph.hcq import HCQGraph
from tinygrad.runtime.support import system
from tinygrad.runtime.support.hcq import HCQBuffer
from tinygrad.runtime.support.usb import USBMMIOInterface

from ace_tiny.errors import Failure, as_flag
from ace_tiny.kernels import devices, internals
from ace_tiny.kernels.internals import usb
from ace_tiny.kernels.internals.usb_link import Bridge
from ace_tiny.system import usb_cards
from ace_tiny.system.usb_cards import DeviceHung, DeviceLost
from tests.ace_tiny.kernels.internals.usb_rig import Handle
from tests.ace_tiny.system.test_usb_cards import plug_in, sysfs  # noqa: F401


@pytest.fixture
def patched(monkeypatch, tmp_path):
  """Makes the patches last for one test, and gives the list of the bridges that it opens."""
  devices.open_device()
  wrap, opened = usb._wrap, []

  def wrap_for_now(owner, name, wrapper):
    monkeypatch.setattr(owner, name, getattr(owner, name))
    wrap(owner, name, wrapper)

  monkeypatch.setattr(usb, "_wrap", wrap_for_now)
  monkeypatch.setattr(usb, "configure", usb.configure.__wrapped__)
  monkeypatch.setattr(system, "temp", lambda name: str(tmp_path / name))
  monkeypatch.setattr(system, "USB3", lambda device: opened.append(Handle()) or opened[-1])
  monkeypatch.setattr(system.System, "pci_setup_usb_bars", lambda *_, **__: {})
  listed = lambda vendor, product: [(None, card.name) for card in usb_cards.find_cards() if vendor == 0x3801]  # noqa: E731
  monkeypatch.setattr(ops_amd, "USB3", SimpleNamespace(list_devices=listed))
  monkeypatch.setattr(devices, "PREFERRED", (usb_cards.TARGET, "CPU"))
  monkeypatch.setattr(devices, "_unusable_gpus", {})
  monkeypatch.setattr(internals, "launch_cpu_kernels_with", lambda launch: None)
  return opened


def search(dev=""):
  with Context(DEV=dev):
    return devices.open_device.__wrapped__(), devices.gpu_fallback_warning()


def test_a_free_card_is_tried_unasked_and_switched_off_if_it_does_not_start(patched, sysfs, monkeypatch):  # noqa: F811
  def fail_to_boot(pci):
    raise TimeoutError("BL not ready")

  plug_in(sysfs)
  monkeypatch.setattr(ops_amd, "AMDev", fail_to_boot)
  umask = os.umask(0o027)
  device, warning = search()
  assert os.umask(umask) == 0o027
  assert device == "CPU" and "did not start (BL not ready)" in warning
  assert [handle.switched for handle in patched] == [[0]]


def test_a_card_that_drops_as_it_boots_is_lost_and_not_passed_over(patched, sysfs, monkeypatch):  # noqa: F811
  def unplug(pci):
    patched[-1].error = RuntimeError("No such device")
    pci.usb.pcie_mem_read(0, 4)

  plug_in(sysfs)
  monkeypatch.setattr(ops_amd, "AMDev", unplug)
  with pytest.raises(DeviceLost, match="No such device"):
    search()


@pytest.mark.parametrize(("driver", "told"), [("usbfs", "Another process"), ("uas", "export DEV=USB+AMD")])
def test_the_search_does_not_touch_a_card_that_is_held(patched, sysfs, driver, told):  # noqa: F811
  plug_in(sysfs, driver=driver)
  device, warning = search()
  assert (device, patched) == ("CPU", []) and told in warning


def test_dev_does_not_take_a_card_from_another_process_and_names_one_that_is_absent(patched, sysfs):  # noqa: F811
  with pytest.raises(Failure, match=r"^No USB card is connected"):
    search("USB+AMD")
  plug_in(sysfs, driver="usbfs")
  with pytest.raises(Failure, match=r"^Another process"):
    search("USB+AMD")
  assert patched == []


def card(**fields):
  """A device that is no more than its bridge."""
  handle = Handle()
  return handle, SimpleNamespace(
    iface=SimpleNamespace(pci_dev=SimpleNamespace(usb=Bridge(handle)), sleep=lambda _: None), **fields
  )


def test_a_timeline_that_stands_still_is_a_hang_and_nothing_is_cleaned_up_after_it(patched):
  usb.configure(named=True)
  handle, device = card()
  view = USBMMIOInterface(device.iface.pci_dev.usb, 0, 16, "B")
  signal = ops_amd.AMDSignal(HCQBuffer(0, 16, view=view), owner=device, virt=True)
  with pytest.raises(DeviceHung, match="Wait timeout") as hang:
    signal.wait(1, timeout=20)
  assert "--no-graphs" in hang.value.worded(as_flag) and handle.switched == [0]

  ops_amd.AMDDevice.finalize(device)
  ops_amd.AMDAllocator._free(SimpleNamespace(dev=device), None)
  HCQGraph.__del__(SimpleNamespace(devices=[device]))


def test_an_upload_first_awaits_the_kernels_and_one_that_is_not_drained_is_a_hang():
  done = []
  handle, device = card(timeline_value=5, synchronize=lambda: done.append("wait"))

  def upload(allocator, buffer, data):
    if not data:
      raise RuntimeError("GPU failed to drain USB copyin chunk 3 (10s, hung GPU?)")
    done.append(data)
    device.timeline_value += 1

  for data, kernels_after in (("a", 0), ("b", 1), ("c", 0)):
    usb._upload_when_idle(upload, SimpleNamespace(dev=device), None, data)
    device.timeline_value += kernels_after
  assert done == ["wait", "a", "b", "wait", "c"]
  with pytest.raises(DeviceHung, match="failed to drain"):
    usb._upload_when_idle(upload, SimpleNamespace(dev=device), None, "")
  assert handle.switched == [0]


@pytest.mark.parametrize(("words", "argument_bytes"), [(90, 48), (60, 400)])
def test_a_host_that_is_faster_than_the_card_overwrites_nothing_that_is_unread(words, argument_bytes):
  unread, waits = [], []
  queue = SimpleNamespace(put_value=0, ring=range(2048))
  _, device = card(compute_queue=queue, kernargs_buf=SimpleNamespace(size=8192), synchronize=lambda: waits.append(unread.clear()))

  def launch(program):
    queue.put_value += words
    unread.append(program)
    assert len(unread) * words < 2048 and (len(unread) + 1) * argument_bytes < 8192

  for _ in range(200):
    usb._launch_with_room(launch, SimpleNamespace(dev=device, kernargs_alloc_size=argument_bytes))
  assert len(waits) <= 20
