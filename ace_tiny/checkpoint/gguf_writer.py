"""Writes GGUF files as acestep.cpp's converter and quantizer do, with one tensor in memory at a time."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np

from ace_tiny.checkpoint import gguf_reader
from ace_tiny.checkpoint.published import DIT, PLANNER, TEXT, UNTRAINED_MARKER, VAE, NetworkKind, file_name
from ace_tiny.checkpoint.safetensors_writer import new_folder, writing_bar
from ace_tiny.checkpoint.tensors import FLOAT_TYPES, WRAPPER, TensorEntry, TensorFiles, squeezed
from ace_tiny.checkpoint.vocabulary import FIRST_CODE, Vocabulary
from ace_tiny.errors import BadInput
from ace_tiny.kernels.quantization import FORMATS, Array, Blocks

# Copies of the config's fields, for tools that read GGUF's usual keys.
STANDARD_KEYS = {
  "num_hidden_layers": "block_count",
  "hidden_size": "embedding_length",
  "intermediate_size": "feed_forward_length",
  "num_attention_heads": "attention.head_count",
  "num_key_value_heads": "attention.head_count_kv",
  "head_dim": "attention.key_length",
  "vocab_size": "vocab_size",
  "max_position_embeddings": "context_length",
  "rms_norm_eps": "attention.layer_norm_rms_epsilon",
  "rope_theta": "rope.freq_base",
}
FLOAT_FIELDS = ("rms_norm_eps", "rope_theta")
ACESTEP_KEYS = {
  PLANNER: ("tie_word_embeddings",),
  DIT: (
    *("in_channels", "audio_acoustic_hidden_dim", "patch_size", "sliding_window", "fsq_dim", "text_hidden_dim"),
    "timbre_hidden_dim",
    *(f"num_{stack}_hidden_layers" for stack in ("lyric_encoder", "timbre_encoder", "audio_decoder", "attention_pooler")),
    *(f"encoder_{size}" for size in ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")),
    *("is_turbo", "fsq_input_levels"),
  ),
}
UNROUNDED = ("scale_shift_table", "null_condition_emb")
SENSITIVE = re.compile(r"layers\.(\d+)\..*(?:v_proj|down_proj)\.weight")
LARGE_PLANNER_WIDTH = 2560  # that of the 4B


def write_gguf(parts: Mapping[NetworkKind, TensorFiles], file_type: str, root: Path) -> list[str]:
  """Make `root` with a file for each part, and give their names."""
  vocabularies = {kind: _vocabulary(parts[kind], kind) for kind in (TEXT, PLANNER) if kind in parts}
  file_types = {kind: _file_type(kind, part, file_type) for kind, part in parts.items()}
  names = {kind: file_name(part.name, file_types[kind]) for kind, part in parts.items()}
  with new_folder(root) as scratch:
    for kind, part in parts.items():
      with contextlib.closing(gguf.GGUFWriter(scratch / names[kind], kind.architecture)) as writer:
        _write_metadata(writer, part, kind, vocabularies.get(kind), file_types[kind])
        _write_tensors(writer, part, kind, file_types[kind], names[kind])
    if parts[DIT].is_seeded:
      (scratch / UNTRAINED_MARKER).touch()
  return list(names.values())


def _file_type(kind: NetworkKind, part: TensorFiles, wanted: str) -> str:
  """No network is rounded further than acestep.cpp publishes it. Its authors find that a planner's audio codes then break."""
  if kind == VAE or wanted == "BF16":
    return "BF16"
  if kind == PLANNER and part.shapes["norm.weight"][0] >= LARGE_PLANNER_WIDTH:
    return "Q5_K_M" if wanted == "Q4_K_M" else wanted
  return wanted if kind == DIT else "Q8_0"


def _vocabulary(part: TensorFiles, kind: NetworkKind) -> Vocabulary:
  known = part.store.vocabulary()
  implied = Vocabulary.implied(known.tokens, known.merges, codes=kind == PLANNER).added
  if not implied.items() <= known.added.items() or (FIRST_CODE not in implied and len(known.added) > len(implied)):
    raise BadInput(f"{part.store.path} has other added tokens than Qwen3, and GGUF cannot hold them. Keep it as a folder.")
  return known


def _write_metadata(
  writer: gguf.GGUFWriter, part: TensorFiles, kind: NetworkKind, vocabulary: Vocabulary | None, file_type: str
) -> None:
  config = json.loads(part.store.config_json)
  writer.add_name(part.name)
  for field, key in STANDARD_KEYS.items():
    if field in config:
      (writer.add_float32 if field in FLOAT_FIELDS else writer.add_uint32)(f"{kind.architecture}.{key}", config[field])
  for field in ACESTEP_KEYS.get(kind, ()):
    if (value := config.get(field)) is True:
      writer.add_bool(f"acestep.{field}", True)
    elif isinstance(value, list):
      writer.add_array(f"acestep.{field}", value)
    elif type(value) is int:
      writer.add_uint32(f"acestep.{field}", value)
  writer.add_string(gguf_reader.CONFIG, json.dumps(config, separators=(",", ":")))
  if vocabulary:
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_merges(vocabulary.merges)
  if file_type != "BF16":
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_string("general.file_type", file_type)


def _tensor_type(kind: NetworkKind, name: str, shape: tuple[int, ...], file_type: str, layers: int) -> str:
  if name == gguf_reader.SILENCE or (file_type != "BF16" and len(shape) == 1):
    return "F32"
  if file_type == "BF16" or name.endswith(UNROUNDED) or (kind == TEXT and name == "embed_tokens.weight"):
    return "BF16"
  blocks = "Q6_K" if file_type.endswith("_M") and _gets_more_bits(name, layers) else file_type.removesuffix("_M")
  return "BF16" if shape[-1] % FORMATS[blocks].values else blocks


def _gets_more_bits(name: str, layers: int) -> bool:
  """What an _M file keeps in Q6_K: embeddings, and two matrices of the first, the last and every third layer."""
  if match := SENSITIVE.search(name):
    return not layers // 9 <= int(match[1]) < layers - layers // 7 or int(match[1]) % 3 == 0
  return name.endswith("embed_tokens.weight")


def _write_tensors(writer: gguf.GGUFWriter, part: TensorFiles, kind: NetworkKind, file_type: str, label: str) -> None:
  extra = {gguf_reader.SILENCE: part.store.silence()} if kind == DIT else {}
  shapes = dict(sorted(part.shapes.items())) | {name: array.shape for name, array in extra.items()}
  layers = json.loads(part.store.config_json).get("num_hidden_layers", 0)
  types = {}
  total = 0
  for name, shape in shapes.items():
    shape = shape if file_type == "BF16" else squeezed(shape) or (1,)
    types[name] = _tensor_type(kind, name, shape, file_type, layers)
    dtype, stored = TensorEntry(Path(), 0, shape, types[name]).layout()
    size = dtype.itemsize * math.prod(stored)
    total += size
    writer.add_tensor_info(WRAPPER * (kind == PLANNER) + name, stored, dtype, size, gguf.GGMLQuantizationType[types[name]])

  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_ti_data_to_file()
  with writing_bar(label, total) as advance:
    for name, tensor_type in types.items():
      data = _converted(extra[name] if name in extra else part.read(name), tensor_type)
      writer.write_tensor_data(data)
      advance(data.nbytes)


def _converted(values: Array, tensor_type: str) -> Array:
  if tensor_type in FORMATS:
    return Blocks.of(values, tensor_type).data
  return np.ascontiguousarray(values, FLOAT_TYPES[tensor_type]).view(np.uint8)
