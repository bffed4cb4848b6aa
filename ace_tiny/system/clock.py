"""The clock of every deadline and every measured speed. It stands still while the process is suspended."""

import functools
import threading
import time

READ_EVERY_S = 0.25
MAX_GAP_S = 2.0  # A thread that sleeps for longer than this was suspended: by SIGSTOP, or in a paused container or VM.


class _AwakeClock:
  """Adds up the gaps between readings, each capped. A thread reads it often, so only a suspension reaches the cap."""

  def __init__(self) -> None:
    self._lock = threading.Lock()
    self._read_s = time.perf_counter()  # On Windows before Python 3.13, `monotonic` moves in steps of 16 ms.
    self._awake_s = 0.0
    threading.Thread(target=self._keep_reading, daemon=True).start()

  def read(self) -> float:
    with self._lock:
      now_s = time.perf_counter()
      self._awake_s += min(now_s - self._read_s, MAX_GAP_S)
      self._read_s = now_s
      return self._awake_s

  def _keep_reading(self) -> None:
    while True:
      time.sleep(READ_EVERY_S)
      self.read()


_clock = functools.cache(_AwakeClock)


def awake_s() -> float:
  """Seconds since the first call, less any time for which the process was suspended."""
  return _clock().read()
