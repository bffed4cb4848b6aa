import shutil
import subprocess

import pytest

from tests.material import ROOT


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze (on Debian, `apt install systemd`)")
def test_systemd_accepts_the_unit_without_a_remark():
  verified = subprocess.run(["systemd-analyze", "verify", ROOT / "device" / "ace-tiny@.service"], capture_output=True, text=True)
  assert verified.returncode == 0 and "ace-tiny@" not in verified.stderr, verified.stderr
