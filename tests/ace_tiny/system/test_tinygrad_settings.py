"""tinygrad reads its settings under its own prefix, so those of other tools do not reach it."""

import os
import subprocess
import sys

import pytest

OTHER_TOOLS = {
  "PROFILE": "dev",
  "IMAGE": "debian:12",
  "NO_COLOR": "true",
  "THREADS": "auto",
  "PARALLEL": "-j4",
  "TRAINING": "yes",
}
SCRIPT = """
import os
from ace_tiny.kernels.devices import open_device
from tinygrad import Tensor
open_device()
print((Tensor([2]) + 3).item(), repr(os.environ["DEBUG"]))
"""


def printed(**settings):
  return subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True).stdout


@pytest.mark.parametrize("debug", ["*", "1"])
def test_other_tools_settings_neither_reach_tinygrad_nor_change(debug):
  assert printed(DEBUG=debug, **OTHER_TOOLS) == f"5 {debug!r}\n"


def test_tinygrads_own_are_given_with_its_name():
  assert "opened device" in printed(DEBUG="true", TINYGRAD_DEBUG="1")
