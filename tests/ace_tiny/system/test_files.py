"""Cache folders, and writing a file without losing an earlier one."""

import os
import tempfile

import pytest

from ace_tiny.errors import Failure
from ace_tiny.system.files import cache_folder, weights_folder, writing


@pytest.fixture
def no_cache(tmp_path, monkeypatch):
  (tmp_path / "file").touch()  # Unlike a folder's permissions, this stops root too.
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path / "file"))
  monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
  return tmp_path / f"ace-tiny-{os.getuid()}"


@pytest.mark.posix
def test_a_temporary_folder_stands_in_for_a_cache_that_cannot_be_written(no_cache, caplog):
  assert [cache_folder(name) for name in ("kernels", "verdicts")] == [no_cache / "cache/kernels", no_cache / "cache/verdicts"]
  assert no_cache.stat().st_mode & 0o777 == 0o700
  assert len(caplog.records) == 1 and "ACE_TINY_CACHE" in caplog.text


@pytest.mark.posix
def test_weights_never_go_to_the_temporary_folder(no_cache):
  with pytest.raises(Failure, match="ACE_TINY_CACHE"):
    weights_folder("hub")


@pytest.mark.posix
def test_compiled_code_is_not_kept_where_others_can_write(no_cache):
  no_cache.mkdir()
  no_cache.chmod(0o777)
  with pytest.raises(Failure, match="Others can open"):
    cache_folder("kernels")


def write(path, text):
  with writing(path) as scratch:
    scratch.write_text(text)


def contents(folder):
  return {path.name: path.read_text() for path in folder.iterdir()}


def test_each_earlier_file_is_moved_aside_with_its_sidecar(tmp_path, caplog):
  caplog.set_level("INFO", "ace_tiny")
  write(path := tmp_path / "take.v2.flac", "one")
  (tmp_path / "take.v2.flac.json").write_text("seed")
  write(path, "two")
  write(path, "six")
  assert contents(tmp_path) == {
    "take.v2.flac": "six",
    "take.v2.old-1.flac": "one",
    "take.v2.old-1.flac.json": "seed",
    "take.v2.old-2.flac": "two",
  }
  assert caplog.messages == [f"Moved the earlier {path} to {tmp_path}/take.v2.old-{number}.flac." for number in (1, 2)]


def test_a_sidecar_whose_file_is_gone_still_holds_its_name(tmp_path):
  for name, text in {"a.wav": "one", "a.wav.json": "seed 1", "a.old-1.wav.json": "seed 0"}.items():
    (tmp_path / name).write_text(text)
  write(tmp_path / "a.wav", "two")
  assert contents(tmp_path) == {"a.wav": "two", "a.old-1.wav.json": "seed 0", "a.old-2.wav": "one", "a.old-2.wav.json": "seed 1"}


@pytest.mark.parametrize("earlier", ["", "same"])
def test_nothing_is_moved_where_nothing_would_be_lost(tmp_path, earlier):
  (tmp_path / "a.wav").write_text(earlier)
  write(tmp_path / "a.wav", "same")
  assert contents(tmp_path) == {"a.wav": "same"}


def test_a_failed_write_moves_nothing(tmp_path):
  (tmp_path / "a.wav").write_text("one")
  with pytest.raises(Failure, match="No space"), writing(tmp_path / "a.wav") as scratch:
    scratch.write_text("tw")
    raise OSError(28, "No space left on device")
  assert contents(tmp_path) == {"a.wav": "one"}
