"""The HTTP routes of `ace-tiny serve`, their streamed responses, and the server's start and shutdown.

ace-server's clients split a multipart result on the boundary themselves, so the framing is the same to the byte.
"""

import asyncio
import contextlib
import functools
import json
import logging
import os
import re
import threading
import webbrowser
from collections import deque
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from aiohttp import web

from ace_tiny.errors import BadInput, Failure, TooLong
from ace_tiny.request_files import MAX_BYTES, request_json
from ace_tiny.server import parsing
from ace_tiny.server.client_input import parse_query
from ace_tiny.server.jobs import Job, JobQueue
from ace_tiny.server.library import Library
from ace_tiny.server.library_routes import JobLinks, LibraryRoutes, LinkedJob
from ace_tiny.server.live_piece import PieceRoutes
from ace_tiny.server.messages import INPUTS, RESULTS, JobKind, ServerSettings, as_client_term, content_type_of
from ace_tiny.server.model_routes import ModelRoutes
from ace_tiny.server.training.routes import PAGE, TrainingRoutes
from ace_tiny.system.logs import FlagFormatter
from ace_tiny.system.private_files import jobs_folder
from ace_tiny.system.signals import on_stop_in_loop
from ace_tiny.web.address import ListenAddress
from ace_tiny.web.app import add_page, error_response, guarded_app, start

LOG_LINES = 512
MAX_LOG_LINE_CHARACTERS = 2000
MAX_LOG_READERS = 32
LOG_POLL_EVERY_S = 0.25

BOUNDARY = "ace-batch-boundary"
NOT_IN_MULTIPART = (".json", ".lrc")  # ace-server's clients take a track to be two parts.
CLOSING_BOUNDARY = f"--{BOUNDARY}--\r\n".encode()
CHUNK_BYTES = 256 << 10
WARNINGS_HEADER = "Ace-Tiny-Warnings"
MAX_HEADER_BYTES = 3000  # A proxy may allow 4 KB for all the headers.

PARSER_THREADS = 2  # so that decoding one long upload holds up no other

log = logging.getLogger(__name__)


def file_response(job: Job, name: str) -> web.FileResponse:
  """One of the job's files, bare."""
  if name not in job.result.files:
    raise web.HTTPNotFound(text=f"The job has no such file. It has {', '.join(job.result.files)}.")
  return web.FileResponse(job.folder / RESULTS / name, headers=_headers(job, content_type_of(name)))


async def result_response(request: web.Request, job: Job) -> web.StreamResponse:
  """The whole result: the one file of /lm or /vae, or else multipart/mixed. ace-server sends no request with a track."""
  if job.kind in ("lm", "vae"):
    return file_response(job, job.result.files[0])

  paths = [
    job.folder / RESULTS / name for name in job.result.files if not (job.kind == "synth" and name.endswith(NOT_IN_MULTIPART))
  ]
  with contextlib.ExitStack() as stack:
    parts = [(_part_header(path), stack.enter_context(path.open("rb"))) for path in paths]  # Open files outlast eviction.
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


def _part_header(path: Path) -> bytes:
  disposition = 'Content-Disposition: form-data; name="latent"\r\n' if path.suffix == ".vae" else ""
  return f"--{BOUNDARY}\r\nContent-Type: {content_type_of(path.name)}\r\n{disposition}\r\n".encode()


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


