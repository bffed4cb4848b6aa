"""The bridge reads openpilot's queues and leaves no trace in them. The layout here is that of msgq's `msgq.h` and `msgq.cc`."""

import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from composer.drive import bridge

pytestmark = pytest.mark.posix

RING_BYTES = 4096


class Publisher:
  def __init__(self, path, slots=15):
    self.path, self.header, self.lap, self.offset = path, 8 * (3 + 3 * slots), 0, 0
    path.write_bytes(struct.pack("<Q", slots) + bytes(self.header - 8 + RING_BYTES))  # Every slot is taken.

  def send(self, message):
    size = -(-(len(message) + 8) // 8) * 8
    with self.path.open("r+b", buffering=0) as file:
      if RING_BYTES - self.offset - size - 8 <= 0:
        os.pwrite(file.fileno(), struct.pack("<q", -1), self.header + self.offset)
        self.lap, self.offset = self.lap + 1, 0
      os.pwrite(file.fileno(), struct.pack("<q", len(message)) + message, self.header + self.offset)
      self.offset += size
      os.pwrite(file.fileno(), struct.pack("<II", self.offset, self.lap), 8)


def reader_in(folder):
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(bridge, "QUEUE_STEMS", (f"{folder}/msgq_", f"{folder}/"))
    patch.delenv("OPENPILOT_PREFIX", raising=False)
    return bridge.QueueReader("carState")


@settings(max_examples=25)
@given(
  st.sampled_from([("msgq_carState", 15), ("carState", 15), ("carState", 12), ("carState", 10), ("msgq_carState", 50)]),
  st.lists(st.lists(st.integers(1, 400), max_size=3), min_size=15, max_size=30),
)
def test_it_gets_the_newest_message_of_each_burst_in_every_layout(tmp_path_factory, layout, bursts):
  folder = tmp_path_factory.mktemp("queues")
  publisher, reader = Publisher(folder / layout[0], layout[1]), reader_in(folder)
  publisher.send(b"from before the bridge")
  assert reader.latest() is None
  for number, lengths in enumerate(bursts):
    messages = [bytes([number, index] * length)[:length] for index, length in enumerate(lengths)]
    for message in messages:
      publisher.send(message)
    assert reader.latest() == (messages[-1] if messages else None)


def test_it_waits_for_openpilot_and_follows_a_queue_that_is_made_again(tmp_path):
  reader, path = reader_in(tmp_path), tmp_path / "msgq_carState"
  assert reader.latest() is None
  assert list(tmp_path.iterdir()) == []
  path.touch()
  for message in (b"first drive, with a longer message", b"second"):
    assert reader.latest() is None
    publisher = Publisher(path)
    assert reader.latest() is None
    publisher.send(message)
    assert reader.latest() == message


def test_a_message_that_is_overwritten_as_it_is_read_is_dropped(tmp_path, monkeypatch):
  publisher, reader, pread = Publisher(tmp_path / "carState"), reader_in(tmp_path), os.pread
  reader.latest()
  publisher.send(b"a" * 100)

  def lapped_meanwhile(file, length, offset):
    for _ in range(5 * (length == 100)):
      publisher.send(b"b" * 1000)
    return pread(file, length, offset)

  monkeypatch.setattr(os, "pread", lapped_meanwhile)
  assert [reader.latest(), reader.latest()] == [None, None]
  publisher.send(b"c")
  assert reader.latest() == b"c"


def test_restarts_change_no_byte_of_a_queue_whose_slots_are_all_taken(tmp_path):
  publisher = Publisher(tmp_path / "carState")
  for _ in range(20):
    reader = reader_in(tmp_path)
    reader.latest()
    publisher.send(b"speed")
    before = publisher.path.read_bytes()
    assert reader.latest() == b"speed"
    assert publisher.path.read_bytes() == before
  assert before[:8] + before[16 : publisher.header] == struct.pack("<Q", 15) + bytes(publisher.header - 16)


def test_the_one_file_runs_alone_in_openpilots_python(tmp_path):
  (tmp_path / "cereal").mkdir()
  (tmp_path / "cereal/messaging.py").write_text(
    "from types import SimpleNamespace as Fields\n"
    "SERVICE_LIST = {'carState': 0, 'sendcan': 0}\n"
    "def log_from_bytes(data):\n"
    "  return Fields(logMonoTime=2e9, valid=True, carState=Fields(vEgo=float(data), yawRate=0.25, leftBlinker=True))\n"
  )
  (tmp_path / "msgq_test").mkdir()
  publisher = Publisher(tmp_path / "msgq_test/carState")
  script = Path(bridge.__file__).read_text().replace("/dev/shm/", f"{tmp_path}/")
  command = [sys.executable, "-E", "-S", "-c", script]
  with subprocess.Popen(command, cwd=tmp_path, env={"OPENPILOT_PREFIX": "test"}, stdout=subprocess.PIPE) as process:
    os.set_blocking(process.stdout.fileno(), False)
    while not (line := process.stdout.readline()) and process.poll() is None:
      publisher.send(b"5")
      time.sleep(0.01)
    process.kill()
  lamps = {"left_blinker": True, "right_blinker": False}
  assert json.loads(line) == {"t": 2, "speed_mps": 5, "yaw_rate_rps": 0.25, "parked": False, **lamps}
