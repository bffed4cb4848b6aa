import gc
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.material import SHARED

QUICK = (
  *(f"tests/ace_tiny/{name}" for name in ("analysis", "audio", "sampling", "system", "test_", "web")),
  *(f"tests/composer/{name}" for name in ("bank", "drive", "music", "protocol", "renderer", "test_", "worker")),
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_configure(config):
  config.option.loadscopereorder = False  # xdist would start with the files that have the most tests, which are the quickest.


def pytest_collection_modifyitems(items):
  """The quick files go last, so that no process is still busy long after the others."""
  items.sort(key=lambda item: (item.nodeid.startswith(QUICK), not item.nodeid.startswith("tests/pocket")))


def pytest_collection_finish():
  """tinygrad makes millions of objects, and each full collection would walk every module and test that is loaded."""
  gc.freeze()
  gc.set_threshold(20_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
  """A file's tests go to one process, as do the files that share the Studio's server."""
  from xdist.scheduler import LoadFileScheduling

  class Scheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
      path = super()._split_scope(nodeid)
      return "server" if path.rpartition("/")[0] == "tests/ace_tiny/server" else path

  return Scheduling(config, log)


def pytest_runtest_setup(item):
  if sys.platform == "win32" and item.get_closest_marker("posix"):
    pytest.skip("needs POSIX's signals, links, modes or limits. `python -m evidence.end_to_end` checks their like on Windows.")


@pytest.fixture(scope="session")
def shared():
  if not SHARED.is_dir():
    pytest.skip("needs the public recordings and test files in ../shared, which are not ours to ship")
  return SHARED


@pytest.fixture(scope="session")
def sa3_engine():
  """The miniature Stable Audio 3 in FP32."""
  from ace_tiny.checkpoint.model_choice import ModelChoice
  from ace_tiny.checkpoint.sa3.locate import locate
  from ace_tiny.engine.sa3.engine import StableAudioEngine

  choice = ModelChoice("miniature", "small-music", "fp32", "tuned")
  return StableAudioEngine(locate(choice), choice)
