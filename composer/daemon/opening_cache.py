"""Caches the opening of each run, to play while the worker warms up when the same music is next asked for."""

import numpy as np

from ace_tiny.audio.files import audio_bytes
from ace_tiny.audio.formats import AudioFormat
from ace_tiny.system.cache import FileCache
from ace_tiny.units import Floats
from composer import events
from composer.daemon.run_config import RunConfig
from composer.protocol.worker import Section


def as_warm_up(pcm: Floats) -> bytes:
  """The content of a FLAC file. The renderer levels it again."""
  return audio_bytes([pcm / np.abs(pcm).max(initial=1.0)], AudioFormat("flac"))


class OpeningCache:
  """Finds the cached opening for a run. As a listener to the run's log, it stores the new one."""

  def __init__(self, config: RunConfig, weights_fingerprint: str):
    self._files = FileCache("openings")
    self._caption = config.score.opening.prompt.caption
    timbre = config.identity and config.identity.rows["timbre"]
    self._key = weights_fingerprint, config.score.opening, config.reference, config.source, timbre

  def find(self) -> bytes | None:
    """The content of a FLAC file."""
    return self._files.find(self._key)

  def __call__(self, event: events.Event, section: Section | None) -> None:
    if section and isinstance(event, events.Spliced) and not (event.at_sample or event.banked) and event.caption == self._caption:
      self._files.keep(self._key, as_warm_up(section.pcm))
