"""What a daemon tells the renderer that it starts."""

import msgspec

from composer.archive.schema import TakePaths

PIPE = "-"


class Destination(msgspec.Struct, frozen=True, kw_only=True):
  out: str | None = None  # a file, or PIPE
  speaker: str | None = None
  realtime: bool = False
  archive: TakePaths | None = None
  stems: str | None = None  # a folder
  mark_sample: int | None = None  # The sound before it gets a digest of its own.
  tap: str | None = None  # an address that gets a copy of the sound, and loses what it does not take in time

  @property
  def paced(self) -> bool:
    return self.realtime or self.speaker is not None


class RendererSpec(msgspec.Struct, frozen=True, kw_only=True):
  address: str
  destination: Destination
  total_samples: int | None
  warm_up: str | None  # an audio file to play until the music starts
