"""Importing the package from a user's script."""

import subprocess
import sys

SCRIPT = """
import ace_tiny, device
ace_tiny.Model("miniature", precision="fp32")
import ace_tiny.engine.engine
print(device.NAME)
"""


def test_a_users_own_device_module_does_not_shadow_any_of_ours(tmp_path):
  (tmp_path / "device.py").write_text('NAME = "mine"')
  (tmp_path / "script.py").write_text(SCRIPT)
  run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
  assert (run.returncode, run.stdout) == (0, "mine\n"), run.stderr
