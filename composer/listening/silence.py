"""The model likes to end its song inside a window, and a faded prefix breeds more silence. This finds where that starts."""

import numpy as np
from numpy.typing import NDArray

from composer.listening.measure import HOP_S, HOP_SAMPLES, Doubles, Measure, lufs, moving_mean

FLOOR_LUFS = -55.0
SILENT_BELOW_DB = 35.0  # under the loud parts of the same section
DIP_BELOW_DB = 15.0  # under its median
DIP_SMOOTHING_HOPS = 5
GAP_HOPS = round(1.8 / HOP_S)  # Rests of 1.6 s are part of the music, and gaps of 2 s are not.
LEADING_HOPS = round(0.5 / HOP_S)
TAIL_HOPS = round(1.0 / HOP_S)
LAST_HOPS = round(0.3 / HOP_S)
FADED_BELOW_DB, FALLING_BELOW_DB = 12.0, 10.0
FADE_STARTS_BELOW_DB = 4.0


def sounding_samples(measure: Measure, *, may_fade: bool = False, may_dip: bool = False, floor_lufs: float = FLOOR_LUFS) -> int:
  """How much comes before the first long silence or dip and, unless `may_fade`, before any fade at the end of that."""
  power = measure.power
  silent = _silent(power, floor_lufs)
  if not (may_dip or may_fade):
    silent |= lufs(power) < np.median(lufs(moving_mean(power, DIP_SMOOTHING_HOPS))) - DIP_BELOW_DB
  gaps = np.flatnonzero(moving_mean(silent.astype(np.float64), GAP_HOPS) > 1 - 0.5 / GAP_HOPS)
  hops = int(gaps[0]) if len(gaps) else len(power)
  below_db = FADE_STARTS_BELOW_DB if len(gaps) else FADED_BELOW_DB  # Any fall that leads into a gap is its fade.
  return HOP_SAMPLES * (hops if may_fade else _unfaded_hops(power[:hops], below_db))


def leading_silence_samples(measure: Measure) -> int:
  """How much comes before the first sound. A breath is left alone, and so is a section with no sound."""
  hops = int(np.argmin(_silent(measure.power, FLOOR_LUFS)))
  return HOP_SAMPLES * (hops - 1) if hops > LEADING_HOPS else 0


def unfaded_samples(measure: Measure) -> int:
  """How much comes before the closing fade and silence. Silence further back does not matter."""
  sounding = np.flatnonzero(~_silent(measure.power, FLOOR_LUFS))
  return HOP_SAMPLES * _unfaded_hops(measure.power[: sounding[-1] + 1]) if len(sounding) else 0


def _silent(power: Doubles, floor_lufs: float) -> NDArray[np.bool_]:
  silent: NDArray[np.bool_] = lufs(power) < max(floor_lufs, np.percentile(lufs(power), 90) - SILENT_BELOW_DB)
  return silent


def _unfaded_hops(power: Doubles, faded_below_db: float = FADED_BELOW_DB) -> int:
  if len(power) > TAIL_HOPS:
    levels = lufs(moving_mean(power, TAIL_HOPS))
    usual = np.percentile(levels, 75)
    # The second that follows has not been decoded. A fade that has only begun here would be deep by then.
    falling = levels[-1] < usual - FADE_STARTS_BELOW_DB and lufs(power[-LAST_HOPS:].mean()) < usual - FALLING_BELOW_DB
    if falling or levels[-1] < usual - faded_below_db:
      return int(np.flatnonzero(levels > usual - FADE_STARTS_BELOW_DB)[-1]) + TAIL_HOPS // 2
  return len(power)
