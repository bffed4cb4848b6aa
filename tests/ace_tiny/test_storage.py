"""The caches: their limits, and what clearing them takes."""

import os
import shutil

import pytest

from ace_tiny import BadInput, Failure, clear_caches, list_models
from ace_tiny.system.cache import read_entry, write_entry
from ace_tiny.system.cache_limits import CACHES, held_folder
from ace_tiny.system.files import cache_folder
from composer.bank.folder import PLAYED, PREPARED
from tests.material import ROOT


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  return tmp_path


def sizes():
  return {each["name"]: each["bytes"] for each in list_models()["caches"] if each["bytes"]}


def test_a_full_cache_loses_what_was_used_longest_ago(monkeypatch):
  monkeypatch.setitem(CACHES, "kernels", CACHES["kernels"]._replace(max_bytes=3500))
  paths = [cache_folder("kernels/processor") / f"{i:032x}" for i in range(4)]
  for age, path in enumerate(paths[:3]):
    write_entry(path, os.urandom(1000))
    os.utime(path, (age, age))
  read_entry(paths[0])
  write_entry(paths[3], os.urandom(1000))
  assert [path.exists() for path in paths] == [True, False, True, True]


def test_clearing_spares_music_and_files_of_the_user_and_what_training_reads(cache):
  bank = shutil.copytree(ROOT / "tests" / "samples" / "bank-v1", cache / "bank")
  [prepared] = bank.glob(f"*/*{PREPARED}")
  shutil.copy(prepared, prepared.with_name(prepared.name.replace(PREPARED, PLAYED)))
  run = shutil.copytree(ROOT / "tests" / "samples" / "training-v1", cache / "training" / "my-run")
  for name in ("training", "speeds"):
    write_entry(cache_folder(name) / ("a" * 32), b"entry")
  listed, files = sizes(), sorted(run.rglob("*"))

  assert clear_caches("Training") == {"training": listed["training"]} and sorted(run.rglob("*")) == files
  write_entry(held_folder("training") / ("a" * 32), b"entry")
  clear_caches()
  assert sorted(sizes()) == ["bank", "prepared", "training"]
  with pytest.raises(Failure, match="running program"):
    clear_caches("training")
  with pytest.raises(BadInput, match="no cache"):
    clear_caches("bank", "hub")
  assert clear_caches("bank") == {"bank": prepared.stat().st_size}
