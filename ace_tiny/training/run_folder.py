"""Reads and writes the folder of a training run, and checks a resumed run's options against it.

The folder holds the run's record, log, checkpoints and previews. At the end it is a PEFT folder.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.checkpoint.adapters import PEFT_WEIGHTS
from ace_tiny.checkpoint.safetensors_writer import new_folder
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.errors import BadInput, Failure
from ace_tiny.progress import Cancelled
from ace_tiny.system.files import replacing, sync_to_disk
from ace_tiny.training.lora import Factors, Lora, write_floats

FORMAT, VERSION = "ace-tiny training", 2  # Version 1 has no `mlp`.
RECORD = "run.json"
LOG = "log.jsonl"
LOCK = ".lock"
OPTIMIZER = "optimizer.safetensors"
TEMPORARY = ".temporary"  # marks a checkpoint that the next one replaces
RESUMABLE_CHECKPOINTS = 2  # The older checkpoints lose their optimiser's state, which is two thirds of their size.
FIXED_OPTIONS = {
  "rank": "--rank",
  "alpha": "--alpha",
  "seed": "--seed",
  "crop_s": "--crop",
  "mlp": "--mlp",
}  # for the whole of a run
RESUME_ADVICE = "Run it as before to resume, or give --out another folder."


class Paused(Cancelled):
  """A `Progress` raises it to stop a run that will soon be resumed, whose checkpoint is then a temporary one."""


class Hyperparameters(msgspec.Struct, frozen=True):
  """The settings of a run, with every default and size filled in."""

  rank: int
  alpha: int
  steps: int
  learning_rate: float
  seed: int
  crop_s: float
  batch: int
  accumulation: int
  mlp: bool = False

  @property
  def examples(self) -> int:
    """The number of examples in a step."""
    return self.batch * self.accumulation


class _RunHeader(msgspec.Struct, frozen=True, kw_only=True):
  """The fields of run.json that every version has."""

  format: str
  version: int


class RunRecord(_RunHeader, frozen=True, kw_only=True):
  """The contents of run.json."""

  format: str = FORMAT
  version: int = VERSION
  settings: Hyperparameters
  weights: str  # the checkpoint's fingerprint
  dataset: str  # a hash of every clip's audio and text
  clips: list[str]
  preview_caption: str
  provenance: dict[str, str]  # of the latest process that trained


class StepEntry(msgspec.Struct, frozen=True, tag="step", tag_field="kind"):
  """The log's line for a step. A value that was not finite is None."""

  step: int
  loss: float | None
  grad_norm: float | None
  learning_rate: float
  skipped: bool
  seconds: float
  clips: list[str]


class CheckpointEntry(msgspec.Struct, frozen=True, tag="checkpoint", tag_field="kind"):
  """The log's line for a checkpoint, with the loss on the fixed batch."""

  step: int
  fixed_loss: float | None


LogEntry = StepEntry | CheckpointEntry


@dataclass(frozen=True)
class TrainingState:
  """All that the next step depends on."""

  step: int
  updates: int  # the steps that were not skipped
  lora: Lora
  means: Factors
  squares: Factors


