"""Starts, ends and replaces child processes, and makes sure that none outlives its parent.

A child is a Python module that gets a spec, a msgspec Struct, as its one argument. Its stdin is a pipe that the kernel closes
when the parent dies, however it dies. The first half of this file runs in the parent, and the second in the child.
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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from ace_tiny.system.clock import awake_s
from ace_tiny.system.logs import PREFIX, log_to_stderr

STDIN = 0  # stdin
STDERR = 2
GRACE_S = 4.0  # from SIGTERM to SIGKILL. SIGKILL while the kernels are being autotuned would count against them.
KILL_WAIT_S = 5.0  # A process stuck in a driver outlasts even SIGKILL.
PR_SET_PDEATHSIG, PR_GET_PDEATHSIG = 1, 2

Spec = TypeVar("Spec", bound=msgspec.Struct)


class ChildProcess(subprocess.Popen[bytes]):
  """A running child. What it prints goes to the parent's stderr, unless it `keeps_stdout` or both its outputs are `piped`."""

  def __init__(
    self, module: str, spec: msgspec.Struct, *, keeps_stdout: bool = False, piped: bool = False, env: Mapping[str, str] = {}
  ):
    # -P keeps the user's folder off the import path. In its own session, the terminal's Ctrl-C does not reach it.
    command = [sys.executable, "-P", "-m", module, json.dumps(msgspec.to_builtins(spec))]
    pipe = subprocess.PIPE if piped else None
    stdout = pipe if piped or keeps_stdout else STDERR
    super().__init__(
      command, bufsize=0, stdin=subprocess.PIPE, stdout=stdout, stderr=pipe, start_new_session=True, env={**os.environ, **env}
    )

  @property
  def exit_code(self) -> int | None:
    return self.poll()

  def send_line(self, line: bytes) -> None:
    """Write to the child's stdin. If the child is dead, `exit_code` tells."""
    assert self.stdin
    with contextlib.suppress(BrokenPipeError):
      self.stdin.write(line + b"\n")

  def kill(self) -> None:
    """Kill the child at once, and any compiler that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
      os.killpg(self.pid, signal.SIGKILL)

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


def end_with_parent(on_line: Callable[[bytes], object] = lambda line: None) -> None:
  """Start a thread that reads stdin, and ends this process and its own children once the parent is gone."""

  def watch() -> None:
    for line in open(STDIN, "rb", buffering=0, closefd=False):  # noqa: SIM115 (sys.stdin's lock would abort the interpreter's exit)
      on_line(line.removesuffix(b"\n"))
    os.killpg(0, signal.SIGTERM)
    time.sleep(GRACE_S)
    os.killpg(0, signal.SIGKILL)

  threading.Thread(target=watch, daemon=True).start()


def kill_with_parent() -> None:
  """Have Linux kill this process when its parent dies. That reaches even a frozen process, whose threads cannot run."""
  if sys.platform == "linux":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def not_killed_with_parent() -> Iterator[None]:
  """Suspend `kill_with_parent`, for work that must clean up. `end_with_parent` still ends the process."""
  number = ctypes.c_int()
  with contextlib.ExitStack() as undo:
    if sys.platform == "linux":
      prctl = ctypes.CDLL(None).prctl
      prctl(PR_GET_PDEATHSIG, ctypes.byref(number))
      undo.callback(prctl, PR_SET_PDEATHSIG, number.value)
      prctl(PR_SET_PDEATHSIG, 0)
    yield


def exit_on_sigterm() -> None:
  """Turn SIGTERM into SystemExit, so that clean-up runs.

  Python drops an exception that is raised inside a destructor, and tinygrad has many. Then the signal is sent again.
  """

  def on_dropped(event: "sys.UnraisableHookArgs") -> None:
    if event.exc_type is SystemExit:
      threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
      sys.__unraisablehook__(event)

  sys.unraisablehook = on_dropped
  signal.signal(signal.SIGTERM, lambda *_: sys.exit())
