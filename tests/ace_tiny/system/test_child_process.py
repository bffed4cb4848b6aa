import os
import subprocess
import sys

import psutil
import pytest

from ace_tiny.errors import Setting
from ace_tiny.system import child_process
from ace_tiny.system.child_process import ChildProcess, ProcessSupervisor
from evidence.end_to_end.terminal import await_end
from tests.material import ROOT

SCRIPT = """
import signal, sys, time
from ace_tiny.system.signals import exit_on_sigterm

class Buffer:
  def __del__(self):
    signal.raise_signal(signal.SIGTERM)

exit_on_sigterm()
Buffer()
for _ in range(400):  # On Windows only Ctrl-C ends a sleep.
  time.sleep(0.05)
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


CHILD = """
import ctypes, subprocess, sys, threading, time
from ace_tiny.system.child_process import end_with_parent
from ace_tiny.system.signals import on_stop

def close_console(line):  # What Windows runs on a new thread when the console closes.
  ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # Where Ctrl-C is ignored, Wine drops this event too.
  threading.Thread(target=ctypes.windll.kernel32.CtrlRoutine, args=[2], daemon=True).start()

on_stop(lambda: sys.exit(7))
end_with_parent(close_console)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid, flush=True)
for _ in range(2000):
  time.sleep(0.05)
"""


@pytest.mark.parametrize("way", ["asked", "orphaned", *(["console closed"] if sys.platform == "win32" else [])])
def test_a_child_cleans_up_when_asked_and_leaves_no_process_behind(tmp_path, way):
  (tmp_path / "child.py").write_text(CHILD)
  child = ChildProcess("child", Setting("any spec"), piped=True, env={"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])})
  grandchild = psutil.Process(int(child.stdout.readline()))
  {"asked": child.terminate, "orphaned": child.stdin.close, "console closed": lambda: child.send_line(b"")}[way]()
  assert child.wait(60) == (child_process.KILLED if (way, sys.platform) == ("orphaned", "win32") else 7)
  child.end(0)
  await_end([grandchild])
