"""The HTTP routes."""

import asyncio
import functools
import logging
import re
from concurrent.futures import Executor
from pathlib import Path
from typing import get_args

from aiohttp import web

from ace_tiny.server import results, uploads
from ace_tiny.server.intake import Intake
from ace_tiny.server.jobs import Job, Jobs
from ace_tiny.server.logs import Logs
from ace_tiny.server.messages import INPUTS, Kind
from ace_tiny.server.shelf import Shelf
from ace_tiny.web.guard import guarded_app, refusal
from ace_tiny.web.listen import Listen
from ace_tiny.web.page import add_page
from device.errors import BadInput, Failure, TooLong

log = logging.getLogger(__name__)


class Routes:
  def __init__(self, shelf: Shelf, jobs: Jobs, logs: Logs, checkers: Executor, sync: bool):
    self._shelf, self._jobs, self._logs, self._checkers, self._sync = shelf, jobs, logs, checkers, sync
    self._intake = Intake(shelf)

  def app(self, listen: Listen) -> web.Application:
    app = guarded_app(listen, uploads.MOST_BODY_BYTES)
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
      with self._jobs.place(kind, (request.content_length or 0) if known_size else uploads.MOST_BODY_BYTES, id) as job:
        await uploads.receive(request, job.folder / INPUTS)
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
    return await results.whole(request, job)

  async def _poll(self, request: web.Request) -> web.StreamResponse:
    job = self._job(request)
    if request.query.get("result") != "1":
      return web.json_response(self._jobs.describe(job))
    if job.status != "done":
      return refusal(404, f"There is no result: the job's status is {job.status}. {job.outcome.error or ''}".strip())
    return results.one_file(job, request.query["file"]) if "file" in request.query else await results.whole(request, job)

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
