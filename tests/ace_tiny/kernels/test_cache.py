"""A damaged cache costs time, and nothing else."""

import os
import subprocess
import sys

import pytest

from ace_tiny.system.cache import cached, write_entry

DAMAGES = {
  "empty": lambda data: b"",
  "cut": lambda data: data[: len(data) // 2],
  "one byte": lambda data: data[: (at := len(data) // 2)] + bytes([data[at] ^ 0x55]) + data[at + 1 :],
}
# The sum of squares up to 9 is 285, by lowered and compiled kernels and behind a verdict.
SCRIPT = """
from tinygrad import Tensor
from device import select, trial
trial._try = lambda ops: trial.PASSED
print(select.open_kernels("fp32").name, Tensor(list(range(10))).square().sum().item())
"""


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
  write_entry(path := tmp_path / "entry", b"passed" * 9)
  assert cached(path, lambda: b"unused") == b"passed" * 9
  path.write_bytes(damage(path.read_bytes()))
  assert cached(path, lambda: b"again") == b"again" == cached(path, lambda: b"unused")


def test_a_cache_that_cannot_be_written_is_told_once(tmp_path, caplog):
  assert [cached(tmp_path / "absent" / name, name.encode) for name in "ab"] == [b"a", b"b"] and len(caplog.records) == 1


def test_kernels_run_after_every_file_of_the_cache_is_damaged(tmp_path):
  def run():
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | {"ACE_TINY_CACHE": str(tmp_path)}, capture_output=True)
    return done.stdout.split(), done.stderr

  assert run() == ([b"tuned", b"285"], b"")
  files = sorted(path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size)
  assert {path.relative_to(tmp_path).parts[0] for path in files} == {"compiler", "kernels", "verdicts"}
  for number, path in enumerate(files):
    path.write_bytes(DAMAGES["cut" if number % 2 else "one byte"](path.read_bytes()))
  assert run() == ([b"tuned", b"285"], b"")
