"""The process that tags, prepares or trains, and then ends, which gives back all of its memory.

Each line of stdout is a Report. A line on stdin asks it to stop, and a run then saves the step that it has reached.
"""

import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from ace_tiny.checkpoint.locate import locate
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import Failure, as_flag
from ace_tiny.progress import Cancelled, Progress
from ace_tiny.server.training.folders import without_folder
from ace_tiny.server.training.messages import PAUSE, Guess, Outcome, Report, TaskProgress, TaskSpec
from ace_tiny.server.training.runs import Run
from ace_tiny.system.child_process import end_with_parent, read_spec
from ace_tiny.training.dataset import ClipFolder
from ace_tiny.training.preprocessing import Preprocessor
from ace_tiny.training.run import train
from ace_tiny.training.run_folder import Paused
from ace_tiny.training.trainer import CROPS_S, frames_of_crop, with_training_precision


def work(spec: TaskSpec, progress: Progress, send: Callable[[Report], None]) -> Outcome:
  progress("starting", 0, 0)
  if spec.kind == "train":
    run = Run(Path(spec.folder))
    request = run.request()
    assert request
    summary = train(run.songs, run.path, spec.choice, request.options, progress)
    return Outcome("finished", songs=summary["clips"], skipped=_without_paths(summary["skipped_clips"], run.songs))

  dataset = ClipFolder(Path(spec.folder), confined=True).dataset()
  checkpoint = locate(spec.choice)
  preprocessor = Preprocessor(Engine(checkpoint, with_training_precision(spec.choice)), progress, spec.planner)
  songs = 0
  if spec.kind == "prepare":
    songs = len(preprocessor.clips(dataset, frames_of_crop(checkpoint, CROPS_S[0]), None))
  else:
    for clip, tags in preprocessor.guesses(dataset):
      send(Guess(clip.name, {name: value for name, value in tags.items() if name not in clip.tags}))
      songs += 1
  return Outcome("finished", songs=songs, skipped=_without_paths(dataset.skipped, Path(spec.folder)))


def _without_paths(reasons: dict[str, str], folder: Path) -> dict[str, str]:
  return {name: without_folder(reason, folder) for name, reason in reasons.items()}


def main() -> None:
  reports = os.fdopen(os.dup(1), "wb")
  os.dup2(2, 1)  # Whatever a library prints goes to the log.
  asked: list[bytes] = []
  end_with_parent(asked.append)

  def send(report: Report) -> None:
    reports.write(msgspec.json.encode(report) + b"\n")
    reports.flush()

  def progress(stage: str, done: int, total: int) -> None:
    send(TaskProgress(stage, done, total))
    if asked:
      raise Paused if asked[-1] == PAUSE else Cancelled

  try:
    send(work(read_spec(TaskSpec, log_prefix=""), progress, send))
  except Cancelled:
    send(Outcome("stopped"))
  except Failure as error:
    send(Outcome("failed", error.worded(as_flag)))


if __name__ == "__main__":
  main()
