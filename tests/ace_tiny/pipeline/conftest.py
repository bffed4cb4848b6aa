import json
import shutil

import pytest

from ace_tiny import Model
from tests.material import MINIATURE


@pytest.fixture(scope="session")
def guided_folder(tmp_path_factory):
  """The miniature, passed off as a base model."""
  folder = shutil.copytree(MINIATURE, tmp_path_factory.mktemp("guided") / "model")
  config = folder / "acestep-v15-turbo" / "config.json"
  config.write_text(json.dumps(json.loads(config.read_bytes()) | {"is_turbo": False}))
  return folder


@pytest.fixture(scope="session")
def turbo():
  return Model("miniature", precision="fp32")


@pytest.fixture(scope="session")
def guided(guided_folder):
  return Model(guided_folder, precision="fp32")