@dataclass
class ServerRoutes:
  """The request handlers: submitting, polling and cancelling jobs, and the server's health, properties and log."""

  registry: parsing.ModelRegistry
  parser: parsing.RequestParser
  parser_threads: Executor
  jobs: JobQueue
  logs: LogStream
  library: LibraryRoutes
  live: PieceRoutes
  training: TrainingRoutes

  def app(self, listen: ListenAddress) -> web.Application:
    app = guarded_app(listen, parsing.MAX_BODY_BYTES, as_client_term)
    add_page(app, "studio", Path(__file__).with_name("static"), PAGE)
    self.training.add_to(app)
    app.add_routes(
      [
        *(web.post(f"/{kind}", functools.partial(self._submit, kind)) for kind in get_args(JobKind)),
        web.get("/job", self._poll, allow_head=False),
        web.post("/job", self._cancel),
        web.post("/parse", self._parse),
        web.get("/health", self._health),
        web.get("/props", self._props),
        web.get("/logs", self.logs.stream, allow_head=False),
        *self.library.routes(),
        *self.live.routes(),
        *ModelRoutes(self.registry.settings.choice, self.library.library.folder.joinpath("models")).routes(),
      ]
    )
    return app

  async def _submit(self, kind: JobKind, request: web.Request) -> web.StreamResponse:
    if kind in ("lm", "understand") and not self.registry.has_planner:
      return error_response(501, f"/{kind} needs a planner, and the server's --model has none. Put one in its folder.")

    id = request.query.get("id")
    if id is not None and not re.fullmatch("[0-9a-f]{16}", id):
      raise BadInput(f"The id is {id!r:.40}. Give 16 random digits of 0-9 and a-f, or leave it out.")
    linked = LinkedJob(self.library.library, parse_query(request, JobLinks))
    if linked.links.keep and kind != "synth":
      raise BadInput(f"/{kind} makes no track to keep. Leave out `keep`.")
    linked_bytes = await asyncio.to_thread(linked.check)
    if id and (sent_before := self.jobs.get(id)):
      return web.json_response(sent_before.with_warnings({"id": id}))

    size_bytes = request.content_length
    if size_bytes is None or "Content-Encoding" in request.headers:
      size_bytes = parsing.MAX_BODY_BYTES
    try:
      with self.jobs.reserve(kind, size_bytes + linked_bytes, id) as job:
        await parsing.receive(request, job.folder / INPUTS)
        await asyncio.to_thread(linked.copy_inputs, job)
        job.keep = linked.keep_tracks if linked.links.keep else None
        parsed = self.parser_threads.submit(self.parser.write_spec, kind, job.folder)
        job.parser_warnings = await asyncio.wrap_future(parsed)
    except TooLong as error:
      return error_response(413, error.worded(as_client_term))
    except OSError as error:
      raise Failure(f"Cannot keep the upload: {error.strerror}. Make room, or start the server with another TMPDIR.") from error

    for warning in job.parser_warnings:
      log.warning("Job %s: %r", job.id, warning)
    return web.json_response(job.with_warnings({"id": job.id}))

  async def _poll(self, request: web.Request) -> web.StreamResponse:
    job = self._job(request)
    if request.query.get("result") != "1":
      return web.json_response(self.jobs.describe(job))
    if job.status != "done":
      return error_response(404, f"There is no result: the job's status is {job.status}. {job.error}".strip())
    if "file" in request.query:
      return file_response(job, request.query["file"])
    return await result_response(request, job)

  async def _cancel(self, request: web.Request) -> web.Response:
    job = self._job(request)
    if request.query.get("cancel") != "1":
      raise BadInput("A POST to /job cancels it. Add &cancel=1, or use GET.")
    self.jobs.cancel(job)
    return web.json_response({"status": job.status})

  async def _parse(self, request: web.Request) -> web.Response:
    data = await request.clone(client_max_size=MAX_BYTES).read()
    warnings: list[str] = []
    requests = await asyncio.wrap_future(self.parser_threads.submit(parsing.read_requests, data, {}, warnings))
    return web.json_response({"requests": [json.loads(request_json(each)) for each in requests], "warnings": warnings})

  async def _health(self, request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})

  async def _props(self, request: web.Request) -> web.Response:
    return web.json_response(self.registry.props())

  def _job(self, request: web.Request) -> Job:
    if "id" not in request.query:
      raise BadInput("No job is named. Add ?id=ID, with the id that its POST gave.")
    return self.jobs.find(request.query["id"])


def serve(
  settings: ServerSettings,
  listen: ListenAddress,
  library_folder: Path,
  training_folder: Path,
  live_port: int,
  *,
  opens: bool = False,
) -> None:
  """Run the server until it is asked to stop. It `opens` its page without the token, which a command line would give away."""
  with (
    jobs_folder() as root,
    ThreadPoolExecutor(PARSER_THREADS) as threads,
    asyncio.Runner() as loop,
    contextlib.ExitStack() as stack,
  ):
    logs = LogStream()
    logging.getLogger().addHandler(logs)
    stack.callback(logging.getLogger().removeHandler, logs)

    registry = parsing.ModelRegistry(settings)
    training = TrainingRoutes(settings, training_folder)
    jobs = JobQueue(root, training.tasks.studio, settings.keep_loaded)
    library = Library(library_folder)
    live = PieceRoutes(library, registry, replace(listen, port=live_port), root, training.tasks.studio_turn)
    training.tasks.is_live = live.is_playing
    stack.callback(live.end)
    routes = ServerRoutes(
      registry, parsing.RequestParser(registry), threads, jobs, logs, LibraryRoutes(library, root), live, training
    )
    runner, url = loop.run(start(routes.app(listen), listen))
    stack.callback(lambda: loop.run(runner.cleanup()))

    registry.open()  # After the port is ours, since it may download gigabytes. The loop stands still, so early callers wait.
    threads.submit(library.clear_out)
    if opens:  # on a thread, since starting a browser may last as long as the browser does
      threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    loop.run(_work_until_stopped(jobs, f"{url}{'?token=TOKEN' if listen.token else ''}"))


async def _work_until_stopped(jobs: JobQueue, url: str) -> None:
  work = asyncio.create_task(jobs.work())
  on_stop_in_loop(work.cancel)
  log.info("Taking jobs, with the Studio at %s", url)
  with contextlib.suppress(asyncio.CancelledError):
    await work
