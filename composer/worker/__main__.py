"""Runs the worker as a daemon's child process, which does not outlive the daemon."""

from ace_tiny.system.child_process import end_with_parent, exit_on_sigterm, kill_with_parent, read_spec
from composer.backends.base import Backend
from composer.protocol.sockets import Server
from composer.protocol.worker import ToWorker
from composer.worker.service import WorkerService, WorkerSpec


def load(spec: WorkerSpec) -> Backend:
  backend = spec.backend.load()
  kill_with_parent()  # Any sooner, the kernels that are being autotuned would be blamed for the kill.
  return backend


if __name__ == "__main__":
  exit_on_sigterm()
  end_with_parent()
  spec = read_spec(WorkerSpec)
  with Server(spec.address, ToWorker) as server:
    WorkerService(server, lambda: load(spec), spec.deadlines, spec.backend.yield_to).run()
