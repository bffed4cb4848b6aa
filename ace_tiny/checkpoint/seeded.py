"""Untrained checkpoints of any size, in the hub's layout. They cost what the trained one costs, and need no download.

A tokenizer with as many tokens as a planner of any size reads: the miniature's, then made-up words, then the codes.
"""

import itertools
import json
import logging
import math
import shutil
import string
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ace_tiny.checkpoint import published, seeded_weights
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import DitConfig, TextConfig, VaeConfig
from ace_tiny.checkpoint.published import SILENCE_FILE, TEXT_FOLDER, TURBO, VAE_FOLDER, ConfigJson
from ace_tiny.checkpoint.seeded_weights import Bfloats
from ace_tiny.checkpoint.tensor_shapes import Shapes, dit_shapes, text_shapes, vae_shapes
from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.checkpoint.vocabulary import QWEN_BASE_TOKENS, Vocabulary, read_vocabulary
from ace_tiny.checkpoint.weights_cache import is_intact, locked, mark_intact, require_space
from ace_tiny.checkpoint.writing import new_folder, write_tensors
from ace_tiny.system.files import weights_folder

SPACE, NEWLINE = "Ġ", "Ċ"  # as byte-level BPE spells them
LINE_WORDS = 32  # One word in so many ends a line, so that a random caption is about as long as a real one.


def planner(miniature: Path, base_tokens: int, all_tokens: int) -> bytes:
  """A tokenizer.json. No merge leads to the made-up words, so they are only ever written."""
  known, file = read_vocabulary(miniature), json.loads(miniature.read_bytes())
  words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
  spelt = (word + NEWLINE if i % LINE_WORDS == 0 else SPACE * (i % 2) + word for i, word in enumerate(words))
  taken = set(known.tokens)
  tokens = [*known.tokens, *itertools.islice((word for word in spelt if word not in taken), base_tokens - len(taken))]
  added = list(Vocabulary.implied(tokens, known.merges).added)
  added += [f"<|audio_code_{code}|>" for code in range(all_tokens - len(tokens) - len(added))]
  file["model"]["vocab"], file["post_processor"] = {token: i for i, token in enumerate(tokens)}, None
  file["added_tokens"] = [file["added_tokens"][0] | {"id": i, "content": name} for i, name in enumerate(added, len(tokens))]
  return json.dumps(file).encode()


log = logging.getLogger(__name__)

MINIATURE_FOLDER = Path(__file__).parent.parent / "miniature"
RECIPE = "v1"  # Names the cached copy. Change it whenever a seed comes to mean other weights.
MARKER = "UNTRAINED"
BF16_BYTES = 2
DIT_CONFIGS = published.DIT_CONFIGS | {
  name.replace("turbo", guided): config | {"is_turbo": False}
  for name, config in published.DIT_CONFIGS.items()
  for guided in ("sft", "base")
}


def is_untrained(checkpoint: Checkpoint) -> bool:
  return is_seeded(checkpoint.dit)


def is_seeded(part: TensorFiles) -> bool:
  return (part.folder / MARKER).exists() or part.folder.parent.samefile(MINIATURE_FOLDER)


def names(prefix: str) -> list[str]:
  return [name for name in (*DIT_CONFIGS, VAE_FOLDER, TEXT_FOLDER, *published.PLANNER_CONFIGS) if name.startswith(prefix)]


def has_full_size(dit_name: str) -> bool:
  return all(_is_whole(weights_folder("seeded") / RECIPE / name) for name in (dit_name, VAE_FOLDER, TEXT_FOLDER))


def _is_whole(folder: Path) -> bool:
  return folder.is_dir() and all(map(is_intact, folder.iterdir()))


def full_size(dit_name: str) -> Path:
  """The cached checkpoint with the published sizes, made on first use."""
  root = weights_folder("seeded") / RECIPE
  if not has_full_size(dit_name):
    log.info("making a full-size untrained checkpoint in %s, once", root)
    seed_checkpoint(root, {dit_name: DIT_CONFIGS[dit_name]}, published.VAE_CONFIG, published.TEXT_CONFIG)
  return root


def full_size_planner(name: str) -> Path:
  folder = weights_folder("seeded") / RECIPE / name
  if not _is_whole(folder):
    log.info("making a full-size untrained planner in %s, once", folder)
    seed_planner(folder, published.PLANNER_CONFIGS[name], QWEN_BASE_TOKENS)
  return folder


def seed_planner(folder: Path, config: ConfigJson, base_tokens: int, seed: int = 0) -> Path:
  """Of its tokens, `base_tokens` are text, then come Qwen's added ones, and the rest are codes."""
  with locked(folder.parent):
    folder.parent.mkdir(parents=True, exist_ok=True)
    shapes = text_shapes(msgspec.convert(config, TextConfig))
    tokenizer = planner(MINIATURE_FOLDER / TEXT_FOLDER / "tokenizer.json", base_tokens, config["vocab_size"])
    _add(folder, config, "model.safetensors", shapes, seeded_weights.planner(shapes, seed), {"tokenizer.json": tokenizer})
  return folder


def seed_checkpoint(root: Path, dits: dict[str, ConfigJson], vae: ConfigJson, text: ConfigJson, seed: int = 0) -> Path:
  """Add to `root` those of the networks that it lacks. The tokenizer and the silence latent are the miniature's."""
  with locked(root):
    root.mkdir(parents=True, exist_ok=True)
    for name, config in dits.items():
      shapes = dit_shapes(msgspec.convert(config, DitConfig))
      extras = {SILENCE_FILE: (MINIATURE_FOLDER / TURBO / SILENCE_FILE).read_bytes()}
      _add(root / name, config, "model.safetensors", shapes, seeded_weights.transformer(shapes, seed), extras)
    shapes = text_shapes(msgspec.convert(text, TextConfig))
    extras = {path.name: path.read_bytes() for path in (MINIATURE_FOLDER / TEXT_FOLDER).glob("tokenizer*.json")}
    _add(root / TEXT_FOLDER, text, "model.safetensors", shapes, seeded_weights.transformer(shapes, seed), extras)
    sizes = msgspec.convert(vae, VaeConfig)
    _add(root / VAE_FOLDER, vae, "diffusion_pytorch_model.safetensors", vae_shapes(sizes), seeded_weights.vae(sizes, seed), {})
  return root


def _add(
  folder: Path, config: ConfigJson, weights: str, shapes: Shapes, values: Iterable[Bfloats], extras: dict[str, bytes]
) -> None:
  if _is_whole(folder):
    return
  shutil.rmtree(folder, ignore_errors=True)
  require_space(folder.parent, BF16_BYTES * sum(map(math.prod, shapes.values())))
  with new_folder(folder) as scratch:
    write_tensors(scratch / weights, {name: ("BF16", shape) for name, shape in shapes.items()}, values, {"format": "pt"})
    for name, content in extras.items():
      (scratch / name).write_bytes(content)
    (scratch / MARKER).write_text("These weights are seeded noise, made by ace-tiny.\n")
    (scratch / "config.json").write_text(json.dumps(config, indent=2))
    for path in list(scratch.iterdir()):
      mark_intact(path)
