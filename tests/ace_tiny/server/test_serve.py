"""`ace-tiny serve` as a process: its options, its start, and how it ends."""

import contextlib
import json
import shutil
import signal
import socket

import psutil
import pytest

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.main import run
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.server.messages import JobSpec, ServerSettings
from ace_tiny.server.parsing import ModelRegistry, RequestParser
from ace_tiny.system.private_files import jobs_folder
from tests.ace_tiny.server.rig import BELL, form, serving
from tests.composer.rig import is_gone, until
from tests.material import CASES, MINIATURE

ENDLESS = BELL | {"duration": 60, "synth_batch_size": 9, "inference_steps": 200}  # for any test


def test_a_scale_of_1_wins_over_the_servers_own(tmp_path):
  choice = ModelChoice("miniature", adapter=str(CASES / "lora"), adapter_scale=0.25)
  (registry := ModelRegistry(ServerSettings(choice, str(tmp_path)))).open()
  (tmp_path / "inputs").mkdir()
  (tmp_path / "inputs" / "request").write_text(json.dumps([BELL, BELL | {"adapter_scale": 1}]))
  RequestParser(registry).write_spec("synth", tmp_path)
  assert [Pipeline(choice).choose_model(request).adapter_scale for request in JobSpec.load(tmp_path).requests] == [0.25, 1]
  assert registry.props()["default"]["adapter_scale"] == 0.25


@pytest.mark.posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_neither_the_model_process_nor_an_upload_outlives_the_server(tmp_path, name):
  number = signal.Signals[name]
  usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
  with serving(tmp_path, "--keep-loaded") as server:
    signal.signal(signal.SIGHUP, usual)
    job = server.submit("synth", *form(request=ENDLESS, ref_latents=bytes(2560)))
    until(lambda: number != signal.SIGKILL or server.ask(job)[1]["stage"] not in ("queued", "starting"))
    [child] = until(server.process.children)
    assert list(server.scratch.rglob("ref_latents"))
    server.process.send_signal(number)
    try:
      assert server.process.wait() == (-number if number == signal.SIGKILL else 0)
      assert until(lambda: is_gone(child) and not list(server.scratch.glob("ace-tiny-jobs-*")))
    finally:
      with contextlib.suppress(psutil.NoSuchProcess):
        child.kill()


def test_a_start_removes_what_a_power_cut_left_but_not_a_running_servers_folder(monkeypatch, tmp_path):
  monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
  with jobs_folder() as running:
    shutil.copytree(running, tmp_path / "ace-tiny-jobs-left")
    with jobs_folder() as new:
      assert set(tmp_path.iterdir()) == {running, new}


@pytest.mark.parametrize(
  ("options", "cause"),
  [
    (["--host", "0.0.0.0"], "needs --token"),
    (["--port", "TAKEN"], "in use"),
    (["--dit", "other"], "Choose from"),
    (["--planner", "9B"], "Choose from"),
    (["--adapter", str(MINIATURE)], "holds no adapter"),
    (["--adapters", "absent"], "does not exist"),
  ],
)
def test_bad_options_are_one_line(capsys, monkeypatch, options, cause):
  monkeypatch.delenv("ACE_TINY_TOKEN", raising=False)
  with socket.create_server(("127.0.0.1", 0)) as taken:
    options = [option.replace("TAKEN", str(taken.getsockname()[1])) for option in options]
    assert run(["serve", "--model=miniature", "--port=0", *options]) == 2
  assert cause in capsys.readouterr().err.splitlines()[-1]
