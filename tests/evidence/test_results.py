import json
import subprocess

import pytest

from ace_tiny.system import machine
from evidence import results
from evidence.cli import record


@pytest.mark.parametrize("source", ["/data/b.ogg", "../d/b.ogg"])
def test_a_result_is_stamped_and_holds_no_local_path(tmp_path, monkeypatch, source):
  hardware = {"processor": "Intel(R) Xeon(R) CPU @ 2.00GHz", "cores": 2}
  monkeypatch.setattr(machine, "describe", lambda: hardware)
  result = {"provenance": {"device": "CUDA:sm_90"}, "out": "/home/me/a b.flac", "model": "ACE-Step/Ace-Step1.5", "unit": "GB/s"}
  path = results.record(tmp_path, "play fp16", ["ace-tiny", "play", "--out=/tmp/x/a.flac", "--src-audio", source], result)
  stored = json.loads(path.read_text())
  assert path.name == "play-fp16-intel-xeon-2c-cuda-sm-90.json"
  assert stored["command"] == "ace-tiny play --out=a.flac --src-audio b.ogg"
  assert stored["result"] == result | {"out": "a b.flac"} and stored["hardware"] == hardware and stored["commit"]


def test_a_failed_run_is_recorded_with_its_exit_code(tmp_path):
  assert record.main(str(tmp_path), "gate", "gate", "--only", "e2e", "--precision", "bf16", "--kernels", "plain", "--json") == 1
  [path] = tmp_path.iterdir()
  assert json.loads(path.read_text())["result"]["passed"] is False


def test_an_earlier_result_is_moved_aside_unless_git_holds_it(tmp_path):
  def figures():
    return {path.suffixes[0]: json.loads(path.read_text())["result"]["figure"] for path in tmp_path.glob("results/*")}

  results.record(tmp_path / "results", "bench", [], {"figure": 1})
  for command in ("init", "add .", "-c user.name=a -c user.email=a@example.org -c commit.gpgsign=false commit -m one"):
    subprocess.run(["git", "-C", tmp_path, *command.split()], check=True, capture_output=True)
  results.record(tmp_path / "results", "bench", [], {"figure": 2})
  assert figures() == {".json": 2}
  results.record(tmp_path / "results", "bench", [], {"figure": 3})
  assert figures() == {".json": 3, ".old-1": 2}