@dataclass(frozen=True)
class RunFolder:
  """A folder that holds a training run, or is to."""

  path: Path

  def is_run(self) -> bool:
    try:
      return msgspec.json.decode((self.path / RECORD).read_bytes(), type=_RunHeader).format == FORMAT
    except (OSError, msgspec.DecodeError):
      return False

  def record(self) -> RunRecord:
    with _reading(self.path / RECORD):
      data = (self.path / RECORD).read_bytes()
      version = msgspec.json.decode(data, type=_RunHeader).version
      if not 1 <= version <= VERSION:
        raise BadInput(f"{self.path} is a run of version {version}, and this release reads up to {VERSION}. Upgrade ace-tiny.")
      return msgspec.json.decode(data, type=RunRecord)

  def entries(self) -> list[LogEntry]:
    """The log, without a last line that a kill has torn."""
    with _reading(self.path / LOG):
      data = (self.path / LOG).read_bytes() if (self.path / LOG).exists() else b""
      entries: list[LogEntry] = msgspec.json.Decoder(LogEntry).decode_lines(data[: data.rfind(b"\n") + 1])
      return entries

  def steps(self) -> list[StepEntry]:
    return [entry for entry in self.entries() if isinstance(entry, StepEntry)]

  def fixed_losses(self) -> dict[int, float | None]:
    """The loss on the fixed batch at each checkpoint, by step."""
    return {entry.step: entry.fixed_loss for entry in self.entries() if isinstance(entry, CheckpointEntry)}

  def checkpoint(self, step: int) -> Path:
    return self.path / "checkpoints" / f"step-{step:06}"

  def preview(self, step: int) -> Path:
    return self.path / "previews" / f"step-{step:06}.flac"

  def checkpoints(self) -> list[int]:
    """The steps that have a checkpoint, in order."""
    names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.checkpoint(0).parent.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)

  def is_temporary(self, step: int) -> bool:
    return (self.checkpoint(step) / TEMPORARY).exists()

  def load(self, step: int, settings: Hyperparameters, shapes: Shapes) -> TrainingState:
    """Reads a checkpoint. `shapes` are those that the factors must have."""
    folder = self.checkpoint(step)
    with _reading(folder, "Delete that folder to resume from the checkpoint before it."):
      factors, moments = (safetensors.numpy.load_file(folder / name) for name in (PEFT_WEIGHTS, OPTIMIZER))
      means, squares = ({key: moments[f"{key}.{kind}"] for key in shapes} for kind in ("mean", "square"))
      if any({key: x.shape for key, x in part.items()} != shapes for part in (factors, means, squares)):
        raise ValueError("its tensors are not this run's")
      return TrainingState(step, int(moments["updates"].item()), Lora(factors, settings.rank, settings.alpha), means, squares)

  @contextlib.contextmanager
  def claimed(self) -> Iterator[None]:
    """Locks the folder, which is made if need be. A disk fault inside the block becomes a one-line failure."""
    made = not self.path.exists()
    try:
      self.path.mkdir(parents=True, exist_ok=True)
      if not self.is_run() and any(not path.name.startswith(".") for path in self.path.iterdir()):
        raise BadInput(f"{self.path} holds other files, and no training run. Name a new or empty folder.")
      held = filelock.FileLock(self.path / LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
      raise Failure(f"Another run is training in {self.path}. Stop it first, or name another folder.") from error
    except OSError as error:
      raise BadInput(f"Cannot use the folder {self.path}: {error.strerror}. Name another place.") from error
    try:
      with held:
        yield
    except OSError as error:
      raise Failure(f"Cannot write {error.filename or self.path}: {error.strerror}. Make room, and run this again.") from error
    finally:
      if made and {path.name for path in self.path.glob("*")} <= {LOCK}:
        shutil.rmtree(self.path, ignore_errors=True)

  def begin(self, record: RunRecord, entries: Sequence[LogEntry]) -> None:
    """Writes the record and replaces the log, for a new run or for one that resumes from a checkpoint."""
    log = msgspec.json.Encoder().encode_lines(entries)
    for name, data in {RECORD: msgspec.json.format(msgspec.json.encode(record)) + b"\n", LOG: log}.items():
      with replacing(self.path / name) as scratch:
        scratch.write_bytes(data)
        sync_to_disk(scratch)
    for place in (self.checkpoint(0), self.preview(0)):
      place.parent.mkdir(exist_ok=True)

  def append(self, entry: LogEntry) -> None:
    with (self.path / LOG).open("ab") as file:
      file.write(msgspec.json.encode(entry) + b"\n")

  def save(self, state: TrainingState, temporary: bool = False) -> None:
    """Writes a checkpoint atomically, once the log up to it is on the disk too. A `temporary` one lasts until the next."""
    moments = {f"{key}.mean": x for key, x in state.means.items()} | {f"{key}.square": x for key, x in state.squares.items()}
    moments["updates"] = np.array(state.updates, np.float32)
    with new_folder(self.checkpoint(state.step)) as scratch:
      state.lora.write(scratch)
      write_floats(scratch / OPTIMIZER, moments, {"format": FORMAT, "version": str(VERSION)})
      for path in (self.path / LOG, *scratch.iterdir()):
        sync_to_disk(path)
      if temporary:
        (scratch / TEMPORARY).touch()
    for step in filter(self.is_temporary, self.checkpoints()[:-1]):
      shutil.rmtree(self.checkpoint(step), ignore_errors=True)
    for step in self.checkpoints()[:-RESUMABLE_CHECKPOINTS]:
      (self.checkpoint(step) / OPTIMIZER).unlink(missing_ok=True)


@contextlib.contextmanager
def _reading(path: Path, cure: str = "Restore it, or train into another folder.") -> Iterator[None]:
  try:
    yield
  except (OSError, ValueError, KeyError, msgspec.DecodeError, safetensors.SafetensorError) as error:
    raise BadInput(f"Cannot read {path}: {error}. {cure}") from error


@dataclass(frozen=True)
class TrainingOptions:
  """What the user asks of a run."""

  steps: int = 1000
  rank: int = 16
  alpha: int | None = None  # twice the rank
  mlp: bool = False  # whether the adapter covers the MLP as well as the attention
  learning_rate: float = 1e-4
  seed: int = 0
  crop_s: float | None = None  # These three are chosen from the memory found.
  batch: int | None = None
  accumulation: int | None = None
  checkpoint_every: int = 50
  preview_s: float = 10
  preview_caption: str | None = None
  caption: str | None = None
  auto_tag: bool = False
  planner: str = ""


OPTION_RANGES = {
  "steps": (1, 999_999),
  "rank": (1, 512),
  "alpha": (1, 4096),
  "crop_s": (1, 600),
  "batch": (1, 256),
  "accumulation": (1, 256),
  "preview_s": (0, 60),
}


def resumed_options(given: dict[str, Any], earlier: RunRecord, folder: Path) -> TrainingOptions:
  """The options that are not given are the earlier run's. Its steps and its learning rate may change on the way."""
  before = {name: getattr(earlier.settings, name) for name in (*FIXED_OPTIONS, "steps", "learning_rate")}
  for name, flag in FIXED_OPTIONS.items():
    if given.get(name, before[name]) != before[name]:
      has = f"{flag} {before[name]}, not {given[name]}" if name != "mlp" else f"no {flag}"
      raise BadInput(f"The run in {folder} has {has}. {RESUME_ADVICE}")
  return replace(TrainingOptions(**before, preview_caption=earlier.preview_caption), **given)
