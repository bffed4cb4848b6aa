import os
import shutil

import numpy as np
import pytest

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.system.cache import FileCache
from composer.backends.base import BackendSpec
from composer.cli.run_options import fetch_weights
from composer.daemon.supervisor import RemoteWorker
from tests.material import MINIATURE


def test_the_least_recently_used_file_goes_first(cache):
  shelf = FileCache("things", max_files=2)
  recipes = [("thing", np.full(3, number, np.float32)) for number in range(3)]
  for recipe in recipes[:2]:
    shelf.keep(recipe, b"x")
  for path in cache.rglob("things/*"):
    os.utime(path, (0, 0))
  shelf.find(recipes[0])
  shelf.keep(recipes[2], b"x")
  assert [shelf.find(recipe) for recipe in recipes] == [b"x", None, b"x"]


@pytest.mark.parametrize("harm", ["empty", "cut", "one bit", "zeros"])
def test_a_damaged_entry_is_absent_and_is_made_again(cache, harm):
  shelf, content = FileCache("things", 2), np.random.default_rng(0).bytes(4096)
  shelf.keep("recipe", content)
  (path,) = cache.rglob("things/*")
  head, tail = path.read_bytes()[:2000], path.read_bytes()[2000:]
  harmed = {"empty": b"", "cut": head, "one bit": head + bytes([tail[0] ^ 1]) + tail[1:], "zeros": head + bytes(len(tail))}
  path.write_bytes(harmed[harm])
  assert shelf.find("recipe") is None
  shelf.keep("recipe", content)
  assert shelf.find("recipe") == content


def test_a_cache_that_cannot_be_written_is_only_a_warning(cache, caplog):
  shelf = FileCache("things", 2)
  shutil.rmtree(next(cache.rglob("things")))
  shelf.keep("recipe", b"x")
  assert "Cannot write to the cache" in caplog.text


def test_no_opening_is_kept_for_a_remote_worker(tmp_path):
  assert fetch_weights(RemoteWorker(f"ipc://{tmp_path}/worker", None)) is None


def test_openings_are_kept_by_the_weights_wherever_they_lie(cache, tmp_path):
  def maker(folder):
    return fetch_weights(BackendSpec(choice=ModelChoice(str(folder))))

  copy = shutil.copytree(MINIATURE, tmp_path / "copy")
  assert maker(copy) == maker(MINIATURE)
  weights = next(copy.glob("*turbo/*.safetensors"))
  weights.write_bytes(weights.read_bytes()[:-20_000] + bytes(20_000))
  assert maker(copy) != maker(MINIATURE)
