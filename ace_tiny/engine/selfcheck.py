"""Checks trained weights against a few values that another port logged from them.

The gates prove the arithmetic on untrained weights. This catches what they cannot: a damaged, mislabelled or misread file.
The values are the first four of row 0 in acestep.cpp's test logs (fa33775), so a miss is a warning and never an error.
"""

import hashlib
import logging
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.published import DIT_CONFIGS, TURBO, XL_TURBO
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from ace_tiny.engine.conditions import Encoders
from ace_tiny.models.ace.dit import Dit
from ace_tiny.system.cache import cached
from ace_tiny.system.files import cache_folder
from ace_tiny.units import Floats

log = logging.getLogger(__name__)

HASH_TOKEN = 2
SPREADS = 5  # The tolerance, in gaps between that port's own CPU and CUDA runs.
# And on top of that, as a share of the largest value: both runs round their activations to BF16, which the gap hides.
ROUNDING = 0.01
INT8_ROUNDING = 0.05
# Quantised weights move every value by a share of the whole row's RMS: four deviations, after three matrices.
BLOCK_ERRORS = 4 * 3**0.5

STAGES: dict[str, Callable[[Encoders, Dit], Floats]] = {
  "embedding": lambda encoders, _: encoders.embed([HASH_TOKEN]),
  "text encoder": lambda encoders, _: encoders.text_hidden([HASH_TOKEN]),
  "time_embed": lambda _, dit: dit.time_embed(1).embedding_W.numpy(),
  "time_embed_r": lambda _, dit: dit.time_embed_r(0).embedding_W.numpy(),
  "modulation": lambda _, dit: dit.time(1, 1).modulation_6W.numpy(),
}


class Logged(NamedTuple):
  """The first values of one stage's output, and the gap between the two runs that logged them."""

  name: str
  values: tuple[float, float, float, float]  # NaN where the two runs disagree
  spread: float


TEXT = (
  Logged("embedding", (0.029175, 0.032227, -0.022339, -0.028809), 0),
  Logged("text encoder", (3.704526, np.nan, 0.222853, -13.131872), 0.07),
)
LOGGED = {
  TURBO: (
    *TEXT,
    Logged("time_embed", (0.001069, 0.026790, -0.052756, 0.063697), 3e-5),
    Logged("time_embed_r", (-0.000991, -0.159349, 0.017324, 0.001038), 4e-5),
    Logged("modulation", (0.260222, -0.161617, -0.097078, 0.052346), 2e-4),
  ),
  XL_TURBO: (*TEXT, Logged("time_embed", (0.014587, -0.022342, -0.020864, 0.048816), 3e-5)),
}


def claims_to_be_published(checkpoint: Checkpoint) -> bool:
  """Whether the DiT has the folder name and the sizes of a published one."""
  config = DIT_CONFIGS.get(checkpoint.dit.name)
  return bool(config) and not checkpoint.dit.is_seeded and checkpoint.dit.shapes == dit_shapes(msgspec.convert(config, DitConfig))


def misses(
  checkpoint: Checkpoint, provenance: Callable[[], dict[str, str]], encoders: Encoders, load_dit: Callable[[], Dit]
) -> list[str] | None:
  """Each stage that is off, or None if nothing was logged from these weights. The result is cached for each provenance."""
  if not claims_to_be_published(checkpoint):
    return None

  def check() -> bytes:
    dit = load_dit()
    found = [
      _miss(logged, STAGES[logged.name](encoders, dit).ravel(), checkpoint, dit.ops.precision)
      for logged in LOGGED[checkpoint.dit.name]
    ]
    return msgspec.json.encode([miss for miss in found if miss])

  key = hashlib.sha256(msgspec.json.encode(provenance())).hexdigest()[:32]
  return msgspec.json.decode(cached(cache_folder("selfcheck") / key, check), type=list[str])


def summary(found: list[str] | None) -> str:
  """The result of `misses` in a few words, for a report."""
  if found is None:
    return "not run"
  return f"missed ({'; '.join(found)})" if found else "passed"


def warn(found: list[str] | None) -> None:
  """Log the result of `misses`, if there are any."""
  if found:
    log.warning(
      "These weights differ from values logged from the published ones: %s. That is expected of a fine-tune. Otherwise "
      "download them again, or run `ace-tiny gate --against diffusers` with the same model.",
      "; ".join(found),
    )


def _miss(logged: Logged, row: Floats, checkpoint: Checkpoint, precision: str) -> str | None:
  weights = checkpoint.text if logged in TEXT else checkpoint.dit
  rounding = INT8_ROUNDING if precision == "int8-storage" or weights.is_int8 else ROUNDING
  block_error = max((kind.error for kind in weights.block_formats), default=0) * np.sqrt(np.square(row).mean())

  got, want = row[:4], np.array(logged.values)
  tolerance = SPREADS * logged.spread + rounding * np.nanmax(np.abs(want)) + BLOCK_ERRORS * block_error
  is_close = np.all((np.abs(got - want) <= tolerance) | np.isnan(want))
  return None if is_close else f"{logged.name} begins {got.round(6)}, not {want}"
