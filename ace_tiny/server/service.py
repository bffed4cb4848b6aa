"""The server from start to end."""

import asyncio
import contextlib
import logging
import signal
from concurrent.futures import ThreadPoolExecutor

from ace_tiny.server.jobs import Jobs
from ace_tiny.server.logs import Logs
from ace_tiny.server.messages import Settings
from ace_tiny.server.process import ModelProcess, worker_command
from ace_tiny.server.routes import Routes
from ace_tiny.server.shelf import Shelf
from ace_tiny.server.temporary import jobs_folder
from ace_tiny.web.guard import start
from ace_tiny.web.listen import Listen

CHECKERS = 2  # so that decoding one long upload holds up no other

log = logging.getLogger(__name__)


def serve(settings: Settings, listen: Listen, sync: bool) -> None:
  """Until SIGINT, SIGTERM or SIGHUP."""
  with contextlib.ExitStack() as stack:
    root = stack.enter_context(jobs_folder())
    checkers, loop = stack.enter_context(ThreadPoolExecutor(CHECKERS)), stack.enter_context(asyncio.Runner())
    logging.getLogger().addHandler(logs := Logs())
    stack.callback(logging.getLogger().removeHandler, logs)
    shelf, jobs = Shelf(settings), Jobs(root, ModelProcess(worker_command(settings)), settings.keep_loaded)
    runner, url = loop.run(start(Routes(shelf, jobs, logs, checkers, sync).app(listen), listen))
    stack.callback(lambda: loop.run(runner.cleanup()))
    shelf.open()  # After the port is ours, since it may download gigabytes. The loop stands still, so early callers wait.
    loop.run(_work_until_stopped(jobs, f"{url}{'?token=TOKEN' if listen.token else ''}"))


async def _work_until_stopped(jobs: Jobs, url: str) -> None:
  work = asyncio.create_task(jobs.work())
  hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it.
  for number in (signal.SIGINT, signal.SIGTERM, *hangup):
    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
  log.info("Taking jobs, with the Studio at %s", url)
  with contextlib.suppress(asyncio.CancelledError):
    await work
