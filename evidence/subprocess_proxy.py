"""Runs an object in a process of its own, so that its memory is counted apart and all comes back when the process ends."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psutil

from ace_tiny.errors import Failure
from ace_tiny.system.logs import log_to_stderr

_instances: list[Any] = []  # In the child process, the one object that it serves.


@dataclass(frozen=True)
class Proxy:
  """Stands for an object in a child process. `proxy.method(*args)` calls the method there, and waits for its result."""

  _submit: Callable[..., Any]

  def __getattr__(self, method: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: self._submit(_call, method, args, kwargs)


@contextlib.contextmanager
def isolated(factory: str, *args: Any, env: Mapping[str, str] | None = None) -> Iterator[Proxy]:
  """Builds `"module:name"(*args)` in a new process, and yields a proxy for it. This process never imports the module."""

  def submit(function: Callable[..., Any], *args: Any) -> Any:
    try:
      return pool.submit(function, *args).result()
    except BrokenProcessPool as error:
      raise Failure(f"The process that ran {factory} died, most likely for lack of memory. Close other programs.") from error

  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    with mock.patch.dict(os.environ, env or {}):  # Allocators read their settings when the process starts.
      process = psutil.Process(submit(_set_up_child))
    try:
      submit(_build, factory, *args)
      yield Proxy(submit)
    except BaseException:
      with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()  # Otherwise Ctrl-C would wait for minutes of work.
      raise


def _set_up_child() -> int:
  signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
  os.dup2(2, 1)  # Whatever a library prints must stay out of the parent's JSON.
  threading.Thread(target=_exit_with_parent, daemon=True).start()
  log_to_stderr()
  return os.getpid()


def _exit_with_parent() -> None:
  """A parent that is killed must not leave gigabytes of weights behind."""
  if parent := multiprocessing.parent_process():
    parent.join()
    os._exit(1)


def _build(factory: str, *args: Any) -> None:
  _instances.append(pkgutil.resolve_name(factory)(*args))


def _call(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
  return getattr(_instances[0], method)(*args, **kwargs)
