import io
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile

from ace_tiny.audio import files
from ace_tiny.audio.files import AudioReader, AudioWriter, audio_bytes, read_audio
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.errors import BadInput, Failure

# ISO 11172-3 and 13818-3: a layer III frame header's bitrate index, from 1.
MPEG_1 = [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320]
MPEG_2 = [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160]


def noise(samples, channels=2):
  return np.random.default_rng(0).uniform(-0.3, 0.3, (samples, channels)).astype(np.float32)


@pytest.mark.parametrize(("rate", "table"), [(48_000, MPEG_1), (44_100, MPEG_1), (22_050, MPEG_2), (8000, MPEG_2[:8])])
def test_an_mp3_has_the_bitrate_that_was_asked_for(rate, table):
  for index, kbps in enumerate(table, 1):
    data = audio_bytes([noise(2000)], AudioFormat("mp3", kbps, rate))
    assert (data[0], data[2] >> 4) == (0xFF, index)


def test_an_mp3_is_128_kbps_unless_told():
  assert audio_bytes([noise(2000)], AudioFormat("mp3"))[2] >> 4 == MPEG_1.index(128) + 1


@pytest.mark.parametrize(("kbps", "channels"), [(64, 2), (128, 2), (320, 2), (96, 1)])
def test_vorbis_states_the_nominal_bitrate_that_was_asked_for(kbps, channels):
  data = audio_bytes([noise(2000, channels)], AudioFormat("ogg", kbps, channels=channels))
  nominal = int.from_bytes(data[data.index(b"\x01vorbis") + 20 :][:4], "little")
  assert nominal == pytest.approx(1000 * kbps, rel=0.02)


@pytest.mark.parametrize("kbps", [48, 192])
def test_opus_comes_near_the_bitrate_that_was_asked_for(kbps):
  assert len(audio_bytes([noise(96_000)], AudioFormat("opus", kbps))) / 250 == pytest.approx(kbps, rel=0.25)


def test_wav16_is_read_by_the_standard_library():
  pcm = np.array([[0.5, -1], [1.5, 0.6 / 32768]], np.float32)
  with wave.open(io.BytesIO(audio_bytes([pcm], AudioFormat("wav16")))) as file:
    assert (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (48_000, 2, 2)
    assert np.frombuffer(file.readframes(9), "<i2").tolist() == [16384, -32768, 32767, 1]


def test_wav16_stops_before_its_sizes_would_wrap(tmp_path, monkeypatch):
  monkeypatch.setattr(files, "MAX_CLASSIC_WAV_BYTES", 400)
  with pytest.raises(Failure, match="4 GiB"), AudioWriter(tmp_path / "out.wav", AudioFormat("wav16")) as writer:
    writer.write(noise(100))
    writer.write(noise(1))
  assert not list(tmp_path.iterdir())


def test_wav32_keeps_every_bit_even_over_full_scale():
  pcm = noise(5000) * 9
  assert soundfile.read(io.BytesIO(audio_bytes([pcm], AudioFormat("wav32"))), dtype="float32")[0].tobytes() == pcm.tobytes()


@pytest.mark.parametrize("name", ["wav16", "wav24", "wav32", "flac", "ogg", "opus", "mp3"])
def test_bytes_come_back_whole_and_in_time(tmp_path, name):
  t = np.arange(24_000, dtype=np.float32)[:, None] / 48_000
  pcm = 0.5 * np.sin(2 * np.pi * np.float32([300, 500]) * t * (1 + t))
  (tmp_path / "audio").write_bytes(audio_bytes([pcm[:999], pcm[999:]], AudioFormat(name)))
  back = read_audio(tmp_path / "audio")
  assert back.shape == pcm.shape
  assert np.std(back - pcm) < 0.05  # A delay of three samples would be more.


def test_an_error_calls_a_file_by_the_name_given(tmp_path):
  (tmp_path / "audio").write_bytes(b"not audio" * 20)
  with pytest.raises(BadInput, match="Cannot read the upload as audio"), AudioReader(tmp_path / "audio", "the upload"):
    pass


@pytest.mark.parametrize(
  ("make", "cause"),
  [
    (lambda: AudioFormat("aac"), "no audio format 'aac'"),
    (lambda: AudioFormat("mp3", 130), "one of 32, 40"),
    (lambda: AudioFormat("mp3", 320, 22_050), "no bitrate of 320"),
    (lambda: AudioFormat("mp3", rate=96_000), "cannot hold 96000"),
    (lambda: AudioFormat("mp3", channels=6), "cannot hold 6 channels"),
    (lambda: AudioFormat("opus", 0), "12 to 512"),
    (lambda: AudioFormat("ogg", 128, 8000), "only at 44100"),
    (lambda: AudioFormat("flac", 128), "lossless"),
    (lambda: AudioFormat.of(Path("a.flac"), "wav16"), "does not go with"),
  ],
)
def test_a_setting_that_the_format_lacks_is_refused(make, cause):
  with pytest.raises(BadInput, match=cause):
    make()


def test_flac_counts_high_rates_in_tens():
  assert audio_bytes([np.zeros((9, 2), np.float32)], AudioFormat("flac", rate=65_535)).startswith(b"fLaC")
  with pytest.raises(BadInput, match="multiple of 10"):
    AudioFormat("flac", rate=65_536)
