"""The end of a run whose disk is slow, with the real renderer."""

import pytest
import soundfile

from ace_tiny.system import child_process
from composer.daemon import renderer_link
from tests.composer.rig import PATIENCE_S, RATE, heard, run_config, running, session

RENDERER_WITH_A_SLOW_DISK = """
import runpy, time
from ace_tiny.audio.files import RecordingWriter

write = RecordingWriter.write
RecordingWriter.write = lambda self, pcm: (time.sleep({delay_s}), write(self, pcm))
runpy.run_module("composer.renderer", run_name="__main__")
"""


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
  """Records in real time with each write delayed, interrupts the run, and returns its last status."""

  def run(delay_s):
    (tmp_path / "slow_renderer.py").write_text(RENDERER_WITH_A_SLOW_DISK.format(delay_s=delay_s))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(renderer_link, "FADE_WITHIN_S", 3.0)
    monkeypatch.setattr(
      renderer_link, "ChildProcess", lambda _, spec, **options: child_process.ChildProcess("slow_renderer", spec, **options)
    )
    with running(live := session(run_config(), out=tmp_path / "out.wav", realtime=True)) as result:
      heard(1)
      live.interrupt()
      return result.result(PATIENCE_S)

  return run


def test_a_fade_waits_for_a_disk_that_is_catching_up(interrupted, tmp_path):
  status = interrupted(delay_s=0.1)
  assert status.error is None and soundfile.info(tmp_path / "out.wav").frames == round(status.seconds * RATE)


def test_a_fade_gives_up_on_a_disk_that_takes_nothing(interrupted):
  assert "takes no more sound" in interrupted(delay_s=PATIENCE_S).error
