"""The last opening of each identity, kept to play while the next run's worker warms up."""

import numpy as np

from ace_tiny.audio.files import audio_bytes
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.system.cache import FileCache
from composer import events
from composer.daemon.run_config import RunConfig
from composer.protocol.worker import Section

CACHED_OPENINGS = 32


class OpeningCache:
  def __init__(self, brief: RunConfig, maker: str):
    """`maker` tells apart what composes: the fingerprint of its weights."""
    self._shelf, self._caption = FileCache("openings", CACHED_OPENINGS), brief.score.opening.prompt.caption
    self._recipe = maker, brief.score.opening, brief.reference, brief.source, brief.identity and brief.identity.rows["timbre"]

  def find(self) -> bytes | None:
    """The content of a FLAC file."""
    return self._shelf.find(self._recipe)

  def __call__(self, event: events.Event, section: Section | None) -> None:
    if section and isinstance(event, events.Spliced) and not event.at_sample and event.caption == self._caption:
      pcm = section.pcm / np.abs(section.pcm).max(initial=1.0)  # The renderer levels it again.
      self._shelf.keep(self._recipe, audio_bytes([pcm], AudioFormat("flac")))
