import contextlib
import io

import numpy as np
import pytest
import soundfile

from ace_tiny.audio.files import AudioWriter, RecordingWriter, audio_bytes, read_audio, round_to_24_bits
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.errors import Failure

RATE, BLOCK = 48_000, 960
T = np.arange(4 * RATE)[:, None] / RATE
PCM = round_to_24_bits((0.4 * np.sin(2 * np.pi * np.array([300, 500]) * T * (1 + T))).astype(np.float32))
NAMES = ["a.flac", "a.wav", "a.ogg", "a.opus", "a.mp3"]


@contextlib.contextmanager
def room_for(size):
  """As on a full disk, the write that meets the limit is cut short, and the next one fails."""
  resource = pytest.importorskip("resource", reason="Only POSIX can limit the size of a file.")
  before = resource.getrlimit(resource.RLIMIT_FSIZE)
  resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
  try:
    yield
  finally:
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def record(recording):
  for start in range(0, len(PCM), BLOCK):
    recording.write(PCM[start : start + BLOCK])


def seconds_held(path):
  """By libsndfile and by FFmpeg, each of which must give the start of the sound."""
  readings = soundfile.read(io.BytesIO(path.read_bytes()), dtype="float32")[0], read_audio(path)
  for pcm in readings:
    if path.suffix in (".flac", ".wav"):
      assert np.array_equal(pcm, PCM[: len(pcm)])
    else:  # An MP3 that was not closed does not tell of its delay.
      delays = (0, 1105, 1105 + 1152) if path.suffix == ".mp3" else (0,)
      assert min(np.std(pcm[delay:][:RATE] - PCM[:RATE]) for delay in delays) < 0.03
  return min(map(len, readings)) / RATE


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_under_its_own_name_before_it_is_closed(tmp_path, name):
  with RecordingWriter(path := tmp_path / name) as recording:
    record(recording)
    assert list(tmp_path.iterdir()) == [path]
    assert seconds_held(path) >= (2.5 if name in ("a.ogg", "a.opus") else 3.9)  # Ogg holds a page back.
  assert seconds_held(path) == 4 and recording.error is None


@pytest.mark.parametrize("lacking", [0.3, 1e-5], ids=["midway", "as it closes"])
@pytest.mark.parametrize("name", NAMES)
def test_a_write_error_keeps_what_was_written(tmp_path, name, lacking):
  size = int(len(audio_bytes([PCM], AudioFormat.of(path := tmp_path / name))) * (1 - lacking))
  with room_for(size), RecordingWriter(path) as recording:
    record(recording)
  assert 1.5 < seconds_held(path) < 4.05 and size - 20_000 < path.stat().st_size <= size
  assert f"{path} stopped after" in recording.error and "File too large" in recording.error


@pytest.mark.parametrize("name", NAMES)
def test_a_writer_that_fails_as_it_closes_leaves_no_cut_file(tmp_path, name):
  size = len(audio_bytes([PCM[:RATE]], AudioFormat.of(path := tmp_path / name)))
  with pytest.raises(Failure, match="File too large"), room_for(size - 1), AudioWriter(path) as writer:
    writer.write(PCM[:RATE])
  assert not list(tmp_path.iterdir())


def test_an_earlier_file_is_moved_aside_at_the_first_sound(tmp_path):
  (path := tmp_path / "a.flac").write_text("earlier")
  with RecordingWriter(path) as recording:
    recording.write(PCM[:0])
    assert path.read_text() == "earlier"
    recording.write(PCM[:BLOCK])
  assert (tmp_path / "a.old-1.flac").read_text() == "earlier" and np.array_equal(read_audio(path), PCM[:BLOCK])


@pytest.mark.parametrize("name", NAMES)
def test_with_no_room_at_all_there_is_no_broken_file(tmp_path, name):
  with room_for(20), RecordingWriter(tmp_path / name) as recording:
    recording.write(PCM[:BLOCK])
  assert "with no sound" in recording.error and not list(tmp_path.iterdir())
