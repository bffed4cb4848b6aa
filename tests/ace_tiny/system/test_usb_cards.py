"""Finding a USB card in a tree that is laid out as Linux's sysfs."""

import os
from pathlib import Path

import pytest

from ace_tiny.system import usb_cards
from ace_tiny.system.usb_cards import UsbCard, find_cards, has_card_open, is_usb

pytestmark = pytest.mark.posix


@pytest.fixture
def sysfs(monkeypatch, tmp_path):
  monkeypatch.setattr(usb_cards, "DEVICES", tmp_path / "devices")
  monkeypatch.setattr(usb_cards, "NODES", tmp_path / "nodes")
  monkeypatch.setattr(usb_cards, "OPENPILOT_FILES", (tmp_path / "AGNOS",))
  return tmp_path


def plug_in(root, *, port="4-1", vendor="3801", speed="5000", driver=None):
  (interface := root / "devices" / port / f"{port}:1.0").mkdir(parents=True)
  (root / "devices" / interface.name).symlink_to(interface)
  for name, value in {"idVendor": vendor, "idProduct": "0001", "busnum": "4", "devnum": "12", "speed": speed}.items():
    (interface.parent / name).write_text(f"{value}\n")
  for bound, name in ((interface.parent, "usb"), (interface, driver)):  # Every device has the first.
    if name:
      (root / "drivers" / name).mkdir(parents=True, exist_ok=True)
      (bound / "driver").symlink_to(root / "drivers" / name)
  (root / "nodes/004").mkdir(parents=True, exist_ok=True)
  (root / "nodes/004/012").touch()


def test_only_bridges_are_cards(sysfs):
  assert find_cards() == []
  plug_in(sysfs, port="1-2", vendor="1d6b", speed="1.5", driver="hub")
  plug_in(sysfs, vendor="add1")
  assert find_cards() == [UsbCard(4, 12, 5000, None)]
  assert find_cards()[0].obstacle(named=False) is None


@pytest.mark.parametrize(
  ("plugged", "then", "told", "even_if_named"),
  [
    ({"driver": "usbfs"}, lambda root: None, "Another process", True),
    ({}, lambda root: (root / "nodes/004/012").unlink(), "70-ace-tiny.rules", True),
    ({"driver": "usb-storage"}, lambda root: None, "export DEV=USB+AMD", False),
    ({}, lambda root: (root / "AGNOS").touch(), "left to openpilot", False),
    ({"speed": "480"}, lambda root: None, "USB 3", False),
  ],
)
def test_each_obstacle_has_its_cure(sysfs, plugged, then, told, even_if_named):
  plug_in(sysfs, **plugged)
  then(sysfs)
  (card,) = find_cards()
  assert told in card.obstacle(named=False)
  assert bool(card.obstacle(named=True)) == even_if_named


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="Only Linux has procfs.")
def test_a_process_has_a_card_open_even_once_it_is_unplugged(sysfs):
  plug_in(sysfs)
  assert not has_card_open(os.getpid())
  with (node := find_cards()[0].node).open():
    assert has_card_open(os.getpid())
    node.unlink()
    assert has_card_open(os.getpid())


def test_targets_on_usb():
  targets = "USB+AMD", "USB:1+AMD:LLVM:gfx1200", "KFD+AMD", "CL:USB", ""
  assert list(map(is_usb, targets)) == [True, True, False, False, False]
