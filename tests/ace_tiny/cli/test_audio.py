"""`encode`, `decode` and `convert`."""

import json
import os
import threading
import tracemalloc

import numpy as np
import pytest
import soundfile

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli import audio as commands
from ace_tiny.cli.main import run
from ace_tiny.engine import codec
from ace_tiny.engine.engine import Engine
from tests.material import case, rel_rmse


@pytest.fixture(scope="module")
def engine():
  choice = ModelChoice("miniature", precision="fp32", kernels="tuned")
  return Engine(locate(choice), choice)


@pytest.fixture
def here(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  return tmp_path


@pytest.fixture
def miniature(engine, monkeypatch):
  monkeypatch.setattr(commands.Pipeline, "engine", lambda self, request: engine)
  monkeypatch.setattr(codec, "ENCODE_FRAMES", 15)


def tones(rate, channels, seconds=0.5):
  """Each channel has a pitch of its own."""
  return 0.3 * np.sin(2 * np.pi * np.arange(rate * seconds)[:, None] / rate * 40 * np.arange(1, channels + 1))


def pitches(name):
  pcm, rate = soundfile.read(name, always_2d=True)
  return (np.abs(np.fft.rfft(pcm, axis=0)).argmax(axis=0) * rate / len(pcm)).round().tolist()


def test_encode_gives_the_official_mean(here, miniature, capsys):
  official = case("vae_encode")
  soundfile.write("in.wav", np.pad(official["pcm"][0].T, [(0, 1000), (0, 0)]), 48_000, "FLOAT")
  (here / "out.vae").write_text("earlier")
  assert run(["encode", "in.wav", "--out", "out.vae", "--json"]) == 0 and (here / "out.old-1.vae").read_text() == "earlier"
  assert rel_rmse(np.fromfile("out.vae", "<f4").reshape(-1, 64), official["mean"][0]) < 1e-5
  assert json.loads(capsys.readouterr().out)["frames"] == official["mean"].shape[1]


def test_encode_holds_only_a_window_of_the_audio(engine, miniature):
  drawn = []
  blocks = (drawn.append(n) or np.zeros((1920, 2), np.float32) for n in range(10**9))
  moments = engine.codec.stream_moments(blocks, 10**9)
  kept = len(next(moments)) + len(next(moments))
  assert kept < len(drawn) < kept + codec.ENCODE_FRAMES


def test_decode_gives_the_official_audio(here, miniature):
  official = case("vae_decode_long")
  official["latents"][0].astype("<f4").tofile("in.latent")
  (here / "out.wav").write_text("earlier")
  assert run(["decode", "in.latent", "--out", "out.wav", "--format", "wav32"]) == 0
  assert (here / "out.old-1.wav").read_text() == "earlier"
  pcm, _ = soundfile.read("out.wav", dtype="float32")
  excerpts = np.stack([pcm[start : start + official["pcm"].shape[2]].T for start in official["pcm_starts"]])
  assert rel_rmse(excerpts, official["pcm"]) < 1e-5

  official["latents"][0, :200].astype("<f4").tofile("in.vae")
  assert run(["decode", "in.vae", "--out", "out.mp3", "--bitrate", "64", "--rate", "44100", "--channels", "1"]) == 0
  info = soundfile.info("out.mp3")
  assert (info.samplerate, info.channels, info.frames) == (44_100, 1, 8 * 44_100)
  assert (here / "out.mp3").stat().st_size == pytest.approx(64_000, rel=0.02)


@pytest.mark.parametrize(
  ("rate", "channels", "options", "want"),
  [
    (22_050, 1, "out.flac", (22_050, 1, "PCM_24")),
    (96_000, 6, "out.wav --format WAV16", (96_000, 6, "PCM_16")),
    (96_000, 6, "out.mp3", (48_000, 2, "MPEG_LAYER_III")),
    (22_050, 2, "out.mp3 --mp3-bitrate 320", (48_000, 2, "MPEG_LAYER_III")),
    (44_100, 2, "out.opus --channels 1", (48_000, 1, "OPUS")),
    (8000, 1, "out.ogg --rate 44100 --channels 2", (44_100, 2, "VORBIS")),
  ],
)
def test_convert_keeps_the_shape_that_it_can(here, rate, channels, options, want):
  soundfile.write("in.wav", tones(rate, channels), rate)
  assert run(["convert", "in.wav", "--out", *options.split()]) == 0
  info = soundfile.info(options.split()[0])
  assert (info.samplerate, info.channels, info.subtype, info.duration) == (*want, 0.5)


def test_convert_between_lossless_formats_changes_no_sample(here):
  soundfile.write("in.wav", pcm := np.random.default_rng(0).integers(-32768, 32768, (9000, 2), np.int16), 44_100)
  assert run(["convert", "in.wav", "--out", "a.flac"]) == run(["convert", "a.flac", "--out", "b.wav", "--format", "wav16"]) == 0
  assert np.array_equal(soundfile.read("b.wav", dtype="int16")[0], pcm)


def test_surround_channels_keep_their_speakers(here):
  soundfile.write("in.wav", tones(48_000, 6), 48_000)
  assert run(["convert", "in.wav", "--out", "a.ogg"]) == run(["convert", "a.ogg", "--out", "b.wav"]) == 0
  assert pitches("a.ogg") == [40, 120, 80, 200, 240, 160]  # Vorbis I, 4.3.9: left, centre, right, the rear pair, LFE
  assert pitches("b.wav") == [40, 80, 120, 160, 200, 240]


def test_convert_turns_down_what_would_clip(here, caplog):
  soundfile.write("in.wav", [[0.5], [1.5], [-2]], 8000, "FLOAT")
  assert run(["convert", "in.wav", "--out", "out.flac"]) == 0
  np.testing.assert_allclose(soundfile.read("out.flac")[0], [0.25, 0.75, -1], atol=1e-6)
  assert "turned down by 6.02 dB" in caplog.text


@pytest.mark.posix
def test_convert_does_not_clip_a_pipe(here, capsys):
  soundfile.write("in.wav", [[0.5], [1.5]], 8000, "FLOAT")
  os.mkfifo("pipe")
  threading.Thread(target=(here / "pipe").write_bytes, args=[(here / "in.wav").read_bytes()], daemon=True).start()
  assert run(["convert", "pipe", "--out", "out.flac"]) == 2
  assert "--format wav32" in capsys.readouterr().err and not list(here.glob("*.flac"))


def test_convert_streams(here):
  soundfile.write("in.wav", np.zeros(8000 * 60), 8000)
  tracemalloc.start()
  assert run(["convert", "in.wav", "--out", "out.wav", "--rate", "48000"]) == 0
  peak_bytes = tracemalloc.get_traced_memory()[1]
  tracemalloc.stop()
  assert peak_bytes < (here / "out.wav").stat().st_size / 3


@pytest.mark.parametrize(
  ("command", "cause"),
  [
    ("encode in.wav --out out.mp3", ".vae, .latent, .nac8"),
    ("encode in.wav --out nowhere/out.vae", "no folder"),
    ("encode in.wav --out out.vae --max-seconds 0.2", "longer than the limit of 0.2 s"),
    ("encode blip.wav --out out.vae", "shorter than one latent frame"),
    ("encode in.vae --out out.nac8", "as audio"),
    ("decode in.wav --out out.wav", "as latents"),
    ("decode in.vae --out out.vae", ".flac, .wav"),
    ("decode in.vae --out out.wav --max-seconds 0.2", "longer than the limit of 0.2 s"),
    ("decode in.vae --out out.opus --rate 44100", "cannot hold 44100"),
    ("decode in.vae --out out.wav --bitrate 128", "lossless"),
    ("convert in.wav --out ./in.wav", "the same file"),
    ("convert in.wav --out out.mp3 --bitrate 129", "no bitrate of 129"),
    ("convert in.wav --out out.wav --rate 0", "cannot hold 0"),
    ("convert cut.flac --out out.wav", "as audio"),
  ],
)
def test_bad_input_is_refused_before_the_model_is_sought(here, monkeypatch, capsys, command, cause):
  monkeypatch.delattr(commands, "Pipeline")
  soundfile.write("in.wav", tones(8000, 1), 8000)
  soundfile.write("blip.wav", np.zeros(1000), 48_000)
  soundfile.write("cut.flac", tones(48_000, 2), 48_000)
  (here / "cut.flac").write_bytes((here / "cut.flac").read_bytes()[:5000])
  (here / "in.vae").write_bytes(bytes(256 * 10))
  before = {path: path.read_bytes() for path in here.iterdir()}
  assert run(command.split()) == 2
  assert cause in capsys.readouterr().err
  assert {path: path.read_bytes() for path in here.iterdir()} == before
