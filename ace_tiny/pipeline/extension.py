"""Turns `extend` into the region of a repaint.

A track ends in a fade and silence, and music that goes on from silence is a new piece after a gap. So the region takes in the
source's ending, or for a negative `extend` its fade-in.
"""

from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ace_tiny.pipeline.source_audio import is_pcm, samples_in
from ace_tiny.request import Request
from ace_tiny.units import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine

JUDGED_FRAMES = 30 * FRAME_RATE
HOP_FRAMES = 5
MAX_FADE_HOPS = 8 * FRAME_RATE // HOP_FRAMES  # A longer quiet passage is music.
SILENT_LEVEL = 1e-3  # of a stretch with no loud part to judge by
SILENT_BELOW_DB = 35.0  # under the loud parts
FADED_BELOW_DB = 12.0  # under the median of what sounds


def with_extension_region(request: Request, source: Floats, engine: "Engine | None" = None) -> Request:
  """The same request with a region in place of `extend`, so that it reproduces the track and does not extend it again.

  `engine` decodes a source that is latents.
  """
  frames = samples_in(source) // FRAME_SAMPLES

  def towards_edge(skipped: int) -> Floats:
    """The sound that leads up to the extended edge, but for its last `skipped` frames."""
    far = min(frames, skipped + JUDGED_FRAMES)
    start, stop = (frames - far, frames - skipped) if request.extend > 0 else (skipped, far)
    if is_pcm(source):
      pcm = source[start * FRAME_SAMPLES : stop * FRAME_SAMPLES]
    else:
      assert engine
      pcm = np.concatenate(list(engine.decode(source, start, stop)))
    return pcm if request.extend > 0 else pcm[::-1]

  skipped, pcm = 0, towards_edge(0)
  while skipped + JUDGED_FRAMES < frames and np.abs(pcm[len(pcm) // 2 :]).max() < SILENT_LEVEL:
    skipped += JUDGED_FRAMES // 2
    pcm = towards_edge(skipped)
  ending = skipped + ending_frames(pcm)

  if request.extend > 0:
    start_s, end_s = (frames - ending) / FRAME_RATE, samples_in(source) / SAMPLE_RATE + request.extend
  else:
    start_s, end_s = request.extend, ending / FRAME_RATE
  return replace(request, extend=0, repainting_start=start_s, repainting_end=round(end_s, 6))


def ending_frames(pcm: Floats) -> int:
  """How many of the last frames are a closing fade and silence."""
  hop = HOP_FRAMES * FRAME_SAMPLES
  if len(pcm) < hop:
    return 0
  hops = pcm[len(pcm) % hop :].reshape(-1, hop * pcm.shape[1])[::-1]  # the last first
  level_db = 10 * np.log10(np.square(hops, dtype=np.float64).mean(axis=1) + 1e-20)
  sounds = level_db >= np.percentile(level_db, 90) - SILENT_BELOW_DB
  is_full = level_db >= np.median(level_db[sounds]) - FADED_BELOW_DB
  return HOP_FRAMES * int(min(is_full.argmax(), sounds.argmax() + MAX_FADE_HOPS))
