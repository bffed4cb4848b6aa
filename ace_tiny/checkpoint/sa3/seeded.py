"""Makes untrained Stable Audio 3 checkpoints in the published layout, at full size or as miniatures.

No tensor is left at zero or one, which would hide a mistake, and the scales keep every activation and the sound in range.
"""

import json
import logging
import math
import shutil
import string
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import tokenizers

from ace_tiny.checkpoint.published import UNTRAINED_MARKER
from ace_tiny.checkpoint.sa3 import published
from ace_tiny.checkpoint.sa3.config import ModelConfig, TextConfig
from ace_tiny.checkpoint.sa3.published import CONFIG_FILE, TEXT_FOLDER, WEIGHTS_FILE
from ace_tiny.checkpoint.sa3.tensor_shapes import DIT, model_shapes, text_shapes
from ace_tiny.checkpoint.safetensors_writer import new_folder, write_tensors
from ace_tiny.checkpoint.seeded import draw_blocks
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.checkpoint.tensors import TYPES, WRAPPER
from ace_tiny.checkpoint.weights_cache import is_complete, locked, mark_intact, require_space
from ace_tiny.kernels.quantization import Array
from ace_tiny.system.files import cache_folder, weights_folder

log = logging.getLogger(__name__)

RECIPE = "sa3-v1"  # Names the cached copy. Change it whenever a seed comes to mean other weights.
ROPE_THETA = 10_000
SPECIAL_TOKENS = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>")
MERGES = (("▁", "s"), ("i", "n"), ("e", "r"), ("a", "r"), ("t", "h"), ("in", "g"), ("▁", "a"), ("v", "e"))

# The mean and deviation of a tensor, by how its name ends. Any other is a matrix.
SPREADS = {
  "decoder.layers.3.mapping.weight_g": (0.05, 0.01),
  "decoder.layers.3.mapping.bias": (0, 0.01),
  "weight_g": (6, 1),
  "norm.weight": (0, 0.25),  # Gemma adds one to it.
  "gamma": (1, 0.25),
  "alpha": (0.8, 0.1),
  "scaling_factor": (1, 0.1),
  "running_std": (1.5, 0.1),
  "to_scale_shift_gate": (0, 0.35),
  **dict.fromkeys(("bias", "beta"), (0, 0.15)),
  **dict.fromkeys(("_tokens", "padding_embedding"), (0, 1)),
}


def has_full_size(variant: str) -> bool:
  return is_complete(_full_size(variant))


def seeded_folder(variant: str, *, miniature: bool) -> Path:
  """The cached checkpoint, made on first use. At full size it is in FP32, as the published one is."""
  folder = cache_folder("seeded") / RECIPE / f"{variant}-miniature" if miniature else _full_size(variant)
  if not is_complete(folder):
    with locked(folder.parent):
      folder.parent.mkdir(exist_ok=True)
      if not is_complete(folder):
        if not miniature:
          log.info("making a full-size untrained checkpoint in %s, once", folder)
        _write(folder, variant, miniature)
  return folder


def _full_size(variant: str) -> Path:
  return weights_folder("seeded") / RECIPE / variant


def _write(folder: Path, variant: str, miniature: bool) -> None:
  config, text_config = published.model_config(variant, miniature=miniature), published.text_config(miniature=miniature)
  sizes = msgspec.convert(config, ModelConfig)
  networks = {
    WEIGHTS_FILE: (model_shapes(sizes), "F16" if miniature else "F32"),
    f"{TEXT_FOLDER}/{WEIGHTS_FILE}": (text_shapes(msgspec.convert(text_config, TextConfig).encoder), "BF16"),
  }
  texts = {
    CONFIG_FILE: json.dumps(config, indent=2),
    UNTRAINED_MARKER: "These weights are seeded noise, made by ace-tiny.\n",
    f"{TEXT_FOLDER}/config.json": json.dumps(text_config, indent=2),
    f"{TEXT_FOLDER}/tokenizer.json": _tokenizer_json(),
    f"{TEXT_FOLDER}/tokenizer_config.json": json.dumps({"tokenizer_class": "GemmaTokenizer", "padding_side": "right"}),
  }
  shutil.rmtree(folder, ignore_errors=True)
  require_space(folder.parent, sum(TYPES[kind].itemsize * sum(map(math.prod, each.values())) for each, kind in networks.values()))
  with new_folder(folder) as scratch:
    (scratch / TEXT_FOLDER).mkdir()
    for file, (shapes, kind) in networks.items():
      plan = {WRAPPER * name.startswith((f"{DIT}.", "encoder.")) + name: (kind, shape) for name, shape in shapes.items()}
      write_tensors(scratch / file, plan, _values(shapes, kind, sizes.dit.depth), {"format": "pt"})
    for file, text in texts.items():
      (scratch / file).write_bytes(text.encode())
    for file in (*networks, *texts):
      mark_intact(scratch / file)


def _values(shapes: Shapes, kind: str, depth: int) -> Iterator[Array]:
  for name, shape in shapes.items():
    if name.endswith("inv_freq"):
      yield (ROPE_THETA ** (-np.arange(shape[0]) / shape[0])).astype(TYPES[kind])
    else:
      yield from draw_blocks(name, math.prod(shape), 0, *_spread(name, shape, depth), dtype=TYPES[kind])


def _spread(name: str, shape: tuple[int, ...], depth: int) -> tuple[float, float]:
  if ending := next((ending for ending in SPREADS if name.endswith(ending)), None):
    return SPREADS[ending]
  gain = 1.0
  if "project_out" in name:  # No norm comes before it.
    gain = (2 + depth) ** -0.5
  elif "q_proj" in name or "k_proj" in name:  # Some of Gemma's scores then come near enough to their cap to be bent.
    gain = 2
  elif "global_cond_embedder.2" in name or "process_conv" in name:
    gain = 0.6
  return 0, gain / math.sqrt(math.prod(shape[1:]))


def _tokenizer_json() -> str:
  """A small BPE of Gemma's form, in which any other character falls back on its bytes."""
  letters = "▁" + string.ascii_letters + string.digits + ",.-"
  tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, MERGES)]
  vocabulary = {token: i for i, token in enumerate(tokens)}
  model = tokenizers.models.BPE(vocabulary, list(MERGES), unk_token="<unk>", fuse_unk=True, byte_fallback=True)
  tokenizer = tokenizers.Tokenizer(model)
  tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
  tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
  return str(tokenizer.to_str())
