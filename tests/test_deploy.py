import os
import plistlib
import shutil
import subprocess
import sys

import pytest

from tests.material import ROOT


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze (on Debian, `apt install systemd`)")
def test_systemd_accepts_the_unit_without_a_remark():
  verified = subprocess.run(["systemd-analyze", "verify", ROOT / "device" / "ace-tiny@.service"], capture_output=True, text=True)
  assert verified.returncode == 0 and "ace-tiny@" not in verified.stderr, verified.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_the_launchd_agent_runs_the_command_in_its_folder_and_keeps_its_log(tmp_path):
  home = tmp_path.resolve() / "a home"
  (program := home / ".local/bin/ace-tiny").parent.mkdir(parents=True)
  program.write_text('#!/bin/sh\necho "$@ in $PWD" >&2')
  program.chmod(0o700)
  agent = plistlib.loads((ROOT / "device" / "ace-tiny.plist").read_bytes())
  subprocess.run(agent["ProgramArguments"], env=os.environ | {"HOME": str(home)}, check=True)
  assert (home / "Library/Logs/ace-tiny.log").read_text() == f"serve in {home}/Library/Application Support/ace-tiny\n"
