"""Play through PortAudio, record the sound server, and compare with the archive.

It starts a PulseAudio server of its own with a null sink, so it needs no sound card and makes no noise.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ace_tiny.errors import Failure
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from evidence.soak import noise

FORMAT = ("format=float32le", f"rate={SAMPLE_RATE}", f"channels={CHANNELS}")
START_WITHIN_S = 20.0
LEAST_SHARE = 0.999


def loopback(seconds: int = 60) -> dict[str, Any]:
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    with _recording_server(folder) as environment:
      command = noise.play_command(folder, seconds, "--speaker=pulse")
      run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    if not run.stdout:
      raise Failure("`play` made no sound. Install libportaudio2 and libasound2-plugins.")
    archived = noise.archived(folder)
    same = same_samples(archived, np.fromfile(folder / "recording", np.float32))
  status = json.loads(run.stdout)
  passed = status["passed"] and same >= LEAST_SHARE * len(archived)
  return {
    "passed": passed,
    "seconds": seconds,
    "underruns": status["underruns"],
    "samples": len(archived),
    "recorded_bit_for_bit": same,
  }


def same_samples(archived: Floats, recording: Floats) -> int:
  """How many are equal at one alignment, taken in the middle. A dropout on either side shifts the rest, and so shows."""
  middle = len(archived) // 2
  if (offset := recording.tobytes().find(archived[middle : middle + 8].tobytes())) < 0:
    return 0
  recorded = np.pad(
    recording[: len(recording) // CHANNELS * CHANNELS].reshape(-1, CHANNELS),
    ((len(archived),) * 2, (0, 0)),
    constant_values=np.nan,
  )
  start = len(archived) + offset // archived[0].nbytes - middle
  return int((recorded[start : start + len(archived)] == archived).all(axis=1).sum())


@contextlib.contextmanager
def _recording_server(folder: Path) -> Iterator[dict[str, str]]:
  socket = folder / "socket"
  environment = os.environ | {"PULSE_SERVER": f"unix:{socket}", "ACE_TINY_CACHE": str(folder / ".cache")}
  environment |= dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"), str(folder))
  modules = [f"module-null-sink sink_name=void norewinds=1 {' '.join(FORMAT)}", f"module-native-protocol-unix socket={socket}"]
  with contextlib.ExitStack() as stack:

    def start(*command: str) -> None:
      stack.callback(stack.enter_context(subprocess.Popen(command, env=environment)).terminate)

    start(
      "pulseaudio",
      "-n",
      "--daemonize=no",
      "--exit-idle-time=-1",
      "--log-level=error",
      *(f"--load={module}" for module in modules),
    )
    give_up_s = time.monotonic() + START_WITHIN_S
    while not socket.exists() and time.monotonic() < give_up_s:
      time.sleep(0.05)
    start(
      "parec", "--device=void.monitor", "--latency-msec=50", "--raw", *(f"--{word}" for word in FORMAT), str(folder / "recording")
    )
    yield environment
    time.sleep(1)  # for the last samples to reach the recorder
