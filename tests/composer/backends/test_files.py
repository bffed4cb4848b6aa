import json
import os

import numpy as np
import pytest
import soundfile

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.backends import files
from composer.backends.base import BACKENDS, BackendSpec
from composer.music.roles import ROLES
from composer.protocol.control import Steer
from composer.protocol.worker import Compose
from tests.ace_tiny.audio.test_decoder import by_ffmpeg, sweep
from tests.composer.rig import RATE, Simulation, click, command, levels_db, run_config


def tone(path, hz, seconds, *, rate=RATE, level=0.2, envelope=([0], [1])):
  t = np.arange(round(seconds * rate)) / rate
  path.parent.mkdir(exist_ok=True)
  edges = np.minimum(1, 50 * np.minimum(t, seconds - t))
  soundfile.write(path, level * edges * np.interp(t, *envelope) * np.sin(2 * np.pi * hz * t), rate)


def spec(folder):
  return BackendSpec(BACKENDS["files"], ModelChoice(str(folder)))


def pitches_hz(pcm):
  """The loudest in each second."""
  return list(np.abs(np.fft.rfft(pcm[: len(pcm) // RATE * RATE, 0].reshape(-1, RATE))).argmax(axis=1))


def test_a_folder_of_m4a_and_webm_is_music(tmp_path):
  by_ffmpeg(tmp_path / "a.m4a", sweep(0.2), "aac")
  by_ffmpeg(tmp_path / "b.webm", sweep(0.2), "libopus")
  files.fetch(spec(tmp_path))
  assert files.load(spec(tmp_path)).provenance()["tracks"] == "2"


def test_tracks_play_in_order_and_round_again_at_one_loudness(tmp_path, caplog):
  tone(tmp_path / "a.WAV", 300, 20, rate=44_100, level=0.02)
  tone(tmp_path / "B.flac", 500, 15, level=0.9)
  (tmp_path / "c.mp3").write_text("not music")
  tone(tmp_path / ".hidden/d.wav", 700, 5)
  bench = Simulation(run_config(75, seed=0), spec(tmp_path).load()).run()
  assert pitches_hz(bench.pcm) == ([300] * 20 + [500] * 15) * 2 + [300] * 5
  assert click(bench.pcm[RATE:]) < 0.01
  assert np.ptp(levels_db(bench.pcm, 1.0)[1:-2]) < 2
  assert "c.mp3" in caplog.text


def test_sections_join_into_the_recording_itself(tmp_path):
  noise = np.random.default_rng(0).normal(0, 0.1, (100 * RATE, 2)).astype(np.float32)
  soundfile.write(tmp_path / "noise.wav", noise, RATE, "FLOAT")
  pcm = Simulation(run_config(70), spec(tmp_path).load()).run().spliced("pcm")
  np.testing.assert_allclose(pcm, noise[: len(pcm)] * (pcm[0, 0] / noise[0, 0]), atol=1e-6)


def test_silence_and_fade_outs_do_not_stop_it(tmp_path):
  tone(tmp_path / "a.flac", 300, 70, envelope=([3, 3.1, 10, 10.1, 40, 40.1, 50, 60], [0, 1, 1, 0, 0, 1, 1, 0]))
  tone(tmp_path / "b.flac", 300, 5, level=0)
  bench = Simulation(run_config(90), spec(tmp_path).load()).run()
  assert (bench.status.rejected_sections, bench.status.fallback_loops) == (0, 0)
  assert levels_db(bench.pcm, 1.0)[:-1].min() > -50


def test_a_caption_that_names_a_subfolder_plays_it(tmp_path):
  tone(tmp_path / "Calm/a.flac", 300, 40)
  tone(tmp_path / "boss_fight/a.flac", 500, 40)
  bench = Simulation(run_config(30, prompt=Prompt("calm, with no boss fight")), spec(tmp_path).load(), rtf=0.02).run(10)
  bench.steering.steer(Steer(caption="Boss Fight!"), 0.0)
  heard = pitches_hz(bench.run().pcm)
  assert (heard[:10], heard[14:], click(bench.pcm[RATE:]) < 0.01) == ([300] * 10, [500] * 16, True)


def played_hz(backend, caption, state=None):
  request = Compose(serial=1, prompt=Prompt(caption), state=state, seed=0, window_frames=125, opening=True)
  return set(pitches_hz(backend.compose(request, lambda stage: None)[1]))


def test_a_state_or_a_caption_names_a_subfolder_whole(tmp_path):
  for hz, name in enumerate(("chorus", "Pre Chorus", "boss", "boss_fight"), 3):
    tone(tmp_path / name / "a.flac", 100 * hz, 1.04)
  backend = spec(tmp_path).load()
  assert played_hz(backend, f"calm, {ROLES['prechorus']}") == played_hz(backend, "boss", "prechorus") == {400}
  assert played_hz(backend, "a boss fight, chorus") == played_hz(backend, "chorus", "Boss-Fight") == {600}
  assert played_hz(backend, "the boss, chorus", "no such folder") == {500}
  assert played_hz(backend, "post-chorus") == {300, 400, 500, 600}


def test_files_that_come_change_and_go_are_noticed(tmp_path, monkeypatch):
  tone(tmp_path / "a.flac", 300, 2)
  backend = spec(tmp_path).load()
  tone(tmp_path / "b.flac", 500, 2)
  monkeypatch.setattr(files, "SETTLE_S", 600)
  assert played_hz(backend, "x") == {300}  # It may still be being copied.
  os.utime(tmp_path / "b.flac", (0, 0))
  assert played_hz(backend, "x") == {300, 500}
  tone(tmp_path / "b.flac", 700, 2)
  (tmp_path / "a.flac").unlink()
  assert played_hz(backend, "x") == {700}


def test_a_folder_with_nothing_to_play_is_refused_before_the_run(tmp_path):
  for folder, cause in [(tmp_path / "absent", "--model FOLDER"), (tmp_path, "no file that ends in")]:
    with pytest.raises(BadInput, match=cause):
      spec(folder).fetch()
  (tmp_path / "a.ogg").write_text("not music")
  with pytest.raises(BadInput, match=r"a\.ogg"):
    spec(tmp_path).fetch()


def test_real_music_plays_through_the_command(shared, tmp_path, cache):
  options = "--composer", "files", "--model", shared / "data/music", "--seed", 0
  with command("play", "anything", *options, "--seconds", 150, "--out", tmp_path / "out.wav", "--json") as process:
    status = json.loads(process.communicate()[0])
  assert (status["passed"], status["seconds"], status["rejected_sections"], status["fallback_loops"]) == (True, 150, 0, 0)
  assert levels_db(soundfile.read(tmp_path / "out.wav")[0], 2.0).min() > -50
