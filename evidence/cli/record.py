"""`tools/record`: keeps any command's JSON report as a result. A failed run is kept too, and its exit code passed on."""

import json
import subprocess
import sys
from pathlib import Path

from ace_tiny.system.files import require_folder
from ace_tiny.system.logs import log_to_stderr
from evidence import results


def main(folder: str, kind: str, *arguments: str) -> int | str:
  """Runs `ace-tiny ARGUMENTS`, and returns its exit code or an error message."""
  if "--json" not in arguments:
    return "ace-tiny: error: There is nothing to record without a report. Add --json."
  log_to_stderr()
  require_folder(Path(folder))
  run = subprocess.run([sys.executable, "-m", "ace_tiny", *arguments], stdout=subprocess.PIPE, check=False)
  if run.stdout:
    results.record(Path(folder), kind, ["ace-tiny", *arguments], json.loads(run.stdout))
  return run.returncode


if __name__ == "__main__":
  sys.exit(main(*sys.argv[1:]))
