"""Starts, ends and replaces child processes, and makes sure that none outlives its parent.

A child is a Python module that gets a spec, a msgspec Struct, as its one argument. Its stdin is a pipe that the system closes
when the parent dies, however it dies. A child and all that it starts are a process group, or on Windows a job. The first half of
this file runs in the parent, and the second in the child.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from ace_tiny.system.clock import awake_s
from ace_tiny.system.logs import PREFIX, log_to_stderr
from ace_tiny.system.signals import forward_console_events, raise_sigterm
from ace_tiny.system.streams import STDERR, stdin_descriptor, writing_to_pipe

if sys.platform == "win32":
  from ace_tiny.system import windows

GRACE_S = 4.0  # from asking a child to stop to killing it
# How many times longer than later a child may be silent as it starts. On Windows a virus scanner first reads each library.
START_PATIENCE = 6 if sys.platform == "win32" else 1
KILL_WAIT_S = 5.0  # A process stuck in a driver outlasts even SIGKILL.
KILLED = 137 if sys.platform == "win32" else -9  # the exit code of a child that was killed
STOP_LINE = b"\0stop"  # Windows has no SIGTERM to send, so the child raises it on reading this.
PR_SET_PDEATHSIG = 1

Spec = TypeVar("Spec", bound=msgspec.Struct)


class ProcessGroup(subprocess.Popen[bytes]):
  """Python with these arguments, out of reach of the terminal's Ctrl-C. `options` are those of Popen.

  Windows kills the group when this process dies, unless it `outlives_parent`. Elsewhere the child has to see to that.
  """

  def __init__(self, arguments: list[str], *, env: Mapping[str, str] = {}, outlives_parent: bool = False, **options: Any):
    arguments, env = ["-P", *arguments], {**os.environ, **env}  # -P keeps the user's folder off the import path.
    if sys.platform == "win32":
      # A venv's python.exe only launches the real one, as another process. This bypasses it, as `multiprocessing` does.
      python: str = getattr(sys, "_base_executable", sys.executable)
      launcher = {"__PYVENV_LAUNCHER__": sys.executable} if python != sys.executable else {}
      super().__init__([python, *arguments], env=env | launcher, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)
      self._job = windows.Job(self.pid, ends_with_this_process=not outlives_parent)
    else:
      super().__init__([sys.executable, *arguments], env=env, start_new_session=True, **options)

  def interrupt(self) -> None:
    """Send Ctrl-C. On Windows that is Ctrl-Break, which reaches only a process that shares this one's console."""
    if sys.platform == "win32":
      with contextlib.suppress(OSError):
        self.send_signal(signal.CTRL_BREAK_EVENT)
    else:
      self.send_signal(signal.SIGINT)

  def kill(self) -> None:
    """Kill the child at once, and any compiler that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
      if sys.platform == "win32":
        self._job.kill(KILLED)
      else:
        os.killpg(self.pid, signal.SIGKILL)


class ChildProcess(ProcessGroup):
  """A running module. What it prints goes to the parent's stderr, unless it `keeps_stdout` or both its outputs are `piped`."""

  def __init__(
    self,
    module: str,
    spec: msgspec.Struct,
    *,
    keeps_stdout: bool = False,
    piped: bool = False,
    env: Mapping[str, str] = {},
    outlives_parent: bool = False,
  ):
    pipe = subprocess.PIPE if piped else None
    super().__init__(
      ["-m", module, json.dumps(msgspec.to_builtins(spec))],
      env=env,
      outlives_parent=outlives_parent,
      bufsize=0,
      stdin=subprocess.PIPE,
      stdout=pipe if piped or keeps_stdout else STDERR,
      stderr=pipe,
    )

  @property
  def exit_code(self) -> int | None:
    return self.poll()

  def send_line(self, line: bytes) -> None:
    """Write to the child's stdin. If the child is dead, `exit_code` tells."""
    assert self.stdin
    with contextlib.suppress(BrokenPipeError), writing_to_pipe():
      self.stdin.write(line + b"\n")

  def terminate(self) -> None:
    """Raise SIGTERM in the child."""
    if sys.platform != "win32":
      super().terminate()
    elif self.exit_code is None:
      self.send_line(STOP_LINE)

  def end(self, grace_s: float) -> None:
    """Ask the child to exit, and kill it if it takes longer than `grace_s`."""
    assert self.stdin
    self.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
      self.wait(grace_s)

    self.kill()
    self.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
      self.wait(KILL_WAIT_S)


@dataclass
class ProcessSupervisor:
  """Keeps at most one child running `module`, and backs off exponentially before it replaces one that failed."""

  module: str
  piped: bool = False
  first_back_off_s: float = 0.0
  max_back_off_s: float = 0.0
  child: ChildProcess | None = None
  failures: int = 0  # in a row. The owner resets it when a child has done useful work.
  _start_at_s: float = 0.0

  @property
  def is_running(self) -> bool:
    return self.child is not None and self.child.exit_code is None

  @property
  def may_start(self) -> bool:
    """Whether the back-off is over, and the last child is gone and so has let go of the device."""
    return awake_s() >= self._start_at_s and not self.is_running

  def start(self, spec: msgspec.Struct, env: Mapping[str, str] = {}) -> ChildProcess:
    """Start a child in place of the last one. `env` is added to this process's environment."""
    self.end(0)
    self.child = ChildProcess(self.module, spec, piped=self.piped, env=env)
    return self.child

  def fail(self) -> None:
    """Give up on the child, and begin the back-off."""
    if self.child:
      self.child.kill()  # With no SIGTERM first: a device that hangs does so in its clean-up too.
    back_off_s = min(self.first_back_off_s * 2 ** min(self.failures, 32), self.max_back_off_s)
    self._start_at_s = awake_s() + back_off_s
    self.failures += 1

  def end(self, grace_s: float = GRACE_S) -> None:
    if child := self.child:
      child.end(grace_s)
    self.child = None


def read_spec(kind: type[Spec], log_prefix: str = PREFIX) -> Spec:
  """Set up the child's logging, and return the spec that its parent gave it."""
  log_to_stderr(log_prefix)
  return msgspec.convert(json.loads(sys.argv[1]), kind)


def watch_parent(on_gone: Callable[[], object], on_line: Callable[[bytes], object] = lambda line: None) -> None:
  """Start a thread that reads the parent's lines on stdin, and calls `on_gone` once the parent is gone."""
  forward_console_events()
  descriptor = stdin_descriptor()

  def watch() -> None:
    for line in open(descriptor, "rb", buffering=0, closefd=False):  # noqa: SIM115 (sys.stdin's lock would abort the exit)
      if (line := line.removesuffix(b"\n")) == STOP_LINE:
        raise_sigterm()
      else:
        on_line(line)
    on_gone()

  threading.Thread(target=watch, daemon=True).start()


def end_with_parent(on_line: Callable[[bytes], object] = lambda line: None) -> None:
  """As `watch_parent`, and end this process and its own children once the parent is gone."""

  def end() -> None:
    if sys.platform == "win32":  # The end of its job takes the others.
      os._exit(KILLED)
    os.killpg(0, signal.SIGTERM)
    time.sleep(GRACE_S)
    os.killpg(0, signal.SIGKILL)

  watch_parent(end, on_line)


def kill_with_parent() -> None:
  """Have Linux kill this process when its parent dies. That reaches even a frozen process, whose threads cannot run."""
  if sys.platform == "linux":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
