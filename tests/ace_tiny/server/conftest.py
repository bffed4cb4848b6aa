import shutil

import pytest

from tests.ace_tiny.server.rig import serving
from tests.browser import open_browser
from tests.material import CASES


@pytest.fixture(scope="session")
def server(tmp_path_factory):
  folder = tmp_path_factory.mktemp("server")
  shutil.copytree(CASES / "lora", folder / "adapters" / "lora")
  shutil.copytree(CASES / "lora", folder / "private")
  with serving(folder, "--keep-loaded", "--adapters", folder / "adapters") as started:
    yield started


@pytest.fixture
def studio(server):
  """The server, with an empty library."""
  shutil.rmtree(server.library, ignore_errors=True)
  return server


@pytest.fixture(scope="module")
def browser():
  with open_browser() as opened:
    yield opened
