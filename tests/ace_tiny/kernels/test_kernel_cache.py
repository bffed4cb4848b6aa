"""A damaged cache of compiled kernels costs time, and nothing else."""

import os
import subprocess
import sys

from tests.ace_tiny.system.test_cache import DAMAGES

# The sum of squares up to 9 is 285, by lowered and compiled kernels and behind a verdict.
SCRIPT = """
from ace_tiny.kernels import autotune, devices
from tinygrad import Tensor
autotune._compare = lambda ops: autotune.PASSED
print(devices.open_kernels("fp32").name, Tensor(list(range(10))).square().sum().item())
"""


def test_kernels_run_after_every_file_of_the_cache_is_damaged(tmp_path):
  def run():
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | {"ACE_TINY_CACHE": str(tmp_path)}, capture_output=True)
    return done.stdout.split(), done.stderr

  assert run() == ([b"tuned", b"285"], b"")
  files = sorted(path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size)
  assert {path.relative_to(tmp_path).parts[0] for path in files} == {"kernels", "verdicts"}
  for number, path in enumerate(files):
    path.write_bytes(DAMAGES["cut" if number % 2 else "one byte"](path.read_bytes()))
  assert run() == ([b"tuned", b"285"], b"")
