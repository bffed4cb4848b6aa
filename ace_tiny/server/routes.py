"""The server from start to end.

The HTTP routes.
"""

import asyncio
import contextlib
import functools
import logging
import re
import signal
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import get_args

from aiohttp import web

from ace_tiny.errors import BadInput, Failure, TooLong
from ace_tiny.server import parsing, responses
from ace_tiny.server.jobs import Job, JobQueue
from ace_tiny.server.log_stream import Logs
from ace_tiny.server.messages import INPUTS, Kind, ServerSettings
from ace_tiny.server.model_process import ModelProcess, worker_command
from ace_tiny.server.model_registry import ModelRegistry
from ace_tiny.server.parsing import RequestParser
from ace_tiny.system.temporary_folder import jobs_folder
from ace_tiny.web.address import ListenAddress
from ace_tiny.web.guard import guarded_app, refusal, start
from ace_tiny.web.page import add_page

log = logging.getLogger(__name__)


class ServerRoutes:
  def __init__(self, shelf: ModelRegistry, jobs: JobQueue, logs: Logs, checkers: Executor, sync: bool):
    self._shelf, self._jobs, self._logs, self._checkers, self._sync = shelf, jobs, logs, checkers, sync
    self._intake = RequestParser(shelf)

  def app(self, listen: ListenAddress) -> web.Application:
    app = guarded_app(listen, parsing.MOST_BODY_BYTES)
    add_page(app, "studio", Path(__file__).with_name("static"))
    app.add_routes(
      [
        *(web.post(f"/{kind}", functools.partial(self._submit, kind)) for kind in get_args(Kind)),
        web.get("/job", self._poll, allow_head=False),
        web.post("/job", self._cancel),
        web.get("/health", self._health),
        web.get("/props", self._props),
        web.get("/logs", self._logs.stream, allow_head=False),
      ]
    )
    return app

  async def _submit(self, kind: Kind, request: web.Request) -> web.StreamResponse:
    if kind in ("lm", "understand") and not self._shelf.has_planner:
      return refusal(501, f"/{kind} needs a planner, and the server's --model has none. Put one in its folder.")
    waits = self._sync and "respond-async" not in request.headers.get("Prefer", "")
    if (id := request.query.get("id")) is not None:
      if not re.fullmatch("[0-9a-f]{16}", id):
        raise BadInput(f"The id is {id!r:.40}. Give 16 random digits of 0-9 and a-f, or leave it out.")
      if sent_before := self._jobs.get(id):
        return await self._wait(request, sent_before) if waits else web.json_response(sent_before.with_warnings({"id": id}))
    known_size = request.content_length is not None and "Content-Encoding" not in request.headers
    try:
      with self._jobs.place(kind, (request.content_length or 0) if known_size else parsing.MOST_BODY_BYTES, id) as job:
        await parsing.receive(request, job.folder / INPUTS)
        check = functools.partial(self._intake.write_order, kind, job.folder, request.query)
        job.intake_warnings = await asyncio.get_running_loop().run_in_executor(self._checkers, check)
        codes_alone = kind == "understand" and request.content_type != "multipart/form-data"
        job.without_latents = waits or codes_alone or "wav" in request.query
    except TooLong as error:
      return refusal(413, str(error))
    except OSError as error:
      raise Failure(f"Cannot keep the upload: {error.strerror}. Make room, or start the server with another TMPDIR.") from error
    for warning in job.intake_warnings:
      log.warning("Job %s: %r", job.id, warning)
    if waits:
      return await self._wait(request, job)
    return web.json_response(job.with_warnings({"id": job.id}))

  async def _wait(self, request: web.Request, job: Job) -> web.StreamResponse:
    try:
      await job.ended.wait()
    finally:
      self._jobs.cancel(job)  # It still runs only if the client has hung up.
    if job.status != "done":
      return refusal(500, job.outcome.error or "The job was cancelled.")
    return await responses.whole(request, job)

  async def _poll(self, request: web.Request) -> web.StreamResponse:
    job = self._job(request)
    if request.query.get("result") != "1":
      return web.json_response(self._jobs.describe(job))
    if job.status != "done":
      return refusal(404, f"There is no result: the job's status is {job.status}. {job.outcome.error or ''}".strip())
    return responses.one_file(job, request.query["file"]) if "file" in request.query else await responses.whole(request, job)

  async def _cancel(self, request: web.Request) -> web.Response:
    job = self._job(request)
    if request.query.get("cancel") != "1":
      raise BadInput("A POST to /job cancels it. Add &cancel=1, or use GET.")
    self._jobs.cancel(job)
    return web.json_response({"status": job.status})

  async def _health(self, request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})

  async def _props(self, request: web.Request) -> web.Response:
    return web.json_response(self._shelf.props())

  def _job(self, request: web.Request) -> Job:
    if "id" not in request.query:
      raise BadInput("No job is named. Add ?id=ID, with the id that its POST gave.")
    return self._jobs.find(request.query["id"])


CHECKERS = 2  # so that decoding one long upload holds up no other


def serve(settings: ServerSettings, listen: ListenAddress, sync: bool) -> None:
  """Until SIGINT, SIGTERM or SIGHUP."""
  with contextlib.ExitStack() as stack:
    root = stack.enter_context(jobs_folder())
    checkers, loop = stack.enter_context(ThreadPoolExecutor(CHECKERS)), stack.enter_context(asyncio.Runner())
    logging.getLogger().addHandler(logs := Logs())
    stack.callback(logging.getLogger().removeHandler, logs)
    shelf, jobs = ModelRegistry(settings), JobQueue(root, ModelProcess(worker_command(settings)), settings.keep_loaded)
    runner, url = loop.run(start(ServerRoutes(shelf, jobs, logs, checkers, sync).app(listen), listen))
    stack.callback(lambda: loop.run(runner.cleanup()))
    shelf.open()  # After the port is ours, since it may download gigabytes. The loop stands still, so early callers wait.
    loop.run(_work_until_stopped(jobs, f"{url}{'?token=TOKEN' if listen.token else ''}"))


async def _work_until_stopped(jobs: JobQueue, url: str) -> None:
  work = asyncio.create_task(jobs.work())
  hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it.
  for number in (signal.SIGINT, signal.SIGTERM, *hangup):
    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
  log.info("Taking jobs, with the Studio at %s", url)
  with contextlib.suppress(asyncio.CancelledError):
    await work
