"""Gives every way of asking a process to stop the same form on each system.

Windows has Ctrl-C, but no signal from another process. Ctrl-Break and a closing console become SIGTERM here, and so does a
parent's request (see `child_process`).
"""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType

if sys.platform == "win32":
  from ace_tiny.system import windows

CLOSING_S = 20.0  # longer than Windows waits for a process whose console is closing


def stop_signals() -> list[signal.Signals]:
  """Ctrl-C, SIGTERM, and the signal of a closed terminal unless that is ignored, as under nohup."""
  if sys.platform == "win32":
    forward_console_events()
    return [signal.SIGINT, signal.SIGTERM]
  hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
  return [signal.SIGINT, signal.SIGTERM, *hangup]


def on_stop(stop: Callable[[], object]) -> None:
  """From now on, a request to stop calls `stop` on the main thread."""
  for number in stop_signals():
    signal.signal(number, lambda *_: stop())


def on_stop_in_loop(stop: Callable[[], object]) -> None:
  """As `on_stop`, for the main thread's running event loop, and until that is closed."""
  import asyncio  # Late, since every process imports this module.

  loop = asyncio.get_running_loop()
  if sys.platform == "win32":
    on_stop(lambda: loop.is_closed() or loop.call_soon_threadsafe(stop))
  else:
    for number in stop_signals():
      loop.add_signal_handler(number, stop)


def interrupt_on_stop() -> None:
  """From now on, any request to stop acts as Ctrl-C does."""
  for number in stop_signals():
    signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def exiting_on_stop() -> Iterator[None]:
  """Within the block, a request to stop that would end the process at once raises SystemExit, so that clean-up runs."""
  with contextlib.ExitStack() as undo:
    if threading.current_thread() is threading.main_thread():
      for number in stop_signals():
        if signal.getsignal(number) is signal.SIG_DFL:
          undo.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
    yield


def exit_on_sigterm() -> None:
  """Turn SIGTERM into SystemExit, so that clean-up runs.

  Python drops an exception that is raised inside a destructor, and tinygrad has many. Then the signal is sent again.
  """

  is_in_hook = False  # An exception would be dropped there too, and for good.

  def on_sigterm(number: int, frame: object) -> None:
    if not is_in_hook:
      sys.exit()
    threading.Timer(0.01, raise_sigterm).start()

  def on_dropped(event: "sys.UnraisableHookArgs") -> None:
    nonlocal is_in_hook
    is_in_hook = True
    if event.exc_type is SystemExit:
      threading.Timer(0.01, raise_sigterm).start()
    else:
      sys.__unraisablehook__(event)
    is_in_hook = False

  sys.excepthook = _report_unless_exit
  sys.unraisablehook = on_dropped
  signal.signal(signal.SIGTERM, on_sigterm)


def raise_sigterm() -> None:
  """Ask this process to stop, from any thread. On Windows the handler runs only once the main thread's wait is over."""
  if sys.platform == "win32":
    signal.raise_signal(signal.SIGTERM)
  else:
    os.kill(os.getpid(), signal.SIGTERM)


def _report_unless_exit(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
  """Python 3.11 wraps a SystemExit in a RuntimeError if it is raised while a class is being defined, as during an import."""
  if not isinstance(error.__cause__, SystemExit):
    sys.__excepthook__(kind, error, traceback)


@functools.cache
def forward_console_events() -> None:
  """On Windows, turn Ctrl-Break and a closing console into SIGTERM."""
  if sys.platform == "win32":

    def forward(event: int) -> bool:
      if event == signal.CTRL_C_EVENT:
        return False
      raise_sigterm()
      if event != signal.CTRL_BREAK_EVENT:
        time.sleep(CLOSING_S)  # Windows ends the process as soon as this returns.
      return True

    windows.on_console_event(forward)
