"""What tinygrad's runtimes would do on a real card, checked without one."""

import numpy as np
import pytest
from tinygrad import Context, Device, helpers
from tinygrad.runtime.support.compiler_cuda import PTXCompiler

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import Failure
from ace_tiny.kernels import devices, internals
from ace_tiny.kernels.plain import Kernels
from evidence.doctor import Doctor


@pytest.fixture(autouse=True)
def configured():
  devices.open_device()


def test_the_search_falls_back_to_ptx_and_takes_no_card_from_its_driver(monkeypatch):
  tried = []

  def prove(name):
    tried.append(helpers.DEV.target(name))
    raise ExceptionGroup("No renderer", [RuntimeError("no comgr"), RuntimeError("no LLVM")])

  monkeypatch.setattr(devices, "_open", prove)
  monkeypatch.setattr(devices, "DRIVER_FILES", dict.fromkeys(devices.DRIVER_FILES, __file__))
  with Context(DEV=""), pytest.raises(Failure, match="no comgr; no LLVM"):
    devices.open_device.__wrapped__()
  assert [target.renderer for target in tried if target.device == "CUDA"] == ["", "PTX"]
  assert {target.device: target.interface for target in tried if target.interface} == {"AMD": "KFD", "NV": "NVK"}


@pytest.mark.parametrize(
  ("opens", "has_file", "told"), [("", "", ""), ("", "CUDA", "CUDA: no driver"), ("METAL", "", "METAL: hang")]
)
def test_a_card_that_is_there_and_does_not_work_is_named(monkeypatch, tmp_path, caplog, opens, has_file, told):
  def only(names, fault):
    def step(name):
      if name not in names:
        raise RuntimeError(fault)

    return step

  monkeypatch.setattr(devices, "GPU_FILES", {has_file: (tmp_path,), "AMD": (tmp_path / "absent",)})
  monkeypatch.setattr(devices, "_open", only(("CPU", opens), "no driver"))
  monkeypatch.setattr(devices, "_smoke_test", only(("CPU",), "hang"))
  monkeypatch.setattr(devices, "_unusable_gpus", {})
  monkeypatch.setattr(internals, "launch_cpu_kernels_with", lambda launch: None)
  with Context(DEV=""):
    assert devices.open_device.__wrapped__() == "CPU"
  assert [f"({told})" in message for message in caplog.messages] == [True] * bool(told)
  assert Doctor(ModelChoice())._device()[0] == ("warning" if told else "ok")


# By NVIDIA's PTX manual, sm_90 needs version 7.8, sm_100 needs 8.6 and sm_121 needs 8.8.
@pytest.mark.parametrize(("card", "header"), [("sm_86", b"7.5 sm_86"), ("sm_100", b"7.8 sm_90"), ("sm_121", b"7.8 sm_90")])
def test_ptx_names_a_version_that_knows_its_target(card, header):
  assert PTXCompiler(card).compile("VERSION TARGET") == header


def test_a_kernel_that_reads_a_view_of_an_input_stays_out_of_the_graph():
  with Context(DEV="NULL"):
    ops = Kernels("fp32")
    run = ops.capture(lambda x: ((x[4:].contiguous() + 1).contiguous().sum(0, keepdim=True).contiguous() * 2).realize())
    with internals.watch_launches() as submissions:
      run(ops.floats(np.zeros(8)))
  assert list(map(len, submissions)) == [1, 2]


def test_a_large_upload_is_awaited_so_that_its_pinned_copy_can_be_used_again(monkeypatch):
  with Context(DEV="NULL"):
    ops, waits = Kernels("fp32"), []
    monkeypatch.setattr(Device.default, "synchronize", lambda: waits.append(1))
    for size in (64, 1 << 20):
      ops.floats(np.zeros(size))
  assert len(waits) == 1
