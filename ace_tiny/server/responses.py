"""The server's streamed responses: a job's result files, and the log.

ace-server's clients split a multipart result on the boundary themselves, so the framing is the same to the byte.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections import deque
from pathlib import Path

from aiohttp import web

from ace_tiny.server.jobs import Job
from ace_tiny.server.messages import RESULTS
from ace_tiny.system.logs import FlagFormatter

LOG_LINES = 512
MAX_LOG_LINE_CHARACTERS = 2000
MAX_LOG_READERS = 32
LOG_POLL_EVERY_S = 0.25

BOUNDARY = "ace-batch-boundary"
CONTENT_TYPES = {".mp3": "audio/mpeg", ".wav": "audio/wav", ".json": "application/json", ".vae": "application/octet-stream"}
CLOSING_BOUNDARY = f"--{BOUNDARY}--\r\n".encode()
CHUNK_BYTES = 256 << 10
WARNINGS_HEADER = "Ace-Tiny-Warnings"
MAX_HEADER_BYTES = 3000  # A proxy may allow 4 KB for all the headers.


def file_response(job: Job, name: str) -> web.FileResponse:
  """One of the job's files, bare."""
  if name not in job.result.files:
    raise web.HTTPNotFound(text=f"The job has no such file. It has {', '.join(job.result.files)}.")
  return web.FileResponse(job.folder / RESULTS / name, headers=_headers(job, CONTENT_TYPES[Path(name).suffix]))


async def result_response(request: web.Request, job: Job) -> web.StreamResponse:
  """The whole result: the one file of /lm or /vae, or else multipart/mixed. ace-server sends no request with a track."""
  if job.kind in ("lm", "vae"):
    return file_response(job, job.result.files[0])

  paths = [job.folder / RESULTS / name for name in job.result.files if not (job.kind == "synth" and name.endswith(".json"))]
  with contextlib.ExitStack() as stack:
    parts = [(_part_header(path.suffix), stack.enter_context(path.open("rb"))) for path in paths]  # Open files outlast eviction.
    response = web.StreamResponse(headers=_headers(job, f"multipart/mixed; boundary={BOUNDARY}"))
    response.content_length = len(CLOSING_BOUNDARY) + sum(len(head) + os.fstat(file.fileno()).st_size + 2 for head, file in parts)

    await response.prepare(request)
    with contextlib.suppress(ConnectionError):
      for head, file in parts:
        await response.write(head)
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
          await response.write(chunk)
        await response.write(b"\r\n")
      await response.write(CLOSING_BOUNDARY)
  return response


def _headers(job: Job, content_type: str) -> dict[str, str]:
  """The content type, and the first warnings that fit, as JSON in printable ASCII."""
  warnings = job.warnings
  while len(text := json.dumps(warnings)) > MAX_HEADER_BYTES:
    warnings = warnings[:-1]
  return {"Content-Type": content_type} | ({WARNINGS_HEADER: text} if warnings else {})


def _part_header(suffix: str) -> bytes:
  disposition = 'Content-Disposition: form-data; name="latent"\r\n' if suffix == ".vae" else ""
  return f"--{BOUNDARY}\r\nContent-Type: {CONTENT_TYPES[suffix]}\r\n{disposition}\r\n".encode()


class LogStream(logging.Handler):
  """A ring buffer of log lines. All readers share it, so a slow one misses lines and costs no memory."""

  def __init__(self) -> None:
    super().__init__()
    self._lines: deque[tuple[int, str]] = deque(maxlen=LOG_LINES)
    self._written = self._readers = 0

  def emit(self, record: logging.LogRecord) -> None:
    for line in FlagFormatter().format(record).splitlines():
      self._written += 1
      self._lines.append((self._written, line[:MAX_LOG_LINE_CHARACTERS]))

  async def stream(self, request: web.Request) -> web.StreamResponse:
    """Answer `GET /logs` with server-sent events: the last lines, and then each new one."""
    if self._readers >= MAX_LOG_READERS:
      raise web.HTTPServiceUnavailable(text=f"The log already has {MAX_LOG_READERS} readers. Close one.")

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
    seen = 0
    self._readers += 1
    try:
      await response.prepare(request)
      with contextlib.suppress(ConnectionError):
        while True:
          for number, line in list(self._lines):
            if number > seen:
              await response.write(f"data: {line}\n\n".encode(errors="replace"))
              seen = number
          await asyncio.sleep(LOG_POLL_EVERY_S)
      return response
    finally:
      self._readers -= 1
