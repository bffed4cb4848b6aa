"""The worker as a daemon's child. It does not outlive the daemon."""

import ctypes
import os
import signal
import sys
import threading
import time

from ace_tiny.system.child_process import LIFELINE, own_spec
from composer.backends.base import Backend
from composer.protocol.sockets import Server
from composer.protocol.worker import ToWorker
from composer.worker.service import GRACE_S, WorkerService, WorkerSpec

PR_SET_PDEATHSIG = 1


def end_with_the_daemon() -> None:
  os.read(LIFELINE, 1)
  os.killpg(0, signal.SIGTERM)
  time.sleep(GRACE_S)
  os.killpg(0, signal.SIGKILL)


def exit_on_sigterm() -> None:
  """Python drops an exception that is raised inside a destructor, and tinygrad has many. Then the signal is sent again."""

  def dropped(event: "sys.UnraisableHookArgs") -> None:
    if event.exc_type is SystemExit:
      threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
      sys.__unraisablehook__(event)

  sys.unraisablehook = dropped
  signal.signal(signal.SIGTERM, lambda *_: sys.exit())


def load(spec: WorkerSpec) -> Backend:
  backend = spec.backend.load()
  # This reaches even a frozen worker, whose threads cannot run. Any sooner, the kernels on trial would be blamed for it.
  if sys.platform == "linux":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
  return backend


def main() -> None:
  exit_on_sigterm()
  threading.Thread(target=end_with_the_daemon, daemon=True).start()
  spec = own_spec(WorkerSpec)
  with Server(spec.address, ToWorker) as server:
    WorkerService(server, lambda: load(spec), spec.deadlines).run()


if __name__ == "__main__":
  main()
