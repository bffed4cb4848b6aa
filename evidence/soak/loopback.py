"""Records what `play` sends to a speaker or to its live stream, and compares the recording with the archive.

Both experiments play noise. No stretch of it is like any other, so a recording lines up with it in one way only.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

from ace_tiny.audio.files import AudioWriter
from ace_tiny.errors import Failure
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from ace_tiny.web.address import TOKEN_VARIABLE
from composer.archive.reader import sounding_takes

PULSE_FORMAT = ("format=float32le", f"rate={SAMPLE_RATE}", f"channels={CHANNELS}")
PULSE_STARTS_WITHIN_S = 20.0
MIN_EQUAL_SHARE = 0.999

READERS, STALLED = 40, 10
ROUTES = ("stream.mp3", "stream.wav")
SPARE_S = 20  # for ffmpeg to start in
BLOCK_SAMPLES = SAMPLE_RATE // 50
MIN_CORRELATION = 0.5  # MP3 keeps white noise at about 0.85, and a block that is out of place has about 0.


def speaker(seconds: int = 60) -> dict[str, Any]:
  """Play through PortAudio into a PulseAudio null sink of its own, which needs no sound card and makes no noise."""
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    with _recording_server(folder) as environment:
      run = subprocess.run(_play_noise(folder, seconds, "--speaker=pulse"), env=environment, stdout=subprocess.PIPE, check=False)
    if not run.stdout:
      raise Failure("`play` made no sound. Install libportaudio2 and libasound2-plugins.")
    archived = _archived(folder)
    same = same_samples(archived, np.fromfile(folder / "recording", np.float32))

  status = json.loads(run.stdout)
  return {
    "passed": status["passed"] and same >= MIN_EQUAL_SHARE * len(archived),
    "seconds": seconds,
    "underruns": status["underruns"],
    "samples": len(archived),
    "recorded_bit_for_bit": same,
  }


def same_samples(archived: Floats, recording: Floats) -> int:
  """How many are equal at one alignment, taken in the middle. A dropout on either side shifts the rest, and so shows."""
  middle = len(archived) // 2
  offset = recording.tobytes().find(archived[middle : middle + 8].tobytes())
  if offset < 0:
    return 0
  stereo = recording[: len(recording) // CHANNELS * CHANNELS].reshape(-1, CHANNELS)
  padded = np.pad(stereo, ((len(archived),) * 2, (0, 0)), constant_values=np.nan)
  start = len(archived) + offset // archived[0].nbytes - middle
  return int((padded[start : start + len(archived)] == archived).all(axis=1).sum())


@contextlib.contextmanager
def _recording_server(folder: Path) -> Iterator[dict[str, str]]:
  """Run a sound server and record it. Yields the environment in which a program plays to it."""
  socket_path = folder / "socket"
  environment = os.environ | {"PULSE_SERVER": f"unix:{socket_path}", "ACE_TINY_CACHE": str(folder / ".cache")}
  environment |= dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"), str(folder))
  modules = [
    f"module-null-sink sink_name=void norewinds=1 {' '.join(PULSE_FORMAT)}",
    f"module-native-protocol-unix socket={socket_path}",
  ]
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
    give_up_s = time.monotonic() + PULSE_STARTS_WITHIN_S
    while not socket_path.exists() and time.monotonic() < give_up_s:
      time.sleep(0.05)
    start(
      "parec",
      "--device=void.monitor",
      "--latency-msec=50",
      "--raw",
      *(f"--{word}" for word in PULSE_FORMAT),
      str(folder / "recording"),
    )
    yield environment
    time.sleep(1)  # for the last samples to reach the recorder


def crowd(seconds: int = 300) -> dict[str, Any]:
  """Record the MP3 stream with ffmpeg while many others listen, some of them stalled."""
  if not shutil.which("ffmpeg"):
    raise Failure("ffmpeg is not installed. Install it (on Debian, `apt install ffmpeg`).")
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    command = _play_noise(folder, seconds + SPARE_S, "--http=0")
    environment = {key: value for key, value in os.environ.items() if key != TOKEN_VARIABLE}
    environment["ACE_TINY_CACHE"] = f"{name}/.cache"
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as play:
      try:
        said = play.stderr.readline() if play.stderr else ""
        if not (url := re.search(r"http://[\d.:]+/", said)):
          raise Failure(f"`play` did not start: {said}")
        psutil.cpu_percent()  # The next call gives the mean since this one.
        counts = asyncio.run(_listen(url[0], seconds, folder / "recording"))
      finally:
        play.terminate()
      status = json.loads(play.communicate()[0])
    recording = np.fromfile(folder / "recording", np.float32)
    matches = correlations(_archived(folder)[:, 0], recording)

  gaps = int((matches < MIN_CORRELATION).sum())
  recorded_s = len(recording) / SAMPLE_RATE
  return {
    "passed": status["passed"]
    and recorded_s >= seconds
    and not gaps
    and counts == {"readers_to_the_end": READERS, "dropped": STALLED},
    "recorded_s": recorded_s,
    "blocks": len(matches),
    "blocks_out_of_place": gaps,
    "least_correlation": round(float(matches.min()), 3),
    "underruns": status["underruns"],
    "readers": READERS,
    "stalled": STALLED,
    **counts,
    "cpu_percent": psutil.cpu_percent(),
  }


def correlations(played: Floats, recording: Floats) -> Floats:
  """The correlation of each 20 ms, at one alignment. The recording's first second is left for the decoder to settle."""
  recording = recording[SAMPLE_RATE : len(recording) // BLOCK_SAMPLES * BLOCK_SAMPLES]
  opening = played[: (SPARE_S + 2) * SAMPLE_RATE]
  start = np.fft.irfft(np.fft.rfft(opening) * np.fft.rfft(recording[:SAMPLE_RATE], len(opening)).conj()).argmax()
  played = np.pad(played[start:], (0, len(recording)))[: len(recording)]
  ours, theirs = played.reshape(-1, BLOCK_SAMPLES), recording.reshape(-1, BLOCK_SAMPLES)
  matches: Floats = (ours * theirs).sum(axis=1) / (np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1) + 1e-9)
  return matches


