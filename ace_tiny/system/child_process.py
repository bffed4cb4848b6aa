"""Starting and ending the worker and the renderer. A child's stdin is its lifeline: it closes when the daemon dies."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import TypeVar

import msgspec

from ace_tiny.system.logs import log_to_stderr

LIFELINE = 0
STDERR = 2

Spec = TypeVar("Spec", bound=msgspec.Struct)


class ChildProcess:
  def __init__(self, module: str, spec: msgspec.Struct, *, keeps_stdout: bool = False):
    # -P keeps the user's folder off the import path. In its own session, the terminal's Ctrl-C does not reach it.
    command = [sys.executable, "-P", "-m", module, json.dumps(msgspec.to_builtins(spec))]
    self._process = subprocess.Popen(
      command, stdin=subprocess.PIPE, stdout=None if keeps_stdout else STDERR, start_new_session=True
    )
    self.pid = self._process.pid

  @property
  def exit_code(self) -> int | None:
    return self._process.poll()

  def kill(self) -> None:
    """With any compiler that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
      os.killpg(self.pid, signal.SIGKILL)

  def end(self, grace_s: float) -> None:
    self._process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
      self._process.wait(grace_s)
    self.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck in a driver outlasts even SIGKILL.
      self._process.communicate(timeout=5)


def own_spec(kind: type[Spec]) -> Spec:
  """In the child: what the daemon asked of it."""
  log_to_stderr()
  return msgspec.convert(json.loads(sys.argv[1]), kind)
