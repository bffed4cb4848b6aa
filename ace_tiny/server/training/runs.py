"""A run as the page starts, shows and exports it. It is an ordinary run's folder, with the page's own files hidden inside."""

import contextlib
import filecmp
import io
import itertools
import math
import shutil
import statistics
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from ace_tiny.checkpoint.adapters import PEFT_CONFIG, PEFT_WEIGHTS, read_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.safetensors_writer import new_folder
from ace_tiny.errors import BadInput
from ace_tiny.prompt import require_text
from ace_tiny.server.training.song_set import SongSet
from ace_tiny.system.files import replacing
from ace_tiny.training.lora import write_comfyui, write_merged
from ace_tiny.training.run_folder import OPTION_RANGES, RunFolder, StepEntry

PAGE_FILES = ".page"
VERSION = 1
PEFT_FILES = (PEFT_CONFIG, PEFT_WEIGHTS)
OTHER_MODEL = "This run was trained on another model than the server's. Start the server with that --model and --dit."
MAX_POINTS = 400  # of a curve
RECENT_STEPS = 20
RANGES = OPTION_RANGES | {
  "checkpoint_every": OPTION_RANGES["steps"],
  "learning_rate": (1e-9, 1),
  "seed": (0, 2**53 - 1),  # JavaScript holds no larger whole number.
}


class RunOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
  """The fields of TrainingOptions that the page may set. None leaves the default."""

  steps: int | None = None
  rank: int | None = None
  alpha: int | None = None
  mlp: bool | None = None
  learning_rate: float | None = None
  seed: int | None = None
  crop_s: float | None = None
  batch: int | None = None
  accumulation: int | None = None
  checkpoint_every: int | None = None
  preview_s: float | None = None
  preview_caption: str | None = None
  caption: str | None = None

  def given(self) -> dict[str, Any]:
    """Those that are set, once they are checked."""
    given: dict[str, Any] = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
    for name, value in given.items():
      if isinstance(value, str):
        require_text(name, value)
      elif name in RANGES and not RANGES[name][0] <= value <= RANGES[name][1]:
        raise BadInput(f"`{name}` is {value}. Use {RANGES[name][0]} to {RANGES[name][1]:,}.")
    return {name: value for name, value in given.items() if not isinstance(value, str) or value.strip()}


class RunRequest(msgspec.Struct, frozen=True, kw_only=True):
  """What the page asked of a run, which it needs to resume it, and why the last attempt failed, if it did."""

  version: int = VERSION
  song_set: str
  trigger: str
  options: dict[str, Any]
  error: str = ""


