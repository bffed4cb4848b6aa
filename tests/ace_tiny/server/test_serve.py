"""`ace-tiny serve` as a process: its options, its start, and how it ends."""

import contextlib
import shutil
import signal
import socket

import psutil
import pytest

from ace_tiny.cli.main import run
from ace_tiny.system.private_files import jobs_folder
from tests.ace_tiny.server.rig import form, parts_of, serving
from tests.composer.rig import is_gone, until
from tests.material import CASES, MINIATURE

BELL = {"caption": "a bell", "duration": 0.4}
LONG = BELL | {"duration": 6, "synth_batch_size": 9}
TOKEN = "a-token-for-the-tests"


def test_a_frozen_model_stops_neither_health_nor_cancel(server):
  job = server.submit("synth", LONG)
  until(lambda: server.ask(job)[1]["stage"] in ("composing", "decoding"))
  [model] = server.process.children()
  model.suspend()
  try:
    assert server.ask("health") == (200, {"status": "ok"})
    assert server.ask(f"{job}&cancel=1", b"") == server.ask(job) == (200, {"status": "cancelled"})
  finally:
    model.resume()
  assert server.ended(server.submit("synth", BELL))["status"] == "done"


def test_a_scale_of_1_wins_over_the_servers_own(server, tmp_path):
  named = parts_of(server.result("synth", BELL | {"seed": 7, "adapter": "lora"}))
  with serving(tmp_path, "--keep-loaded", "--adapter", CASES / "lora", "--adapter-scale", 0.25) as scaled:
    assert scaled.ask("props")[1]["default"]["adapter_scale"] == 0.25
    scaled.ended(job := scaled.submit("synth", BELL | {"seed": 7, "adapter_scale": 1}))
    assert parts_of(scaled.open(f"{job}&result=1")) == named
    assert scaled.ask(f"{job}&result=1&file=0.json")[1]["adapter_scale"] == 1


@pytest.mark.posix
def test_a_token_no_planner_and_a_clean_exit(tmp_path):
  model = shutil.copytree(MINIATURE, tmp_path / "model", ignore=shutil.ignore_patterns("*-lm-*", "*-xl-*"))
  bearer = {"Authorization": f"Bearer {TOKEN}"}
  with serving(tmp_path, "--token", TOKEN, model=model) as server:
    assert [server.ask("synth", BELL)[0], server.ask("logs")[0], server.ask("lm", BELL, bearer)[0]] == [401, 401, 501]
    job = server.submit("synth", BELL | {"synth_batch_size": 2}, bearer) + f"&token={TOKEN}"
    assert server.ended(job)["status"] == "done"
    assert [kind for kind, _ in parts_of(server.open(f"{job}&result=1"))].count("audio/mpeg") == 2
    until(lambda: not server.process.children())
    server.submit("synth", LONG, bearer)
    [child] = until(server.process.children)
    server.process.terminate()
    assert server.process.wait() == 0 and is_gone(child) and not list(server.scratch.glob("ace-tiny-jobs-*"))


@pytest.mark.posix
@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_neither_the_model_process_nor_an_upload_outlives_the_server(tmp_path, name):
  number = signal.Signals[name]
  usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
  with serving(tmp_path, "--keep-loaded") as server:
    signal.signal(signal.SIGHUP, usual)
    job = server.submit("synth", *form(request=LONG, ref_latents=bytes(2560)))
    until(lambda: number == signal.SIGHUP or server.ask(job)[1]["stage"] not in ("queued", "starting"))
    [child] = until(server.process.children)
    assert list(server.scratch.rglob("ref_latents"))
    server.process.send_signal(number)
    try:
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
