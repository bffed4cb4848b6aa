import shutil

import pytest

from tests.composer.bank.rig import grow, open_bank


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
  """A cache whose bank holds two clips of each state, and the requests that made them."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv("ACE_TINY_CACHE", str(folder := tmp_path_factory.mktemp("filled")))
    return folder, grow(open_bank(prepared=True), 40)


@pytest.fixture
def bank(cache, filled):
  shutil.copytree(filled[0] / "bank", cache / "bank")
  return open_bank()
