"""The four kinds of network, and what their folders and GGUF files are called."""

import re
from typing import NamedTuple

from ace_tiny.checkpoint import published


class NetworkKind(NamedTuple):
  key: str
  label: str  # in a message, before a name
  architecture: str  # in GGUF
  prefix: str  # of the published names
  default: str

  def full_name(self, name: str) -> str:
    """`turbo` is short for `acestep-v15-turbo`."""
    return self.prefix + name if self.prefix.endswith("-") and not name.lower().startswith(self.prefix.lower()) else name


DIT = NetworkKind("dit", "--dit", "acestep-dit", published.DIT_PREFIX, published.TURBO)
VAE = NetworkKind("vae", "The VAE", "acestep-vae", published.VAE_FOLDER, published.VAE_FOLDER)
TEXT = NetworkKind("text", "The text encoder", "acestep-text-enc", "Qwen3-Embedding-", published.TEXT_FOLDER)
PLANNER = NetworkKind("planner", "--planner", "acestep-lm", published.PLANNER_PREFIX, published.PLANNER)
KINDS = DIT, VAE, TEXT, PLANNER

SUFFIX = ".gguf"
FILE_TYPES = ("BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S")  # the most precise first
_NAME = re.compile(rf"(.*?)(?:-({'|'.join(FILE_TYPES)}))?(?:\.gguf)?", re.IGNORECASE | re.DOTALL)


def split_name(name: str) -> tuple[str, str]:
  """`acestep-v15-sft-Q8_0.gguf` is a checkpoint's name and a type. Without a type that is empty."""
  match = _NAME.fullmatch(name)
  assert match
  return match[1], (match[2] or "").upper()


def file_name(name: str, file_type: str) -> str:
  return f"{name}-{file_type}{SUFFIX}"
