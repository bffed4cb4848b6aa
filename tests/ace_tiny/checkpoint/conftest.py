import shutil

import pytest

from tests.material import MINIATURE


@pytest.fixture
def cache(tmp_path, monkeypatch):
  """An empty cache, for tests that may download or seed weights."""
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path / "cache"))
  for name in ("HOME", "USERPROFILE", "ACESTEP_CHECKPOINTS_DIR", "ACESTEP_PROJECT_ROOT"):  # so that no official app is found
    monkeypatch.setenv(name, "" if name.startswith("ACESTEP") else str(tmp_path))
  monkeypatch.chdir(tmp_path)
  return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
  """A copy of the miniature that a test may damage."""
  return shutil.copytree(MINIATURE, tmp_path / "checkpoints")
