"""Guesses for what a clip's files leave out: tempo and key by analysis, and the rest by the planner."""

import functools
import logging
from collections.abc import Callable

import msgspec

from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.key import estimate_key
from ace_tiny.audio.files import read_audio
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.engine.engine import Engine
from ace_tiny.planner.planner import Planner
from ace_tiny.prompt import BPM_RANGE
from ace_tiny.request import Request
from ace_tiny.system.cache import cached
from ace_tiny.system.files import cache_folder
from ace_tiny.training.dataset import Clip
from ace_tiny.training.metadata import Tags
from ace_tiny.training.preprocessing import CachedTensor, digest

log = logging.getLogger(__name__)


class Tagger:
  def __init__(self, engine: Engine, planner: str):
    self._engine, self._planner_name, self.computed = engine, planner, 0

  def __call__(self, clip: Clip, audio: str, latents: CachedTensor) -> Tags:
    """`audio` is the hash of the clip's file. Each source is asked only if the clip lacks something that it could give."""
    guesses: Tags = {}
    if not {"caption", "lyrics"} <= clip.tags.keys():
      key = ["understood", audio, self._engine.checkpoint.fingerprint, self._planner_name]
      guesses |= self._cached(key, lambda: self._understood(latents))
    if not {"bpm", "keyscale"} <= clip.tags.keys():
      guesses |= self._cached(["analysed", audio], lambda: _analysed(clip))
    log.info("%s is tagged %.300s", clip.name, {name: value for name, value in guesses.items() if name not in clip.tags})
    return guesses

  @functools.cached_property
  def _planner(self) -> Planner:
    return Planner(locate_planner(self._engine.choice, self._planner_name), self._engine.choice)

  def _understood(self, latents: CachedTensor) -> Tags:
    """Its tempo and key are left out: it always names some, and analysis can say that there are none."""
    heard = self._planner.understand(self._engine.codes(latents.read()), Request(seed=0))
    tags = {
      "caption": heard.caption,
      "lyrics": heard.lyrics,
      "language": heard.vocal_language,
      "timesignature": heard.timesignature,
    }
    return {name: value for name, value in tags.items() if value.strip()}

  def _cached(self, key: list[str], compute: Callable[[], Tags]) -> Tags:
    def guessed() -> bytes:
      self.computed += 1
      return msgspec.json.encode(compute())

    return msgspec.json.decode(cached(cache_folder("training") / digest(*key), guessed), type=Tags)


def _analysed(clip: Clip) -> Tags:
  """Only what the analysis is sure of."""
  pcm = read_audio(clip.path)
  grid, key = track_beats(pcm), estimate_key(pcm)
  bpm = round(grid.bpm or 0)
  return ({"bpm": bpm} if grid.sure and BPM_RANGE[0] <= bpm <= BPM_RANGE[1] else {}) | (
    {"keyscale": key.name} if key.sure else {}
  )
