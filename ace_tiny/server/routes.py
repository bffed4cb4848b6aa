"""The HTTP routes of `ace-tiny serve`, and the server's start and shutdown."""

import asyncio
import contextlib
import functools
import logging
import re
import signal
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from aiohttp import web

from ace_tiny.errors import BadInput, Failure, TooLong
from ace_tiny.server import parsing, responses
from ace_tiny.server.jobs import Job, JobQueue
from ace_tiny.server.messages import INPUTS, JobKind, ServerSettings, as_client_term
from ace_tiny.server.model_process import ModelProcess
from ace_tiny.server.model_registry import ModelRegistry
from ace_tiny.system.files import jobs_folder
from ace_tiny.web.address import ListenAddress
from ace_tiny.web.app import add_page, error_response, guarded_app, start

PARSER_THREADS = 2  # so that decoding one long upload holds up no other

log = logging.getLogger(__name__)


@dataclass
class ServerRoutes:
  """The request handlers: submitting, polling and cancelling jobs, and the server's health, properties and log."""

  registry: ModelRegistry
  parser: parsing.RequestParser
  parser_threads: Executor
  jobs: JobQueue
  logs: responses.LogStream

  def app(self, listen: ListenAddress) -> web.Application:
    app = guarded_app(listen, parsing.MAX_BODY_BYTES, as_client_term)
    add_page(app, "studio", Path(__file__).with_name("static"))
    app.add_routes(
      [
        *(web.post(f"/{kind}", functools.partial(self._submit, kind)) for kind in get_args(JobKind)),
        web.get("/job", self._poll, allow_head=False),
        web.post("/job", self._cancel),
        web.get("/health", self._health),
        web.get("/props", self._props),
        web.get("/logs", self.logs.stream, allow_head=False),
      ]
    )
    return app

  async def _submit(self, kind: JobKind, request: web.Request) -> web.StreamResponse:
    if kind in ("lm", "understand") and not self.registry.has_planner:
      return error_response(501, f"/{kind} needs a planner, and the server's --model has none. Put one in its folder.")

    id = request.query.get("id")
    if id is not None and not re.fullmatch("[0-9a-f]{16}", id):
      raise BadInput(f"The id is {id!r:.40}. Give 16 random digits of 0-9 and a-f, or leave it out.")
    if id and (sent_before := self.jobs.get(id)):
      return web.json_response(sent_before.with_warnings({"id": id}))

    size_bytes = request.content_length
    if size_bytes is None or "Content-Encoding" in request.headers:
      size_bytes = parsing.MAX_BODY_BYTES
    try:
      with self.jobs.reserve(kind, size_bytes, id) as job:
        await parsing.receive(request, job.folder / INPUTS)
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
      return responses.file_response(job, request.query["file"])
    return await responses.result_response(request, job)

  async def _cancel(self, request: web.Request) -> web.Response:
    job = self._job(request)
    if request.query.get("cancel") != "1":
      raise BadInput("A POST to /job cancels it. Add &cancel=1, or use GET.")
    self.jobs.cancel(job)
    return web.json_response({"status": job.status})

  async def _health(self, request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})

  async def _props(self, request: web.Request) -> web.Response:
    return web.json_response(self.registry.props())

  def _job(self, request: web.Request) -> Job:
    if "id" not in request.query:
      raise BadInput("No job is named. Add ?id=ID, with the id that its POST gave.")
    return self.jobs.find(request.query["id"])


def serve(settings: ServerSettings, listen: ListenAddress) -> None:
  """Run the server until SIGINT, SIGTERM or SIGHUP."""
  with (
    jobs_folder() as root,
    ThreadPoolExecutor(PARSER_THREADS) as threads,
    asyncio.Runner() as loop,
    contextlib.ExitStack() as stack,
  ):
    logs = responses.LogStream()
    logging.getLogger().addHandler(logs)
    stack.callback(logging.getLogger().removeHandler, logs)

    registry = ModelRegistry(settings)
    jobs = JobQueue(root, ModelProcess(settings), settings.keep_loaded)
    routes = ServerRoutes(registry, parsing.RequestParser(registry), threads, jobs, logs)
    runner, url = loop.run(start(routes.app(listen), listen))
    stack.callback(lambda: loop.run(runner.cleanup()))

    registry.open()  # After the port is ours, since it may download gigabytes. The loop stands still, so early callers wait.
    loop.run(_work_until_stopped(jobs, f"{url}{'?token=TOKEN' if listen.token else ''}"))


async def _work_until_stopped(jobs: JobQueue, url: str) -> None:
  work = asyncio.create_task(jobs.work())
  hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it.
  for number in (signal.SIGINT, signal.SIGTERM, *hangup):
    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
  log.info("Taking jobs, with the Studio at %s", url)
  with contextlib.suppress(asyncio.CancelledError):
    await work
