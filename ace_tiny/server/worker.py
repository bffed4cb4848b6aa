"""The model process. It takes a job's folder on each line of stdin, and tells of steps and outcomes on stdout."""

import logging
import logging.handlers
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ace_tiny.cli.main import log_to_stderr
from ace_tiny.server.messages import CANCEL_FILE, Outcome, Settings, Step
from ace_tiny.server.workshop import Workshop
from ace_tiny.tasks.progress import watched
from device.errors import Failure

ORPHAN_GRACE_S = 4.0
# Their warnings are about the request, so the client gets them too.
REQUEST_LOGS = ("ace_tiny.tasks", "ace_tiny.planner", "ace_tiny.checkpoint.tokenizer")


def take_orders(folders: "queue.SimpleQueue[Path]") -> None:
  """stdin closes when the server dies, however it dies, and gigabytes of weights must not outlive it."""
  for line in open(0, "rb", buffering=0):  # noqa: SIM115 (sys.stdin's lock would abort the interpreter's exit)
    folders.put(Path(os.fsdecode(line.removesuffix(b"\n"))))
  os.killpg(0, signal.SIGTERM)
  time.sleep(ORPHAN_GRACE_S)
  os.killpg(0, signal.SIGKILL)


def attempt(workshop: Workshop, folder: Path, tell: Callable[[Step], None]) -> Outcome:
  """Any other exception ends the process, whose state can then no longer be trusted."""
  logged = logging.handlers.BufferingHandler(sys.maxsize)
  logged.setLevel(logging.WARNING)
  logged.addFilter(lambda record: record.name.startswith(REQUEST_LOGS))
  logging.getLogger().addHandler(logged)
  try:
    files = workshop.do(folder, watched(lambda *step: tell(Step(*step)), (folder / CANCEL_FILE).exists))
    return Outcome(files, warnings=tuple(dict.fromkeys(record.getMessage() for record in logged.buffer)))
  except Failure as error:
    return Outcome(error=str(error))
  except OSError as error:
    return Outcome(error=f"Cannot keep the result: {error.strerror}. Make room, or start the server with another TMPDIR.")
  finally:
    logging.getLogger().removeHandler(logged)


def main() -> None:
  reports = os.fdopen(os.dup(1), "wb")
  os.dup2(2, 1)  # Whatever a library prints goes to the log.
  logging.basicConfig(format="%(message)s")  # The server adds the prefix.
  log_to_stderr()
  folders: queue.SimpleQueue[Path] = queue.SimpleQueue()
  threading.Thread(target=take_orders, args=[folders], daemon=True).start()

  def tell(report: Step | Outcome) -> None:
    reports.write(msgspec.json.encode(report) + b"\n")
    reports.flush()

  workshop = Workshop(msgspec.json.decode(sys.argv[1], type=Settings))
  while True:
    tell(attempt(workshop, folders.get(), tell))


if __name__ == "__main__":
  main()
