"""`python -m pocket` rebuilds the pocket model from nothing but a seed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np

from ace_tiny.checkpoint.locate import POCKET_FOLDER
from pocket import train_codes, train_dit, train_text, vae
from pocket.export import write_checkpoint
from pocket.optimizer import trained


@click.command(help="Train the pocket model, and write it in the hub's layout.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=POCKET_FOLDER, help="[default: the package's]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--share", type=click.FloatRange(0, 1), default=1.0, help="Train for this share of the steps, to try a change.")
def main(out: Path, seed: int, share: float) -> None:
  out.mkdir(parents=True, exist_ok=True)
  tokenizer = train_text.train_tokenizer(np.random.default_rng(seed))
  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second_core:
    text = second_core.submit(
      trained, partial(train_text.train, tokenizer=tokenizer, steps=round(share * train_text.STEPS)), seed
    )
    codes = second_core.submit(trained, partial(train_codes.train, steps=round(share * train_codes.STEPS)), seed)
    dit = trained(partial(train_dit.train, steps=round(share * train_dit.STEPS)), seed)
    dit = trained(partial(train_dit.steady, weights=dit, steps=round(share * train_dit.STEADY_STEPS)), seed)
    write_checkpoint(out, vae.weights(np.random.default_rng(seed)), tokenizer, text.result(), codes.result(), dit)


if __name__ == "__main__":
  main()
