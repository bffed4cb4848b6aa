import subprocess
import sys

import pytest

from ace_tiny.errors import Failure
from evidence.subprocess_proxy import isolated


def test_the_object_lives_in_another_process_with_its_own_environment():
  with isolated("importlib:import_module", "os", env={"PLANTED": "yes"}) as proxy:
    assert proxy.getenv("PLANTED") == "yes"
    with pytest.raises(Failure, match="died"):
      proxy._exit(1)


def test_the_process_ends_when_its_parent_is_killed():
  script = """
import os
from evidence.subprocess_proxy import isolated
with isolated("builtins:list"):
  os.kill(os.getpid(), 9)
"""
  # The child shares the parent's stderr, so this returns only when both are gone.
  assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120).returncode == -9
