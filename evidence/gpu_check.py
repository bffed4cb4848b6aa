"""`tools/gpu-check`: runs the checks that need a real GPU or the trained weights, and writes one file that is safe to send.

Each step is a command in a process of its own, so one that hangs or crashes costs only its own time.
"""

import contextlib
import getpass
import json
import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import BUILT_IN, TRAINED, ModelChoice
from ace_tiny.errors import Failure, as_flag
from ace_tiny.system.child_process import ProcessGroup
from ace_tiny.system.files import require_writable, weights_folder, writing
from ace_tiny.system.logs import log_to_stderr
from ace_tiny.system.signals import interrupt_on_stop
from ace_tiny.system.usb_cards import find_cards, is_usb
from evidence import results
from evidence.reference import require_pytorch

BUDGET_S = 570.0  # which leaves a step that is stopped time to end within ten minutes
MIN_STEP_S = 10.0
GRACE_S = 10.0
LOG_LINES = 30  # kept from the end of a step that did not pass
PRINT_VARIANTS = (
  "import json; from ace_tiny.kernels.devices import open_kernels; print(json.dumps(dict(open_kernels().variants)))"
)
PUBLIC_MODELS = (TRAINED, *BUILT_IN)

ADDRESS = re.compile(r"\w+://\S+|[\w.+-]+@[\w-]+\.[\w.-]+|(?<![\w.])\d+(\.\d+){3}(?!\.?\w)")  # a URL, an e-mail or an IP
PATH = re.compile(r"(?<![\w./<>)-])(~|\.\.?)?/(?!dev/)[^\s'\"]+")  # where a word begins, unless it is a device's
IN_PRIVATE_FOLDER = re.compile(r"(<(?:home|tmp|here|model)>)/[^\s'\"]*")


@dataclass(frozen=True)
class Step:
  """A command that prints a JSON report, and the most time that it may have."""

  name: str
  arguments: Sequence[str]  # of Python
  max_s: float
  needs_weights: bool = False


def doctor_step(model: str) -> Step:
  """It boots the card and compiles the whole first-use trial, and no other step runs unless it ends."""
  return Step("doctor", ["-m", "ace_tiny", "doctor", "--json", "--model", model], BUDGET_S)


def device_steps(model: str, device: str) -> Iterator[Step]:
  """The most telling come first, since a slow machine will not reach the last."""

  def command(name: str, line: str, max_s: float, *, needs_weights: bool = False) -> Step:
    weights = ["--model", model] if needs_weights else []
    return Step(name, ["-m", "ace_tiny", *line.split(), "--json", *weights], max_s, needs_weights)

  bench = "bench --precision auto --budget 3 --rows start,continuation,dit,vae,profile"
  yield Step("tiles", ["-c", PRINT_VARIANTS], 60)
  yield command("gates", "gate", 180)
  yield command("benchmark", bench, 240, needs_weights=True)
  yield command("music", "soak --seconds 300", 180, needs_weights=True)
  if is_usb(device):
    yield Step("link", ["-m", "evidence.usb_traffic", "--model", model], 120, needs_weights=True)
  yield command("recovery", "soak --seconds 120 --fault-every 40", 120)
  yield command("steering", "soak --seconds 45 --steer", 120, needs_weights=True)
  yield command("gates in FP32", "gate --precision fp32", 120)
  with contextlib.suppress(Failure):
    require_pytorch()
    yield command(
      "diffusers", "bench --precision auto --budget 3 --rows continuation --against diffusers", 180, needs_weights=True
    )


def run_step(step: Step, limit_s: float) -> results.Report:
  """Run it offline, and stop it and all that it started once `limit_s` are over."""
  began_s = time.monotonic()
  with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
    process = ProcessGroup(list(step.arguments), env={"HF_HUB_OFFLINE": "1"}, stdin=subprocess.DEVNULL, stdout=out, stderr=log)
    try:
      status = "failed" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
      status = "out of time"
    finally:
      _stop(process)
    out.seek(0)
    log.seek(0)
    outcome: results.Report = {"status": status, "seconds": round(time.monotonic() - began_s, 1), "report": None}
    with contextlib.suppress(ValueError):
      outcome["report"] = json.load(out, parse_constant=str)
    if status != "passed":
      outcome["log"] = log.read().decode(errors="replace").splitlines()[-LOG_LINES:]
  return outcome


def _stop(process: ProcessGroup) -> None:
  """Ctrl-C first, so that it lets go of the device and its kernels are not blamed."""
  if process.poll() is not None:
    return
  family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
  process.interrupt()
  for survivor in psutil.wait_procs(family, GRACE_S)[1]:
    with contextlib.suppress(psutil.NoSuchProcess):
      survivor.kill()


