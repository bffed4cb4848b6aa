"""`python -m pocket` rebuilds the pocket model from nothing but a seed."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import diffusers
import numpy as np
import torch

from ace_tiny.checkpoint.locate import POCKET_FOLDER
from pocket import train_codes, train_dit, train_text, vae
from pocket.export import Tensors, write_checkpoint


def trained(train: Callable[[np.random.Generator], Any], seed: int) -> Tensors:
  """Each network starts from the seed, so a change to one leaves the others as they were."""
  torch.manual_seed(seed)
  return dict(train(np.random.default_rng(seed)).state_dict())


@click.command(help="Train the pocket model, and write it in the hub's layout.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=POCKET_FOLDER, help="[default: the package's]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--share", type=click.FloatRange(0, 1), default=1.0, help="Train for this share of the steps, to try a change.")
def main(out: Path, seed: int, share: float) -> None:
  logging.basicConfig(level=logging.INFO, format="%(message)s")
  diffusers.logging.set_verbosity_error()  # It would list the fields of the shared config that each class has no use for.
  torch.set_num_threads(1)  # The order of sums, and so the weights, would depend on the number of cores.
  torch.set_flush_denormal(True)
  out.mkdir(parents=True, exist_ok=True)
  tokenizer = train_text.train_tokenizer(np.random.default_rng(seed))
  text = trained(lambda rng: train_text.train(rng, tokenizer, round(share * train_text.STEPS)), seed)
  codes = trained(lambda rng: train_codes.train(rng, round(share * train_codes.STEPS)), seed)
  dit = trained(lambda rng: train_dit.train(rng, round(share * train_dit.STEPS)), seed)
  write_checkpoint(out, vae.weights(np.random.default_rng(seed)), tokenizer, text, codes, dit)


if __name__ == "__main__":
  main()
