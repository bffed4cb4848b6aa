"""Looks for leaks in `serve`: queues and cancels jobs in waves, and watches what its two processes hold."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import numpy as np
import psutil

from ace_tiny.audio.files import audio_bytes
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.errors import Failure
from ace_tiny.sampling.sampler import MAX_STEPS
from ace_tiny.system.machine import open_handles
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from ace_tiny.web.address import TOKEN_VARIABLE

WAVE = 10  # jobs
WARM_UP_WAVES = 2
UPLOAD_S = 30
MAX_GROWTH_BYTES = 10e6  # Two uploads that were never freed would pass it.


class ServerSample(NamedTuple):
  """What the server holds with a wave queued, and its first job in the middle of its steps."""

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
        while not (url := re.search(r"http://[\d.:]+/", Path(log.name).read_text(encoding="utf-8"))):
          if server.poll() is not None:
            raise Failure(f"`serve` did not start: {Path(log.name).read_text(encoding='utf-8')}")
          time.sleep(0.1)
        waves = asyncio.run(_waves(url[0], psutil.Process(server.pid), Path(folder), WARM_UP_WAVES + jobs // WAVE))
      finally:
        server.terminate()
  samples, cancelled = zip(*waves[WARM_UP_WAVES:], strict=True)
  return judged(samples, sum(cancelled))


def judged(samples: Sequence[ServerSample], cancelled: int) -> dict[str, Any]:
  """Growth is from the median of the first quarter of the waves to that of the last. A new process would hide a leak."""
  quarter = max(1, len(samples) // 4)
  first, last = (ServerSample._make(np.median(some, axis=0).tolist()) for some in (samples[:quarter], samples[-quarter:]))
  growth = {name: getattr(last, name) - getattr(first, name) for name in ("server_bytes", "model_bytes", "disk_bytes", "handles")}
  processes = len({sample.model_pid for sample in samples})
  flat = max(growth.values()) < MAX_GROWTH_BYTES and growth["handles"] <= 0
  return {
    "passed": flat and processes == 1 and cancelled == WAVE * len(samples),
    "cancelled": cancelled,
    "cancelled_in_mid_job": len(samples),
    "model_processes": processes,
    "growth": growth,
    "server_mb": [round(sample.server_bytes / 1e6, 1) for sample in samples],
    "model_mb": [round(sample.model_bytes / 1e6, 1) for sample in samples],
  }


async def _waves(url: str, server: psutil.Process, folder: Path, count: int) -> list[tuple[ServerSample, int]]:
  noise = 0.1 * np.random.default_rng(0).standard_normal((UPLOAD_S * SAMPLE_RATE, CHANNELS), np.float32)
  upload = audio_bytes([noise], AudioFormat("wav16"))
  waves = []

  async def ask(method: str, route: str, data: aiohttp.FormData | None = None) -> Any:
    async with session.request(method, url + route, data=data) as response:
      answer = await response.json()
    if "error" in answer:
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
      while _is_starting(await ask("GET", f"job?id={ids[0]}")):
        await asyncio.sleep(0.02)
      await ask("GET", "health")
      [model] = server.children()
      disk_bytes = sum(path.stat().st_size for path in folder.rglob("*"))
      handles = open_handles(server) + open_handles(model)
      sample = ServerSample(server.memory_info().rss, model.memory_info().rss, handles, disk_bytes, model.pid)
      answers = [await ask("POST", f"job?id={id}&cancel=1") for id in reversed(ids)]
      waves.append((sample, answers.count({"status": "cancelled"})))
  return waves


def _is_starting(job: dict[str, Any]) -> bool:
  return job["status"] == "running" and not (job["stage"] == "composing" and job["done"] > 1)
