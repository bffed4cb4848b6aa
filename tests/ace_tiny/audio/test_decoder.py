"""Files as other programs leave them. Each is held to the sound that went in, or to libsndfile's reading of its parts."""

import io
import os
import socket
import subprocess
import sys
import tempfile
import threading
import wave
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from ace_tiny.audio.files import AudioReader, AudioWriter, read_audio, read_tail
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.errors import BadInput, TooLong

RATE = 48_000
MP3, VORBIS, OPUS, FLAC = ("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("FLAC", "PCM_16")


def decoded(data):
  with tempfile.TemporaryDirectory() as folder:
    (path := Path(folder, "audio")).write_bytes(data)
    return read_audio(path)


def sweep(seconds, rate=RATE, channels=2):
  """In steps of 16 bits. No stretch of it is like another."""
  t = np.arange(round(seconds * rate))[:, None] / rate
  return np.rint(12_000 * np.sin(2 * np.pi * (300 + 100 * np.arange(channels)) * t * (1 + t / 10))).astype(np.float32) / 32_768


def by_libsndfile(pcm, container, subtype, rate=RATE):
  with soundfile.SoundFile(buffer := io.BytesIO(), "w", rate, pcm.shape[1], subtype, format=container) as file:
    for start in range(0, len(pcm), 8000):
      block = pcm[start : start + 8000]
      file.write((block * 32_768).astype(np.int16) if subtype == "PCM_16" else block)
  return buffer.getvalue()


def by_ffmpeg(path, pcm, codec, options=None):
  with av.open(path, "w", options=options or {}) as container:
    stream = container.add_stream(codec, rate=RATE)
    frame = av.AudioFrame.from_ndarray(pcm.reshape(1, -1), format="flt", layout="stereo")
    frame.sample_rate, frame.pts = RATE, 0
    container.mux([*stream.encode(frame), *stream.encode(None)])
  return path


def id3_with_cover(size=40_000):
  """Among so many random bytes, some look like the start of an MP3 frame."""
  body = b"\0image/jpeg\0\3\0" + np.random.default_rng(0).bytes(size)
  frame = b"APIC" + len(body).to_bytes(4) + b"\0\0" + body
  return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def without_xing_frame(mp3):
  """At 48 kHz a frame has 3 bytes for each kbit/s."""
  return mp3[3 * (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)[mp3[2] >> 4] :]


@pytest.mark.parametrize("silence_first", [True, False])
def test_a_vbr_mp3_with_no_xing_frame_is_read_whole(tmp_path, silence_first):
  """A guess of its length from the first frames is far too long or far too short."""
  halves = [np.zeros((3 * RATE, 2), np.float32), np.random.default_rng(0).uniform(-0.5, 0.5, (3 * RATE, 2))]
  data = by_libsndfile(np.concatenate(halves if silence_first else halves[::-1]), *MP3)
  (path := tmp_path / "a.mp3").write_bytes(without_xing_frame(data))
  pcm, want = read_audio(path, max_s=6.1), soundfile.read(io.BytesIO(data))[0]
  assert 0 <= len(pcm) - 6 * RATE < 2 * 1152
  np.testing.assert_allclose(pcm[576 + 529 :][: len(want)], want, atol=1e-4)  # LAME's delay, and the decoder's
  np.testing.assert_allclose(read_tail(path, 1), pcm[-RATE:], atol=1e-4)
  with pytest.raises(TooLong):
    read_audio(path, max_s=5.9)


@pytest.mark.parametrize(
  ("first", "second", "between"),
  [
    (MP3, MP3, b""),
    (MP3, MP3, b"TAG" + bytes(125) + id3_with_cover() + bytes(500)),
    (VORBIS, VORBIS, b""),
    (OPUS, OPUS, b""),
    (VORBIS, OPUS, b""),
  ],
  ids=["mp3", "tagged mp3", "vorbis", "opus", "vorbis then opus"],
)
def test_joined_files_are_read_whole_with_no_gap(tmp_path, first, second, between):
  parts = by_libsndfile(sweep(0.4), *first), by_libsndfile(sweep(0.7), *second)
  (path := tmp_path / "joined").write_bytes(between.join(parts))
  want = np.concatenate([soundfile.read(io.BytesIO(part))[0] for part in parts])
  np.testing.assert_allclose(read_audio(path), want, atol=1e-3)
  np.testing.assert_allclose(read_tail(path, 1), want[-RATE:], atol=1e-3)


@pytest.mark.parametrize("kind", [MP3, VORBIS])
def test_joined_files_may_differ_in_rate_and_channels(kind):
  pcm = decoded(by_libsndfile(sweep(0.5), *kind) + by_libsndfile(sweep(1, 22_050, 1), *kind, 22_050))
  assert np.std(pcm - np.concatenate([sweep(0.5), sweep(1)[:, [0, 0]]])) < 0.02


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.mka", "libopus")])
def test_a_lossy_file_has_its_own_length_and_is_in_time(tmp_path, name, codec):
  pcm = read_audio(by_ffmpeg(tmp_path / name, sweep(1), codec))
  assert np.std(pcm - sweep(1)) < 0.02  # A delay of two samples would be more.


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "alac"), ("a.mka", "flac"), ("a.caf", "alac"), ("a.aiff", "pcm_s24be")])
def test_a_lossless_file_is_exact(tmp_path, name, codec):
  path = by_ffmpeg(tmp_path / name, want := sweep(4.00321), codec)
  assert np.array_equal(read_audio(path), want) and np.array_equal(read_tail(path, 0.5), want[-RATE // 2 :])


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "DOUBLE", "ULAW"])
def test_each_kind_of_sample_is_scaled_as_libsndfile_does(subtype):
  soundfile.write(buffer := io.BytesIO(), np.random.default_rng(0).uniform(-1, 1, (999, 2)), RATE, subtype, format="WAV")
  assert np.array_equal(decoded(buffer.getvalue()), soundfile.read(io.BytesIO(buffer.getvalue()), dtype="float32")[0])


