"""How long work tells where it is, and how it is stopped."""

from collections.abc import Callable

from ace_tiny.errors import Failure

# Called often with the stage, the parts of it that are done, and how many there are (0 if unknown).
Progress = Callable[[str, int, int], None]


class Cancelled(Failure):
  """The caller asked for the work to stop. The model is ready for the next request."""


def watched(progress: Progress | None, cancelled: Callable[[], bool] | None) -> Progress:
  """One call that does both."""

  def report(stage: str, done: int, total: int) -> None:
    if progress:
      progress(stage, done, total)
    if cancelled and cancelled():
      raise Cancelled(f"Cancelled while {stage}.")

  return report
