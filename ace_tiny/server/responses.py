"""A job's files as ace-server sends them. Its clients split on the boundary by hand, so the framing is the same to the byte."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

from aiohttp import web

from ace_tiny.server.jobs import Job
from ace_tiny.server.messages import RESULTS

BOUNDARY = "ace-batch-boundary"
TYPES = {".mp3": "audio/mpeg", ".wav": "audio/wav", ".json": "application/json", ".vae": "application/octet-stream"}
CLOSING = f"--{BOUNDARY}--\r\n".encode()
CHUNK_BYTES = 256 << 10
WARNINGS_HEADER = "Ace-Tiny-Warnings"
MOST_HEADER_BYTES = 3000  # A proxy may allow 4 KB for all the headers.


def one_file(job: Job, name: str) -> web.FileResponse:
  if name not in job.outcome.files:
    raise web.HTTPNotFound(text=f"The job has no such file. It has {', '.join(job.outcome.files)}.")
  return web.FileResponse(job.folder / RESULTS / name, headers=_headers(job, TYPES[Path(name).suffix]))


async def whole(request: web.Request, job: Job) -> web.StreamResponse:
  left_out = (".json" if job.kind == "synth" else None, ".vae" if job.without_latents and job.kind != "vae" else None)
  paths = [job.folder / RESULTS / name for name in job.outcome.files if Path(name).suffix not in left_out]
  if len(paths) == 1 and (job.without_latents or job.kind in ("lm", "vae")):
    return one_file(job, paths[0].name)
  with contextlib.ExitStack() as stack:
    parts = [(_opening(path.suffix), stack.enter_context(path.open("rb"))) for path in paths]  # Open files outlast eviction.
    response = web.StreamResponse(headers=_headers(job, f"multipart/mixed; boundary={BOUNDARY}"))
    response.content_length = len(CLOSING) + sum(len(head) + os.fstat(file.fileno()).st_size + 2 for head, file in parts)
    await response.prepare(request)
    with contextlib.suppress(ConnectionError):
      for head, file in parts:
        await response.write(head)
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
          await response.write(chunk)
        await response.write(b"\r\n")
      await response.write(CLOSING)
  return response


def requests_in(data: bytes) -> bytes:
  """A client from before /understand gave latents takes its whole result for JSON, and sends that back as a request."""
  if data.startswith(head := _opening(".json")):
    return data[len(head) :].partition(f"\r\n--{BOUNDARY}".encode())[0]
  return data


def _headers(job: Job, content_type: str) -> dict[str, str]:
  """With the first warnings that fit, as JSON in printable ASCII."""
  warnings = job.warnings
  while len(text := json.dumps(warnings)) > MOST_HEADER_BYTES:
    warnings = warnings[:-1]
  return {"Content-Type": content_type} | ({WARNINGS_HEADER: text} if warnings else {})


def _opening(suffix: str) -> bytes:
  disposition = 'Content-Disposition: form-data; name="latent"\r\n' if suffix == ".vae" else ""
  return f"--{BOUNDARY}\r\nContent-Type: {TYPES[suffix]}\r\n{disposition}\r\n".encode()
