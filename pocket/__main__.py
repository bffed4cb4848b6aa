"""`python -m pocket` rebuilds the pocket model from nothing but a seed, and writes its checkpoint."""

import io
import json
import multiprocessing
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file

from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.locate import POCKET_FOLDER
from ace_tiny.checkpoint.published import SILENCE_FILE, TEXT_FOLDER, TURBO, VAE_FOLDER, ConfigJson
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from evidence.reference.diffusers_model import diffusers_key
from pocket import configs, train_dit, train_encoders, vae
from pocket.examples import SILENCE
from pocket.optimizer import trained

Tensors = dict[str, Any]


@click.command()
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=POCKET_FOLDER, help="[default: the package's]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--share", type=click.FloatRange(0, 1), default=1.0, help="Train for this share of the steps, to try a change.")
def main(out: Path, seed: int, share: float) -> None:
  """Train the pocket model, and write it in the hub's layout."""
  out.mkdir(parents=True, exist_ok=True)
  tokenizer = train_encoders.train_tokenizer(np.random.default_rng(seed))
  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second_core:
    text = second_core.submit(
      trained, partial(train_encoders.train_text, tokenizer=tokenizer, steps=round(share * train_encoders.TEXT_STEPS)), seed
    )
    codes = second_core.submit(
      trained, partial(train_encoders.train_codes, steps=round(share * train_encoders.CODES_STEPS)), seed
    )
    dit = trained(partial(train_dit.train, steps=round(share * train_dit.STEPS)), seed)
    dit = trained(partial(train_dit.steady, weights=dit, steps=round(share * train_dit.STEADY_STEPS)), seed)
    write_checkpoint(out, vae.weights(np.random.default_rng(seed)), tokenizer, text.result(), codes.result(), dit)


def write_checkpoint(
  root: Path, autoencoder: Tensors, tokenizer: tokenizers.Tokenizer, text: Tensors, codes: Tensors, dit: Tensors
) -> None:
  """Writes the hub's layout. What is not trained is zero: with no singing and one timbre, those encoders give blank rows."""
  learned = {f"decoder.{name}": tensor for name, tensor in dit.items()} | codes
  learned["encoder.text_projector.weight"] = text["text_projector.weight"]
  tensors = {name: torch.zeros(shape) for name, shape in dit_shapes(msgspec.convert(configs.DIT, DitConfig)).items()}
  hub_names = {diffusers_key(name): name for name in tensors}
  _write_network(root / TURBO, configs.DIT, "model", tensors | {hub_names[name]: tensor for name, tensor in learned.items()})
  _write_silence(root / TURBO / SILENCE_FILE)

  qwen = {name.removeprefix("qwen."): tensor for name, tensor in text.items() if name.startswith("qwen.")}
  _write_network(root / TEXT_FOLDER, configs.TEXT | {"vocab_size": tokenizer.get_vocab_size()}, "model", qwen)
  tokenizer.save(str(root / TEXT_FOLDER / "tokenizer.json"), pretty=False)
  _write_network(root / VAE_FOLDER, configs.VAE, "diffusion_pytorch_model", autoencoder)


def _write_network(folder: Path, config: ConfigJson, stem: str, tensors: Tensors) -> None:
  folder.mkdir(parents=True, exist_ok=True)
  (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
  rounded = {name: torch.as_tensor(tensor).bfloat16().contiguous() for name, tensor in tensors.items()}
  save_file(rounded, folder / f"{stem}.safetensors", {"format": "pt"})


def _write_silence(path: Path) -> None:
  """PyTorch's file is a zip, which it reads compressed as well. That saves 3.8 MB."""
  saved = io.BytesIO()
  torch.save(torch.tensor(SILENCE.T.copy()[None]), saved)
  with zipfile.ZipFile(saved) as plain, zipfile.ZipFile(path, "w") as packed:
    for name in plain.namelist():
      packed.writestr(zipfile.ZipInfo(name), plain.read(name), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
  main()
