"""The private folder of uploads and results, which does not outlast the server however that ends."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "ace-tiny-jobs-"
LOCK = "lock"
# A shell in the background, which removes the folder "$0" once its input closes. The kernel closes that when the server dies.
REMOVE_AT_END = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'


@contextlib.contextmanager
def jobs_folder() -> Iterator[Path]:
  _remove_abandoned()
  with (
    tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as name,
    (unnamed := Path(name, f"new-{LOCK}")).open("w") as lock,
    subprocess.Popen(
      ["/bin/sh", "-c", REMOVE_AT_END, name],
      stdin=subprocess.PIPE,
      stdout=subprocess.DEVNULL,
      stderr=subprocess.DEVNULL,
      start_new_session=True,
    ) as launcher,
  ):
    launcher.wait()
    fcntl.flock(lock, fcntl.LOCK_EX)
    unnamed.rename(Path(name, LOCK))  # Only now, or a server that starts beside this one could find it unlocked.
    yield Path(name)


def _remove_abandoned() -> None:
  """A power cut, or a kill of every process at once, leaves a folder whose lock nobody holds."""
  for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
    with contextlib.suppress(OSError):
      if folder.lstat().st_uid == os.getuid():
        with (folder / LOCK).open("r+") as lock:
          fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
          shutil.rmtree(folder)
