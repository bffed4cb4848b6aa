"""Record the live MP3 stream with ffmpeg while a crowd listens, some of it stalled, and compare with the archive."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

from ace_tiny.errors import Failure
from ace_tiny.units import SAMPLE_RATE, Floats
from evidence.soak import noise

READERS, STALLED = 40, 10
ROUTES = ("stream.mp3", "stream.wav")
SPARE_S = 20  # for ffmpeg to start in
BLOCK_SAMPLES = SAMPLE_RATE // 50
LEAST_CORRELATION = 0.5  # MP3 keeps white noise at about 0.85, and a block that is out of place has about 0.


def crowd(seconds: int = 300) -> dict[str, Any]:
  if not shutil.which("ffmpeg"):
    raise Failure("ffmpeg is not installed. Install it (on Debian, `apt install ffmpeg`).")
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    command = noise.play_command(folder, seconds + SPARE_S, "--http=0")
    environment = {key: value for key, value in os.environ.items() if key != "ACE_TINY_TOKEN"} | {
      "ACE_TINY_CACHE": f"{name}/.cache"
    }
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as play:
      try:
        assert play.stderr
        if not (url := re.search(r"http://[\d.:]+/", said := play.stderr.readline())):
          raise Failure(f"`play` did not start: {said}")
        psutil.cpu_percent()  # The next call gives the mean since this one.
        counts = asyncio.run(_listen(url[0], seconds, folder / "recording"))
      finally:
        play.terminate()
      status = json.loads(play.communicate()[0])
    recording = np.fromfile(folder / "recording", np.float32)
    likeness = correlations(noise.archived(folder)[:, 0], recording)
  gaps, recorded_s = int((likeness < LEAST_CORRELATION).sum()), len(recording) / SAMPLE_RATE
  whole = recorded_s >= seconds and not gaps
  return {
    "passed": status["passed"] and whole and counts == {"readers_to_the_end": READERS, "dropped": STALLED},
    "recorded_s": recorded_s,
    "blocks": len(likeness),
    "blocks_out_of_place": gaps,
    "least_correlation": round(float(likeness.min()), 3),
    "underruns": status["underruns"],
    "readers": READERS,
    "stalled": STALLED,
    **counts,
    "cpu_percent": psutil.cpu_percent(),
  }


def correlations(played: Floats, recording: Floats) -> Floats:
  """Of each 20 ms, at the one alignment that the recording's second second has. Its first is the decoder's, to find its feet."""
  recording = recording[SAMPLE_RATE : len(recording) // BLOCK_SAMPLES * BLOCK_SAMPLES]
  opening = played[: (SPARE_S + 2) * SAMPLE_RATE]
  start = np.fft.irfft(np.fft.rfft(opening) * np.fft.rfft(recording[:SAMPLE_RATE], len(opening)).conj()).argmax()
  played = np.pad(played[start:], (0, len(recording)))[: len(recording)]
  ours, theirs = played.reshape(-1, BLOCK_SAMPLES), recording.reshape(-1, BLOCK_SAMPLES)
  likeness: Floats = (ours * theirs).sum(axis=1) / (np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1) + 1e-9)
  return likeness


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
