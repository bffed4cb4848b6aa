"""`python -m evidence.bank.slow_worker play ...` is `ace-tiny play ...` with ACE-Step's back end held to an RTF of 3."""

import time
from typing import Any, cast

from ace_tiny.units import Floats
from composer.backends import ace
from composer.backends.ace import fetch
from composer.backends.base import BACKENDS, Backend, BackendSpec, Progress
from composer.protocol.worker import Compose

__all__ = ["fetch", "load"]

MODULE = "evidence.bank.slow_worker"
RTF = 3.0
STEPS = 8  # As on a slow machine, a request can be cancelled only between them.


class SlowBackend:
  """Composes as the back end within it does, and then waits out the rest of the time that a slow machine would take."""

  def __init__(self, backend: Backend):
    self._backend = backend

  def __getattr__(self, name: str) -> Any:
    return getattr(self._backend, name)

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    new_frames = request.kept_frames - (0 if request.prefix is None else len(request.prefix))
    due_s = time.monotonic() + RTF * new_frames * self._backend.geometry.frame_s
    result = self._backend.compose(request, progress)
    for steps_left in range(STEPS, 0, -1):
      progress("composing")
      time.sleep(max(0.0, due_s - time.monotonic()) / steps_left)
    return result


def load(spec: BackendSpec) -> Backend:
  return cast("Backend", SlowBackend(ace.load(spec)))


if __name__ == "__main__":
  from ace_tiny.cli.main import main

  BACKENDS["ace"] = MODULE
  main()
