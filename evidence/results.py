"""Records a measurement as a JSON file: one for each kind and machine, stamped with the commit, the hardware and the command."""

import datetime
import functools
import json
import logging
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ace_tiny import __version__
from ace_tiny.checkpoint.model_choice import BUILT_IN, ModelChoice
from ace_tiny.cli.options import OUTPUT_FOLDER, print_json
from ace_tiny.errors import Failure, as_flag
from ace_tiny.system import machine
from ace_tiny.system.files import replacing, writing
from ace_tiny.system.logs import log_to_stderr

log = logging.getLogger(__name__)

VERSION = 1  # A file with none is version 1.
REPOSITORY = Path(__file__).parent.parent

# A path that leads out of the working folder, where a word begins. Its last part is kept.
LOCAL_FOLDERS = re.compile(r"(?<![\w./<>)-])(?:\.\.)?(?:/[^/\s'\"]+)+/(?=[^/\s'\"])")

Report = dict[str, Any]

record_option = click.option(
  "--record",
  type=OUTPUT_FOLDER,
  help="Also write the result to this folder, with the commit, the hardware and the command.",
)


def machine_line() -> str:
  """Describes the processor and the memory in one line."""
  found = machine.describe()
  instructions = ", ".join(found["instructions"]) or "no notable instructions"
  return f"{found['processor']} ({instructions}), {found['cores']} cores, {found['memory_bytes'] / 1e9:.0f} GB"


def model_label(choice: ModelChoice, fingerprint: str) -> str:
  """Names the model for a result's file name, in which a local folder has no place."""
  return choice.model if choice.model in BUILT_IN else fingerprint[:8]


def measuring_command(module: str) -> Callable[[Callable[..., tuple[str, Report]]], click.Command]:
  """Makes the `python -m` command of a measurement, from a function that returns the name of its result and its report.

  The command prints the report, records it under --record, and exits with 1 unless the report has passed.
  """

  def decorate(measure: Callable[..., tuple[str, Report]]) -> click.Command:
    @click.command()
    @record_option
    @functools.wraps(measure)
    def command(record: Path | None, **options: Any) -> None:
      log_to_stderr()
      try:
        kind, report = measure(**options)
      except Failure as error:
        raise click.ClickException(error.worded(as_flag)) from error
      print_json(report)
      record_result(record, kind, report, module=module)
      sys.exit(0 if report["passed"] else 1)

    return command

  return decorate


def record_result(folder: Path | None, kind: str, report: Report, module: str | None = None) -> None:
  """Records the report of the running command, if --record named a folder. `module` is for a `python -m` command."""
  if folder:
    program = ["python", "-m", module] if module else ["ace-tiny"]
    record(folder, kind, [*program, *sys.argv[1:]], report)


def record(folder: Path, kind: str, command: Sequence[str], result: Report) -> Path:
  """Writes a result file and returns its path. An earlier result is moved aside, unless git holds it."""
  hardware = machine.describe()
  document = {
    "version": VERSION,
    "commit": _commit(),
    "date": datetime.date.today().isoformat(),
    "hardware": hardware,
    "command": shlex.join(command),
    "result": result,
  }
  path = folder / _file_name(kind, hardware, result)
  folder.mkdir(parents=True, exist_ok=True)
  write = replacing if _is_committed(path) else writing
  with write(path) as scratch:
    scratch.write_text(LOCAL_FOLDERS.sub("", json.dumps(document, indent=1, allow_nan=False)) + "\n")
  log.info("recorded in %s", path)
  return path


def _file_name(kind: str, hardware: dict[str, Any], result: Report) -> str:
  """The machine is named for its processor, and for the result's device if that is another or is held back."""
  device = str(result.get("provenance", result).get("device", "CPU"))
  processor = re.sub(r"\((R|TM)\)|\b(CPU|Processor)\b|@.*", "", hardware["processor"])
  name = f"{kind} {processor} {hardware['cores']}c {'' if re.fullmatch('CPU(.*native)?', device) else device}"
  return "-".join(re.findall("[a-z0-9]+", name.lower())) + ".json"


def _git(folder: Path, *arguments: str) -> bytes:
  return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=True).stdout


def _is_committed(path: Path) -> bool:
  try:
    return _git(path.parent, "cat-file", "blob", f"HEAD:./{path.name}") == path.read_bytes()
  except (OSError, subprocess.CalledProcessError):
    return False


def _commit() -> str:
  """The current commit, with `-dirty` if tracked code has changed since. An installed copy has only its version."""
  if not ((REPOSITORY / ".git").exists() and shutil.which("git")):
    return f"v{__version__}"
  code = ".", ":!results", ":!docs"
  changed = _git(REPOSITORY, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no", "--", *code)
  return _git(REPOSITORY, "rev-parse", "--short=12", "HEAD").decode().strip() + ("-dirty" if changed else "")