async def _listen(url: str, seconds: int, recording: Path) -> dict[str, int]:
  async def read(route: str) -> None:
    async with session.get(url + route) as response:
      async for _ in response.content.iter_any():
        pass

  async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
    readers = [asyncio.create_task(read(ROUTES[number % 2])) for number in range(READERS)]
    stalled = [stall(url, ROUTES[number % 2]) for number in range(STALLED)]
    output = "-t", str(seconds), "-af", "pan=mono|c0=c0", "-f", "f32le", str(recording)
    ffmpeg = await asyncio.create_subprocess_exec(
      "ffmpeg", "-nostdin", "-v", "error", "-http_proxy", "", "-i", url + ROUTES[0], *output
    )
    await ffmpeg.wait()
    async with session.get(url + "now") as response:
      dropped = (await response.json())["dropped_listeners"]
    listening = sum(reader.cancel() for reader in readers)
    await asyncio.gather(*readers, return_exceptions=True)
  for connection in stalled:
    connection.close()
  return {"readers_to_the_end": listening, "dropped": dropped}


def stall(url: str, route: str) -> socket.socket:
  """A listener that asks, and never reads."""
  host, port = url.removeprefix("http://").rstrip("/").split(":")
  connection = socket.create_connection((host, int(port)))
  connection.sendall(f"GET /{route} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
  return connection


def _play_noise(folder: Path, seconds: int, *options: str) -> list[str]:
  """Write a file of noise, and return the command that plays and archives it."""
  rng = np.random.default_rng(0)
  with AudioWriter(folder / "noise.wav") as writer:
    for _ in range(seconds + 5):
      writer.write(0.1 * rng.standard_normal((SAMPLE_RATE, CHANNELS), np.float32))
  play = "play", "noise", "--composer=files", f"--model={folder}", f"--seconds={seconds}", f"--archive={folder}/.archive"
  return [sys.executable, "-P", "-m", "ace_tiny", *play, *options, "--json"]


def _archived(folder: Path) -> Floats:
  return np.concatenate(list(sounding_takes(folder / ".archive")[0].sound()))
