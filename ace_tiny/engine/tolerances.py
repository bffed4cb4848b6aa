"""How far an output is from its reference, and how far it may be: in the gates, and in the trial of a precision.

Each limit was fixed before the first run.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.linalg import norm

from ace_tiny.kernels.precision import Precision
from ace_tiny.kernels.quantization import Array

Stage = Literal["ids", "noise", "encoder", "dit", "vae", "latents from a seed", "audio from a seed", "planner"]

# Relative RMSE in FP32, in FP16 or INT16, and in BF16 or INT8. The first three stages run alike at every precision.
REL_RMSE: dict[Stage, tuple[float, ...]] = {
  "ids": (0, 0, 0),
  "noise": (1e-4, 1e-4, 1e-4),
  "encoder": (1e-4, 1e-4, 1e-4),
  "dit": (1e-4, 3e-3, 3e-2),
  "vae": (1e-4, 1e-2, 5e-2),
  "latents from a seed": (3e-4,),
  "audio from a seed": (2e-3,),
  "planner": (1e-4, 1e-4, 1e-4),  # Its case always runs in FP32.
}
PEAK_FACTOR = 4  # Rounding error has about the signal's own crest factor. A fault in a few rows has far more.
BF16_STEP = 2**-7  # One value of the noise may round the other way, which shows in the peak and hardly in the RMSE.
FROM_A_SEED = ("noise", "latents from a seed", "audio from a seed")


@dataclass(frozen=True)
class Distance:
  """Three measures of the error of an output, or the limit on each."""

  rel_rmse: float  # norm(got - want) / norm(want)
  peak_rel: float  # max |got - want| / max |want|
  cosine: float

  def share_of(self, limit: "Distance") -> float:
    """How much of the limit is used up. Over 1 is a failure, and so is NaN."""
    if not all(map(math.isfinite, (self.rel_rmse, self.peak_rel, self.cosine))):
      return math.inf
    pairs = (self.rel_rmse, limit.rel_rmse), (self.peak_rel, limit.peak_rel), (1 - self.cosine, 1 - limit.cosine)
    return max(used / allowed if allowed else math.inf if used else 0.0 for used, allowed in pairs)


UNMEASURED = Distance(math.nan, math.nan, math.nan)


def distance(got: Array, want: Array) -> Distance:
  if got.shape != want.shape:
    return UNMEASURED
  if np.array_equal(got, want) and np.isfinite(got).all():
    return Distance(0.0, 0.0, 1.0)
  a, b = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
  with np.errstate(all="ignore"):
    cosine = np.minimum(a @ b / (norm(a) * norm(b)), 1)
    return Distance(float(norm(a - b) / norm(b)), float(np.abs(a - b).max() / np.abs(b).max()), float(cosine))


def limit(stage: Stage, precision: Precision) -> Distance:
  """The cosine's limit is that of the largest angle that an error of the allowed RMSE can make."""
  rel_rmse = REL_RMSE[stage][{"fp32": 0, "fp16": 1, "int16": 1}.get(precision, 2)]
  return Distance(rel_rmse, max(PEAK_FACTOR * rel_rmse, BF16_STEP if stage in FROM_A_SEED else 0), math.sqrt(1 - rel_rmse**2))
