import shutil

import numpy as np
import pytest

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.system.cache import FileCache
from composer.backends.base import BackendSpec
from composer.cli.run_options import fetch_weights
from composer.daemon.supervisor import RemoteWorker
from tests.material import MINIATURE


def test_a_key_may_hold_arrays(cache):
  shelf = FileCache("things")
  shelf.keep(("thing", np.zeros(3)), b"x")
  assert [shelf.find(("thing", np.full(3, value))) for value in (0.0, 1.0)] == [b"x", None]


@pytest.mark.parametrize("harm", ["empty", "cut", "one bit", "zeros"])
def test_a_damaged_entry_is_absent_and_is_made_again(cache, harm):
  shelf, content = FileCache("things"), np.random.default_rng(0).bytes(4096)
  shelf.keep("recipe", content)
  (path,) = cache.rglob("things/*")
  head, tail = path.read_bytes()[:2000], path.read_bytes()[2000:]
  harmed = {"empty": b"", "cut": head, "one bit": head + bytes([tail[0] ^ 1]) + tail[1:], "zeros": head + bytes(len(tail))}
  path.write_bytes(harmed[harm])
  assert shelf.find("recipe") is None
  shelf.keep("recipe", content)
  assert shelf.find("recipe") == content


def test_a_cache_that_cannot_be_written_is_only_a_warning(cache, caplog):
  shelf = FileCache("things")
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
