import subprocess
import sys

from ace_tiny.errors import Setting
from ace_tiny.system import child_process
from ace_tiny.system.child_process import ProcessSupervisor

SCRIPT = """
import signal, sys, time
from ace_tiny.system.signals import exit_on_sigterm

class Buffer:
  def __del__(self):
    signal.raise_signal(signal.SIGTERM)

exit_on_sigterm()
Buffer()
time.sleep(20)
sys.exit("the signal was lost")
"""


def test_a_sigterm_that_lands_in_a_destructor_still_ends_the_child_quietly():
  run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
  assert (run.returncode, run.stderr) == (0, "")


def test_a_failed_child_is_killed_and_its_back_off_doubles_up_to_the_limit(monkeypatch, tmp_path):
  (tmp_path / "idle.py").write_text("input()")
  monkeypatch.setenv("PYTHONPATH", str(tmp_path))
  now_s = 0.0
  monkeypatch.setattr(child_process, "awake_s", lambda: now_s)
  supervisor = ProcessSupervisor("idle", first_back_off_s=1, max_back_off_s=3)
  try:
    for back_off_s in (1, 2, 3):
      child = supervisor.start(Setting("any spec"))
      assert supervisor.is_running and not supervisor.may_start
      supervisor.fail()
      assert child.wait(20) == child_process.KILLED
      now_s += back_off_s - 0.5
      assert not supervisor.may_start
      now_s += 0.5
      assert supervisor.may_start
  finally:
    supervisor.end(0)
