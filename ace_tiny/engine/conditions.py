"""Builds the DiT's condition for every caller: the rows of the lyrics, one row of timbre, and then the rows of the caption."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ace_tiny.audio.transforms import timbre_excerpt
from ace_tiny.engine.codec import Codec
from ace_tiny.engine.encoders import Encoders
from ace_tiny.errors import BadInput
from ace_tiny.progress import Progress, no_progress
from ace_tiny.units import CHANNELS, FRAME_RATE, Floats

PARTS = ("timbre", "lyric", "text")  # in the order in which progress counts them

ConditionPart = Literal["timbre", "lyric", "text"]
Encode = Callable[[list[Any]], list[Floats]]
# Gives the rows of one part for each input. It calls `Encode` with those inputs, if any, whose rows it does not have already.
RowSource = Callable[[ConditionPart, list[Any], Encode], list[Floats]]


def always_encode(part: ConditionPart, inputs: list[Any], encode: Encode) -> list[Floats]:
  """The `RowSource` that keeps nothing."""
  return encode(inputs)


@dataclass(frozen=True)
class ConditionBuilder:
  """Takes the rows of each part from `source`, where a cache plugs in. Progress is reported only for what is encoded."""

  encoders: Encoders
  codec: Codec
  source: RowSource = always_encode

  def build(
    self, lyric_ids: list[int], timbre: Floats, captions: list[list[int]], progress: Progress = no_progress
  ) -> list[Floats]:
    """A condition for each caption's token ids. `timbre` comes from `rows`, and callers keep it for many conditions."""
    [lyric] = self.rows("lyric", [lyric_ids], progress)
    if timbre.shape != (1, lyric.shape[1]):
      raise BadInput(f"The timbre has the shape {timbre.shape}, and this model's is {(1, lyric.shape[1])}.")
    return [np.concatenate([lyric, timbre, text]) for text in self.rows("text", captions, progress)]

  def rows(self, part: ConditionPart, inputs: list[Any], progress: Progress = no_progress) -> list[Floats]:
    """The rows for each input: token ids, or for the timbre a reference in PCM or latents, or None for silence."""

    def encode(missing: list[Any]) -> list[Floats]:
      if part == "timbre":
        missing = [self._excerpt_latents(reference, progress) for reference in missing]
      progress("preparing", PARTS.index(part), len(PARTS))
      if part == "text":
        return self.encoders.text_rows(missing)
      return list(map(self.encoders.lyric_rows if part == "lyric" else self.encoders.timbre_rows, missing))

    return self.source(part, inputs, encode)

  def _excerpt_latents(self, reference: Floats | None, progress: Progress) -> Floats | None:
    if reference is None:
      return None
    if reference.shape[1] == CHANNELS:
      return self.codec.encode(timbre_excerpt(reference), progress)
    return timbre_excerpt(reference, FRAME_RATE) if len(reference) > self.encoders.timbre_frames else reference
