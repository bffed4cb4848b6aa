"""A measurement as a file: one for each kind and machine, stamped with the commit, the hardware and the command."""

import datetime
import json
import logging
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ace_tiny import __version__
from ace_tiny.system import machine
from ace_tiny.system.files import replacing, writing

log = logging.getLogger(__name__)

VERSION = 1  # A file with none is version 1.

# A path that leads out of the working folder, where a word begins. Its last part is kept.
LOCAL_FOLDERS = re.compile(r"(?<![\w./<>)-])(?:\.\.)?(?:/[^/\s'\"]+)+/(?=[^/\s'\"])")


def machine_line() -> str:
  found = machine.describe()
  instructions = ", ".join(found["instructions"]) or "no notable instructions"
  return f"{found['processor']} ({instructions}), {found['cores']} cores, {found['memory_bytes'] / 1e9:.0f} GB"


def record(folder: Path, kind: str, command: Sequence[str], result: dict[str, Any]) -> Path:
  """The machine is named for its processor, and for the result's device if that is another or is held back."""
  hardware, device = machine.describe(), str(result.get("provenance", result).get("device", "CPU"))
  processor = re.sub(r"\((R|TM)\)|\b(CPU|Processor)\b|@.*", "", hardware["processor"])
  name = f"{kind} {processor} {hardware['cores']}c {'' if re.fullmatch('CPU(.*native)?', device) else device}"
  path = folder / f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.json"
  stamp = {"commit": _commit(), "date": datetime.date.today().isoformat(), "hardware": hardware, "command": shlex.join(command)}
  document = {"version": VERSION, **stamp, "result": result}
  folder.mkdir(parents=True, exist_ok=True)
  with (replacing if _is_committed(path) else writing)(path) as scratch:
    scratch.write_text(LOCAL_FOLDERS.sub("", json.dumps(document, indent=1, allow_nan=False)) + "\n")
  log.info("recorded in %s", path)
  return path


def _is_committed(path: Path) -> bool:
  """Then git keeps the earlier figure, and the folder needs only the current one."""
  try:
    stored = subprocess.run(
      ["git", "-C", path.parent, "cat-file", "blob", f"HEAD:./{path.name}"], capture_output=True, check=True
    )
    return stored.stdout == path.read_bytes()
  except (OSError, subprocess.CalledProcessError):
    return False


def _commit() -> str:
  """With `-dirty` if tracked code has changed since. An installed copy has only its version."""
  root = Path(__file__).parent.parent
  if not (root / ".git").exists():
    return f"v{__version__}"

  def git(*arguments: str) -> str:
    return subprocess.check_output(["git", "-C", root, *arguments], text=True).strip()

  changed = git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no", "--", ".", ":!results", ":!docs")
  return git("rev-parse", "--short=12", "HEAD") + ("-dirty" if changed else "")
