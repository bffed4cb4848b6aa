import os
import sys

import numpy as np
import pytest
import soundfile

from ace_tiny.audio.files import AudioWriter, read_audio, read_tail, require_audio_output, round_to_24_bits
from ace_tiny.errors import BadInput


def tone(rate, seconds):
  return 0.5 * np.sin(2 * np.pi * 441.7 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 1), (44_100, 2), (48_000, 2), (96_000, 6)])
def test_any_rate_and_channel_count_reads_as_48_khz_stereo(tmp_path, rate, channels):
  soundfile.write(tmp_path / "in.wav", np.tile(tone(rate, 2)[:, None], channels), rate, "FLOAT")
  pcm = read_audio(tmp_path / "in.wav")
  assert (pcm.shape, pcm.dtype) == ((96_000, 2), np.float32)
  assert np.abs(pcm - tone(48_000, 2)[:, None])[2000:-2000].max() < 1e-4


@pytest.mark.parametrize("tail_s", [1, 60])
def test_the_tail_is_the_end_of_the_whole(tmp_path, tail_s):
  soundfile.write(tmp_path / "in.flac", tone(44_100, 5), 44_100, "PCM_24")
  np.testing.assert_allclose(
    read_tail(tmp_path / "in.flac", tail_s), read_audio(tmp_path / "in.flac")[-48_000 * tail_s :], atol=1e-5
  )


@pytest.mark.parametrize(
  ("make", "cause"),
  [
    (lambda path: None, "No such file"),
    (lambda path: path.write_bytes(b""), "as audio"),
    (lambda path: path.write_text("not audio at all" * 9), "as audio"),
    (lambda path: soundfile.write(path, np.zeros(0), 48_000), "no sound"),
    (lambda path: soundfile.write(path, np.array([0, np.nan]), 48_000, "FLOAT"), "not finite"),
    (lambda path: soundfile.write(path, tone(8000, 3), 8000), "limit of 2 s"),
  ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, make, cause):
  make(tmp_path / "in.wav")
  with pytest.raises(BadInput, match=cause):
    read_audio(tmp_path / "in.wav", max_s=2)


@pytest.mark.parametrize("name", ["out.flac", "OUT.WAV"])
def test_lossless_files_give_back_24_bits_exactly(tmp_path, name):
  pcm = np.random.default_rng(0).uniform(-1, 1, (50_000, 2)).astype(np.float32)
  with AudioWriter(tmp_path / name) as writer:
    writer.write(pcm[:7])
    writer.write(pcm[7:])
  back, rate = soundfile.read(tmp_path / name, dtype="float32")
  assert (rate, soundfile.info(tmp_path / name).subtype) == (48_000, "PCM_24")
  assert back.tobytes() == round_to_24_bits(pcm).tobytes()
  assert np.abs(back - pcm).max() <= 2.0**-24


@pytest.mark.parametrize("name", ["out.ogg", "out.opus", "out.mp3"])
def test_lossy_files_keep_length_and_level(tmp_path, name):
  with AudioWriter(tmp_path / name) as writer:
    writer.write(np.tile(tone(48_000, 1)[:, None], 2).astype(np.float32))
  back = read_audio(tmp_path / name)
  assert len(back) == 48_000
  assert back.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.06)  # LAME takes off 5% at 128 kbit/s, by design.


def test_a_wav_starts_with_room_for_64_bit_sizes_and_ends_plain_if_short(tmp_path):
  with AudioWriter(tmp_path / "out.wav") as writer:
    [scratch] = tmp_path.iterdir()
    assert scratch.read_bytes()[:4] == b"RF64"
    writer.write(np.zeros((10, 2), np.float32))
  assert (tmp_path / "out.wav").read_bytes()[:4] == b"RIFF"


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
  (tmp_path / "out.flac").write_text("old")
  with pytest.raises(KeyError), AudioWriter(tmp_path / "out.flac") as writer:
    writer.write(np.zeros((10, 2), np.float32))
    raise KeyError
  assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.flac", "old")]


@pytest.mark.parametrize(("name", "cause"), [("out.txt", "extension"), ("out", "extension"), ("nowhere/out.wav", "no folder")])
def test_a_bad_output_is_refused_beforehand(tmp_path, name, cause):
  with pytest.raises(BadInput, match=cause):
    require_audio_output(tmp_path / name)


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always UTF-8")
def test_a_name_in_another_encoding_is_written(tmp_path):
  with AudioWriter(path := tmp_path / os.fsdecode(b"caf\xe9.flac")) as writer:
    writer.write(np.full((9, 2), 0.25, np.float32))
  assert read_audio(path).tolist() == [[0.25, 0.25]] * 9
