"""Tuned kernels are used only if they are right, faster, and have not killed a process."""

import contextlib
import os
import subprocess
import sys
import time
from unittest import mock

import pytest

from ace_tiny import clear_caches
from ace_tiny.errors import Failure
from ace_tiny.kernels import autotune, crash_guard, devices
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.devices import open_device, open_kernels
from ace_tiny.system.files import cache_folder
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
  entry.unlink()
  entry.with_suffix(".variants-trial").write_text("began\nFatal Python error: Segmentation fault")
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


def end_a_trial(record, ending):
  script = f"""
import faulthandler, os, pathlib, runpy, signal, sys, time
with runpy.run_path(sys.argv[1])["recording"](pathlib.Path(sys.argv[2])):
  {ending}
  time.sleep(60)
"""
  command = [sys.executable, "-c", script, crash_guard.__file__, record]  # by its path, which spares importing tinygrad
  assert subprocess.run(command, cwd=record.parent, check=False).returncode != 0


def test_a_crash_is_blamed_on_the_kernels_until_the_verdicts_are_cleared_and_a_polite_stop_never(monkeypatch, tmp_path):
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  record = cache_folder("verdicts") / f"CPU-fp32-{autotune.version()}.trial"
  end_a_trial(record, "signal.raise_signal(signal.SIGTERM)")
  assert not record.exists()
  end_a_trial(record, "faulthandler._sigsegv()")
  os.utime(record, (0, 0))
  assert "crashed" in crash_guard.objection(record)
  clear_caches("verdicts")
  assert crash_guard.objection(record) is None


def test_a_power_cut_costs_nothing_and_a_second_in_a_row_only_a_pause(monkeypatch, tmp_path, caplog):
  monkeypatch.setattr(autotune, "_compare", lambda _: autotune.PASSED)
  record = tmp_path / "verdicts" / f"CPU-fp32-{autotune.version()}.trial"
  record.parent.mkdir()
  monkeypatch.setattr(CpuKernels, "fallback", lambda _: None)
  end_a_trial(record, "os._exit(1)")
  assert crash_guard.objection(record) is None
  end_a_trial(record, "os._exit(1)")
  assert open_kernels("fp32").name == "plain" and "due again in" in caplog.text
  os.utime(record, (time.time() - 601,) * 2)
  assert open_kernels("fp32").name == "tuned" and not record.exists()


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
