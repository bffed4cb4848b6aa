"""The networks, written in the hub's layout."""

import functools
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import torch
from safetensors.torch import save_file

from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.published import SILENCE_FILE, TEXT_FOLDER, TURBO, VAE_FOLDER, ConfigJson
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from evidence.reference.diffusers_model import RENAMES
from pocket import configs
from pocket.examples import SILENCE

Tensors = dict[str, Any]


def write_checkpoint(
  root: Path, vae: Tensors, tokenizer: tokenizers.Tokenizer, text: Tensors, codes: Tensors, dit: Tensors
) -> None:
  """What is not trained is zero: the model does not sing and has one timbre, so those encoders give blank rows."""
  trained = {f"decoder.{name}": tensor for name, tensor in dit.items()} | codes
  trained["encoder.text_projector.weight"] = text["text_projector.weight"]
  tensors = {name: torch.zeros(shape) for name, shape in dit_shapes(msgspec.convert(configs.DIT, DitConfig)).items()}
  hub_names = {functools.reduce(lambda name, rename: name.replace(*rename), RENAMES.items(), name): name for name in tensors}
  _write_network(root / TURBO, configs.DIT, "model", tensors | {hub_names[name]: tensor for name, tensor in trained.items()})
  _write_silence(root / TURBO / SILENCE_FILE)

  qwen = {name.removeprefix("qwen."): tensor for name, tensor in text.items() if name.startswith("qwen.")}
  _write_network(root / TEXT_FOLDER, configs.TEXT | {"vocab_size": tokenizer.get_vocab_size()}, "model", qwen)
  tokenizer.save(str(root / TEXT_FOLDER / "tokenizer.json"), pretty=False)
  _write_network(root / VAE_FOLDER, configs.VAE, "diffusion_pytorch_model", vae)


def _write_network(folder: Path, config: ConfigJson, stem: str, tensors: Tensors) -> None:
  folder.mkdir(parents=True, exist_ok=True)
  (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
  rounded = {name: torch.as_tensor(tensor).bfloat16().contiguous() for name, tensor in tensors.items()}
  save_file(rounded, folder / f"{stem}.safetensors", {"format": "pt"})


def _write_silence(path: Path) -> None:
  """PyTorch's file is a zip, which it reads compressed as well. That saves 3.8 MB."""
  torch.save(torch.tensor(SILENCE.T.copy()[None]), saved := io.BytesIO())
  with zipfile.ZipFile(saved) as plain, zipfile.ZipFile(path, "w") as packed:
    for name in plain.namelist():
      packed.writestr(zipfile.ZipInfo(name), plain.read(name), zipfile.ZIP_DEFLATED)
