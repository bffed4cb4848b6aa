"""`tools/gpu-check` keeps to its time, goes on after a failure, and leaves one file with nothing private in it."""

import json

import psutil
import pytest
from click.testing import CliRunner

from evidence import gpu_check
from evidence.gpu_check import Step, redacted, run_step
from tests.composer.rig import is_gone, until


def python(name, code, **settings):
  return Step(name, ["-S", "-c", code], 60, **settings)


def doctor_finding(monkeypatch, status, detail):
  checks = [{"name": "device", "status": status, "detail": detail}, {"name": "audio", "status": "ok", "detail": "Zoe's buds"}]
  monkeypatch.setattr(gpu_check, "doctor_step", lambda model: python("doctor", f"print({json.dumps({'checks': checks})!r})"))


def checked(folder, *arguments):
  result = CliRunner().invoke(gpu_check.main, ["--out", str(folder / "report.json"), *arguments])
  text = (folder / "report.json").read_text()
  return result.exit_code, text, json.loads(text)["result"]["steps"]


def test_every_step_is_reported_in_one_file_that_names_nobody(monkeypatch, tmp_path):
  (home := tmp_path / "Zoe Q").mkdir()
  monkeypatch.setenv("HOME", str(home))
  monkeypatch.setenv("LOGNAME", "zoe")
  monkeypatch.setattr("socket.gethostname", lambda: "zq-laptop.example.org")
  doctor_finding(monkeypatch, "ok", "CUDA:CUDA:sm_90")
  steps = [
    python("crash", f"raise SystemExit('zoe on zq-laptop cannot read {home}/diary/x.flac')"),
    python("weights", "print(1)", needs_weights=True),
    python("offline", "import os; print(os.environ['HF_HUB_OFFLINE'])"),
  ]
  monkeypatch.setattr(gpu_check, "device_steps", lambda model, device: steps)
  code, text, outcomes = checked(home, "--model", str(home / "unreleased album"))

  assert (code, [each["status"] for each in outcomes.values()]) == (1, ["passed", "failed", "not run", "passed"])
  assert outcomes["crash"]["log"] == ["<user> on <host> cannot read <home>"] and outcomes["offline"]["report"] == 1
  assert [word for word in ("zoe", "zq-", "diary", "album", tmp_path.name) if word in text.lower()] == []
  assert [path.name for path in home.iterdir() if path.name != ".cache"] == ["report.json"]


@pytest.mark.parametrize(("status", "detail", "told"), [("ok", "CPU:CLANG", "No GPU"), ("warning", "It has no 12 V.", "12 V")])
def test_without_a_gpu_the_file_says_why_and_nothing_passes(monkeypatch, tmp_path, status, detail, told):
  monkeypatch.delenv("DEV", raising=False)
  doctor_finding(monkeypatch, status, detail)
  code, _, outcomes = checked(tmp_path, "--model", "miniature")
  del outcomes["doctor"]
  assert code == 1 and {"gates", "benchmark", "music"} <= set(outcomes)
  assert all(each["status"] == "not run" and told in each["reason"] for each in outcomes.values())


def test_a_step_that_hangs_is_stopped_with_its_children(monkeypatch):
  monkeypatch.setattr(gpu_check, "GRACE_S", 0.05)
  before, family = set(psutil.Process().children()), []

  def wait_for_the_child(process, timeout):
    family.extend(until(lambda: psutil.Process(process.pid).children()))
    raise gpu_check.subprocess.TimeoutExpired("", timeout)

  monkeypatch.setattr("subprocess.Popen.wait", wait_for_the_child)
  hang = "import os, signal; signal.signal(2, signal.SIG_IGN); os.fork() or os.setsid(); signal.pause()"
  assert run_step(python("hang", hang), 1)["status"] == "out of time"
  until(lambda: all(map(is_gone, [*family, *(set(psutil.Process().children()) - before)])))


def test_steps_that_would_overrun_the_budget_are_cut_or_not_run(monkeypatch):
  now_s, outcomes = [0.0], {}

  def use_all_the_time(step, limit_s):
    now_s[0] += limit_s + gpu_check.GRACE_S
    return {"status": "out of time", "report": {"checks": [{"name": "device", "status": "ok", "detail": "USB+AMD"}]}}

  monkeypatch.setattr(gpu_check, "run_step", use_all_the_time)
  monkeypatch.setattr(gpu_check, "time", type("Clock", (), {"monotonic": lambda: now_s[0]}))
  gpu_check.check("miniature", outcomes)
  assert 500 < now_s[0] < 600 and outcomes["link"] == {"status": "not run", "reason": "no time was left"}


@pytest.mark.parametrize(
  ("text", "kept"),
  [
    ("No answer at https://zoe:secret@hub.example.org/x or 192.168.1.7.", "No answer at <address> or <address>."),
    ("ask zoe@example.org about /mnt/band/demo.wav or ~/demo", "ask <address> about <path> or <path>"),
    ('File "/src/ace/engine/codec.py", line 5', 'File "<ace-tiny>/engine/codec.py", line 5'),
    ("tinygrad 0.14.0 on /dev/kfd, 5 GFLOP/s, zoetrope", "tinygrad 0.14.0 on /dev/kfd, 5 GFLOP/s, zoetrope"),
  ],
)
def test_addresses_and_paths_go_and_what_helps_stays(text, kept):
  assert redacted({"log": [text]}, {"zoe": "<user>", "/src/ace": "<ace-tiny>"}) == {"log": [kept]}
