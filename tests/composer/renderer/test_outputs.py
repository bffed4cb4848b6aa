import contextlib
import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from ace_tiny.audio.encoder import AudioEncoder
from ace_tiny.audio.files import RecordingWriter, round_to_24_bits
from ace_tiny.errors import Failure
from ace_tiny.system.child_process import ChildProcess
from composer.music.gesture_sounds import VOICES, synthesise
from composer.protocol.renderer import Advance, Cue, FromRenderer, Position, Splice, Start
from composer.protocol.sockets import Peer
from composer.renderer import outputs
from composer.renderer.outputs import STEMS, Outputs
from composer.renderer.spec import Destination, RendererSpec
from tests.ace_tiny.audio.test_limiter import true_peak_db
from tests.composer.rig import PATIENCE_S, RATE, until

BLOCKS = list(round_to_24_bits(np.random.default_rng(0).uniform(-0.3, 0.3, (20 * 960, 2)).astype(np.float32)).reshape(20, 960, 2))


def test_a_peak_of_1_6_under_stacked_stingers_stays_below_minus_one_db_in_the_file(runtime, tmp_path):
  destination = Destination(out=str(tmp_path / "out.flac"))
  spec = RendererSpec(address=f"ipc://{runtime}/r", destination=destination, total_samples=RATE, warm_up=None)
  music = (1.6 * np.sin(2 * np.pi * 997 * np.arange(RATE) / RATE))[:, None].repeat(2, axis=1).astype(np.float32)
  cues = [Cue(synthesise(voice)) for voice in 2 * list(VOICES.values())]
  renderer = ChildProcess("composer.renderer", spec)
  try:
    with Peer(spec.address, FromRenderer) as link:
      for message in (Splice(at_sample=0, pcm=music, revision=1, loop_samples=0), Start(), *cues, Advance(RATE)):
        link.send(message)
      until(lambda: any(position.ended for position in link.receive()))
  finally:
    renderer.end(5)
  assert -2 < true_peak_db(soundfile.read(tmp_path / "out.flac")[0]) < -1


def error_of(sinks):
  return sinks.report(Position()).error


@pytest.fixture
def stalled_encoder(monkeypatch):
  """No encoder gets anything written until this event is set."""
  resumed, write = threading.Event(), AudioEncoder.write
  monkeypatch.setattr(AudioEncoder, "write", lambda self, pcm: (resumed.wait(), write(self, pcm)))
  return resumed


@contextlib.contextmanager
def writing(destination, stalled_encoder):
  """Write all the blocks on another thread. Yields the outputs and that thread's future, and then lets the encoders go."""

  def write_all():
    for block in BLOCKS:
      sinks.write_stems([block])
      sinks.write(block)
    sinks.flush_stems()

  with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
    sinks = Outputs(destination, stack)
    try:
      yield sinks, pool.submit(write_all)
    finally:
      stalled_encoder.set()


def test_a_stalled_encoder_does_not_hold_up_a_paced_output_and_loses_nothing(tmp_path, stalled_encoder):
  destination = Destination(out=str(tmp_path / "out.flac"), stems=str(tmp_path / "stems"), realtime=True)
  with writing(destination, stalled_encoder) as (sinks, written):
    written.result(PATIENCE_S)
    assert sinks.report(Position()).backlog >= 3 * (len(BLOCKS) - 1)
  assert not error_of(sinks) and not sinks.report(Position()).backlog
  assert np.array_equal(soundfile.read(tmp_path / "out.flac", dtype="float32")[0], np.concatenate(BLOCKS))
  assert [soundfile.info(tmp_path / "stems" / name).frames for name in STEMS] == [20 * 960] * 2


def test_a_paced_recording_that_falls_too_far_behind_keeps_its_backlog(tmp_path, stalled_encoder, monkeypatch, caplog):
  monkeypatch.setattr(outputs, "MAX_PACED_WRITES", 15)
  with writing(Destination(out=str(tmp_path / "out.wav"), realtime=True), stalled_encoder) as (sinks, written):
    written.result(PATIENCE_S)
    error = error_of(sinks)
  assert "out.wav stopped" in error and "does not keep up" in error and caplog.text.count("The music goes on") == 1
  kept = soundfile.read(tmp_path / "out.wav", dtype="float32")[0]
  assert len(kept) in (16 * 960, 17 * 960) and np.array_equal(kept, np.concatenate(BLOCKS)[: len(kept)])


@pytest.mark.parametrize("name", ["out.flac", "out.wav", "out.mp3"])
def test_an_unpaced_run_waits_for_its_encoder_and_gives_the_bytes_of_a_direct_write(tmp_path, stalled_encoder, name):
  with writing(Destination(out=str(tmp_path / name)), stalled_encoder) as (sinks, written), pytest.raises(TimeoutError):
    written.result(0.3)
  with RecordingWriter(direct := tmp_path / f"direct-{name}") as file:
    for block in BLOCKS:
      file.write(block)
  assert not error_of(sinks) and (tmp_path / name).read_bytes() == direct.read_bytes()


def fail_encoders(monkeypatch, error):
  def write(self, pcm):
    raise error

  monkeypatch.setattr(AudioEncoder, "write", write)


def test_a_bug_in_an_encoder_is_reported_and_does_not_hang_an_unpaced_run(tmp_path, monkeypatch):
  fail_encoders(monkeypatch, ValueError("a bug"))
  with writing(Destination(out=str(tmp_path / "out.wav")), threading.Event()) as (sinks, written):
    written.result(PATIENCE_S)
  assert "a bug" in error_of(sinks)


@pytest.mark.parametrize("blocks", [1, 20])
def test_an_atomic_file_that_fails_is_raised_and_leaves_nothing(tmp_path, monkeypatch, blocks):
  fail_encoders(monkeypatch, OSError(errno.ENOSPC, "No space left on device"))
  with pytest.raises(Failure, match=r"Cannot write .*out\.wav: No space"), contextlib.ExitStack() as stack:
    sinks = Outputs(Destination(out=str(tmp_path / "out.wav")), stack, atomic=True)
    for block in BLOCKS[:blocks]:
      sinks.write(block)
  assert not list(tmp_path.iterdir())
