"""An object in a process of its own: its memory is counted apart, and all of it comes back when the process ends."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any
from unittest import mock

import psutil

from ace_tiny.cli.main import log_to_stderr
from ace_tiny.errors import Failure

_held: list[Any] = []


def _start() -> int:
  signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
  os.dup2(2, 1)  # Whatever a library prints must stay out of the parent's JSON.
  threading.Thread(target=_end_with_parent, daemon=True).start()
  log_to_stderr()
  return os.getpid()


def _end_with_parent() -> None:
  """A parent that is killed must not leave gigabytes of weights behind."""
  if parent := multiprocessing.parent_process():
    parent.join()
    os._exit(1)


def _build(factory: str, *args: Any) -> None:
  _held.append(pkgutil.resolve_name(factory)(*args))


def _call(method: str, *args: Any) -> Any:
  return getattr(_held[0], method)(*args)


@contextlib.contextmanager
def isolated(factory: str, *args: Any, env: Mapping[str, str] | None = None) -> Iterator[Callable[..., Any]]:
  """Build `"module:name"(*args)` over there, and yield `call(method, *args)`. This process never imports the module."""

  def ask(function: Callable[..., Any], *args: Any) -> Any:
    try:
      return pool.submit(function, *args).result()
    except BrokenProcessPool as error:
      raise Failure(f"The process that ran {factory} died, most likely for lack of memory. Close other programs.") from error

  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    with mock.patch.dict(os.environ, env or {}):  # Allocators read their settings when the process starts.
      process = psutil.Process(ask(_start))
    try:
      ask(_build, factory, *args)
      yield lambda method, *args: ask(_call, method, *args)
    except BaseException:
      with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()  # Otherwise Ctrl-C would wait for minutes of work.
      raise