@pytest.mark.parametrize("name", ["ogg", "opus", "flac"])
@pytest.mark.parametrize("channels", [6, 8])
def test_surround_channels_keep_their_places(tmp_path, name, channels):
  hz = 30 + 10 * np.arange(channels)  # low enough for the LFE
  with AudioWriter(path := tmp_path / f"a.{name}", AudioFormat(name, channels=channels)) as writer:
    writer.write(np.sin(2 * np.pi * hz * np.arange(RATE // 2)[:, None] / RATE).astype(np.float32) / 2)
  with AudioReader(path) as reader:
    pcm = np.concatenate(list(reader.blocks(RATE, channels)))
  assert np.abs(np.fft.rfft(pcm, axis=0)).argmax(axis=0).tolist() == (hz // 2).tolist()


def unfinished_wavs():
  pcm = (sweep(1) * 32_768).astype("<i2")
  with wave.open(buffer := io.BytesIO(), "wb") as file:
    file.setparams((2, 2, RATE, 0, "NONE", ""))
    file.writeframesraw(pcm[:1000])
    file.writeframesraw(pcm[1000:])
    stale = buffer.getvalue()  # Its header counts the first write alone.
  rf64 = by_libsndfile(sweep(1), "RF64", "PCM_16")
  sized = {f"size {size.hex()}": stale[:4] + size + stale[8:40] + size + stale[44:] for size in (bytes(4), b"\xff" * 4)}
  return {"stale": stale, "rf64": rf64[:20] + bytes(24) + rf64[44:], **sized}


@pytest.mark.parametrize("kind", unfinished_wavs())
def test_an_unfinished_wav_is_read_whole(kind):
  assert np.array_equal(decoded(unfinished_wavs()[kind]), sweep(1))


def test_an_mp3_is_found_behind_a_cover_larger_than_ffmpeg_probes():
  assert len(decoded(id3_with_cover(3 << 20) + by_libsndfile(sweep(1), *MP3))) == RATE


@pytest.mark.parametrize("before", [b"", id3_with_cover()], ids=["bare", "tagged"])
def test_a_tag_before_a_wav_and_zeros_after_it_are_not_sound(tmp_path, before):
  (path := tmp_path / "a.wav").write_bytes(before + by_libsndfile(sweep(2), "WAV", "PCM_16") + bytes(40_000))
  assert np.array_equal(read_audio(path), sweep(2)) and np.array_equal(read_tail(path, 0.5), sweep(2)[-RATE // 2 :])
  assert np.array_equal(decoded(before + unfinished_wavs()["stale"]), sweep(1))


@pytest.mark.parametrize("kind", [VORBIS, OPUS])
@pytest.mark.parametrize("kept", [20, 60, 100, 1000, 4500])
def test_a_chained_ogg_that_is_cut_early_in_its_last_link_keeps_the_others(tmp_path, kind, kept):
  link = by_libsndfile(sweep(1), *kind)
  (path := tmp_path / "a.ogg").write_bytes(link + link[:kept])
  pcm = read_audio(path)
  np.testing.assert_allclose(pcm[:RATE], soundfile.read(io.BytesIO(link))[0], atol=1e-3)
  np.testing.assert_allclose(read_tail(path, 0.5), pcm[-RATE // 2 :], atol=1e-3)


def test_a_tag_after_a_wav_is_not_sound():
  assert np.array_equal(decoded(by_libsndfile(sweep(1), "WAV", "PCM_16") + id3_with_cover()), sweep(1))


@pytest.mark.parametrize(
  "damage",
  [
    lambda data: data[:-2000],
    lambda data: data[:9000] + bytes(300) + data[9300:],
    lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
  ],
  ids=["cut off", "a hole", "one bit"],
)
def test_a_damaged_flac_is_refused(damage):
  with pytest.raises(BadInput, match="cut off or damaged"):
    decoded(damage(by_libsndfile(sweep(1), *FLAC)))


@pytest.mark.parametrize("kind", [MP3, VORBIS, OPUS])
def test_the_sound_that_a_hole_has_taken_is_told(caplog, kind):
  data = by_libsndfile(sweep(5), *kind)
  assert len(decoded(data + id3_with_cover())) == 5 * RATE and not caplog.text
  start, size = len(data) // 2, len(data) // 10
  kept_s = len(decoded(data[:start] + bytes(size) + data[start + size :])) / RATE
  assert f"about {5 - kept_s:.1f} s of it cannot be read" in caplog.text


@pytest.mark.parametrize(
  ("name", "codec", "options", "trailer"),
  [
    ("radio.opus", "libopus", {"output_ts_offset": "600"}, b""),
    ("old.mp3", "mp3", {"write_xing": "0"}, b"LYRICSBEGIN" + b"la " * 9000 + b"LYRICS200"),
  ],
  ids=["joined in the middle", "no length and a trailer"],
)
def test_a_whole_file_that_overstates_its_length_is_not_called_damaged(tmp_path, caplog, name, codec, options, trailer):
  data = by_ffmpeg(tmp_path / name, sweep(2), codec, options).read_bytes() + trailer
  assert len(decoded(data)) == pytest.approx(2 * RATE, rel=0.05) and not caplog.text


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}])
def test_a_cut_m4a_is_refused(tmp_path, options):
  with pytest.raises(BadInput, match="cut off or damaged"):
    decoded(by_ffmpeg(tmp_path / "a.m4a", sweep(1), "aac", options).read_bytes()[:-5000])


@pytest.mark.posix
def test_a_pipe_is_read(tmp_path):
  os.mkfifo(pipe := tmp_path / "pipe")
  threading.Thread(target=pipe.write_bytes, args=[by_libsndfile(sweep(1), *FLAC)], daemon=True).start()
  assert np.array_equal(read_tail(pipe, 0.5), sweep(1)[RATE // 2 :])


HLS = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"


@pytest.mark.parametrize(
  ("name", "text"),
  [
    ("list.m3u8", HLS),
    ("song.mp3", "ffconcat version 1.0\nfile {}\n"),
    ("list.m3u", "{}\n"),
    ("concat:other.mp3", ""),
  ],
)
def test_no_file_leads_to_another_or_to_a_url(tmp_path, monkeypatch, name, text):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "other.mp3").write_bytes(by_libsndfile(sweep(1), *MP3))
  with socket.create_server(("127.0.0.1", 0)) as server:
    for target in ("other.mp3", f"http://127.0.0.1:{server.getsockname()[1]}/other.mp3"):
      (path := tmp_path / name).write_text(text.format(target))
      with pytest.raises(BadInput, match="as audio"):
        read_audio(path.relative_to(tmp_path))
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
      server.accept()


def test_ffmpeg_is_loaded_only_to_read():
  code = "import sys, composer.renderer.service, composer.cli.steer, ace_tiny.cli.generate; assert 'av' not in sys.modules"
  subprocess.run([sys.executable, "-c", code], check=True)


def test_ctrl_c_while_ffmpeg_waits_for_bytes_ends_the_reading(monkeypatch):
  def interrupted(*_):
    monkeypatch.undo()
    raise KeyboardInterrupt

  monkeypatch.setattr("ace_tiny.audio.decoder.read_at", interrupted)
  with pytest.raises(KeyboardInterrupt):
    decoded(by_libsndfile(sweep(0.1), *FLAC))
