import shlex
import sys

import pytest

from ace_tiny.system.packages import install_command


@pytest.mark.parametrize(
  ("has_pip", "installer"),
  [(True, [sys.executable, "-m", "pip", "install"]), (False, ["uv", "pip", "install", "--python", sys.executable])],
)
def test_an_extra_goes_into_this_python_and_ace_tiny_is_not_asked_of_an_index(monkeypatch, has_pip, installer):
  monkeypatch.setattr("importlib.util.find_spec", lambda _: has_pip)
  *words, first, second = shlex.split(install_command("openpilot"))
  assert words == installer and first.startswith("pycapnp") and second.startswith("zstandard")
