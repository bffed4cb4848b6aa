"""Tuned kernels are used only if they are right, faster, and have not killed a process."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from ace_tiny.errors import Failure
from ace_tiny.kernels import autotune, devices
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.devices import open_device, open_kernels
from ace_tiny.system.cache import read_entry, write_entry
from ace_tiny.system.child_process import kill_with_parent
from ace_tiny.system.usb_cards import DeviceHung, DeviceLost


@pytest.fixture(autouse=True)
def no_verdicts(tmp_path, monkeypatch):
  open_device()
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))


def test_a_wrong_kernel_is_refused_once_and_for_all(monkeypatch, caplog):
  right = CpuKernels.attention
  monkeypatch.setattr(CpuKernels, "attention", lambda self, q, k, v, length, *reach: right(self, q, k, v, length, 127, 127))
  assert open_kernels("fp32").name == "plain"
  assert "differ from the plain kernels" in caplog.text
  monkeypatch.setattr(autotune, "_compare", lambda _: pytest.fail("the verdict was not kept"))
  assert open_kernels("fp32").name == "plain"
  assert open_kernels("fp32", "tuned").name == "tuned"


@pytest.mark.parametrize(("tuned_s", "chosen"), [(0.5, "tuned"), (2.0, "plain")])
def test_a_right_kernel_must_also_be_faster(monkeypatch, tuned_s, chosen):
  measure = autotune._measure
  monkeypatch.setattr(autotune, "_measure", lambda ops: (measure(ops)[0], tuned_s if ops.name == "tuned" else 1.0))
  assert open_kernels("fp32").name == chosen


def test_variants_are_timed_once_and_one_that_kills_costs_only_the_choice(monkeypatch, tmp_path):
  timings = [{"small": "tall"}]
  monkeypatch.setattr(autotune, "_compare", lambda _: autotune.PASSED)
  monkeypatch.setattr(CpuKernels, "time_variants", lambda _: timings.pop())
  assert [open_kernels("fp32").at("bf16").variants for _ in range(2)] == [{"small": "tall"}] * 2
  assert not open_kernels("fp32", "tuned").variants

  [entry] = tmp_path.glob("verdicts/*.variants")
  write_entry(entry, autotune.KILLED.encode())
  ops = open_kernels("fp32")
  assert (ops.name, ops.variants) == ("tuned", {})


@pytest.mark.parametrize(
  ("error", "tried_again"),
  [(DeviceLost("The cable is out."), True), (DeviceHung("It hung."), False), (RuntimeError("CUDA Error 700"), False)],
)
def test_variants_that_break_the_device_are_not_timed_at_every_start(monkeypatch, error, tried_again):
  monkeypatch.setattr(autotune, "_compare", lambda _: autotune.PASSED)
  monkeypatch.setattr(CpuKernels, "time_variants", mock.Mock(side_effect=[error, {"small": "tall"}]))
  with contextlib.suppress(type(error)):
    open_kernels("fp32")
  assert bool(open_kernels("fp32").variants) == tried_again


@pytest.mark.parametrize(
  ("error", "graphs", "chosen"), [(DeviceLost, False, "tuned"), (DeviceHung, True, "tuned"), (DeviceHung, False, "plain")]
)
def test_a_lost_card_is_a_verdict_only_if_it_hung_without_graphs(monkeypatch, error, graphs, chosen):
  monkeypatch.setattr(autotune, "_measure", mock.Mock(side_effect=[(1, 1), error("The card is gone.")]))
  with pytest.raises(error) if chosen == "tuned" else contextlib.nullcontext():
    open_kernels("fp32", graphs=graphs)
  monkeypatch.setattr(autotune, "_compare", lambda _: autotune.PASSED)
  assert open_kernels("fp32").name == chosen


@pytest.mark.parametrize(("stop", "blamed"), [(signal.SIGKILL, True), (signal.SIGTERM, False)])
def test_only_a_violent_end_is_blamed_on_the_kernels(tmp_path, stop, blamed):
  verdict = tmp_path / "verdict.txt"
  script = f"""
import os, pathlib, sys, time
from ace_tiny.kernels import autotune
with autotune._blamed_if_killed(pathlib.Path(sys.argv[1])):
  os.kill(os.getpid(), {int(stop)})
  time.sleep(60)
"""
  assert subprocess.run([sys.executable, "-c", script, verdict], check=False).returncode != 0
  assert read_entry(verdict) == (autotune.KILLED.encode() if blamed else None)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux kills a process with its parent.")
def test_the_death_of_the_parent_kills_no_trial(tmp_path):
  def parent_death_signal():
    ctypes.CDLL(None).prctl(2, ctypes.byref(number := ctypes.c_int()))
    return number.value

  def worker():  # The setting is a thread's own.
    kill_with_parent()
    with autotune._blamed_if_killed(tmp_path / "verdict"):
      during = parent_death_signal()
    return during, parent_death_signal()

  with ThreadPoolExecutor() as thread:
    assert thread.submit(worker).result() == (0, signal.SIGKILL)


def test_an_owned_gpu_is_refused_by_name_until_its_owner_dies(tmp_path):
  script = "from ace_tiny.kernels import devices; import time; held = devices.lock_device('CUDA'); time.sleep(120)"
  with subprocess.Popen([sys.executable, "-c", script]) as owner:
    try:
      while not (tmp_path / "owners" / "CUDA.txt").exists() and owner.poll() is None:
        time.sleep(0.05)
      with pytest.raises(Failure, match=f"owned by process {owner.pid} "):
        devices.lock_device("CUDA")
    finally:
      owner.kill()
  assert devices.lock_device("CUDA").is_locked
