"""A first look at trained weights: a few values that another port logged from them, against ours.

The gates prove the arithmetic on untrained weights. This catches what they cannot: a damaged, mislabelled or misread file.
The values are the first four of row 0 in acestep.cpp's test logs (fa33775), so a miss is a warning and never an error.
"""

import hashlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.published import DIT_CONFIGS, TURBO, XL_TURBO
from ace_tiny.checkpoint.seeded import is_untrained
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from ace_tiny.system.cache import cached
from ace_tiny.system.files import cache_folder
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine

log = logging.getLogger(__name__)

HASH_TOKEN = 2
SPREADS = 5  # The tolerance, in gaps between that port's own CPU and CUDA runs.
# And on top of that, as a share of the largest value: both runs round their activations to BF16, which the gap hides.
ROUNDING, INT8_ROUNDING = 0.01, 0.05
# Quantised weights move every value by a share of the whole row's RMS: four deviations, after three matrices.
BLOCK_ERRORS = 4 * 3**0.5


class Logged(NamedTuple):
  name: str
  compute: Callable[["Engine"], Floats]
  values: tuple[float, float, float, float]  # NaN where the two runs disagree
  spread: float


def _time_embed(engine: "Engine") -> Floats:
  return engine.denoiser.dit.time_embed(1).embedding_W.numpy()


TEXT = (
  Logged("embedding", lambda e: e.encoders.embed([HASH_TOKEN]), (0.029175, 0.032227, -0.022339, -0.028809), 0),
  Logged("text encoder", lambda e: e.encoders.text_hidden([HASH_TOKEN]), (3.704526, np.nan, 0.222853, -13.131872), 0.07),
)
LOGGED = {
  TURBO: (
    *TEXT,
    Logged("time_embed", _time_embed, (0.001069, 0.026790, -0.052756, 0.063697), 3e-5),
    Logged(
      "time_embed_r",
      lambda e: e.denoiser.dit.time_embed_r(0).embedding_W.numpy(),
      (-0.000991, -0.159349, 0.017324, 0.001038),
      4e-5,
    ),
    Logged(
      "modulation", lambda e: e.denoiser.dit.time(1, 1).modulation_6W.numpy(), (0.260222, -0.161617, -0.097078, 0.052346), 2e-4
    ),
  ),
  XL_TURBO: (*TEXT, Logged("time_embed", _time_embed, (0.014587, -0.022342, -0.020864, 0.048816), 3e-5)),
}


def claims_to_be_published(checkpoint: Checkpoint) -> bool:
  """By its folder's name and its sizes."""
  config = DIT_CONFIGS.get(checkpoint.dit.name)
  return bool(config) and not is_untrained(checkpoint) and checkpoint.dit.shapes == dit_shapes(msgspec.convert(config, DitConfig))


def misses(engine: "Engine") -> list[str] | None:
  """Each stage that is off, or None if nothing was logged from these weights. Kept for each checkpoint, device and precision."""
  if not claims_to_be_published(engine.checkpoint):
    return None

  def found() -> bytes:
    return msgspec.json.encode([miss for logged in LOGGED[engine.checkpoint.dit.name] if (miss := _miss(engine, logged))])

  path = cache_folder("selfcheck") / hashlib.sha256(msgspec.json.encode(engine.provenance())).hexdigest()[:32]
  return msgspec.json.decode(cached(path, found), type=list[str])


def _miss(engine: "Engine", logged: Logged) -> str | None:
  row, want = logged.compute(engine).ravel(), np.array(logged.values)
  got, part = row[:4], engine.checkpoint.text if logged in TEXT else engine.checkpoint.dit
  rounding = INT8_ROUNDING if engine.ops.precision == "int8-storage" or part.is_int8 else ROUNDING
  block_error = max((kind.error for kind in part.block_formats), default=0) * np.sqrt(np.square(row).mean())
  tolerance = SPREADS * logged.spread + rounding * np.nanmax(np.abs(want)) + BLOCK_ERRORS * block_error
  return (
    None if np.all((np.abs(got - want) <= tolerance) | np.isnan(want)) else f"{logged.name} begins {got.round(6)}, not {want}"
  )


def summary(found: list[str] | None) -> str:
  return "not run" if found is None else f"missed ({'; '.join(found)})" if found else "passed"


def warn_on_miss(engine: "Engine") -> None:
  if found := misses(engine):
    log.warning(
      "These weights differ from values logged from the published ones: %s. That is expected of a fine-tune. Otherwise "
      "download them again, or run `ace-tiny gate --against diffusers` with the same --model.",
      "; ".join(found),
    )
