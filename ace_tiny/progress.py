"""Progress reports and cancellation for long work."""

from collections.abc import Callable

from ace_tiny.errors import Failure

# Called often with the stage, the parts of it that are done, and how many there are (0 if unknown).
Progress = Callable[[str, int, int], None]


class Cancelled(Failure):
  """The caller asked for the work to stop. The model is ready for the next request."""


def no_progress(stage: str, done: int, total: int) -> None:
  """A `Progress` that reports nothing."""


def cancellable(progress: Progress | None, cancelled: Callable[[], bool] | None) -> Progress:
  """A `Progress` that also raises Cancelled once `cancelled()` is true."""

  def report(stage: str, done: int, total: int) -> None:
    if progress:
      progress(stage, done, total)
    if cancelled and cancelled():
      raise Cancelled(f"Cancelled while {stage}.")

  return report
