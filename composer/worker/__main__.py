"""Runs the worker as a daemon's child process, which does not outlive the daemon."""

from ace_tiny.system.child_process import end_with_parent, kill_with_parent, read_spec
from ace_tiny.system.signals import exit_on_sigterm
from composer.backends.base import Backend
from composer.protocol.sockets import Server
from composer.protocol.worker import ToWorker
from composer.worker.service import WorkerService, WorkerSpec


def load(spec: WorkerSpec) -> Backend:
  backend = spec.backend.load()
  kill_with_parent()  # Any sooner, it would cut short the clean-up of a download or of autotuning.
  return backend


if __name__ == "__main__":
  exit_on_sigterm()
  end_with_parent()
  spec = read_spec(WorkerSpec)
  with Server(spec.address, ToWorker) as server:
    WorkerService(server, lambda: load(spec), spec.deadlines, spec.backend.yield_to).run()
