"""Detects drift: a chain of continuations that has wandered from where its caption began, or that repeats itself."""

import numpy as np

from composer.music.loudness import HOP_S, MAX_GAIN_DB, BandPowers, Doubles, lufs
from composer.music.roles import INTRO, OUTRO

MAX_LOUDNESS_DRIFT_DB = 9.0
ROLE_RANGE_DB = (-3.0, 1.5)  # around the target, so that a chorus still lifts and a bridge still thins
MAX_BRIGHTNESS_DRIFT_OCTAVES = 1.5
MAX_SIMILARITY = 0.97  # A groove that is played again correlates less than a copy does.
STEADY_DB = 0.1
EXCERPT_HOPS = round(12 / HOP_S)


class DriftDetector:
  """Follows the sections of one caption. Each is judged against the first of its own role, which is that role's anchor."""

  def __init__(self) -> None:
    self._anchors: dict[str, BandPowers] = {}
    self.last: BandPowers | None = None

  def update(self, section: BandPowers, role: str) -> str | None:
    """Takes the next section, and returns the reason to re-anchor after it, if there is one."""
    anchor = self._anchors.setdefault(role, section)
    last, self.last = self.last, section
    if abs(section.loudness_lufs - anchor.loudness_lufs) > MAX_LOUDNESS_DRIFT_DB:
      return "loudness"
    if abs(section.brightness_octaves - anchor.brightness_octaves) > MAX_BRIGHTNESS_DRIFT_OCTAVES:
      return "brightness"
    if last and similarity(last, section) > MAX_SIMILARITY:
      return "repetition"
    return None

  def gain_db(self, section: BandPowers, role: str) -> float:
    """The gain that brings a section to its role's level: the target, moved by how loud the role is among the others."""
    anchors = {name: anchor.loudness_lufs for name, anchor in ({role: section} | self._anchors).items()}
    body = [level for name, level in anchors.items() if name not in (INTRO, OUTRO)] or [anchors[role]]
    return min(section.gain_db + float(np.clip(anchors[role] - np.median(body), *ROLE_RANGE_DB)), MAX_GAIN_DB)


def similarity(earlier: BandPowers, later: BandPowers) -> float:
  """The best correlation of the end of `later` with any stretch of `earlier`. Steady sound has no pattern, and scores low."""
  if min(len(earlier.bands), len(later.bands)) < EXCERPT_HOPS:
    return 0.0
  stretches = np.lib.stride_tricks.sliding_window_view(_levels(earlier), EXCERPT_HOPS, axis=0)
  excerpt = _levels(later)[-EXCERPT_HOPS:].T
  stretches, excerpt = (x - x.mean(axis=-1, keepdims=True) for x in (stretches, excerpt))
  energies = np.einsum("sbt,sbt->s", stretches, stretches) * np.square(excerpt).sum()
  return float((np.einsum("sbt,bt->s", stretches, excerpt) / np.sqrt(energies + (excerpt.size * STEADY_DB**2) ** 2)).max())


def _levels(section: BandPowers) -> Doubles:
  return lufs(section.bands + section.power.mean() / 1000)  # A band 30 dB down is not heard, and must not count.
