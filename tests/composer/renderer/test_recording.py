"""`play --out`, as a user runs it."""

import json

import numpy as np
import psutil
import pytest
import soundfile

from ace_tiny.cli.main import run
from tests.composer.rig import CALM, PATIENCE_S, RATE, command, heard, is_gone, until


def test_after_kill_9_of_every_process_the_recording_and_the_earlier_one_are_there(cache, tmp_path):
  (out := tmp_path / "out.flac").write_text("earlier")
  with command("play", CALM, "--out", out, "--realtime") as play:
    seconds, processes = heard(1).seconds, [*psutil.Process(play.pid).children(), psutil.Process(play.pid)]
    for process in processes:
      process.kill()
    until(lambda: all(map(is_gone, processes)))
  assert sorted(tmp_path.iterdir()) == [out, aside := tmp_path / "out.old-1.flac"] and aside.read_text() == "earlier"
  pcm, _ = soundfile.read(out)
  assert len(pcm) / RATE > seconds - 0.2 and np.abs(pcm).max() > 0.05


@pytest.mark.posix
def test_a_write_error_stops_the_recording_and_not_the_music(cache, tmp_path, capsys):
  def limit_files():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))  # 10.4 s of this WAV, and more than any segment

  arguments = "--seconds", 25, "--out", tmp_path / "out.wav", "--archive", tmp_path / "a", "--json"
  with command("play", CALM, *arguments, preexec_fn=limit_files) as play:
    stdout, stderr = play.communicate(timeout=PATIENCE_S)
  report = json.loads(stdout)
  assert (play.returncode, report["passed"], report["seconds"]) == (1, False, 25)
  assert "out.wav stopped after" in report["error"] and b"The music goes on" in stderr and b"Traceback" not in stderr

  assert run(["replay", "--stored", str(tmp_path / "a"), "--out", str(tmp_path / "all.wav"), "--json"]) == 0
  stored = json.loads(capsys.readouterr().out)
  assert (stored["passed"], stored["error"], stored["pcm_sha256"]) == (False, report["error"], report["pcm_sha256"])
  kept, whole = soundfile.read(tmp_path / "out.wav")[0], soundfile.read(tmp_path / "all.wav")[0]
  assert 9 * RATE < len(kept) < len(whole) == 25 * RATE and np.array_equal(kept, whole[: len(kept)])
