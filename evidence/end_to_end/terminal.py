"""Starts commands, each with a console of its own, and presses Ctrl-C there."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil

from ace_tiny.errors import Failure

PATIENCE_S = 1800.0  # A first run compiles its kernels, perhaps in an emulator on a busy machine.
POLL_S = 1.0
DRAIN_S = 5.0  # A service that Wine starts may inherit a pipe, and keep it open.
# Only a process that is attached to a console can send it Ctrl-C, which then reaches all that are, as from the keyboard.
PRESS_CTRL_C = """
import ctypes, sys
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
attached = kernel32.AttachConsole(int(sys.argv[1]))
kernel32.SetConsoleCtrlHandler(None, True)
sys.exit(not (attached and kernel32.GenerateConsoleCtrlEvent(0, 0)))
"""
OWN_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)

Value = TypeVar("Value")


def require(condition: object, expected: str) -> None:
  if not condition:
    raise Failure(f"Expected {expected}.")


def until(find: Callable[[], Value | None], expected: str, patience_s: float = PATIENCE_S) -> Value:
  deadline_s = time.monotonic() + patience_s
  while not (found := find()):
    require(time.monotonic() < deadline_s, f"{expected} within {patience_s:g} s")
    time.sleep(POLL_S)
  return found


def await_end(processes: Sequence[psutil.Process]) -> None:
  def is_gone(process: psutil.Process) -> bool:
    try:
      return not process.is_running() or (psutil.POSIX and process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
      return True
    except OSError:  # Wine refuses a question about a process that is just ending.
      return False

  until(lambda: all(map(is_gone, processes)), f"the processes {[process.pid for process in processes]} to end", 120)


class Program:
  """A running command. Its outputs are read all the while, so that it never waits for a reader."""

  def __init__(self, command: Sequence[str], folder: Path, env: Mapping[str, str]):
    self._process = subprocess.Popen(
      command,
      cwd=folder,
      env={**os.environ, **env},
      bufsize=0,
      stdin=subprocess.DEVNULL,
      stdout=subprocess.PIPE,
      stderr=subprocess.PIPE,
      start_new_session=True,
      creationflags=OWN_CONSOLE,
    )
    self._root = psutil.Process(self._process.pid)
    self._out, self._log = bytearray(), bytearray()
    self._readers = [_keep_reading(self._process.stdout, self._out), _keep_reading(self._process.stderr, self._log)]

  @property
  def log(self) -> str:
    return self._log.decode(errors="replace")

  @property
  def _last_words(self) -> str:
    return self.log[-2000:] + self._out[-2000:].decode(errors="replace")

  def family(self) -> list[psutil.Process]:
    """The command's process, and each Python that it has started. A service of the system that it woke is not its own."""
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
      family.append(self._root)
      for process in self._root.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):  # It may be ending.
          if re.search("python|ace-tiny", "".join(process.cmdline()[:1]), re.IGNORECASE):  # Wine gives no name.
            family.append(process)
    return family

  def until(self, find: Callable[[], Value | None], expected: str) -> Value:
    """As the function `until`, but it fails at once if the command ends."""

    def find_while_running() -> Value | None:
      require(self._process.poll() is None, f"{expected}, but the command ended: {self._last_words}")
      return find()

    return until(find_while_running, expected)

  def press_ctrl_c(self) -> None:
    if sys.platform == "win32":
      press = [sys.executable, "-c", PRESS_CTRL_C, str(self._process.pid)]
      require(not subprocess.run(press, creationflags=OWN_CONSOLE, check=False).returncode, "Ctrl-C to be sent")
    else:
      os.killpg(self._process.pid, signal.SIGINT)

  def finish(self, exit_codes: Sequence[int] | None = (0,)) -> bytes:
    """Wait for the end, and return what it printed. None allows any exit code."""
    until(lambda: self._process.poll() is not None, "the end")
    for reader in self._readers:
      reader.join(DRAIN_S)
    code = self._process.returncode
    require(exit_codes is None or code in exit_codes, f"no exit code {code}: {self._last_words}")
    require("Traceback" not in self.log, f"no traceback: {self.log[-3000:]}")
    return bytes(self._out)

  def close(self) -> None:
    for process in self.family():
      with contextlib.suppress(psutil.Error):
        process.kill()
    self._process.wait()


def _keep_reading(pipe: IO[bytes] | None, into: bytearray) -> threading.Thread:
  def read() -> None:
    assert pipe
    with pipe:
      while data := pipe.read(1 << 16):
        into.extend(data)

  thread = threading.Thread(target=read, daemon=True)
  thread.start()
  return thread


@dataclass
class Terminal:
  """Where the commands are typed: the command that is `ace-tiny`, and a working folder."""

  ace_tiny: Sequence[str]
  folder: Path

  @contextlib.contextmanager
  def start(self, *arguments: str | Path, env: Mapping[str, str] = {}) -> Iterator[Program]:
    with contextlib.closing(Program([*self.ace_tiny, *map(str, arguments)], self.folder, env)) as program:
      yield program

  def run(self, *arguments: str | Path) -> bytes:
    with self.start(*arguments) as program:
      return program.finish()

  def report(self, *arguments: str | Path, exit_codes: Sequence[int] = (0,)) -> Any:
    """What a command prints with --json, which is UTF-8 whatever the code page."""
    with self.start(*arguments, "--json") as program:
      return json.loads(program.finish(exit_codes).decode())