@dataclass(frozen=True)
class Run:
  """A run in the server's folder. One that `ace-tiny train` put there has no request, and only that command resumes it."""

  path: Path

  @property
  def folder(self) -> RunFolder:
    return RunFolder(self.path)

  @property
  def songs(self) -> Path:
    """Its own copy of the songs, so that editing the set never keeps it from resuming."""
    return self.path / PAGE_FILES / "songs"

  @property
  def _request_file(self) -> Path:
    return self.path / PAGE_FILES / "request.json"

  def exists(self) -> bool:
    return self._request_file.exists() or self.folder.is_run()

  def begun_ns(self) -> int:
    for path in (self.songs, self.folder.checkpoint(0), self.path):
      with contextlib.suppress(OSError):  # It may be deleted at any moment.
        return path.stat().st_mtime_ns
    return 0

  def create(self, songs: SongSet, request: RunRequest) -> None:
    with new_folder(self.path) as scratch:
      songs.copy_to(Run(scratch).songs, request.trigger)
      Run(scratch).save_request(request)

  def request(self) -> RunRequest | None:
    if not self._request_file.exists():
      return None
    try:
      request = msgspec.json.decode(self._request_file.read_bytes(), type=RunRequest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
      raise BadInput(f"Cannot read {self._request_file}: {error}. Restore it, or delete the run.") from error
    if request.version != VERSION:
      raise BadInput(f"{self._request_file} is of version {request.version}, and this release reads {VERSION}. Upgrade ace-tiny.")
    return request

  def save_request(self, request: RunRequest) -> None:
    with replacing(self._request_file) as scratch:
      scratch.write_bytes(msgspec.json.format(msgspec.json.encode(request)) + b"\n")

  def summary(self) -> dict[str, Any]:
    """How far it has come while no process works on it. The log is not read."""
    step = max(self.folder.checkpoints(), default=0)
    try:
      request = self.request()
      recorded = self.folder.record().settings.steps if self.folder.is_run() else None
    except BadInput as error:
      return {"name": self.path.name, "state": "failed", "step": step, "steps": None, "error": str(error)}
    steps, error_text = (max(request.options["steps"], step), request.error) if request else (recorded, "")
    state = "failed" if error_text else "finished" if step == steps else "stopped" if request else "unfinished"
    return {"name": self.path.name, "state": state, "step": step, "steps": steps, "error": error_text}

  def describe(self, weights: str) -> dict[str, Any]:
    """Its settings, curves and checkpoints. `weights` is the fingerprint of the server's model."""
    folder = self.folder
    record = folder.record() if folder.is_run() else None
    entries = folder.entries()
    steps = [entry for entry in entries if isinstance(entry, StepEntry)]
    losses = {entry.step: entry.fixed_loss for entry in entries if not isinstance(entry, StepEntry)}
    return {
      "path": str(self.path),
      "request": msgspec.to_builtins(self.request()),
      "settings": record and msgspec.structs.asdict(record.settings),
      "clips": record and len(record.clips),
      "preview_caption": record and record.preview_caption,
      "other_model": bool(record and record.weights != weights),
      "step_s": statistics.median(entry.seconds for entry in steps[-RECENT_STEPS:]) if steps else None,
      "skipped_steps": sum(entry.skipped for entry in steps),
      "curves": {name: curve(steps, name) for name in ("loss", "grad_norm", "learning_rate")},
      "checkpoints": [
        {"step": step, "loss": losses.get(step), "preview": folder.preview(step).exists()} for step in folder.checkpoints()
      ],
    }

  def checkpoint(self, step: int) -> Path:
    if step not in self.folder.checkpoints():
      raise web.HTTPNotFound(text=f"The run has no checkpoint at step {step}. Choose one that it lists.")
    return self.folder.checkpoint(step)

  def export_name(self, step: int) -> str:
    return f"{self.path.name}-{step}"

  def install(self, step: int, model: Checkpoint, adapters: Path) -> str:
    """Copies a checkpoint among the server's adapters, beside any other of that name, and returns its name there."""
    source = self.checkpoint(step)
    read_adapter(source, model.dit.shapes)
    for target in _numbered(adapters / self.export_name(step)):
      if not target.exists():
        adapters.mkdir(parents=True, exist_ok=True)
        with new_folder(target) as scratch:
          for name in PEFT_FILES:
            shutil.copyfile(source / name, scratch / name)
        break
      if len(filecmp.cmpfiles(source, target, PEFT_FILES, shallow=False)[0]) == len(PEFT_FILES):
        break
    return target.name

  def peft_zip(self, step: int) -> bytes:
    source, data = self.checkpoint(step), io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
      for name in PEFT_FILES:
        archive.write(source / name, f"{self.export_name(step)}/{name}")
    return data.getvalue()

  def comfyui_file(self, step: int, model: Checkpoint) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
      write_comfyui(read_adapter(self.checkpoint(step), model.dit.shapes), file := Path(scratch, "adapter.safetensors"))
      return file.read_bytes()

  def merge(self, step: int, model: Checkpoint, models: Path) -> Path:
    """Writes a whole model with the checkpoint merged in, in a new folder of `models`."""
    adapter = read_adapter(self.checkpoint(step), model.dit.shapes)
    if self.folder.record().weights != model.fingerprint:
      raise BadInput(OTHER_MODEL)
    target = next(path for path in _numbered(models / self.export_name(step)) if not path.exists())
    models.mkdir(parents=True, exist_ok=True)
    write_merged(model, adapter, target)
    return target


def curve(steps: list[StepEntry], name: str) -> list[tuple[int, float]]:
  """A value by step, without those that were not finite. Past MAX_POINTS, each is the mean of the steps that lead up to it."""
  points = [(entry.step, value) for entry in steps if (value := getattr(entry, name)) is not None]
  size = math.ceil(len(points) / MAX_POINTS) or 1
  groups = (points[start : start + size] for start in range(0, len(points), size))
  return [(group[-1][0], statistics.fmean(value for _, value in group)) for group in groups]


def _numbered(path: Path) -> Iterator[Path]:
  return itertools.chain([path], (path.with_name(f"{path.name} ({number})") for number in itertools.count(2)))
