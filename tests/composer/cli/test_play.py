"""The commands as a user runs them."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile

from ace_tiny.cli.main import run
from composer import Client
from tests.composer.backends.test_identity import SAMPLE
from tests.composer.rig import CALM, PATIENCE_S, RATE, command, first_heard_s, heard, is_gone, levels_db, until
from tests.material import ROOT

CONTRACT = {
  "passed",
  "seconds",
  "sections",
  "rtf",
  "buffer_slope",
  "min_buffer_s",
  "underruns",
  "fallback_loops",
  "worker_restarts",
  "pcm_sha256",
}


def test_two_fresh_processes_with_one_seed_give_one_hash_on_any_number_of_cores(tmp_path):
  line = [sys.executable, "-m", "ace_tiny", "play", "--model", "miniature", "--kernels", "tuned", "--seconds", "36"]
  line += ["--seed", "5", "--identity", SAMPLE, "--role", "plain", "--out"]
  one, three = (os.environ | {"NUM_CPU_THREADS": threads} for threads in "13")
  to_file = subprocess.Popen([*line, tmp_path / "out.flac", "--json"], stdout=subprocess.PIPE, env=one)
  piped = subprocess.run([*line, "-"], stdout=subprocess.PIPE, check=True, env=three).stdout
  report = json.loads(to_file.communicate()[0])
  assert report["pcm_sha256"] == hashlib.sha256(piped).hexdigest()
  assert soundfile.read(tmp_path / "out.flac", dtype="float32")[0].tobytes() == piped and len(piped) == 36 * RATE * 8
  assert report.keys() > CONTRACT and (report["passed"], report["sections"], report["modelled_rtf"]) == (True, 2, 0.77)
  assert min(report["rtf"], report["cold_start_s"], report["worker_peak_bytes"]) > 0


def test_only_the_worker_imports_tinygrad():
  modules = "composer.cli.play, composer.cli.steer, composer.cli.prepare, composer.cli.worker, composer.renderer.__main__"
  subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'tinygrad' not in sys.modules"], check=True)


@pytest.mark.posix
@pytest.mark.parametrize("pace", [["--realtime"], []], ids=["paced", "unpaced"])
def test_ctrl_c_ends_with_a_fade_a_whole_file_and_no_process_left(cache, runtime, tmp_path, pace):
  with command("play", CALM, "--out", tmp_path / "out.flac", "--json", *pace) as play:
    heard(0.5)
    children = psutil.Process(play.pid).children()
    os.killpg(play.pid, signal.SIGINT)
    report = json.loads(play.communicate(timeout=PATIENCE_S)[0])
  pcm, _ = soundfile.read(tmp_path / "out.flac", dtype="float32")
  assert len(children) == 2 and all(map(is_gone, children)) and not list(Path(runtime).glob("*/*"))
  assert report["pcm_sha256"] == hashlib.sha256(pcm.tobytes()).hexdigest() and play.returncode == (report["underruns"] > 0)
  assert levels_db(pcm[-RATE:])[0] > -25 and levels_db(pcm[-RATE:])[-1] < -50


@pytest.mark.posix
def test_if_the_daemon_is_killed_the_renderer_plays_out_and_nothing_is_orphaned(cache, runtime, tmp_path):
  with command("play", CALM, "--out", tmp_path / "out.flac", "--realtime", "--seconds", 4) as play:
    os.kill(heard(0.1).worker_pid, signal.SIGSTOP)
    children = psutil.Process(play.pid).children()
    play.kill()
    until(lambda: all(map(is_gone, children)))
  assert soundfile.info(tmp_path / "out.flac").frames == 4 * RATE and not list(Path(runtime).glob("*/run-*"))


CLOCK_THAT_JUMPS = """
import os, time
steady = time.monotonic
time.monotonic = lambda: steady() + 1000 * os.path.exists(os.path.join(os.path.dirname(__file__), "woken"))
from evidence.soak import tone_backend
tone_backend.load = lambda spec: tone_backend.ToneBackend(rtf=0.07)
"""


def with_sitecustomize(folder, code):
  """An environment in which every process of a run starts with this code."""
  (folder / "sitecustomize.py").write_text(code)
  return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


@pytest.mark.posix
def test_a_freeze_of_the_whole_run_is_held_against_no_process(cache, tmp_path):
  """As after a paused VM, every process wakes to find that 1000 s have passed. The worker is in mid-section."""
  environment = with_sitecustomize(tmp_path, CLOCK_THAT_JUMPS)
  with command("play", CALM, "--out", tmp_path / "out.wav", "--realtime", "--json", env=environment) as play:
    frozen_s = heard(0.1).seconds
    family = [psutil.Process(play.pid), *psutil.Process(play.pid).children()]
    for member in family:
      member.suspend()
    time.sleep(0.2)
    (tmp_path / "woken").touch()
    for member in family:  # The daemon is first, and finds that the others have said nothing.
      member.resume()
      time.sleep(0.2)
    until(lambda: play.poll() is not None or ((status := Client().status()).seconds > frozen_s + 1 and status.sections > 1))
    play.terminate()
    report = json.loads(play.communicate(timeout=PATIENCE_S)[0])
  assert (report["error"], report["worker_restarts"], report["predicted_dry_s"]) == (None, 0, None) and report["rtf"] < 2


@pytest.mark.posix
def test_a_run_of_loops_fails_but_one_that_was_stopped_is_not_started_again(cache, tmp_path):
  slow = ("play", CALM, "--assume-rtf", 9, "--json", "--out")
  with command(*slow, tmp_path / "whole.wav", "--seconds", 130) as play:
    stdout, stderr = play.communicate(timeout=PATIENCE_S)
  assert (play.returncode, json.loads(stdout)["failed"], b"Loops filled 73 of the 130 s" in stderr) == (1, ["loops"], True)
  with command(*slow, tmp_path / "stopped.wav") as play:
    heard(70)
    play.terminate()
    assert (json.loads(play.communicate(timeout=PATIENCE_S)[0])["passed"], play.returncode) == (False, 0)


def test_what_a_remote_worker_cuts_from_a_prompt_is_told_by_play(cache, runtime, tmp_path):
  code = (
    "from ace_tiny.checkpoint.tokenizer import log\nfrom evidence.soak.tone_backend import ToneBackend\n"
    "ToneBackend.prepare = lambda self, hello, progress: log.warning('Shortened %s.', hello.prompt.caption)"
  )
  with (
    command("worker", "--bind", f"{runtime}/w", env=with_sitecustomize(tmp_path, code)),
    command("play", CALM, "--role", "plain", "--worker", f"{runtime}/w", "--seconds", 1, "--out", "-") as play,
  ):
    assert b"Shortened calm." in play.communicate(timeout=PATIENCE_S)[1]


def test_a_closed_pipe_ends_the_run_quietly(cache):
  with command("play", CALM, "--out", "-") as play:
    assert len(play.stdout.read(1 << 20)) == 1 << 20
    play.stdout.close()
    assert play.wait(PATIENCE_S) == 0 and b"Error" not in play.stderr.read()


@pytest.mark.posix
def test_paced_play_sounds_before_any_worker_is_ready_from_a_fallback_or_the_cached_opening(cache, runtime, tmp_path):
  def play(*arguments, **options):
    with command("play", CALM, "--role", "plain", "--seconds", 1, "--json", *arguments, **options) as process:
      return json.loads(process.communicate(timeout=PATIENCE_S)[0])

  remote = "--worker", f"{runtime}/w"
  with command("worker", "--bind", remote[1]) as worker:
    assert play("--out", tmp_path / "remote.flac", *remote)["warm_up_s"] == 0
    worker.terminate()
    assert worker.wait(PATIENCE_S) == 0
  assert play("--out", tmp_path / "first.flac")["warm_up_s"] == 0
  (tmp_path / "sitecustomize.py").write_text("import sys, time\nif 'composer.worker' in sys.orig_argv: time.sleep(60)\n")
  report = play("--out", tmp_path / "cached.flac", "--realtime", env=os.environ | {"PYTHONPATH": str(tmp_path)})
  assert (report["warm_up_s"], report["passed"], "warm_up" in report["failed"]) == (1, False, True)
  assert first_heard_s(soundfile.read(tmp_path / "cached.flac")[0], CALM) < 0.1
  soundfile.write(tmp_path / "mine.wav", np.sin(np.arange(16_000.0)), 8000)
  assert play("--out", tmp_path / "fallback.flac", "--realtime", "--fallback", tmp_path / "mine.wav", *remote)["warm_up_s"] == 1
  pcm, _ = soundfile.read(tmp_path / "fallback.flac")
  assert np.abs(np.fft.rfft(pcm[:, 0])).argmax() == round(8000 / 2 / np.pi)


def test_steer_status_and_stop_talk_to_a_running_score(cache, tmp_path, capsys):
  def said(*arguments):
    assert run(list(arguments)) == 0
    return capsys.readouterr().out

  with command("play", "--score", "focus", "--state", "Work", "--out", tmp_path / "out.wav", "--realtime") as play:
    assert heard(0.1).state == "work"
    assert json.loads(said("steer", "--caption", "\x1b[2J[red]", "--event", "timer", "--json"))["heard_in_s"] > 0
    assert said("steer", "--gain", "-6", "--duck", "1", "--lowpass", "900") == "Heard in 0.05 s.\n"
    assert said("steer", "--duck", "3000") and 2000 < (status := json.loads(said("status", "--json")))["duck_s"] <= 3000
    assert (status["gain_db"], status["lowpass_hz"]) == (-6, 900)
    assert run(["steer", "--state", "play"]) == 2 and "settle, work, deep, rest" in capsys.readouterr().err
    until(lambda: Client().status().state is None)
    assert json.loads(said("status", "--json")).keys() > CONTRACT | {"worker_pid"}
    assert said("status").endswith("\n [2J[red]\n")
    assert "a fade" in said("stop", "--now")
    play.wait(PATIENCE_S)
  assert run(["status"]) == 1 and "No daemon" in capsys.readouterr().err


@pytest.mark.parametrize(
  ("arguments", "cause"),
  [
    ("play --out o.wav", "nothing to play"),
    ("play x --out o.txt", "extension"),
    ("play x --out - --json", "both need stdout"),
    ("play x --out in.wav --src-audio in.wav", "the same file"),
    ("play x --out o.wav --src-audio text", "as audio"),
    ("play x --out o.wav --fallback in.wav", "too short"),
    ("play x --out o.wav --identity text", "already holds"),
    ("play --out o.wav --identity text", "not a whole identity"),
    ("play x --out o.wav --key banana", "banana"),
    ("play --out o.wav --resume --archive absent", "no music to go on from"),
    ("play x --out o.wav --role solo", "no role"),
    ("play x --out o.wav --state calm", "--score"),
    ("play --out o.wav --score absent", "adventure"),
    ("play x --out o.wav --seconds nan", "finite"),
    ("play x --out o.wav --assume-rtf nan", "not a finite number"),
    ("play x --out o.wav --control tcp://0.0.0.0:5", "loopback"),
    ("play x --out o.wav --model miniature --control text", "not a socket"),
    ("play x --out o.wav --model ./absent", "no such folder"),
    ("worker --bind tcp://*:5", "--curve-key"),
    ("prepare --out o.safetensors", "no caption"),
    ("prepare x --out absent/o.safetensors", "no folder"),
    ("steer", "nothing to change"),
  ],
)
def test_bad_input_is_one_line_and_writes_nothing(cache, tmp_path, monkeypatch, capsys, arguments, cause):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(signal, "signal", lambda *_: None)
  Path("text").write_text("some words, and not sound")
  soundfile.write("in.wav", 0.5 * np.sin(np.arange(4000.0)), 8000)
  assert run(arguments.split()) == 2
  assert cause in capsys.readouterr().err.splitlines()[-1] and sorted(os.listdir()) == ["in.wav", "text"]  # noqa: PTH208