def check(model: str, outcomes: dict[str, results.Report], budget_s: float = BUDGET_S) -> None:
  """Add each step's outcome as it comes, so that an interruption keeps the earlier ones. The download is not timed."""
  no_weights = None
  try:
    locate(ModelChoice(model))
  except Failure as error:
    no_weights = error.worded(as_flag)
  end_s = time.monotonic() + budget_s

  def attempt(step: Step, obstacle: str | None) -> None:
    left_s = end_s - time.monotonic()
    if reason := obstacle or ("no time was left" if left_s < MIN_STEP_S else None):
      outcomes[step.name] = {"status": "not run", "reason": reason}
    else:
      outcomes[step.name] = {"status": "interrupted"}
      outcomes[step.name] = run_step(step, min(step.max_s, left_s))
    click.echo(f"{step.name:<15}{outcomes[step.name]['status']}{f': {reason}' if reason else ''}", err=True)

  attempt(doctor_step(model), None)
  findings = {finding["name"]: finding for finding in (outcomes["doctor"].get("report") or {}).get("checks", ())}
  findings.get("audio", {}).pop("detail", None)  # A speaker is often named after its owner.
  device = findings.get("device", {"status": "failed", "detail": "`ace-tiny doctor` did not finish."})
  no_device = None
  if device["status"] != "ok":
    no_device = device["detail"]
  elif device["detail"].startswith("CPU") and not os.environ.get("DEV"):
    no_device = "No GPU was found. To check the CPU, set DEV=CPU."

  for step in device_steps(model, device["detail"]):
    attempt(step, no_device or (no_weights if step.needs_weights else None))


def private_names(model: str) -> dict[str, str]:
  """What this machine and its user are called, each with what is said in its place."""
  names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
  with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
    names[getpass.getuser()] = "<user>"
  folders = {Path.home(): "<home>", Path(tempfile.gettempdir()): "<tmp>", Path.cwd(): "<here>"}
  with contextlib.suppress(Failure):
    folders[weights_folder("")] = "<cache>"
  folders |= {Path(sys.base_prefix): "<python>", Path(sys.prefix): "<venv>", results.REPOSITORY: "<ace-tiny>"}
  if model not in PUBLIC_MODELS:
    names[model] = folders[Path(model).expanduser().resolve()] = "<model>"
  return names | {str(folder): label for folder, label in folders.items() if folder != folder.parent}


def redacted(value: Any, names: Mapping[str, str]) -> Any:
  """A report without these names, and without addresses or paths other than those of code."""
  if isinstance(value, dict):
    return {key: redacted(each, names) for key, each in value.items()}
  if isinstance(value, list):
    return [redacted(each, names) for each in value]
  if not isinstance(value, str):
    return value
  known = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
  value = ADDRESS.sub("<address>", value)
  value = re.sub(rf"(?<![\w<])(?:{known})(?![\w>])", lambda found: names[found[0]], value)
  return PATH.sub("<path>", IN_PRIVATE_FOLDER.sub(r"\1", value))


@click.command("tools/gpu-check")
@click.option("--model", default=TRAINED, envvar="MODEL", show_default=True, help="A hub id or a folder.")
@click.option("--out", type=click.Path(path_type=Path), default="gpu-check.json", show_default=True, help="The file to write.")
def main(model: str, out: Path) -> None:
  """Check this machine's GPU, or the device in DEV, in under ten minutes after the download of the weights."""
  log_to_stderr()
  results.log.setLevel(logging.WARNING)  # It would name the scratch file.
  outcomes: dict[str, results.Report] = {}
  try:
    require_writable(out)
    finished = False
    with contextlib.suppress(KeyboardInterrupt):
      check(model, outcomes)
      finished = True
    passed = finished and all(outcome["status"] == "passed" for outcome in outcomes.values())
    links = [{"speed_mbps": card.speed_mbps, "driver": card.driver} for card in find_cards()]
    report = {"passed": passed, "model": model, "usb_cards": links, "steps": outcomes}
    with tempfile.TemporaryDirectory() as folder, writing(out) as scratch:
      recorded = results.record(Path(folder), "gpu-check", ["tools/gpu-check"], redacted(report, private_names(model)))
      scratch.write_bytes(recorded.read_bytes())
  except Failure as error:
    raise click.ClickException(error.worded(as_flag)) from error
  click.echo(f"{'All passed' if passed else 'Not all passed'}. The report to send is {out}.", err=True)
  sys.exit(0 if passed else 1)


if __name__ == "__main__":
  interrupt_on_stop()  # Each step has a session of its own, which a signal would not reach.
  main(prog_name="tools/gpu-check")
