"""Finds the networks that the official ACE-Step app has downloaded. They are read where they lie, and never written to."""

import contextlib
import importlib.util
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

CLONES = ("ACE-Step-1.5", "ACE-Step-1.5-main", "ACE-Step-1.5-for-windows")  # as git and a ZIP file name its folder
CHECKPOINTS = "checkpoints"
HUB_RECORDS, MODELSCOPE_RECORD = ".cache/huggingface/download", ".msc"  # what its two downloaders leave in their folder
CLOCK_STEP_S = 2  # of the coarsest file system


def named_folders() -> list[Path]:
  """Where the app's own settings say that its networks are."""
  checkpoints, root = os.environ.get("ACESTEP_CHECKPOINTS_DIR"), os.environ.get("ACESTEP_PROJECT_ROOT")
  paths = checkpoints, root and f"{root}/{CHECKPOINTS}"
  return [Path(os.path.expanduser(path)).absolute() for path in paths if path]  # noqa: PTH111 (pathlib raises for an unknown ~user)


def usual_folders() -> Iterator[Path]:
  """Where they would be if the app is in the working folder, beside it or at home, or is installed in this Python."""
  with contextlib.suppress(OSError, RuntimeError):  # There may be no working folder, or no home.
    yield Path.cwd() / CHECKPOINTS
    for parent in (Path.cwd, lambda: Path.cwd().parent, Path.home):
      yield from (parent() / clone / CHECKPOINTS for clone in CLONES)
  if (package := importlib.util.find_spec("acestep")) and package.origin:
    yield Path(package.origin).parent.parent / CHECKPOINTS


def is_as_downloaded(folder: Path, files: Iterable[str]) -> bool:
  """Whether a downloader has recorded each file since its last change. Otherwise a folder of this name may be a fine-tune."""

  def is_recorded(name: str) -> bool:
    records = (
      *(folder / HUB_RECORDS / f"{name}.metadata", folder.parent / HUB_RECORDS / folder.name / f"{name}.metadata"),
      *(folder / MODELSCOPE_RECORD, folder.parent / MODELSCOPE_RECORD),
    )
    changed_s = (folder / name).stat().st_mtime
    record = next((each for each in records if each.is_file()), None)
    return record is not None and changed_s <= record.stat().st_mtime + CLOCK_STEP_S

  return all(map(is_recorded, files))
