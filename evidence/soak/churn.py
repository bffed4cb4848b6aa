"""Queue and cancel jobs in waves against `serve`, and watch what its two processes hold."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import numpy as np
import psutil

from ace_tiny.audio.files import audio_bytes
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.checkpoint.config import MAX_STEPS
from ace_tiny.errors import Failure
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from ace_tiny.web.address import TOKEN_VARIABLE

WAVE, WARM_UP_WAVES = 10, 2
UPLOAD_S = 30
MOST_GROWTH_BYTES = 10e6  # Two uploads that were never freed would pass it.


class ServerSample(NamedTuple):
  """Taken with a wave queued, and its first job in the middle of its steps."""

  server_bytes: int
  model_bytes: int
  handles: int
  disk_bytes: int
  model_pid: int


def churn(jobs: int = 200) -> dict[str, Any]:
  command = [sys.executable, "-P", "-m", "ace_tiny", "serve", "--model=miniature", "--port=0", "--keep-loaded"]
  with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as log:
    environment = {key: value for key, value in os.environ.items() if key != TOKEN_VARIABLE} | {"TMPDIR": folder}
    with subprocess.Popen(command, env=environment, stderr=log) as server:
      try:
        while not (url := re.search(r"http://[\d.:]+/", said := Path(log.name).read_text(encoding="utf-8"))):
          if server.poll() is not None:
            raise Failure(f"`serve` did not start: {said}")
          time.sleep(0.1)
        waves = asyncio.run(_waves(url[0], psutil.Process(server.pid), Path(folder), WARM_UP_WAVES + jobs // WAVE))
      finally:
        server.terminate()
  readings = [reading for reading, _ in waves[WARM_UP_WAVES:]]
  return judged(readings, sum(cancelled for _, cancelled in waves[WARM_UP_WAVES:]))


def judged(readings: list[ServerSample], cancelled: int) -> dict[str, Any]:
  """Growth is from the median of the first quarter of the waves to that of the last. A new process would hide a leak."""
  quarter = max(1, len(readings) // 4)
  first, last = (ServerSample._make(np.median(some, axis=0).tolist()) for some in (readings[:quarter], readings[-quarter:]))
  growth = {name: getattr(last, name) - getattr(first, name) for name in ("server_bytes", "model_bytes", "disk_bytes", "handles")}
  processes = len({reading.model_pid for reading in readings})
  flat = max(growth.values()) < MOST_GROWTH_BYTES and growth["handles"] <= 0
  return {
    "passed": flat and processes == 1 and cancelled == WAVE * len(readings),
    "cancelled": cancelled,
    "cancelled_in_mid_job": len(readings),
    "model_processes": processes,
    "growth": growth,
    "server_mb": [round(reading.server_bytes / 1e6, 1) for reading in readings],
    "model_mb": [round(reading.model_bytes / 1e6, 1) for reading in readings],
  }


async def _waves(url: str, server: psutil.Process, folder: Path, count: int) -> list[tuple[ServerSample, int]]:
  noise = 0.1 * np.random.default_rng(0).standard_normal((UPLOAD_S * SAMPLE_RATE, CHANNELS), np.float32)
  upload, waves = audio_bytes([noise], AudioFormat("wav16")), []

  async def ask(method: str, route: str, data: aiohttp.FormData | None = None) -> Any:
    async with session.request(method, url + route, data=data) as response:
      if "error" in (answer := await response.json()):
        raise Failure(f"The server said: {answer['error']}")
      return answer

  async def submit(number: int) -> Any:
    """The source is decoded in both processes, but text2music spares the time to encode it."""
    request = {"caption": f"take {number}", "task_type": "text2music", "duration": 10, "inference_steps": MAX_STEPS}
    form = aiohttp.FormData({"request": msgspec.json.encode(request).decode()})
    form.add_field("audio", upload, filename="source.wav")
    return (await ask("POST", "synth", form))["id"]

  async with aiohttp.ClientSession() as session:
    for wave in range(count):
      ids = [await submit(wave * WAVE + number) for number in range(WAVE)]
      while (job := await ask("GET", f"job?id={ids[0]}"))["status"] == "running" and (job["stage"], job["done"] > 1) != (
        "composing",
        True,
      ):
        await asyncio.sleep(0.02)
      await ask("GET", "health")
      [model] = server.children()
      disk_bytes = sum(path.stat().st_size for path in folder.rglob("*"))
      handles = server.num_fds() + model.num_fds()
      reading = ServerSample(server.memory_info().rss, model.memory_info().rss, handles, disk_bytes, model.pid)
      answers = [await ask("POST", f"job?id={id}&cancel=1") for id in reversed(ids)]
      waves.append((reading, answers.count({"status": "cancelled"})))
  return waves
