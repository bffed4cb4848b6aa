"""The published networks: their kinds, folder and file names, hub revisions and sizes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ace_tiny.checkpoint.model_choice import TRAINED
from ace_tiny.errors import BadInput, Part, Setting

ConfigJson = dict[str, Any]

DIT_PREFIX = "acestep-v15-"
TURBO, XL_TURBO = "acestep-v15-turbo", "acestep-v15-xl-turbo"
VAE_FOLDER, TEXT_FOLDER = "vae", "Qwen3-Embedding-0.6B"
PLANNER_PREFIX = "acestep-5Hz-lm-"
DEFAULT_PLANNER = "acestep-5Hz-lm-1.7B"
SILENCE_FILE = "silence_latent.pt"
NAME = r"\w[\w.-]{0,95}"  # of an owner, a repository or a network

SUFFIX = ".gguf"
FILE_TYPES = ("BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S")  # the most precise first
_NAME = re.compile(rf"(.*?)(?:-({'|'.join(FILE_TYPES)}))?(?:\.gguf)?", re.IGNORECASE | re.DOTALL)

MINIATURE_FOLDER = Path(__file__).parent.parent / "miniature"
UNTRAINED_MARKER = "UNTRAINED"  # A file of this name lies beside weights that are seeded noise.

# TRAINED holds a folder for each usual network. Every other one is a repository of its own, with its files at the root.
OWNER = TRAINED.partition("/")[0]
TRAINED_REVISION = "19671f406d603126926c1b7e2adc169acbcade22"
VARIANT_REVISIONS = {
  "acestep-v15-turbo-shift1": "5b86586cc1faecd5214281b05440c8903b6da20f",
  "acestep-v15-turbo-shift3": "625a282f7c8d882c930a5e500be4c82800f84fb4",
  "acestep-v15-turbo-continuous": "f8e893768347fd42f5988e07d1d80675fc3e5718",
  XL_TURBO: "d4a0b288b83ebb7e25a8c0b32c573c22e134e8ee",
  "acestep-v15-sft": "c410d249e71ea9385a7b586865e65b1473e1098d",
  "acestep-v15-base": "e432212fec32b8965a14ffa57ae653438d6abd14",
  "acestep-v15-xl-sft": "d06de46b4622f781cf07f4a013a67d591ca52819",
  "acestep-v15-xl-base": "220c1166efbdd9583eafcb12eb160594bbfcb241",
  "acestep-5Hz-lm-0.6B": "148d8ea0225bdab342ee1ae3a354275ccd60ca80",
  "acestep-5Hz-lm-4B": "0a3ec94b557aea7d508da38b31cfe7341f6ff737",
}

_QWEN3: ConfigJson = {
  "num_attention_heads": 16,
  "num_key_value_heads": 8,
  "head_dim": 128,
  "rms_norm_eps": 1e-6,
  "rope_theta": 1e6,
}

TEXT_CONFIG: ConfigJson = _QWEN3 | {
  "model_type": "qwen3",
  "hidden_size": 1024,
  "intermediate_size": 3072,
  "num_hidden_layers": 28,
  "vocab_size": 151_669,
}
TURBO_CONFIG: ConfigJson = _QWEN3 | {
  "model_type": "acestep",
  "is_turbo": True,
  "hidden_size": 2048,
  "intermediate_size": 6144,
  "num_hidden_layers": 24,
  "sliding_window": 128,
  "in_channels": 192,
  "audio_acoustic_hidden_dim": 64,
  "patch_size": 2,
  "text_hidden_dim": 1024,
  "num_lyric_encoder_hidden_layers": 8,
  "timbre_hidden_dim": 64,
  "timbre_fix_frame": 750,
  "num_timbre_encoder_hidden_layers": 4,
  "num_attention_pooler_hidden_layers": 2,
  "pool_window_size": 5,
  "fsq_dim": 2048,
  "fsq_input_levels": [8, 8, 8, 5, 5, 5],
}
XL_TURBO_CONFIG: ConfigJson = TURBO_CONFIG | {
  "hidden_size": 2560,
  "intermediate_size": 9728,
  "num_hidden_layers": 32,
  "num_attention_heads": 32,
  "encoder_hidden_size": 2048,
  "encoder_intermediate_size": 6144,
  "encoder_num_attention_heads": 16,
  "encoder_num_key_value_heads": 8,
}
VAE_CONFIG: ConfigJson = {
  "_class_name": "AutoencoderOobleck",
  "audio_channels": 2,
  "sampling_rate": 48_000,
  "encoder_hidden_size": 128,
  "decoder_input_channels": 64,
  "decoder_channels": 128,
  "channel_multiples": [1, 2, 4, 8, 16],
  "downsampling_ratios": [2, 4, 4, 6, 10],
}
DIT_CONFIGS = {TURBO: TURBO_CONFIG, XL_TURBO: XL_TURBO_CONFIG}
_SMALL_PLANNER: ConfigJson = TEXT_CONFIG | {"vocab_size": 217_204, "tie_word_embeddings": True}
PLANNER_CONFIGS = {
  "acestep-5Hz-lm-0.6B": _SMALL_PLANNER,
  DEFAULT_PLANNER: _SMALL_PLANNER | {"hidden_size": 2048, "intermediate_size": 6144},
  "acestep-5Hz-lm-4B": _SMALL_PLANNER
  | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
}


class NetworkKind(NamedTuple):
  """One of the four kinds of network, and how its folders and GGUF files are named."""

  key: str
  label: str | None  # in a message, before a name. None where the setting `key` chooses it.
  architecture: str  # in GGUF
  prefix: str  # of the published names
  default: str

  def full_name(self, name: str) -> str:
    """`turbo` is short for `acestep-v15-turbo`."""
    return self.prefix + name if self.prefix.endswith("-") and not name.lower().startswith(self.prefix.lower()) else name

  def mention(self, name: str) -> Part:
    """The network that a user asked for, as part of a message."""
    return f"{self.label} {name:.100}" if self.label else Setting(self.key, name[:100])

  def not_among(self, wanted: str, model: Path | str, names: list[str]) -> BadInput:
    """The error for a name that `model` lacks, listing those that it has."""
    prefix = self.prefix if self.prefix.endswith("-") else ""
    short = [name.removesuffix(SUFFIX).removeprefix(prefix) for name in names]
    return BadInput(self.mention(wanted), f" is not in {model}. Choose from: {', '.join(short)}.")


DIT = NetworkKind("dit", None, "acestep-dit", DIT_PREFIX, TURBO)
VAE = NetworkKind("vae", "The VAE", "acestep-vae", VAE_FOLDER, VAE_FOLDER)
TEXT = NetworkKind("text", "The text encoder", "acestep-text-enc", "Qwen3-Embedding-", TEXT_FOLDER)
PLANNER = NetworkKind("planner", None, "acestep-lm", PLANNER_PREFIX, DEFAULT_PLANNER)
KINDS = DIT, VAE, TEXT, PLANNER


def split_name(name: str) -> tuple[str, str]:
  """Split `acestep-v15-sft-Q8_0.gguf` into a checkpoint's name and a file type, which is empty if there is none."""
  match = _NAME.fullmatch(name)
  assert match
  return match[1], (match[2] or "").upper()


def file_name(name: str, file_type: str) -> str:
  return f"{name}-{file_type}{SUFFIX}"


def names(prefix: str) -> list[str]:
  """The published networks whose names begin with `prefix`."""
  return [name for name in (TURBO, VAE_FOLDER, TEXT_FOLDER, DEFAULT_PLANNER, *VARIANT_REVISIONS) if name.startswith(prefix)]


def repository(model: str) -> str | None:
  """The proper spelling of the main repository, or of a DiT's own."""
  own = (f"{OWNER}/{name}" for name in VARIANT_REVISIONS if name.startswith(DIT_PREFIX))
  return {repo.lower(): repo for repo in (TRAINED, *own)}.get(model.lower())
