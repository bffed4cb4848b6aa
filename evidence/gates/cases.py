"""A folder of reference cases: one safetensors file each, inputs and outputs together, and `requests.json` for the rest."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from safetensors.numpy import save_file

from ace_tiny.checkpoint.published import XL_TURBO
from ace_tiny.checkpoint.safetensors_reader import open_tensors
from ace_tiny.errors import BadInput
from ace_tiny.kernels.quantization import Array
from ace_tiny.prompt import INSTRUMENTAL
from ace_tiny.request import Request
from ace_tiny.request_files import fields_of
from ace_tiny.system.files import replacing

Kind = TypeVar("Kind")

SHIPPED = Path(__file__).parent.parent / "cases"
REQUESTS = "requests.json"
VERSION = 1  # in each file's metadata; a file with none is version 1
OFFICIAL_DCW = {"dcw_mode": "double", "dcw_scaler": 0.05, "dcw_high_scaler": 0.02}


class CaseRequest(msgspec.Struct, frozen=True):
  """A request, in the words of the official handler."""

  caption: str = ""
  lyrics: str = INSTRUMENTAL
  language: str = "unknown"
  bpm: int | None = None
  keyscale: str | None = None
  timesignature: str | None = None
  task: str = "text2music"
  duration: float = 0
  seed: int = 0
  repaint_start: float = 0
  repaint_end: float = 0
  shift: float = 3
  steps: int = 8
  model: str | None = None
  guidance: float = 1
  dcw: bool = False
  cover_strength: float = 1
  audio_codes: tuple[int, ...] = ()

  def as_request(self) -> Request:
    same = ("caption", "lyrics", "bpm", "keyscale", "timesignature", "duration", "seed", "shift")
    fields = {name: getattr(self, name) for name in same} | {
      "vocal_language": self.language,
      "task_type": self.task,
      "repainting_start": self.repaint_start,
      "repainting_end": self.repaint_end,
      "inference_steps": self.steps,
      "guidance_scale": self.guidance,
      "solver": "euler",
      "audio_cover_strength": self.cover_strength,
      "audio_codes": list(self.audio_codes),
    }
    return Request(**fields_of((fields | (OFFICIAL_DCW if self.dcw else {})).items()))


class CaseEntry(msgspec.Struct, frozen=True):
  """What `requests.json` says of one case."""

  request: CaseRequest | None = None
  origin: str | None = msgspec.field(name="from", default=None)  # the case whose request this one shares
  strings: tuple[str, ...] = ()
  adapter: str | None = None  # a folder or a file beside the case


@dataclass(frozen=True)
class Case:
  """One reference case. Its tensors are read from the file when they are asked for."""

  path: Path
  shapes: dict[str, list[int]]
  weights: str | None  # the fingerprint of the checkpoint, where the file gives it
  request: CaseRequest | None
  strings: tuple[str, ...]
  adapter: Path | None

  @property
  def name(self) -> str:
    return self.path.stem

  @property
  def dit(self) -> str | None:
    """The variant that the case was made on, if not the one that `--dit` names."""
    return (self.request and self.request.model) or (XL_TURBO if self.name.endswith("_xl") else None)

  def __contains__(self, key: str) -> bool:
    return key in self.shapes

  def get(self, key: str) -> Array | None:
    return self[key] if key in self.shapes else None

  def whole(self, key: str) -> Array:
    """A tensor as it is stored."""
    if key not in self:
      raise BadInput(f"{self.path} has no tensor `{key}`, which a case of that name needs. Save the case again.")
    with open_tensors(self.path) as file:
      return np.asarray(file.get_tensor(key))

  def __getitem__(self, key: str) -> Array:
    """A tensor without its batch axis."""
    tensor = self.whole(key)
    if tensor.shape[:1] != (1,):
      raise BadInput(f"`{key}` in {self.path} has shape {list(tensor.shape)}, not a batch of one. Save the case again.")
    return np.asarray(tensor[0])


def read_cases(folder: Path) -> list[Case]:
  entries = _read_requests(folder, CaseEntry)
  cases = []
  for path in sorted(folder.glob("[!.]*.safetensors")):
    with open_tensors(path) as file:
      shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
      metadata = file.metadata() or {}
    if metadata.get("version", "1") != str(VERSION):
      raise BadInput(f"{path} is a case of version {metadata['version']}, and this release reads {VERSION}. Upgrade ace-tiny.")
    entry = entries.get(path.stem, CaseEntry())
    request = entries.get(entry.origin or path.stem, entry).request
    adapter = folder / entry.adapter if entry.adapter else None
    cases.append(Case(path, shapes, metadata.get("weights"), request, entry.strings, adapter))
  return cases


def require_own_cases(folder: Path, weights: str) -> None:
  """Refuse to save cases among those of other weights."""
  if any(case.weights != weights for case in read_cases(folder)):
    raise BadInput(f"{folder} holds files that are not cases of these weights. Give --save-cases an empty folder.")


def save_case(folder: Path, name: str, tensors: dict[str, Array], weights: str) -> None:
  """Add a case to a folder. Tensors are given without their batch axis."""
  entries: dict[str, object] = {**_read_requests(folder, msgspec.Raw), name: {}}
  with replacing(folder / f"{name}.safetensors") as scratch:
    batched = {key: np.ascontiguousarray(tensor[None]) for key, tensor in tensors.items()}
    save_file(batched, scratch, {"version": str(VERSION), "weights": weights})
  with replacing(folder / REQUESTS) as scratch:
    scratch.write_bytes(msgspec.json.format(msgspec.json.encode(entries)))


def _read_requests(folder: Path, kind: type[Kind]) -> dict[str, Kind]:
  try:
    text = (folder / REQUESTS).read_text(encoding="utf-8-sig")
    return msgspec.json.decode(text, type=dict[str, kind])  # type: ignore[valid-type]
  except FileNotFoundError:
    return {}
  except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
    raise BadInput(f"Cannot read {folder / REQUESTS}: {error}. Save the cases again.") from error


def select(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
  """The names that match any pattern, or all if there is none. `dit` stands for `dit_*`."""
  names, chosen = list(names), set()
  for pattern in (part.strip().lower() for given in patterns for part in given.split(",")):
    if not (matches := fnmatch.filter(names, pattern) or fnmatch.filter(names, f"{pattern}_*")):
      raise BadInput(f"--only {pattern} matches no case. Choose from: {', '.join(names)}.")
    chosen.update(matches)
  return [name for name in names if name in chosen or not patterns]
