"""Listens to a paced `play` through a pipe, and notes when each sample came."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from ace_tiny.errors import Failure
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.client import Client

READ_BYTES = 1 << 16
SAMPLE_BYTES = 4 * CHANNELS
EXIT_S = 30.0


class Listener:
  """Reads PCM on a thread of its own. Places in the sound are seconds of output, and times are `time.monotonic`'s."""

  def __init__(self, pipe: IO[bytes]):
    self._bytes = bytearray()
    self._arrivals: list[tuple[float, float]] = []  # where each block begins, and when it came
    self.thread = threading.Thread(target=self._read, args=[pipe], daemon=True)
    self.thread.start()

  @property
  def heard_s(self) -> float:
    return len(self._bytes) // SAMPLE_BYTES / SAMPLE_RATE

  def wait_until(self, place_s: float) -> None:
    while self.heard_s < place_s:
      if not self.thread.is_alive():
        raise Failure(f"`play` ended after {self.heard_s:.0f} s of sound. Its own message says why.")
      time.sleep(0.02)

  def time_of(self, place_s: float) -> float:
    """When a player with no buffer would have reached this place."""
    start_s, came_s = max((arrival for arrival in self._arrivals if arrival[0] <= place_s), default=self._arrivals[0])
    return came_s + place_s - start_s

  def pcm(self) -> Floats:
    """All of the sound, once the pipe has closed."""
    return np.frombuffer(self._bytes, "<f4", len(self._bytes) // SAMPLE_BYTES * CHANNELS).reshape(-1, CHANNELS)

  def _read(self, pipe: IO[bytes]) -> None:
    while block := pipe.read(READ_BYTES):
      self._arrivals.append((self.heard_s, time.monotonic()))
      self._bytes += block


@contextlib.contextmanager
def playing(arguments: Sequence[str], folder: Path) -> Iterator[tuple[Listener, Client]]:
  """Run `play` on the real clock with its archive in `folder`, and stop it with a fade at the end."""
  control = str(folder / "control")
  own = ["--out", "-", "--realtime", "--control", control, "--archive", str(folder / "archive")]
  with subprocess.Popen(
    [sys.executable, "-m", "ace_tiny", "play", *arguments, *own], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0
  ) as process:
    assert process.stdout
    listener, client = Listener(process.stdout), Client(control)
    try:
      yield listener, client
      client.stop(outro=False)
      process.wait(EXIT_S)
      listener.thread.join()
    finally:
      process.terminate()
