"""Reads and writes an identity: the safetensors file of condition rows that `prepare` makes and `play --identity` uses.

metadata  format, version, weights (their fingerprint), and as JSON: prompt, roles
tensors   lyric, timbre, text.ROLE.TASK.FRAMES for each role and window, and lyric.ROLE where a role's tag changes the lyrics;
          all float32 [rows, width]. Stable Audio 3's lyric and timbre have no rows, and it has one text for each role
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.errors import BadInput, Setting
from ace_tiny.prompt import Prompt, Task
from ace_tiny.units import Floats

FORMAT, VERSION = "ace-tiny identity", "1"
MAX_BYTES = 120 << 20  # The longest caption and lyrics make 76 MB. It travels to the worker in one frame.
TEXT_KEY = re.compile(r"text\.(.+)\.(text2music|repaint)\.([0-9]{1,6})")
CURE = "Make it again with `ace-tiny prepare`."


def text_key(role: str, task: Task, window_frames: int) -> str:
  return f"text.{role}.{task}.{window_frames}"


@dataclass(frozen=True)
class Identity:
  """A prompt with its condition rows for every role, encoded ahead by the weights that `weights` fingerprints."""

  prompt: Prompt
  roles: dict[str, str]
  weights: str
  rows: dict[str, Floats]

  def texts(self) -> dict[str, tuple[str, Task, int]]:
    """The role, task and window of each of its text tensors."""
    found = (match for key in self.rows if (match := TEXT_KEY.fullmatch(key)) and match[1] in self.roles)
    return {match[0]: (match[1], "repaint" if match[2] == "repaint" else "text2music", int(match[3])) for match in found}

  def require_weights(self, fingerprint: str) -> None:
    if self.weights != fingerprint:
      models = Setting("model"), " and ", Setting("dit")
      raise BadInput("The identity was prepared with other weights. Give the ", *models, f" that it had. Or: {CURE}")

  def to_bytes(self) -> bytes:
    described = {"prompt": msgspec.json.encode(self.prompt).decode(), "roles": json.dumps(self.roles)}
    rows = {name: np.ascontiguousarray(array) for name, array in self.rows.items()}
    return safetensors.numpy.save(rows, {"format": FORMAT, "version": VERSION, "weights": self.weights, **described})

  @classmethod
  def from_bytes(cls, content: bytes, name: object = "The identity") -> "Identity":
    try:
      rows = safetensors.numpy.load(content)
      header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])  # The library gives metadata only for paths.
      metadata = header.get("__metadata__") or {}
      if metadata.get("format") != FORMAT:
        raise ValueError("it holds other tensors")
      if metadata["version"] != VERSION:
        raise BadInput(f"{name} is an identity of version {metadata['version']!r}, and this reads {VERSION}. Upgrade ace-tiny.")

      width = rows["timbre"].shape[1:]
      if "lyric" not in rows or not all(_is_valid(array, width) for array in rows.values()):
        raise ValueError("a tensor is missing, misshapen or not finite")
      prompt = msgspec.json.decode(metadata["prompt"], type=Prompt)
      return cls(prompt, msgspec.json.decode(metadata["roles"], type=dict[str, str]), metadata["weights"], rows)
    except (safetensors.SafetensorError, msgspec.DecodeError, ValueError, KeyError, TypeError) as error:
      raise BadInput(f"{name} is not a whole identity ({error}). {CURE}") from error


def read_identity(path: Path) -> Identity:
  if path.stat().st_size > MAX_BYTES:
    raise BadInput(f"{path} is larger than any identity ({MAX_BYTES >> 20} MB). {CURE}")
  return Identity.from_bytes(path.read_bytes(), path)


def _is_valid(array: Floats, width: tuple[int, ...]) -> bool:
  return array.dtype == np.float32 and array.ndim == 2 and array.shape[1:] == width and bool(np.isfinite(array).all())
