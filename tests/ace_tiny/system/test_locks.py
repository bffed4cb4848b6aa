"""Locks, and files that are open. `tools/wine short` runs these on Windows too."""

import sys
import threading

import filelock
import pytest

from ace_tiny.errors import Failure
from ace_tiny.system import files
from ace_tiny.system.locks import Lock, is_locked


def is_free(path, shared):
  try:
    Lock(path, shared=shared, wait=False).close()
  except BlockingIOError:
    return False
  return True


def test_a_lock_on_a_folder_is_exclusive_until_it_is_shared(tmp_path):
  with Lock(tmp_path) as lock:
    assert not is_free(tmp_path, shared=True)
    lock.share()
    assert is_free(tmp_path, shared=True) and not is_free(tmp_path, shared=False)
  assert is_free(tmp_path, shared=False)


def test_whoever_waits_while_the_holder_replaces_the_file_gets_the_new_ones_lock(tmp_path):
  path, taken = tmp_path / "log", []
  waiter = threading.Thread(target=lambda: taken.append(Lock(path)))
  with Lock(path):
    waiter.start()
    waiter.join(0.2)
    assert not taken
    with files.replacing(path) as scratch:
      scratch.write_text("new")
  waiter.join()
  with taken[0]:
    assert not is_free(path, shared=True) and path.read_text() == "new"


def test_another_programs_lock_is_seen(tmp_path):
  (path := tmp_path / "gpu").touch()
  assert not is_locked(path)
  with filelock.FileLock(path):
    assert is_locked(path)


def test_reading_and_writing_at_an_offset_leave_the_position_and_every_byte_alone(tmp_path):
  with (tmp_path / "a").open("w+b", buffering=0) as file:
    file.write(b"abcdef")
    files.write_at(file.fileno(), b"\n\x1a", 1)
    assert (files.read_at(file.fileno(), 4, 0), file.tell()) == (b"a\n\x1ad", 6)


@pytest.mark.skipif(sys.platform != "win32", reason="Only Windows refuses to move an open file.")
def test_a_track_is_kept_though_a_player_has_the_earlier_one_open(tmp_path, monkeypatch):
  monkeypatch.setattr(files, "IN_USE_WAIT_S", 0.1)
  (path := tmp_path / "a.wav").write_text("one")
  with path.open(), pytest.raises(Failure, match=r"a\.new-1\.wav"), files.writing(path) as scratch:
    scratch.write_text("two")
  assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.wav": "one", "a.new-1.wav": "two"}
