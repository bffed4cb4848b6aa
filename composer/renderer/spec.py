"""The settings that a daemon gives the renderer that it starts."""

import msgspec

from composer.archive.schema import TakePaths

PIPE = "-"


class Destination(msgspec.Struct, frozen=True, kw_only=True):
  """Where a run's audio goes."""

  out: str | None = None  # a file, or PIPE
  speaker: str | None = None
  realtime: bool = False
  archive: TakePaths | None = None
  stems: str | None = None  # a folder
  mark_sample: int | None = None  # The audio before it gets a digest of its own.
  tap: str | None = None  # an address that gets a copy of the audio, and loses what it does not take in time

  @property
  def paced(self) -> bool:
    """Whether the audio is written in real time, and not as fast as it comes."""
    return self.realtime or self.speaker is not None


class RendererSpec(msgspec.Struct, frozen=True, kw_only=True):
  """The renderer's command line."""

  address: str
  destination: Destination
  total_samples: int | None
  warm_up: str | None  # an audio file to play until the music starts
